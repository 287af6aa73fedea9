"""The cache of sparse attention: latents and rotated keys, and beside them the indexer's keys."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.cache.paged import PagedCache
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.layers.sparse_attention import SparseState


class SparseKVSpec(NamedTuple):
    latent_size: int
    rotated_size: int
    index_size: int | None  # A layer with no indexer attends to the picks of the layer before it.
    top_k: int | None

    @property
    def kind(self) -> type["SparseKVCache"]:
        return SparseKVCache

    @property
    def shapes(self) -> list[tuple[int, int]]:
        sizes = self.latent_size, self.rotated_size, self.index_size
        return [(1, size) for size in sizes if size is not None]

    @property
    def flags_shape(self) -> tuple[int, ...]:
        return max(self.shapes)


class SparseKVCache(PagedCache):
    """It also carries picks from layer to layer, so a pass must ask for its layers in order."""

    def __init__(
        self,
        specs: Sequence[SparseKVSpec],
        step_tokens: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        if specs[0].top_k is None:
            raise ValueError('the first layer needs an indexer: indexer_types[0] must be "full"')
        super().__init__([spec.shapes for spec in specs], dtype, device)
        self._top_ks = [spec.top_k for spec in specs]
        self._picks: Tensor | None = None

    def layer(self, index: int, metadata: AttentionMetadata) -> SparseState:
        latents, rotated, *index_keys = self._buffers_of(index)
        k, is_passed_on = self._top_ks[index], None in self._top_ks[index + 1 : index + 2]
        picks = self._picks if k is None else None
        if k is not None and is_passed_on:
            picks = latents.new_empty(metadata.positions.numel(), k, dtype=torch.int32)
        # Kept past the pass, it would hold on to a CUDA graph's memory.
        self._picks = picks if is_passed_on else None
        return SparseState(latents, rotated, next(iter(index_keys), None), metadata, picks)
