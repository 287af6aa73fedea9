"""Holds what the top-k ops share: the order of scores, and the launches that select and sort."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.topk import topk_plan
from mtp_ops.runtime import bindings

MAX_ORDERED = 4096  # kMaxOrdered in csrc/topk/topk.h
_INT32_MAX = 2**31 - 1


class Lengths(NamedTuple):
    seq_lens: Tensor | None = None  # None means whole rows
    next_n: int = 1
    compress_ratio: int = 1


def best_columns(scores: Tensor, k: int) -> Tensor:
    """Returns int64 ``[..., k]``, best first.

    The lower column wins a tie, and NaN beats every number.
    """
    # torch.topk leaves ties open, so it gets keys that all differ: a rank above a column.
    scores = scores.float()
    bits = scores.view(torch.int32)
    ranks = torch.where(bits < 0, -(bits & _INT32_MAX), bits).where(~scores.isnan(), _INT32_MAX)
    keys = (ranks.long() << 32) - torch.arange(scores.shape[-1], device=scores.device)
    return keys.topk(k).indices


def rising(columns: Tensor) -> Tensor:
    """Sorts each row's columns, with -1 last."""
    ordered = columns.where(columns >= 0, _INT32_MAX).sort().values
    return ordered.where(ordered < _INT32_MAX, -1)


def with_adjacent_columns(scores: Tensor) -> Tensor:
    return scores if scores.stride(1) == 1 else scores.contiguous()


def select(scores: Tensor, k: int, lengths: Lengths, ordered: bool) -> Tensor:
    """Selects int32 ``[rows, k]`` on the GPU, rising if ``ordered`` is set. No size may be 0."""
    rows, width = scores.shape
    plan = topk_plan.for_rows(bindings.device_of(scores), rows, width, k, scores.element_size())
    columns = scores.new_empty(rows * plan.pieces, k, dtype=torch.int32)
    steps = lengths.next_n, lengths.compress_ratio
    native = bindings.extension.TopkRows(
        bindings.values(scores),
        bindings.ids(lengths.seq_lens),
        *steps,
        k,
        columns.data_ptr(),
    )
    with bindings.launching(scores) as stream:
        bindings.extension.indexer_topk(stream, native, bindings.extension.TopkPlan(*plan))
    if plan.pieces > 1:
        return _merge(scores, _sort_in_place(scores, columns).view(rows, -1, k), plan.piece_columns)
    return _sort_in_place(scores, columns) if ordered else columns


def _merge(scores: Tensor, pieces: Tensor, piece_columns: int) -> Tensor:
    """The pieces' columns rise, and any -1 follows them all, so ties still go to the lowest."""
    _, count, k = pieces.shape
    starts = torch.arange(0, count * piece_columns, piece_columns, device=scores.device)
    columns = (pieces + starts[:, None]).where(pieces >= 0, -1).flatten(1)
    best = scores.gather(1, columns.clamp(min=0)).masked_fill_(columns < 0, -math.inf)
    return columns.gather(1, select(best, k, Lengths(), ordered=True)).int()


def _sort_in_place(scores: Tensor, columns: Tensor) -> Tensor:
    if columns.shape[1] > MAX_ORDERED:
        return rising(columns)
    order(scores, columns, columns, None, by_score=False)
    return columns


def order(
    scores: Tensor, columns: Tensor, ordered: Tensor, values: Tensor | None, *, by_score: bool
) -> None:
    with bindings.launching(scores) as stream:
        bindings.extension.order_topk(
            stream,
            bindings.values(scores),
            columns.data_ptr(),
            by_score,
            bindings.ids(ordered),
            bindings.address(values),
        )
