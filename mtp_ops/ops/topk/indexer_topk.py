"""The cached positions that a sparse-attention indexer keeps, for each token of a decode step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.topk import selection
from mtp_ops.ops.topk.selection import Lengths
from mtp_ops.runtime import checks, registry

COMPRESS_RATIOS = (1, 4)


def indexer_topk(
    logits: Tensor,
    seq_lens: Tensor,
    k: int,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
    hint: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """The int32 columns ``[rows, k]`` of the best scores in ``logits`` ``[B * next_n, N]``.

    Token t of request b ranks its first ``(seq_lens[b] - next_n + t + 1) // compress_ratio``
    columns. If those are k or fewer, it gets them in order, and then -1. NaN beats every number.
    With ``deterministic``, the lower column wins a tie and the columns rise; otherwise neither
    is promised. ``hint`` ``[B, k]`` is the previous step's result, and can change only the time.
    """
    checks.tensors(logits=logits, seq_lens=seq_lens)
    checks.optional_tensors(hint=hint)
    return torch.ops.mtp.indexer_topk(
        logits,
        seq_lens,
        checks.integer("k", k, most=checks.MAX_SIZE),
        hint,
        next_n=checks.integer("next_n", next_n, least=1, most=checks.MAX_SIZE),
        compress_ratio=checks.integer("compress_ratio", compress_ratio),
        deterministic=checks.flag("deterministic", deterministic),
    )


class _Call(NamedTuple):
    logits: Tensor
    lengths: Lengths
    k: int
    hint: Tensor | None
    deterministic: bool


def _checked(
    logits: Tensor,
    seq_lens: Tensor,
    k: int,
    hint: Tensor | None = None,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
    deterministic: bool = False,
) -> _Call:
    checks.dtype_in("logits", logits, checks.VALUE_DTYPES)
    checks.dimensions("logits", logits, "rows", "N")
    rows, width = logits.shape
    checks.within_limit(rows=rows, columns=width)
    checks.integer("k", k, most=checks.MAX_SIZE)
    checks.integer("next_n", next_n, least=1, most=checks.MAX_SIZE)
    if compress_ratio not in COMPRESS_RATIOS:
        raise ValueError(f"compress_ratio must be 1 or 4, got {compress_ratio}")
    if rows % next_n:
        raise ValueError(f"the {rows} rows of logits must be a multiple of next_n, got {next_n}")
    requests = rows // next_n
    checks.ids("seq_lens", seq_lens, (requests,), "for the rows of logits and next_n")
    if hint is not None:
        checks.ids("hint", hint, (requests, k), "for the requests and k")
    checks.same_device("logits", logits, seq_lens=seq_lens, hint=hint)
    return _Call(logits, Lengths(seq_lens, next_n, compress_ratio), k, hint, deterministic)


def _fake(call: _Call) -> Tensor:
    return call.logits.new_empty(call.logits.shape[0], call.k, dtype=torch.int32)


def _reference(call: _Call) -> Tensor:
    logits, (seq_lens, next_n, ratio) = call.logits, call.lengths
    assert seq_lens is not None
    later = torch.arange(next_n - 1, -1, -1, device=logits.device)
    lengths = ((seq_lens.clamp(min=0)[:, None] - later) // ratio).reshape(-1, 1)
    is_outside = torch.arange(logits.shape[1], device=logits.device) >= lengths
    found = min(call.k, logits.shape[1])
    columns = selection.best_columns(logits.masked_fill(is_outside, -math.inf), found)
    result = _fake(call).fill_(-1)
    result[:, :found] = selection.rising(columns.where(columns < lengths, -1))
    return result


def _kernel(call: _Call) -> Tensor:
    if not call.logits.numel() or not call.k:
        return _fake(call).fill_(-1)
    scores = selection.with_adjacent_columns(call.logits)
    return selection.select(scores, call.k, call.lengths, call.hint, call.deterministic)


registry.register(
    "indexer_topk(Tensor logits, Tensor seq_lens, SymInt k, Tensor? hint=None, *, SymInt next_n=1,"
    " int compress_ratio=1, bool deterministic=False) -> Tensor",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
