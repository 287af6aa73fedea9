"""Computes grouped-query attention of a few new tokens over a KV cache."""

from dataclasses import KW_ONLY
from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.attention.visibility import (
    TreeMask,
    checked_tree,
    native_tree,
    visible_entries,
    visible_paged_entries,
)
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.bindings import has_vector_rows
from mtp_ops.runtime.signature import Bits, Ids, Integer, SameDtype, Values
from mtp_ops.runtime.sizes import ceil_div, clamp

# These mirror csrc/attention/cached_attention.cu.
HEAD_SIZES = (64, 128, 256, 512)
_WARP_HEAD_SIZE = 128
_TILE_ROWS = 16
_CHUNK_KEYS = 16
_RESIDENT_BLOCKS = 2
# A block of the widest heads takes only one chunk at a time, so those get all that the merge takes.
_MAX_SPLITS = {64: 32, 128: 32, 256: 32, 512: 64}
# A block takes 64 keys at a time. But max_length is only a bound, and a block without keys would
# keep the next kernel off its multiprocessor.
_SPLIT_KEYS = 96
# A batch that fills the device still waits for its longest request. So that one is cut into parts
# of this many keys, as long as all blocks run in so many waves.
_LONG_SPLIT_KEYS, _MAX_WAVES = 4096, 16

_SHORTEST_GROUP = 128  # Below this length, another call costs the CPU more than the padding does.


def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor | None,
    positions: Tensor,
    *,
    max_length: int,
    scale: float | None = None,
    tree_mask: Tensor | None = None,
    tree_starts: Tensor | None = None,
    block_table: Tensor | None = None,
    block_size: int = 16,
) -> Tensor:
    """Attends from ``query`` ``[B, T, heads, D]`` to a cache ``[entries, KV heads, D]``.

    Request b's entries begin at ``starts[b]``, and its token t attends to those up to and including
    number ``positions[b, t]``. Entries past a request's last position may hold NaN. A token gives
    zeros if its position is -1, is not below ``max_length``, or lies outside the cache. The result
    has the query's shape, and ``scale`` defaults to ``D ** -0.5``.

    For a paged cache, give ``block_table`` ``[B, W]`` and None for ``starts``. Position p is then
    entry ``block_table[b, p // block_size] * block_size + p % block_size``, and gives zeros from
    ``W * block_size`` on. Cells past a request's last position may hold anything. A negative block
    counts as block 0, and an entry past the cache as its last one.

    ``tree_mask``, packed as ``[B, T, words]``, narrows that: from ``tree_starts`` ``[B]`` on, a
    token sees entry ``tree_starts[b] + j`` only if its bit j is set. Hidden entries must be finite.
    """
    return _CachedAttention.dispatch(
        query, keys, values, starts, positions, tree_mask, tree_starts, block_table,
        max_length=max_length, scale=scale, block_size=block_size,
    )  # fmt: skip


def has_kernel(dtype: torch.dtype, head_size: int) -> bool:
    """Without one, a GPU gathers the visible entries and runs the reference."""
    return dtype.itemsize == 2 and head_size in HEAD_SIZES


def _splits(device: bindings.Device, tiles: int, length: int, size: int) -> int:
    """Returns enough splits to fill the device, and to keep the longest request's parts short."""
    # Warps that share a head take the same keys, so a block takes fewer at a time.
    keys = length * ceil_div(size, _WARP_HEAD_SIZE)
    resident = device.multiprocessors * _RESIDENT_BLOCKS
    filling = min(resident // tiles, ceil_div(keys, _SPLIT_KEYS))
    shortening = min(_MAX_WAVES * resident // tiles, keys // _LONG_SPLIT_KEYS)
    return clamp(max(filling, shortening), 1, _MAX_SPLITS[size])


@registry.register("cached_attention")
class _CachedAttention(registry.Op):
    query: Annotated[Tensor, Values("B", "T", "heads", "D")]
    keys: Annotated[Tensor, SameDtype("entries", "KV heads", "D")]
    values: Annotated[Tensor, SameDtype("entries", "KV heads", "D")]
    starts: Annotated[Tensor | None, Ids("B")]
    positions: Annotated[Tensor, Ids("B", "T")]
    tree_mask: Annotated[Tensor | None, Bits("B", "T", "words")] = None
    tree_starts: Annotated[Tensor | None, Ids("B")] = None
    block_table: Annotated[Tensor | None, Ids("B", "W")] = None
    _: KW_ONLY
    max_length: Annotated[int, Integer(most=checks.MAX_SIZE)]
    scale: float | None = None
    block_size: Annotated[int, Integer(least=1, most=checks.MAX_SIZE, static=True)] = 16

    def check(self) -> None:
        (requests, tokens, heads, _), kv_heads = self.query.shape, self.keys.shape[1]
        if kv_heads == 0 or heads % kv_heads:
            raise ValueError(
                f"the {heads} heads of query must be a multiple of the {kv_heads} of keys"
            )
        checks.within_limit(query_rows=requests * tokens * heads)
        places = [each for each in (self.starts, self.block_table) if each is not None]
        if len(places) != 1:
            given = "both" if places else "neither"
            raise ValueError(f"give exactly one of starts and block_table, got {given}")
        self.places = places[0]
        self.tree = checked_tree(self.tree_mask, self.tree_starts)

    def fake(self) -> Tensor:
        return self.query.new_empty(self.query.shape)

    def _length_limit(self) -> int:
        """Returns the first position that gives zeros."""
        entries = self.keys.shape[0]
        if self.block_table is None or not entries:
            return min(self.max_length, entries)
        return min(self.max_length, self.places.shape[1] * self.block_size)

    def reference(self) -> Tensor:
        limit = self._length_limit()
        output = self.fake()
        if not self.query.numel() or not limit:
            return output.zero_()
        positions = self.positions.long()
        positions = positions.where(positions < limit, -1)
        if self.query.device.type != "cpu":
            return output.copy_(self._attend(slice(None), positions, limit))

        # The CPU reads the lengths for free, so short requests are not padded to the longest.
        groups: dict[int, list[int]] = {}
        for request, last in enumerate(positions.amax(1).tolist()):
            length = max(1 << max(last, 0).bit_length(), _SHORTEST_GROUP)
            groups.setdefault(min(length, limit), []).append(request)
        for length, requests in groups.items():
            rows = slice(None) if len(groups) == 1 else torch.tensor(requests, device="cpu")
            output[rows] = self._attend(rows, positions[rows], length)
        return output

    def _attend(self, rows: Tensor | slice, positions: Tensor, length: int) -> Tensor:
        """Attends for the requests ``rows``, whose ``positions`` must all be below ``length``."""
        entries, kv_heads, _ = self.keys.shape
        places, tree = self.places[rows], self.tree
        if tree is not None:
            tree = TreeMask(tree.bits[rows], tree.firsts[rows])
        if self.block_table is None:
            index, visible = visible_entries(places, positions, entries, length, tree)
        else:
            table = places[:, : ceil_div(length, self.block_size)]
            index, visible = visible_paged_entries(table, self.block_size, positions, entries, tree)
            index, visible = index[:, :length], visible[:, :, :length]
        # The heads that share K and V become more rows of one head, so that neither is copied out.
        folded = self.query[rows].unflatten(2, (kv_heads, -1)).transpose(1, 2)
        mask = visible[:, None, :, None].expand(-1, -1, -1, folded.shape[3], -1).flatten(2, 3)
        keys, values = (
            cache.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
            for cache in (self.keys, self.values)
        )
        with torch.autocast(self.query.device.type, enabled=False):
            attended = torch.nn.functional.scaled_dot_product_attention(
                folded.flatten(2, 3).contiguous(), keys, values, mask, scale=self.scale
            )
        attended = attended.where(mask.any(-1, keepdim=True), 0).view(folded.shape).transpose(1, 2)
        return attended.flatten(2, 3)

    def _fits_the_kernel(self) -> bool:
        query, block_size = self.query, self.block_size
        is_whole_chunks = block_size >= _CHUNK_KEYS and block_size.bit_count() == 1
        return (
            has_kernel(query.dtype, query.shape[3])
            and (self.block_table is None or is_whole_chunks)
            and len(self.keys) <= checks.MAX_SIZE
            and has_vector_rows(self.keys)
            and has_vector_rows(self.values)
        )

    def kernel(self) -> Tensor:
        query, keys, values = self.query, self.keys, self.values
        requests, tokens, heads, size = query.shape
        entries, kv_heads, _ = keys.shape
        limit = self._length_limit()
        if not (query.numel() and limit and self._fits_the_kernel()):
            return self.reference()
        query = bindings.with_vector_rows(query)

        tiles = requests * kv_heads * ceil_div(tokens * heads // kv_heads, _TILE_ROWS)
        splits = _splits(bindings.device_of(query), tiles, limit, size)
        output = self.fake()
        partial_rows = requests * tokens * heads * splits if splits > 1 else 0
        scratch = query.new_empty(partial_rows, size + 2, dtype=torch.float32)
        block_size = 0 if self.block_table is None else self.block_size
        attention = bindings.extension.Attention(
            bindings.heads(query), query.stride(0), bindings.heads(keys), bindings.heads(values),
            entries, heads, kv_heads, size, bindings.ids(self.places), block_size,
            bindings.ids(self.positions), limit, size**-0.5 if self.scale is None else self.scale,
            output.data_ptr(),
        )  # fmt: skip
        with bindings.launching(query) as stream:
            bindings.extension.cached_attention(
                stream,
                bindings.dtype(query),
                attention,
                native_tree(self.tree),
                splits,
                scratch.data_ptr(),
            )
        return output
