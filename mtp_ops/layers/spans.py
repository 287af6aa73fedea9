"""Narrows attention to a sliding window, or opens it to the whole of a block of drafts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata
from mtp_ops.layers.image_attention import InImages
from mtp_ops.ops.attention.visibility import TreeMask
from mtp_ops.ops.tree.tree_arguments import MASK_BITS, mask_words, pack_bits, shown_entries

_COLUMNS_PER_WORD = MASK_BITS // BLOCK_SIZE


class Seen(NamedTuple):
    """What attention reads in a step. The positions count from the table's first column."""

    positions: Tensor
    block_table: Tensor
    tree: TreeMask | None


class Span(NamedTuple):
    """Says which tokens of its text a token sees."""

    window: int | None = None  # It sees those under so many positions away.
    causal: bool = True  # Otherwise it also sees the later tokens of its step.
    in_images: InImages = "causal"

    def apply(self, metadata: AttentionMetadata, page_table: Tensor | None = None) -> Seen:
        """With a ``page_table``, the result's table has pages in place of blocks."""
        positions, table, tree = self._narrow(metadata)
        return Seen(positions, table if page_table is None else page_table[table], tree)

    def _narrow(self, metadata: AttentionMetadata) -> Seen:
        """A window becomes a tree mask, over only those columns of the table that it covers."""
        own, table, tree = metadata.positions, metadata.block_table, metadata.tree
        assert table is not None
        positions = own if self.causal else _last(own).where(own >= 0, -1)
        if self.window is None:
            return Seen(positions, table, tree)

        reach = self.window + (own.shape[1] if tree is None else tree.bits.shape[2] * MASK_BITS)
        first_column = (_last(own) - reach).clamp(min=0) // BLOCK_SIZE
        # A branch on the table's width, or a mask of one word, would be compiled apart.
        whole_table = table.shape[1] // _COLUMNS_PER_WORD + 2
        words: Any = torch.sym_min(mask_words(reach + BLOCK_SIZE), whole_table)
        columns = torch.arange(words * _COLUMNS_PER_WORD, device=own.device)
        length, shift = words * MASK_BITS, first_column * BLOCK_SIZE
        distances = (own - shift)[:, :, None] - torch.arange(length, device=own.device)
        if tree is not None:
            # A node's path skips the other nodes, so only the entries on it count.
            on_path = shown_entries(tree.bits, tree.firsts - shift[:, 0], length) & (distances >= 0)
            counts = on_path.cumsum(2)
            distances = (counts[:, :, -1:] - counts).where(on_path, self.window)
        return Seen(
            positions=(positions - shift).where(own >= 0, -1),
            block_table=table.gather(1, (first_column + columns).clamp(max=table.shape[1] - 1)),
            tree=TreeMask(pack_bits(distances.abs() < self.window), torch.zeros_like(shift[:, 0])),
        )


def _last(positions: Tensor) -> Tensor:
    return positions.amax(1, keepdim=True)
