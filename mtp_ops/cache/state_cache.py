"""The interface of a kind of layer state, and the cache of a whole model."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from mtp_ops.layers.attention_metadata import AttentionMetadata


class StateCache(Protocol):
    """Holds the state of all layers of one kind, in blocks.

    The ``BlockPool`` says whose a block is, so it allocates, frees and shares for every kind.
    """

    block_bytes: int  # over all of its layers

    def __init__(self, specs: Sequence[Any], dtype: torch.dtype, device: torch.device) -> None: ...

    def resize(self, blocks: int) -> None:
        """Keeps what the blocks that remain hold."""

    def layer(self, index: int, metadata: AttentionMetadata) -> Any:
        """Returns what that layer reads and writes in a forward pass."""

    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        """Of a step's tokens, keeps each request's first ``counts``, or a tree's ``nodes``."""


class StateSpec(Protocol):
    """What a layer declares of its state."""

    @property
    def kind(self) -> type[StateCache]: ...

    @property
    def flags_shape(self) -> tuple[int, ...]:
        """The shape of one token's part of the metadata's ``finite``."""


class ModelCache:
    """Has a ``StateCache`` for each kind of state among some layers."""

    def __init__(
        self, specs: Sequence[StateSpec], dtype: torch.dtype, device: torch.device
    ) -> None:
        by_kind: dict[type[StateCache], list[StateSpec]] = {}
        self._places = []
        for spec in specs:
            alike = by_kind.setdefault(spec.kind, [])
            self._places.append((spec.kind, len(alike)))
            alike.append(spec)
        self._caches = {kind: kind(alike, dtype, device) for kind, alike in by_kind.items()}
        self.block_bytes = sum(cache.block_bytes for cache in self._caches.values())

    def resize(self, blocks: int) -> None:
        for cache in self._caches.values():
            cache.resize(blocks)

    def layer(self, index: int, metadata: AttentionMetadata) -> Any:
        kind, place = self._places[index]
        return self._caches[kind].layer(place, metadata)

    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        for cache in self._caches.values():
            cache.commit(metadata, counts, nodes)
