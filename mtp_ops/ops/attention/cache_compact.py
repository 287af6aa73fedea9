"""Keeps a tree's accepted path in the KV cache."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, Layout

_MAX_DIMENSIONS = 4


def cache_compact(
    cache: Tensor | Sequence[Tensor], slots: Tensor, past_lens: Tensor, accepted_nodes: Tensor
) -> None:
    """In place, moves entry ``past_lens[b] + accepted_nodes[b, j]`` to ``past_lens[b] + j``.

    ``cache`` is one tensor or a list, such as every layer's keys and values. Each is
    ``[slots, capacity]`` and up to two more dimensions, with any dtype and strides. ``slots`` and
    ``past_lens`` are ``[B]``, and ``accepted_nodes`` is :func:`tree_accept`'s. A slot or an entry
    outside the cache is skipped, and so is a node that is not above its j, such as -1. A tensor
    that is listed twice, as by layers that share their cache, is compacted once.

    For a paged cache, ``slots`` is a block table ``[B, W]`` and each cache is
    ``[blocks, block_size, ...]``. Entry e is then ``[slots[b, e // block_size], e % block_size]``.
    A move is skipped if either of its ends lies past the table or in a block outside the cache.
    """
    caches = cache if isinstance(cache, list | tuple) else [cache]
    _CacheCompact.dispatch(slots, past_lens, accepted_nodes, caches)


def _distinct(caches: Sequence[Tensor]) -> list[Tensor]:
    """Drops repeats, since a second round of moves would overwrite accepted entries."""
    firsts: dict[int, int] = {}  # by address
    for index, cache in enumerate(caches):
        first = firsts.setdefault(cache.data_ptr(), index) if cache.numel() else index
        if first != index and _view_of(caches[first]) != _view_of(cache):
            raise ValueError(
                f"cache[{first}] and cache[{index}] overlap; pass one tensor that covers both"
            )
    return [caches[index] for index in firsts.values()]


def _view_of(cache: Tensor) -> tuple[object, ...]:
    return cache.dtype, cache.shape, cache.stride()


def _layout(cache: Tensor) -> Any:
    """Describes the cache with rows in the widest unit that their alignment allows."""
    cache = cache[(..., *[None] * (_MAX_DIMENSIONS - cache.dim()))]
    size = cache.element_size()
    *outer, inner = (stride * size for stride in cache.stride())
    unit, row_bytes = size, cache.shape[3] * size
    if inner == size:
        unit = inner = math.gcd(bindings.VECTOR_BYTES, row_bytes, cache.data_ptr(), *outer)
    return bindings.extension.CacheLayout(*cache.shape[:3], row_bytes // unit, *outer, inner, unit)


@registry.register("cache_compact")
class _CacheCompact(registry.Op):
    slots: Tensor
    past_lens: Tensor
    accepted_nodes: Annotated[Tensor, Ids("B", "D")]
    cache: Annotated[Sequence[Tensor], Layout(written=True)]

    def check(self) -> None:
        slots, (requests, columns) = self.slots, self.accepted_nodes.shape
        most = tree_arguments.MAX_NODES + 1
        tree_arguments.check_size("columns of accepted_nodes", columns, 0, most)
        if slots.dim() not in (1, 2):
            raise ValueError(f"slots must have shape [B] or [B, W], got {list(slots.shape)}")
        checks.ids("slots", slots, (requests, *slots.shape[1:]), "to match accepted_nodes")
        checks.ids("past_lens", self.past_lens, (requests,), "to match accepted_nodes")
        for index, each in enumerate(self.cache):
            if not 2 <= each.dim() <= _MAX_DIMENSIONS:
                raise ValueError(
                    f"cache[{index}] must have shape [slots, capacity] and at most two more "
                    f"dimensions, got {list(each.shape)}; "
                    "pass stacked layers as a list, by unbind()"
                )
            checks.within_limit(requests=requests, values_in_an_entry=math.prod(each.shape[2:]))

    def fake(self) -> None:
        return None

    def reference(self) -> None:
        caches = _distinct(self.cache)
        if not self.accepted_nodes.numel() or not self.slots.numel():
            return
        places = torch.arange(self.accepted_nodes.shape[1], device=self.accepted_nodes.device)
        # A slot is a request's only block.
        table = self.slots.long().reshape(len(self.slots), -1)
        past, nodes = self.past_lens.long()[:, None], self.accepted_nodes.long()
        for cache in caches:
            if not cache.numel():
                continue
            size, block_size = cache.shape[:2]
            capacity = table.shape[1] * block_size
            moves = (past >= 0) & (past < capacity) & (nodes > places) & (nodes < capacity - past)
            ends = torch.stack([past + nodes, past + places]) * moves
            blocks = table.expand(2, -1, -1).gather(2, ends // block_size)
            moves = moves & ((blocks >= 0) & (blocks < size)).all(0)
            # To avoid a host sync, skipped moves repeat the first real one. If there is none, they
            # move an entry onto itself.
            index = (torch.cat([blocks, ends % block_size]) * moves).flatten(1)
            moves = moves.flatten()
            index = index.where(moves, index[:, moves.byte().argmax(0, keepdim=True)])
            source_block, target_block, source, target = index
            cache[target_block, target] = cache[source_block, source]

    def kernel(self) -> None:
        caches = _distinct(self.cache)
        if not caches or not self.accepted_nodes.numel() or not self.slots.numel():
            return
        addresses, layouts = [cache.data_ptr() for cache in caches], list(map(_layout, caches))
        moves = map(bindings.ids, (self.slots, self.past_lens, self.accepted_nodes))
        with bindings.launching(self.slots) as stream:
            bindings.extension.cache_compact(stream, addresses, layouts, *moves)
