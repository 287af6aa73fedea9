"""``torch.topk`` along wide rows, as the backend's ``topk`` rewrite calls it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.gemm.rms_norm import flatten_rows
from mtp_ops.ops.topk import selection
from mtp_ops.runtime import checks, registry


class _Call(NamedTuple):
    scores: Tensor
    k: int
    sorted: bool


def _checked(scores: Tensor, k: int, sorted: bool = True) -> _Call:
    """The values and int64 columns ``[..., k]`` of the best of ``scores`` ``[..., N]``.

    They come best first, or by rising column if not ``sorted``. The lower column wins a tie, and
    NaN beats every number.
    """
    checks.rows("scores", scores)
    width = scores.shape[-1]
    checks.within_limit(rows=math.prod(scores.shape[:-1]), columns=width)
    checks.integer("k", k)
    if isinstance(k, int) and isinstance(width, int) and k > width:
        raise ValueError(f"k must be at most the {width} columns of scores, got {k}")
    return _Call(scores, k, sorted)


def _fake(call: _Call) -> tuple[Tensor, ...]:
    shape = (*call.scores.shape[:-1], call.k)
    return call.scores.new_empty(shape), call.scores.new_empty(shape, dtype=torch.int64)


def _with_values(call: _Call, columns: Tensor) -> tuple[Tensor, ...]:
    return registry.filled(_fake(call), (call.scores.gather(-1, columns), columns))


def _reference(call: _Call) -> tuple[Tensor, ...]:
    columns = selection.best_columns(call.scores, call.k)
    return _with_values(call, columns if call.sorted else columns.sort().values)


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    if not call.scores.numel() or not call.k:
        return _fake(call)
    scores = selection.with_adjacent_columns(flatten_rows(call.scores))
    too_many = call.k > selection.MAX_ORDERED
    columns = selection.select(scores, call.k, selection.Lengths(), None, ordered=too_many)
    if too_many:
        columns = columns.long()
        if call.sorted:
            columns = columns.gather(1, selection.best_columns(scores.gather(1, columns), call.k))
        return _with_values(call, columns.view(*call.scores.shape[:-1], call.k))
    values, ordered = _fake(call)
    selection.order(scores, columns, ordered.view(-1, call.k), values, by_score=call.sorted)
    return values, ordered


registry.register(
    "topk(Tensor scores, SymInt k, bool sorted=True) -> (Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
