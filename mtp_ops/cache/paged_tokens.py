"""Keeps each request's token ids in its blocks, which share and free them with its keys."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import CacheSize, StateCache, resize_rows
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata


class TokenSpec(NamedTuple):
    @property
    def kind(self) -> type["PagedTokenCache"]:
        return PagedTokenCache

    @property
    def flags_shape(self) -> tuple[int, ...]:
        return (1,)


class PagedTokenCache(StateCache):
    """Has an int32 buffer ``[blocks * BLOCK_SIZE]`` for each spec."""

    def __init__(
        self, specs: Sequence[TokenSpec], step_tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._buffers = [torch.zeros(BLOCK_SIZE, dtype=torch.int32, device=device) for _ in specs]
        self.block_bytes = sum(buffer.nbytes for buffer in self._buffers)

    def resize(self, size: CacheSize) -> None:
        resize_rows(self._buffers, (size.blocks + 1) * BLOCK_SIZE)

    def layer(self, index: int, metadata: AttentionMetadata) -> Tensor:
        return self._buffers[index]

    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        """Only accepted tokens are ever written."""
