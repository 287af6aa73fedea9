"""The KV cache. To rewind a request is to shorten its length: later writes replace the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.decoding.placement import Grid, Pack
from mtp_ops.ops.attention.cache_compact import cache_compact

# (heads, size) of one token's key and of its value; with latent attention, of its two parts.
EntryShapes = tuple[tuple[int, int], tuple[int, int]]


class LayerCache(NamedTuple):
    """One layer's cache in one pass. Queries, keys and values are ``[B, T, heads, size]``."""

    keys: Tensor
    values: Tensor
    placement: Grid | Pack

    def store(self, keys: Tensor, values: Tensor) -> None:
        """NaN and infinity become 0, and clear their place in the placement's ``finite``.

        Earlier tokens give a later one no weight, but 0 * NaN would still reach them, and that
        token may be padding or a wrong draft. The flags are not reduced here, so that they cost no
        kernel of their own.
        """
        entries, finite = self.placement.entries(spare=len(self.keys) - 1), self.placement.finite
        for buffer, new in ((self.keys, keys), (self.values, values)):
            buffer[entries] = cleaned = new.nan_to_num(0, 0, 0)
            if finite is not None:
                finite[..., : new.shape[-1]].logical_and_(cleaned == new)

    def attend(self, query: Tensor, scale: float) -> Tensor:
        return self.placement.attend(query, self.keys, self.values, scale)

    def attend_latent(self, query: Tensor, up: Tensor, scale: float) -> Tensor:
        """For a cache of latents and rotated keys. ``up`` maps a latent to each head's plain key
        and value, and a query is its plain part and then its rotated part.
        """
        return self.placement.attend_latent(query, self.keys, self.values, up, scale)


class KVCache:
    """``capacity`` entries for each slot, then a spare one, to which masked tokens are written."""

    def __init__(
        self, shapes: Sequence[EntryShapes], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._layers = [
            [torch.zeros(1, *shape, dtype=dtype, device=device) for shape in pair]
            for pair in shapes
        ]
        self.entries = self.slots = self.capacity = 0
        self._zero = torch.zeros(1, dtype=torch.int64, device=device)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for pair in self._layers for buffer in pair)

    def layer(self, index: int, placement: Grid | Pack) -> LayerCache:
        keys, values = self._layers[index]
        return LayerCache(keys, values, placement)

    def keep_paths(self, roots: Tensor, nodes: Tensor) -> None:
        """Moves each tree's accepted nodes up behind its root's entry, unless that is -1."""
        # As one slot, since a graph outlasts the way in which the entries are divided.
        buffers = [buffer[None] for pair in self._layers for buffer in pair]
        cache_compact(buffers, self._zero.expand(len(roots)), roots, nodes)

    def divide(self, slots: int) -> None:
        """Shares the entries out anew. What they hold means nothing after this."""
        self.slots, self.capacity = slots, self.entries // slots

    def resize(self, slots: int, capacity: int) -> None:
        """Keeps the entries that fit. A buffer at a time, so that two caches never coexist."""
        old_shape = (self.slots, self.capacity)
        kept = (slice(min(slots, self.slots)), slice(min(capacity, self.capacity)))
        used = self.slots * self.capacity
        self.entries = self.slots = self.capacity = 0  # what is true if memory runs out on the way
        for pair in self._layers:
            for index, old in enumerate(pair):
                pair[index] = new = old.new_zeros(slots * capacity + 1, *old.shape[1:])
                if 0 not in (slots, *old_shape):
                    by_slot = new[:-1].unflatten(0, (slots, capacity))
                    by_slot[kept] = old[:used].unflatten(0, old_shape)[kept]
        self.entries, self.slots, self.capacity = slots * capacity, slots, capacity
