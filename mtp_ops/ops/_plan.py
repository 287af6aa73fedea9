"""Chooses, from shapes, between the weight stream and torch's matmul, and the stream's tiles.

benchmarks/paths.py times the paths against each other.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from mtp_ops.ops import _cuda
from mtp_ops.ops._cuda import Device

# These mirror csrc/weight_stream.
_VECTOR_BYTES = 16
_SLAB_BYTES = 128
_GROUP_ROWS = 64
_TALLEST_TILE = {16: 256, 32: 256, 64: 256, 128: 192}  # of the Hopper loop, by token tile
_PORTABLE_TOKEN_TILES = {2: (16, 64), 4: (16,)}  # by element size
_PORTABLE_STAGES = 4

# For the ring's barriers and alignment, and for a block of the norm to run beside it.
_SPARE_SHARED_BYTES = 5120
_PORTABLE_BLOCKS_PER_MULTIPROCESSOR = 4
_MIN_TILE_ROWS = 8
_MAX_PROJECTION_ROWS = 1 << 21  # a block for each tile, in a grid dimension of at most 65535
_MIN_SPLIT_DEPTH = 512
# Past this many tokens cuBLAS multiplies faster. That outweighs writing the logits, except in a
# shallow head, whose logits are large beside its weight.
_MAX_TOKENS = 64
_SHALLOW_DEPTH = 2048
# About what memory delivers in the gap between two kernels.
_PREFETCH_BYTES = 8 << 20
_EARLY_HEAD_STAGES = 1
_EARLY_PROJECTION_STAGES = 2  # its stages are smaller


class Plan(NamedTuple):
    """``StreamPlan`` in csrc/kernels.h."""

    hopper: bool
    token_tile: int
    tile_rows: int
    row_blocks: int
    splits: int = 1
    stages: int = _PORTABLE_STAGES
    slabs_per_stage: int = 1
    early_stages: int = 0


class Prefetch(NamedTuple):
    """``Prefetch`` in csrc/kernels.h."""

    address: int
    rows: int
    pitch_bytes: int
    row_bytes: int


NO_PREFETCH = Prefetch(0, 0, 0, 0)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def for_head(device: Device, tokens: int, weight: Tensor) -> Plan | None:
    """None means torch's matmul."""
    rows, depth = weight.shape
    if not _can_stream(weight):
        return None
    if _cuda.requested_path() == "portable":
        return _portable(device, tokens, rows, weight.element_size(), persistent=True)
    limit = max(_TALLEST_TILE) if depth <= _SHALLOW_DEPTH else _MAX_TOKENS
    return (
        _hopper_head(device, tokens, rows) if _fits_hopper(device, tokens, limit, weight) else None
    )


def for_projection(device: Device, tokens: int, weight: Tensor) -> Plan | None:
    """None means torch's matmul."""
    rows, depth = weight.shape
    if not _can_stream(weight) or rows > _MAX_PROJECTION_ROWS:
        return None
    if _cuda.requested_path() == "portable":
        return _portable(device, tokens, rows, weight.element_size(), persistent=False)
    fits = _fits_hopper(device, tokens, _MAX_TOKENS, weight)
    return _hopper_projection(device, tokens, rows, depth) if fits else None


def prefetch(plan: Plan, weight: Tensor) -> Prefetch:
    if not plan.hopper:
        return NO_PREFETCH
    row_bytes = weight.shape[1] * weight.element_size()
    rows = min(weight.shape[0], _PREFETCH_BYTES // row_bytes)
    pitch_bytes = weight.stride(0) * weight.element_size()
    return Prefetch(weight.data_ptr(), rows, pitch_bytes, row_bytes) if rows else NO_PREFETCH


def _can_stream(weight: Tensor) -> bool:
    """The main loops copy rows in aligned 16-byte vectors."""
    depth = weight.shape[1]
    row_stride, column_stride = weight.stride()
    vector = _VECTOR_BYTES // weight.element_size()
    return (
        _cuda.requested_path() != "matmul"
        and column_stride == 1
        and row_stride >= depth > 0
        and depth % vector == row_stride % vector == weight.data_ptr() % _VECTOR_BYTES == 0
    )


def _fits_hopper(device: Device, tokens: int, limit: int, weight: Tensor) -> bool:
    return device.hopper and weight.element_size() == 2 and tokens <= limit


def _even_tile_rows(rows: int, blocks: int, tallest: int) -> int:
    """The height that gives every block the same number of tiles, so that none idles at the end."""
    waves = ceil_div(rows, blocks * tallest)
    return max(ceil_div(rows, blocks * waves), _MIN_TILE_ROWS)


def _portable(
    device: Device, tokens: int, rows: int, element_bytes: int, *, persistent: bool
) -> Plan | None:
    token_tile = next((n for n in _PORTABLE_TOKEN_TILES[element_bytes] if tokens <= n), None)
    if token_tile is None:
        return None
    block_bytes = _PORTABLE_STAGES * (_GROUP_ROWS + token_tile) * _SLAB_BYTES
    resident = min(device.shared_bytes // block_bytes, _PORTABLE_BLOCKS_PER_MULTIPROCESSOR)
    blocks = device.multiprocessors * resident
    tile_rows = _even_tile_rows(rows, blocks, _GROUP_ROWS)
    tiles = ceil_div(rows, tile_rows)
    return Plan(False, token_tile, tile_rows, min(blocks, tiles) if persistent else tiles)


def _hopper_token_tile(tokens: int) -> int:
    return next(tile for tile in _TALLEST_TILE if tokens <= tile)


def _ring(device: Device, token_tile: int, tile_rows: int) -> tuple[int, int]:
    """Stages, and slabs in each. Memory serves longer runs of a row faster."""
    slab_rows = ceil_div(tile_rows, _GROUP_ROWS) * _GROUP_ROWS + token_tile
    slabs = (device.shared_bytes - _SPARE_SHARED_BYTES) // (slab_rows * _SLAB_BYTES)
    slabs_per_stage = 4 if slabs >= 3 * 4 else 2
    return slabs // slabs_per_stage, slabs_per_stage


@functools.lru_cache(maxsize=1024)
def _hopper_head(device: Device, tokens: int, rows: int) -> Plan:
    token_tile = _hopper_token_tile(tokens)
    tile_rows = _even_tile_rows(rows, device.multiprocessors, _TALLEST_TILE[token_tile])
    blocks = min(device.multiprocessors, ceil_div(rows, tile_rows))
    ring = _ring(device, token_tile, tile_rows)
    return Plan(True, token_tile, tile_rows, blocks, 1, *ring, _EARLY_HEAD_STAGES)


@functools.lru_cache(maxsize=1024)
def _hopper_projection(device: Device, tokens: int, rows: int, depth: int) -> Plan:
    """Splits the depth until full-height tiles fill the device, or the pieces get too short."""
    token_tile = _hopper_token_tile(tokens)
    for splits in (2, 4, 8):
        clusters = max(_cuda.extension.resident_clusters(device.ordinal, splits), 1)
        if rows >= clusters * _GROUP_ROWS or depth <= splits * _MIN_SPLIT_DEPTH:
            break
    tile_rows = max(_even_tile_rows(rows, clusters, _TALLEST_TILE[token_tile]), _GROUP_ROWS)
    ring = _ring(device, token_tile, tile_rows)
    tiles = ceil_div(rows, tile_rows)
    return Plan(True, token_tile, tile_rows, tiles, splits, *ring, _EARLY_PROJECTION_STAGES)
