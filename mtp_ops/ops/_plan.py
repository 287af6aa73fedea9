"""Chooses, from shapes, between the weight-streaming kernel and torch's matmul, and its tiles."""

import functools
from typing import NamedTuple

from torch import Tensor

from mtp_ops.ops import _cuda
from mtp_ops.ops._cuda import Device

# These mirror csrc/weight_stream.
_VECTOR_BYTES = 16
_SLAB_BYTES = 128
_GROUP_ROWS = 64
_RING_OVERHEAD_BYTES = 2048
_MAX_STAGES = 32
_PORTABLE_STAGES = 4
_HOPPER_TOKEN_TILES = (16, 32, 64, 128)
_PORTABLE_TOKEN_TILES = {2: (16, 64), 4: (16,)}  # by element size

_MIN_TILE_ROWS = 8


class Plan(NamedTuple):
    """``StreamPlan`` in csrc/kernels.h."""

    hopper: bool
    token_tile: int
    tile_rows: int
    row_blocks: int
    splits: int = 1
    stages: int = _PORTABLE_STAGES
    slabs_per_stage: int = 1
    knobs: int = 0


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def for_head(device: Device, tokens: int, weight: Tensor) -> Plan | None:
    """None means torch's matmul."""
    if not _can_stream(weight):
        return None
    return _head(device, tokens, weight.shape[0], weight.element_size())


def for_projection(device: Device, tokens: int, weight: Tensor) -> Plan | None:
    """None means torch's matmul."""
    if not _can_stream(weight):
        return None
    rows, depth = weight.shape
    return _projection(device, tokens, rows, depth, weight.element_size())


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


def _token_tile(device: Device, tokens: int, element_bytes: int) -> tuple[bool, int | None]:
    hopper = device.hopper and element_bytes == 2
    tiles = _HOPPER_TOKEN_TILES if hopper else _PORTABLE_TOKEN_TILES[element_bytes]
    return hopper, next((tile for tile in tiles if tokens <= tile), None)


def _even_tile_rows(rows: int, blocks: int, tallest: int) -> int:
    """The height that gives every block the same number of tiles, so that none idles at the end."""
    waves = ceil_div(rows, blocks * tallest)
    return max(ceil_div(rows, blocks * waves), _MIN_TILE_ROWS)


def _stages(device: Device, token_tile: int, tile_rows: int, slabs: int) -> int:
    slab_rows = ceil_div(tile_rows, _GROUP_ROWS) * _GROUP_ROWS + token_tile
    fitting = (device.shared_bytes - _RING_OVERHEAD_BYTES) // (slabs * slab_rows * _SLAB_BYTES)
    return min(fitting, _MAX_STAGES)


@functools.lru_cache(maxsize=1024)
def _head(device: Device, tokens: int, rows: int, element_bytes: int) -> Plan | None:
    hopper, token_tile = _token_tile(device, tokens, element_bytes)
    if token_tile is None:
        return None
    if not hopper:
        block_bytes = _PORTABLE_STAGES * (_GROUP_ROWS + token_tile) * _SLAB_BYTES
        blocks = device.multiprocessors * min(device.shared_bytes // block_bytes, 4)
        tile_rows = _even_tile_rows(rows, blocks, _GROUP_ROWS)
        return Plan(False, token_tile, tile_rows, min(blocks, ceil_div(rows, tile_rows)))
    tile_rows = _even_tile_rows(rows, device.multiprocessors, 192 if token_tile == 128 else 256)
    blocks = min(device.multiprocessors, ceil_div(rows, tile_rows))
    return Plan(True, token_tile, tile_rows, blocks, 1, _stages(device, token_tile, tile_rows, 1))


@functools.lru_cache(maxsize=1024)
def _projection(
    device: Device, tokens: int, rows: int, depth: int, element_bytes: int
) -> Plan | None:
    hopper, token_tile = _token_tile(device, tokens, element_bytes)
    if token_tile is None:
        return None
    if not hopper:
        tile_rows = _even_tile_rows(rows, device.multiprocessors * 2, _GROUP_ROWS)
        return Plan(False, token_tile, tile_rows, ceil_div(rows, tile_rows))
    splits = 2 if rows > 2048 else 8
    clusters = _cuda.extension.resident_clusters(device.ordinal, splits)
    tile_rows = _even_tile_rows(rows, clusters, 192)
    stages = _stages(device, token_tile, tile_rows, 1)
    return Plan(True, token_tile, tile_rows, ceil_div(rows, tile_rows), splits, stages)
