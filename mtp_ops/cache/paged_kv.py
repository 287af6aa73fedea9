"""The KV cache of full and latent attention, with an entry for each token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mtp_ops.cache.paged import PagedCache
from mtp_ops.cache.sliding_kv import SlidingKVCache
from mtp_ops.layers.attention import AttentionState
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.layers.spans import Span


class KVSpec(NamedTuple):
    """The (heads, D) of a token's key and value, or of its latent and its rotated key."""

    keys: tuple[int, int]
    values: tuple[int, int]
    span: Span = Span()

    @property
    def kind(self) -> type[PagedCache]:
        return PagedKVCache if self.span.window is None else SlidingKVCache

    @property
    def flags_shape(self) -> tuple[int, ...]:
        return self.keys[0], max(self.keys[1], self.values[1])


class PagedKVCache(PagedCache):
    def __init__(
        self, specs: Sequence[KVSpec], step_tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__([(spec.keys, spec.values) for spec in specs], dtype, device)
        self._spans = [spec.span for spec in specs]

    def layer(self, index: int, metadata: AttentionMetadata) -> AttentionState:
        keys, values = self._buffers_of(index)
        return AttentionState(keys, values, metadata, self._spans[index])
