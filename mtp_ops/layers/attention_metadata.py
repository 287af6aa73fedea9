"""Where the tokens of a forward pass lie in the paged KV cache, and which entries they see."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.attention.visibility import TreeMask
from mtp_ops.runtime.sizes import ceil_div

BLOCK_SIZE = 16
# Block 0 belongs to no request. Masked tokens are written to it, and it pads the block tables.
NULL_BLOCK = 0


class AttentionMetadata(NamedTuple):
    """Describes a step's ``[B, T]`` tokens, or the ``[1, N]`` tokens of packed prompts.

    A prefill has no block table. The bounds of its prompts change at every replay of its graphs,
    so attention takes them from the current ``PackedPrompts``.
    """

    positions: Tensor  # Each token's place among its request's entries; -1 masks the token.
    entries: Tensor  # The cache entry to which each token is written.
    block_table: Tensor | None = None  # [B, W]
    slots: Tensor | None = None  # [B]: each request's place in per-request state; -1 pads.
    tree: TreeMask | None = None  # With it, positions number the nodes and are not their depths.
    finite: Tensor | None = None  # Flags that `store` clears.
    parents: Tensor | None = None  # [B, T], in a step that checks trees.

    def store(self, buffer: Tensor, new: Tensor) -> None:
        """Writes ``[B, T, heads, D]``. NaN and infinity are stored as 0, and clear their flags.

        Earlier tokens give a later one no weight, but 0 * NaN would still reach them, and that
        token may be padding or a wrong draft. The flags are not reduced here, so that they cost no
        kernel of their own.
        """
        buffer[self.entries] = cleaned = new.nan_to_num(0, 0, 0)
        if self.finite is not None:
            is_finite, heads = cleaned == new, self.finite.shape[2]
            if new.shape[2] < heads:
                # torch 2.11 cannot compile a write to only some heads' flags for the CPU.
                is_finite = is_finite.repeat(1, 1, ceil_div(heads, new.shape[2]), 1)[:, :, :heads]
            self.finite[..., : new.shape[-1]].logical_and_(is_finite)

    def entries_at(self, positions: Tensor) -> Tensor:
        """Looks ``[B, T]`` positions up in the block table. Those outside it get the null block."""
        table = self.block_table
        assert table is not None
        inside = (positions >= 0) & (positions < table.shape[1] * BLOCK_SIZE)
        positions = positions.where(inside, 0)
        blocks = torch.where(inside, table.gather(1, positions // BLOCK_SIZE), NULL_BLOCK)
        return blocks * BLOCK_SIZE + positions % BLOCK_SIZE


def in_pages(entries: Tensor, page_table: Tensor) -> Tensor:
    """Returns where a sliding layer keeps those entries."""
    return page_table[entries // BLOCK_SIZE] * BLOCK_SIZE + entries % BLOCK_SIZE
