"""What all kinds of state share that have an entry for each token of a step."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import CacheSize, StateCache, resize_rows
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata
from mtp_ops.ops.attention.cache_compact import cache_compact


class PagedCache(StateCache):
    """Has a buffer ``[blocks * BLOCK_SIZE, heads, D]`` for each (heads, D) of each layer."""

    def __init__(
        self, layers: Sequence[Sequence[tuple[int, int]]], dtype: torch.dtype, device: torch.device
    ) -> None:
        shapes = [shape for layer in layers for shape in layer]
        self._firsts = [0, *itertools.accumulate(map(len, layers))]
        # Padding rows read the null block, so it must be finite.
        self._buffers = [torch.zeros(BLOCK_SIZE, *s, dtype=dtype, device=device) for s in shapes]
        self.block_bytes = BLOCK_SIZE * sum(map(math.prod, shapes)) * dtype.itemsize

    def resize(self, size: CacheSize) -> None:
        resize_rows(self._buffers, (size.blocks + 1) * BLOCK_SIZE)

    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        """A chain's accepted entries are in place, and the next step overwrites the rest."""
        if nodes is not None and metadata.block_table is not None:
            compact(self._buffers, metadata.block_table, metadata.positions, nodes)

    def _buffers_of(self, layer: int) -> list[Tensor]:
        return self._buffers[self._firsts[layer] : self._firsts[layer + 1]]


def compact(buffers: list[Tensor], table: Tensor, positions: Tensor, nodes: Tensor) -> None:
    """Moves each tree's accepted ``nodes`` to the first of its ``positions`` and those after it."""
    by_block = [buffer.unflatten(0, (-1, BLOCK_SIZE)) for buffer in buffers]
    cache_compact(by_block, table, positions[:, 0], nodes)
