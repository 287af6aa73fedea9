"""The interface of a kind of layer state, and the cache of a whole model."""

import abc
import collections
import copy
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from mtp_ops.cache.window_pool import PageChanges
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.layers.spans import Span
from mtp_ops.runtime.compiling import CompileWrapper


class CacheSize(NamedTuple):
    blocks: int = 0  # without the null block
    slots: int = 0
    pages: Mapping[int, int] = MappingProxyType({})  # by window, without the null page


class StateCache(abc.ABC):
    """Holds the state of all layers of one kind: in blocks of tokens, or for each slot.

    The scheduler says whose a block, a page, a slot or a snapshot is. A prefix is shared by its
    blocks, and by a snapshot of what a slot held at its end.
    """

    block_bytes = slot_bytes = 0  # over all of its layers
    # By window, the part of `block_bytes` that a block takes only while it has a page.
    page_bytes: Mapping[int, int] = MappingProxyType({})

    @abc.abstractmethod
    def __init__(
        self, specs: Sequence[Any], step_tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """``step_tokens`` is the number of tokens that a step checks for each request."""

    @abc.abstractmethod
    def resize(self, size: CacheSize) -> None:
        """Keeps what the blocks and slots that remain hold."""

    @abc.abstractmethod
    def layer(self, index: int, metadata: AttentionMetadata) -> Any:
        """Returns what that layer reads and writes in a forward pass."""

    @abc.abstractmethod
    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        """Of a step's tokens, keeps each request's first ``counts``, or a tree's ``nodes``."""

    def shared(self, index: int, metadata: AttentionMetadata, span: Span) -> Any:
        """Returns that layer's keys and values for another to read, which may be a drafter's."""
        return self.layer(index, metadata)._replace(span=span)

    def for_pass(self, run: CompileWrapper) -> Self:
        """Returns the cache for one pass through the layers, which may then share their masks."""
        return self

    def assign_pages(self, changes: PageChanges) -> None:  # noqa: B027
        """Says where sliding layers keep those blocks from now on."""

    def restore(self, snapshots: Mapping[int, int]) -> None:  # noqa: B027
        """Gives each slot its snapshot's state. Snapshot 0 is the state before any token."""

    def save(self, snapshots: Mapping[int, int]) -> None:  # noqa: B027
        """Copies each slot's state to its snapshot."""


class StateSpec(Protocol):
    """What a layer declares of its state."""

    @property
    def kind(self) -> type[StateCache]: ...

    @property
    def flags_shape(self) -> tuple[int, ...]:
        """The shape of one token's part of the metadata's ``finite``."""


class SharedKVSpec(NamedTuple):
    """The layer keeps nothing, and attends to the keys and values of an earlier one."""

    layer: int
    span: Span = Span()

    @property
    def flags_shape(self) -> tuple[int, ...]:
        return (1,)


LayerSpec = StateSpec | SharedKVSpec


class ModelCache(StateCache):
    """Has a cache for each kind of state among some layers."""

    def __init__(
        self, specs: Sequence[LayerSpec], step_tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        by_kind: dict[type[StateCache], list[StateSpec]] = {}
        self._places: list[tuple[type[StateCache], int] | SharedKVSpec] = []
        for spec in specs:
            if isinstance(spec, SharedKVSpec):
                self._places.append(spec)
                continue
            alike = by_kind.setdefault(spec.kind, [])
            self._places.append((spec.kind, len(alike)))
            alike.append(spec)
        self._caches = {
            kind: kind(alike, step_tokens, dtype, device) for kind, alike in by_kind.items()
        }
        self.block_bytes = sum(cache.block_bytes for cache in self._caches.values())
        self.slot_bytes = sum(cache.slot_bytes for cache in self._caches.values())
        self.page_bytes = total_page_bytes(self._caches.values())

    def resize(self, size: CacheSize) -> None:
        for cache in self._caches.values():
            cache.resize(size)

    def layer(self, index: int, metadata: AttentionMetadata) -> Any:
        if isinstance(found := self._places[index], SharedKVSpec):
            return self.shared(found.layer, metadata, found.span)
        kind, place = found
        return self._caches[kind].layer(place, metadata)

    def shared(self, index: int, metadata: AttentionMetadata, span: Span) -> Any:
        found = self._places[index]
        assert not isinstance(found, SharedKVSpec)
        kind, place = found
        return self._caches[kind].shared(place, metadata, span)

    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        for cache in self._caches.values():
            cache.commit(metadata, counts, nodes)

    def for_pass(self, run: CompileWrapper) -> Self:
        if not self.page_bytes:
            return self
        twin = copy.copy(self)
        twin._caches = {kind: cache.for_pass(run) for kind, cache in self._caches.items()}
        return twin

    def assign_pages(self, changes: PageChanges) -> None:
        for cache in self._caches.values():
            cache.assign_pages(changes)

    def restore(self, snapshots: Mapping[int, int]) -> None:
        for cache in self._caches.values():
            cache.restore(snapshots)

    def save(self, snapshots: Mapping[int, int]) -> None:
        for cache in self._caches.values():
            cache.save(snapshots)


def total_page_bytes(caches: Iterable[StateCache]) -> dict[int, int]:
    total: collections.Counter[int] = collections.Counter()
    for cache in caches:
        total.update(cache.page_bytes)
    return dict(total)


def resize_rows(buffers: list[Tensor], rows: int, indices: Iterable[int] | None = None) -> None:
    """Replaces one buffer at a time, so that two whole caches never coexist."""
    for index in range(len(buffers)) if indices is None else indices:
        if len(old := buffers[index]) != rows:
            # A row is written before it is read, and a CPU maps no page until then.
            new = old.new_empty(rows, *old.shape[1:])
            new[: len(old)] = old[:rows]
            buffers[index] = new
