"""The KV cache of full and latent attention, with an entry for each token."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import CacheSize, StateCache, resize_rows
from mtp_ops.layers.attention import AttentionState
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata
from mtp_ops.layers.spans import Span
from mtp_ops.ops.attention.cache_compact import cache_compact


class KVSpec(NamedTuple):
    """The (heads, D) of a token's key and value, or of its latent and its rotated key."""

    keys: tuple[int, int]
    values: tuple[int, int]
    span: Span = Span()

    @property
    def kind(self) -> type["PagedKVCache"]:
        return PagedKVCache

    @property
    def flags_shape(self) -> tuple[int, ...]:
        return self.keys[0], max(self.keys[1], self.values[1])


class PagedKVCache(StateCache):
    """Has two buffers ``[blocks * BLOCK_SIZE, heads, D]`` for each layer."""

    def __init__(
        self, specs: Sequence[KVSpec], step_tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # Padding rows read the null block, so it must be finite.
        shapes = [shape for spec in specs for shape in (spec.keys, spec.values)]
        self._spans = [spec.span for spec in specs]
        self._buffers = [torch.zeros(BLOCK_SIZE, *s, dtype=dtype, device=device) for s in shapes]
        self.block_bytes = BLOCK_SIZE * sum(map(math.prod, shapes)) * dtype.itemsize

    def resize(self, size: CacheSize) -> None:
        resize_rows(self._buffers, (size.blocks + 1) * BLOCK_SIZE)

    def layer(self, index: int, metadata: AttentionMetadata) -> AttentionState:
        keys, values = self._buffers[2 * index : 2 * index + 2]
        return AttentionState(keys, values, metadata, self._spans[index])

    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        """A chain's accepted entries are in place, and the next step overwrites the rest."""
        if nodes is not None and metadata.block_table is not None:
            by_block = [buffer.unflatten(0, (-1, BLOCK_SIZE)) for buffer in self._buffers]
            cache_compact(by_block, metadata.block_table, metadata.positions[:, 0], nodes)
