"""Selects the cached positions that a sparse-attention indexer keeps for each decoded token."""

import math
from dataclasses import KW_ONLY
from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.topk import selection
from mtp_ops.ops.topk.selection import Lengths
from mtp_ops.runtime import checks, registry
from mtp_ops.runtime.signature import Integer, Values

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
    """Returns the int32 columns ``[rows, k]`` of the best scores in ``logits`` ``[B * next_n, N]``.

    Token t of request b ranks its first ``(seq_lens[b] - next_n + t + 1) // compress_ratio``
    columns. If those are k or fewer, it gets them in order, and then -1. NaN beats every number.
    With ``deterministic``, the lower column wins a tie and the columns rise; otherwise neither
    is promised. ``hint`` ``[B, k]`` is checked and not read, since a sample of the row guesses
    the cut sooner.
    """
    return _IndexerTopk.dispatch(
        logits, seq_lens, k, hint,
        next_n=next_n, compress_ratio=compress_ratio, deterministic=deterministic,
    )  # fmt: skip


@registry.register("indexer_topk")
class _IndexerTopk(registry.Op):
    logits: Annotated[Tensor, Values("rows", "N")]
    seq_lens: Tensor
    k: Annotated[int, Integer(most=checks.MAX_SIZE)]
    hint: Tensor | None = None
    _: KW_ONLY
    next_n: Annotated[int, Integer(least=1, most=checks.MAX_SIZE)] = 1
    compress_ratio: Annotated[int, Integer(static=True)] = 1
    deterministic: bool = False

    def check(self) -> None:
        (rows, columns), next_n = self.logits.shape, self.next_n
        checks.within_limit(rows=rows, columns=columns)
        if self.compress_ratio not in COMPRESS_RATIOS:
            raise ValueError(f"compress_ratio must be 1 or 4, got {self.compress_ratio}")
        if rows % next_n:
            raise ValueError(
                f"the {rows} rows of logits must be a multiple of next_n, got {next_n}"
            )
        requests = rows // next_n
        checks.ids("seq_lens", self.seq_lens, (requests,), "for the rows of logits and next_n")
        if self.hint is not None:
            checks.ids("hint", self.hint, (requests, self.k), "for the requests and k")

    def fake(self) -> Tensor:
        return self.logits.new_empty(self.logits.shape[0], self.k, dtype=torch.int32)

    def reference(self) -> Tensor:
        logits, ratio = self.logits, self.compress_ratio
        later = torch.arange(self.next_n - 1, -1, -1, device=logits.device)
        lengths = ((self.seq_lens.clamp(min=0)[:, None] - later) // ratio).reshape(-1, 1)
        is_outside = torch.arange(logits.shape[1], device=logits.device) >= lengths
        found = min(self.k, logits.shape[1])
        columns = selection.best_columns(logits.masked_fill(is_outside, -math.inf), found)
        result = self.fake().fill_(-1)
        result[:, :found] = selection.rising(columns.where(columns < lengths, -1))
        return result

    def kernel(self) -> Tensor:
        if not self.logits.numel() or not self.k:
            return self.fake().fill_(-1)
        scores = selection.with_adjacent_columns(self.logits)
        lengths = Lengths(self.seq_lens, self.next_n, self.compress_ratio)
        return selection.select(scores, self.k, lengths, self.deterministic)
