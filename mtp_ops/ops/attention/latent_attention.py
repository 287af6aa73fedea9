"""Computes multi-head latent attention of a few new tokens over a paged cache."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import torch
from torch import Tensor

from mtp_ops.ops.attention.visibility import checked_tree, native_tree, visible_paged_entries
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Bits, Ids, Integer, SameDtype, Values
from mtp_ops.runtime.sizes import ceil_div, clamp

# These mirror csrc/attention/latent.
RANK, ROTATED_SIZE = 512, 64
_TILE_ROWS, _CHUNK_KEYS = 16, 32
# A block of the portable kernel has up to three tiles. Four mean Hopper's, whose chunks are double.
HOPPER_TILES, MAX_SPLITS = 4, 64
# A batch that fills the device still waits for its longest request. So that one is cut into parts
# of this many keys, as long as all blocks run in so many waves.
_LONG_SPLIT_KEYS, _MAX_WAVES = 2048, 8


def latent_attention(
    query: Tensor,
    rotated_query: Tensor,
    latents: Tensor,
    rotated_keys: Tensor,
    positions: Tensor,
    block_table: Tensor,
    *,
    scale: float,
    block_size: int = 16,
    tree_mask: Tensor | None = None,
    tree_starts: Tensor | None = None,
) -> Tensor:
    """Attends to ``latents`` ``[entries, 1, rank]``, which all heads share as keys and as values.

    ``query`` ``[B, T, heads, rank]`` has the keys' up projection absorbed. A score adds the product
    of ``rotated_query`` ``[B, T, heads, D]`` and ``rotated_keys`` ``[entries, 1, D]``. The result
    has the query's shape. The other arguments, and what a token sees, are as in
    :func:`cached_attention` with a block table.
    """
    return _LatentAttention.dispatch(
        query, rotated_query, latents, rotated_keys, positions, block_table, tree_mask, tree_starts,
        scale=scale, block_size=block_size,
    )  # fmt: skip


def has_kernel(dtype: torch.dtype, rank: int, rotated_size: int) -> bool:
    """Without one, a GPU gathers the visible entries and runs the reference."""
    return dtype.itemsize == 2 and (rank, rotated_size) == (RANK, ROTATED_SIZE)


def plan(device: bindings.Device, requests: int, rows: int, keys: int) -> tuple[int, int]:
    """Returns the tiles of ``rows`` queries that share a block, and the splits of ``keys``.

    Tiles share their reads of the cache only where there is work enough to fill the device anyway.
    """
    all_tiles, chunks = ceil_div(rows, _TILE_ROWS), ceil_div(keys, _CHUNK_KEYS)
    if requests * all_tiles * chunks <= 4 * device.multiprocessors:
        # ``keys`` is only a bound, and blocks without keys slow the others down.
        tiles, chunks = 1, ceil_div(2 * chunks, 3)
    elif device.hopper:
        tiles, chunks = HOPPER_TILES, ceil_div(chunks, 2)
    else:
        tiles = ceil_div(all_tiles, ceil_div(all_tiles, HOPPER_TILES - 1))
    blocks = requests * ceil_div(all_tiles, tiles)
    resident = device.multiprocessors * (2 if tiles == 1 else 1)
    filling = min(resident // blocks, chunks)
    shortening = min(_MAX_WAVES * resident // blocks, keys // _LONG_SPLIT_KEYS)
    return tiles, clamp(max(filling, shortening), 1, MAX_SPLITS)


def _parts(query: Tensor, keys: Tensor) -> Any:
    return bindings.extension.LatentParts(
        bindings.heads(query), query.stride(0), bindings.heads(keys)
    )


@registry.register("latent_attention")
class _LatentAttention(registry.Op):
    query: Annotated[Tensor, Values("B", "T", "heads", "rank")]
    rotated_query: Annotated[Tensor, SameDtype("B", "T", "heads", "D")]
    latents: Annotated[Tensor, SameDtype("entries", "KV heads", "rank")]
    rotated_keys: Annotated[Tensor, SameDtype("entries", "KV heads", "D")]
    positions: Annotated[Tensor, Ids("B", "T")]
    block_table: Annotated[Tensor, Ids("B", "W")]
    tree_mask: Annotated[Tensor | None, Bits("B", "T", "words")] = None
    tree_starts: Annotated[Tensor | None, Ids("B")] = None
    _: KW_ONLY
    scale: float
    block_size: Annotated[int, Integer(least=1, most=checks.MAX_SIZE, static=True)] = 16

    def check(self) -> None:
        (entries, _, rank), (requests, tokens, heads, _) = self.latents.shape, self.query.shape
        checks.shape("latents", self.latents, (entries, 1, rank), "since all heads share them")
        self.length = self.block_table.shape[1] * self.block_size
        checks.within_limit(query_rows=requests * tokens * heads, table_positions=self.length)
        self.tree = checked_tree(self.tree_mask, self.tree_starts)

    def fake(self) -> Tensor:
        return self.query.new_empty(self.query.shape)

    def _is_empty(self) -> bool:
        return not (self.query.numel() and self.length and len(self.latents))

    def reference(self) -> Tensor:
        if self._is_empty():
            return self.fake().zero_()
        index, visible = visible_paged_entries(
            self.block_table, self.block_size, self.positions, len(self.latents), self.tree
        )
        latents, visible = self.latents[index, 0], visible[:, :, None]
        with torch.autocast(self.query.device.type, enabled=False):
            query = torch.cat([self.query, self.rotated_query], -1).float()
            keys = torch.cat([latents, self.rotated_keys[index, 0]], -1).float()
            scores = torch.einsum("bthr,blr->bthl", query, keys) * self.scale
            weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(latents.dtype)
            mixed = torch.einsum("bthl,blr->bthr", weights, latents)
        return self.fake().copy_(mixed.where(visible.any(-1, keepdim=True), 0))

    def kernel(self) -> Tensor:
        latents, rotated_keys = self.latents, self.rotated_keys
        requests, tokens, heads, rank = self.query.shape
        if (
            self._is_empty()
            or not has_kernel(latents.dtype, rank, rotated_keys.shape[2])
            or self.block_size.bit_count() != 1
            or len(latents) > checks.MAX_SIZE
            or not all(map(bindings.has_vector_rows, (latents, rotated_keys)))
        ):
            return self.reference()
        query, rotated_query = map(bindings.with_vector_rows, (self.query, self.rotated_query))
        tiles, splits = plan(bindings.device_of(query), requests, tokens * heads, self.length)
        output, extension = self.fake(), bindings.extension
        partial_rows = requests * tokens * heads * splits if splits > 1 else 0
        scratch = query.new_empty(partial_rows, rank + 2, dtype=torch.float32)
        attention = extension.LatentAttention(
            _parts(query, latents), _parts(rotated_query, rotated_keys), len(latents), heads,
            bindings.ids(self.block_table), self.block_size, bindings.ids(self.positions),
            self.length, self.scale, output.data_ptr(),
        )  # fmt: skip
        launch = extension.portable_latent_attention
        if tiles == HOPPER_TILES:
            launch = extension.hopper_latent_attention
        with bindings.launching(query) as stream:
            native_plan = extension.LatentPlan(tiles, splits, scratch.data_ptr())
            launch(stream, bindings.dtype(query), attention, native_tree(self.tree), native_plan)
        return output
