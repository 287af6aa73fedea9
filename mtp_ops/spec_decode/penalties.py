"""Applies biases, penalties and grammars' masks to logits.

Each row is treated as if the text ended with the drafts on the way to it. This is plain PyTorch,
which compiles to one pass over the logits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.tree.tree_arguments import MASK_BITS

# A token's mark has these flags, plus IN_REPLY for each time that it is in the reply.
IN_PROMPT, NOT_EARLY, NOT_FIRST, IN_REPLY = 1, 2, 4, 8


class PenaltyTensors(NamedTuple):
    """The two tables have a row for each slot, and a last one that stays 0."""

    marks: Tensor  # int32 [S + 1, V]. They count the newest token, but no draft.
    biases: Tensor  # fp32 [S + 1, V]
    rows: Tensor  # [B], in those tables; -1 for a request with no penalties
    factors: Tensor  # fp32 [B, 3]: the repetition, frequency and presence penalty
    lengths: Tensor  # [B, 2]: that of the prompt, and that with min_new_tokens

    def apply(self, logits: Tensor, places: Tensor, drafts: Iterator[Tensor]) -> Tensor:
        """Returns fp32 ``[B, N, V]``. ``places`` ``[B, N]`` are where the rows' tokens will lie."""
        marks = self.marks[self.rows, None]
        ids = torch.arange(logits.shape[2], device=logits.device)
        counts = marks // IN_REPLY
        for tokens in drafts:
            counts = counts + (tokens[:, :, None] == ids)
        repetition, frequency, presence = self.factors[:, None, None].unbind(3)
        logits = logits + self.biases[self.rows, None]
        is_seen = (counts > 0) | (marks & IN_PROMPT > 0)
        logits = torch.where(logits < 0, logits * repetition, logits / repetition).where(
            is_seen, logits
        )
        logits = logits - frequency * counts - presence * (counts > 0)
        is_first, is_early = places == self.lengths[:, :1], places < self.lengths[:, 1:]
        banning = (is_first * NOT_FIRST + is_early * NOT_EARLY).int()
        return logits.masked_fill(marks & banning[:, :, None] > 0, -torch.inf)

    def add_to_replies(self, tokens: Tensor) -> None:
        """``tokens`` is ``[B, T]``, padded with -1."""
        rows = self.rows[:, None]
        places = rows * self.marks.shape[1] + tokens
        is_real = (rows >= 0) & (tokens >= 0)
        amounts = is_real.int().flatten()
        self.marks.view(-1).index_add_(0, (places * is_real).flatten(), amounts, alpha=IN_REPLY)


def drafts_above(tokens: Tensor, parents: Tensor | None, depth: int) -> Iterator[Tensor]:
    """Yields each node's draft ``[B, N]``, then its parent's, and so on; -1 from the root up."""
    nodes = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    for _ in range(depth):
        yield tokens.gather(1, nodes).where(nodes > 0, -1)
        nodes = (nodes - 1 if parents is None else parents.gather(1, nodes)).clamp(min=0)


def apply_masks(logits: Tensor, masks: Tensor) -> Tensor:
    """``masks`` is int32 ``[B, N, words]``, with a bit for each id that is allowed."""
    ids = torch.arange(logits.shape[2], device=logits.device)
    bits = masks[:, :, ids // MASK_BITS] >> (ids % MASK_BITS).int()
    return logits.masked_fill(bits & 1 == 0, -torch.inf)
