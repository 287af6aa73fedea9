"""Computes a tree's depths and attention mask."""

from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids


def tree_mask(parents: Tensor) -> tuple[Tensor, Tensor]:
    """Returns depths ``[B, N]`` in ``parents``' dtype, and the packed int32 mask ``[B, N, words]``.

    Bit j % 32 of word j // 32 in row i is set if j is node i or one of its ancestors. Node 0 is the
    root. Any other is absent unless its parent is an earlier node that is present; it then has
    depth -1 and a row of zeros.
    """
    return _TreeMask.dispatch(parents)


def additive_tree_mask(
    packed_mask: Tensor,
    past_lens: Tensor | int = 0,
    length: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Returns ``[B, 1, N, length]`` for SDPA and transformers: 0, or ``dtype``'s lowest value.

    Each node sees the ``past_lens`` cached tokens (a number, or ``[B]``), which the tree follows.
    ``length`` defaults to the end of the tree, and is needed if ``past_lens`` is a tensor.
    """
    checks.tensors(packed_mask=packed_mask)
    checks.dtype_in("packed_mask", packed_mask, (torch.int32,))
    checks.dimensions("packed_mask", packed_mask, "B", "N", "words")
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point dtype, got {dtype!r}")
    if not isinstance(past_lens, Tensor):
        past = checks.integer("past_lens", past_lens)
        length = past + packed_mask.shape[1] if length is None else length
        past_lens = packed_mask.new_full(packed_mask.shape[:1], past, dtype=torch.int64)
    checks.ids("past_lens", past_lens, packed_mask.shape[:1], "to match packed_mask")
    checks.same_device("packed_mask", packed_mask, past_lens=past_lens)
    shown = tree_arguments.shown_entries(packed_mask, past_lens, checks.integer("length", length))
    return torch.zeros_like(shown, dtype=dtype).masked_fill(~shown, torch.finfo(dtype).min)[:, None]


@registry.register("tree_mask")
class _TreeMask(registry.Op):
    parents: Annotated[Tensor, Ids("B", "N")]

    def check(self) -> None:
        tree_arguments.check_tree_size(self.parents)

    def fake(self) -> tuple[Tensor, Tensor]:
        shape, new = self.parents.shape, self.parents.new_empty
        return new(shape), new(*shape, tree_arguments.mask_words(shape[1]), dtype=torch.int32)

    def reference(self) -> tuple[Tensor, Tensor]:
        links, (depths, mask) = tree_arguments.links_of(self.parents), self.fake()
        depths.copy_(tree_arguments.depths_of(links))
        mask.copy_(
            tree_arguments.pack_bits(
                torch.eye(links.shape[1], dtype=torch.bool, device=links.device)
            )
        )
        _, mask = tree_arguments.climb(links[:, :, None].expand_as(mask), mask, torch.bitwise_or)
        return depths, mask.where(depths[:, :, None] >= 0, 0).contiguous()

    def kernel(self) -> tuple[Tensor, Tensor]:
        depths, mask = self.fake()
        if len(self.parents):
            with bindings.launching(self.parents) as stream:
                bindings.extension.tree_mask(
                    stream, bindings.ids(self.parents), bindings.ids(depths), mask.data_ptr()
                )
        return depths, mask
