"""Says which entries of a cache each new token sees."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, checks


class TreeMask(NamedTuple):
    bits: Tensor  # int32 [B, T, words]
    firsts: Tensor  # [B]: the position that bit 0 stands for


def checked_tree(bits: Tensor | None, firsts: Tensor | None) -> TreeMask | None:
    """Takes an op's ``tree_mask`` and ``tree_starts``, and makes the mask's words adjacent."""
    if bits is None and firsts is None:
        return None
    if bits is None or firsts is None:
        raise ValueError("give both tree_mask and tree_starts, or neither")
    checks.shape("tree_mask", bits, (*bits.shape[:2], max(bits.shape[2], 1)), "to match query")
    return TreeMask(bits if bits.stride(2) == 1 else bits.contiguous(), firsts)


def native_tree(tree: TreeMask | None) -> Any:
    if tree is None:
        return bindings.extension.TreeMask(0, 0, 0, 0, bindings.ids(None))
    bits, firsts = tree
    return bindings.extension.TreeMask(
        bits.data_ptr(), *bits.stride()[:2], bits.shape[2], bindings.ids(firsts)
    )


def visible_entries(
    starts: Tensor, positions: Tensor, entries: int, max_length: int, tree: TreeMask | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each request's entries ``[B, L]``, padded with its last, and mask ``[B, T, L]``."""
    starts, positions = starts.long()[:, None], positions.long()
    valid = (starts >= 0) & (positions < max_length) & (positions < entries - starts)
    offsets, visible = _visible_positions(positions.where(valid, -1), max_length, tree)
    return (starts + offsets).clamp(0, entries - 1), visible


def visible_paged_entries(
    block_table: Tensor,
    block_size: int,
    positions: Tensor,
    entries: int,
    tree: TreeMask | None = None,
) -> tuple[Tensor, Tensor]:
    """Does for a paged cache what :func:`visible_entries` does. L is ``W * block_size``."""
    length = block_table.shape[1] * block_size
    positions = positions.long()
    offsets, visible = _visible_positions(positions.where(positions < length, -1), length, tree)
    # The first clamp keeps the product from overflowing.
    blocks = block_table.long().clamp(0, entries // block_size + 1).gather(1, offsets // block_size)
    return (blocks * block_size + offsets % block_size).clamp(max=entries - 1), visible


def _visible_positions(
    positions: Tensor, length: int, tree: TreeMask | None
) -> tuple[Tensor, Tensor]:
    """Returns each request's positions ``[B, L]``, padded with its last, and the mask."""
    offsets = torch.arange(length, device=positions.device)
    visible = offsets <= positions[:, :, None]
    if tree is not None:
        visible = visible & tree_arguments.shown_entries(tree.bits, tree.firsts, length)
    return torch.minimum(offsets, positions.amax(1, keepdim=True).clamp(min=0)), visible
