"""Chooses, from shapes, between the weight stream and torch's matmul, and the stream's tiles.

benchmarks/paths.py times the paths against each other.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mtp_ops.runtime import bindings
from mtp_ops.runtime.bindings import Device
from mtp_ops.runtime.sizes import ceil_div

# These mirror csrc/gemm/weight_stream.
_VECTOR_BYTES = 16
_K_TILE_BYTES = 128
_GROUP_ROWS = 64
_TALLEST_TILE = {16: 256, 32: 256, 64: 256, 128: 192}  # by token tile

# This leaves room for the pipeline's barriers and alignment, and for a block of the norm beside it.
_SPARE_SHARED_BYTES = 5120
_MIN_TILE_ROWS = 8
_PROJECTION_ROW_MULTIPLE = 8  # so that a tile's results are stored in aligned vectors
_MAX_PROJECTION_ROWS = 1 << 21  # a block for each tile, in a grid dimension of at most 65535
_MIN_SPLIT_K = 512
# Past this many tokens cuBLAS multiplies faster. That outweighs writing the logits, except in a
# head with a small K, whose logits are large beside its weight.
MAX_TOKENS = 64
_SMALL_K = 2048
# This is about what memory delivers in the gap between two kernels.
_PREFETCH_BYTES = 8 << 20
# A screen's token tile has two planes for each token, and with 4 bits for each nibble.
SCREEN_PLANES = 2
RUN_ROWS = 16  # a screen's tiles are multiples of this
_TALLEST_SCREEN_TILE = {8: 192, 4: 256}
# A smaller head's screen gains nothing past this many tokens.
_LARGE_HEAD_BYTES, _SMALL_HEAD_TOKENS = 768 << 20, 32
_MAX_SCREENED_K = 1 << 16  # past this the integer sums could overflow
_EARLY_HEAD_STAGES = 1
_EARLY_PROJECTION_STAGES = 2  # its stages are smaller


class Plan(NamedTuple):
    """This mirrors ``StreamPlan`` in csrc/kernels.h."""

    token_tile: int
    tile_rows: int
    row_blocks: int
    splits: int
    stages: int
    k_tiles_per_stage: int
    early_stages: int


class Prefetch(NamedTuple):
    """This mirrors ``Prefetch`` in csrc/kernels.h."""

    address: int
    rows: int
    pitch_bytes: int
    row_bytes: int


NO_PREFETCH = Prefetch(0, 0, 0, 0)


def for_head(device: Device, tokens: int, weight: Tensor) -> Plan | None:
    """Returns None if torch's matmul should run instead."""
    rows, k = weight.shape
    if not can_stream(weight):
        return None
    limit = max(_TALLEST_TILE) if k <= _SMALL_K else MAX_TOKENS
    return _head_plan(device, tokens, rows) if _fits_hopper(device, tokens, limit, weight) else None


def max_screened_tokens(bits: int, on_gpu: bool, weight_bytes: int) -> int:
    """Returns the most tokens that fit a token tile and still gain from a screen."""
    fitting = max(_TALLEST_TILE) // _plane_rows(1, bits)
    small = on_gpu and weight_bytes < _LARGE_HEAD_BYTES
    return min(fitting, _SMALL_HEAD_TOKENS) if small else fitting


def _plane_rows(tokens: int, bits: int) -> int:
    return tokens * SCREEN_PLANES * 8 // bits


def for_screen(device: Device, tokens: int, weight: Tensor, bits: int) -> Plan | None:
    """Plans the codes' GEMM for up to :func:`max_screened_tokens`. None means no screen."""
    if for_head(device, tokens, weight) is None:
        return None
    return _screen_plan(device, _plane_rows(max(tokens, 8), bits), weight.shape[0], bits)


def why_not_screened(weight: Tensor) -> str | None:
    """Reads only the device, dtype, shape and strides, because the weight may be fake."""
    if not 0 < weight.shape[1] <= _MAX_SCREENED_K:
        return f"the head's width is not from 1 to {_MAX_SCREENED_K}"
    if not weight.is_cuda:
        return None if weight.is_cpu else f"there is no screen for {weight.device.type}"
    if reason := bindings.why_unusable(weight.device.index):
        return reason
    # Elsewhere cuBLAS computes the logits, in an order that a rescoring could not follow.
    if not bindings.device_of(weight).hopper:
        return "the GPU does not run the Hopper kernels"
    if weight.element_size() != 2:
        return f"on a GPU it takes bfloat16 or float16, not {weight.dtype}"
    if not _has_vector_strides(weight):
        return "the weight's rows are not contiguous multiples of 16 bytes"
    return None


def for_projection(device: Device, tokens: int, weights: Sequence[Tensor]) -> Plan | None:
    """The weights share their K. Returns None if torch's matmul should run instead."""
    heights = tuple(weight.shape[0] for weight in weights)
    weight = weights[0]
    if not all(map(can_stream, weights)) or 0 in heights or sum(heights) > _MAX_PROJECTION_ROWS:
        return None
    fits = _fits_hopper(device, tokens, MAX_TOKENS, weight)
    return _projection_plan(device, tokens, heights, weight.shape[1]) if fits else None


def streams_projections(weight: Tensor) -> bool:
    """Tells whether a weight gets our GEMM. It reads no address, since the weight may be fake."""
    return (
        weight.is_cuda
        and bindings.device_of(weight).hopper
        and weight.element_size() == 2
        and _has_vector_strides(weight)
    )


def prefetch(weight: Tensor) -> Prefetch:
    row_bytes = weight.shape[1] * weight.element_size()
    rows = min(weight.shape[0], _PREFETCH_BYTES // row_bytes)
    pitch_bytes = weight.stride(0) * weight.element_size()
    return Prefetch(weight.data_ptr(), rows, pitch_bytes, row_bytes) if rows else NO_PREFETCH


def can_stream(weight: Tensor) -> bool:
    """The main loop copies rows in aligned 16-byte vectors."""
    aligned = weight.data_ptr() % _VECTOR_BYTES == 0
    return bindings.requested_path() != "matmul" and aligned and _has_vector_strides(weight)


def _has_vector_strides(weight: Tensor) -> bool:
    k = weight.shape[1]
    row_stride, column_stride = weight.stride()
    vector = _VECTOR_BYTES // weight.element_size()
    return column_stride == 1 and row_stride >= k > 0 and k % vector == row_stride % vector == 0


def _fits_hopper(device: Device, tokens: int, limit: int, weight: Tensor) -> bool:
    return device.hopper and weight.element_size() == 2 and tokens <= limit


def _even_tile_rows(rows: int, blocks: int, tallest: int, multiple: int = 1) -> int:
    """Returns a height that gives every block as many tiles, so that none idles at the end."""
    waves = ceil_div(rows, blocks * tallest)
    return max(ceil_div(rows, blocks * waves * multiple) * multiple, _MIN_TILE_ROWS)


def _token_tile(tokens: int) -> int:
    return next(tile for tile in _TALLEST_TILE if tokens <= tile)


def _pipeline(device: Device, token_tile: int, tile_rows: int) -> tuple[int, int]:
    """Returns the stages and the K-tiles in each. Memory serves longer runs of a row faster."""
    k_tile_rows = ceil_div(tile_rows, _GROUP_ROWS) * _GROUP_ROWS + token_tile
    k_tiles = (device.shared_bytes - _SPARE_SHARED_BYTES) // (k_tile_rows * _K_TILE_BYTES)
    k_tiles_per_stage = 4 if k_tiles >= 3 * 4 else 2
    return k_tiles // k_tiles_per_stage, k_tiles_per_stage


@functools.lru_cache(maxsize=1024)
def _head_plan(device: Device, tokens: int, rows: int) -> Plan:
    token_tile = _token_tile(tokens)
    tile_rows = _even_tile_rows(rows, device.multiprocessors, _TALLEST_TILE[token_tile])
    blocks = min(device.multiprocessors, ceil_div(rows, tile_rows))
    pipeline = _pipeline(device, token_tile, tile_rows)
    return Plan(token_tile, tile_rows, blocks, 1, *pipeline, _EARLY_HEAD_STAGES)


@functools.lru_cache(maxsize=1024)
def _screen_plan(device: Device, plane_rows: int, rows: int, bits: int) -> Plan:
    token_tile = _token_tile(plane_rows)
    tallest = min(_TALLEST_TILE[token_tile], _TALLEST_SCREEN_TILE[bits])
    tile_rows = _even_tile_rows(rows, device.multiprocessors, tallest, RUN_ROWS)
    # The loop may pair its blocks.
    pairs = min(device.multiprocessors // 2, ceil_div(rows, 2 * tile_rows))
    pipeline = _pipeline(device, token_tile, tile_rows)
    return Plan(token_tile, tile_rows, 2 * pairs, 1, *pipeline, _EARLY_HEAD_STAGES)


@functools.lru_cache(maxsize=1024)
def _projection_plan(device: Device, tokens: int, heights: tuple[int, ...], k: int) -> Plan:
    """Splits K until full-height tiles fill the device, or the splits get too short."""
    token_tile = _token_tile(tokens)
    rows = sum(heights)
    # With few tokens, reading the activations again costs less than another split's summing.
    lowest_tile = _GROUP_ROWS * 3 // 4 if token_tile == min(_TALLEST_TILE) else _GROUP_ROWS
    splits, clusters = 1, device.multiprocessors
    for more in (2, 4, 8) if rows < 2 * clusters * _GROUP_ROWS else ():
        if not (resident := bindings.extension.resident_clusters(device.ordinal, more)):
            break
        splits, clusters = more, resident
        if rows >= clusters * lowest_tile or k <= splits * _MIN_SPLIT_K:
            break
    return _split_projection(device, token_tile, heights, splits, clusters)


def _split_projection(
    device: Device, token_tile: int, heights: tuple[int, ...], splits: int, clusters: int
) -> Plan:
    """Chooses the lowest tiles that need no more waves than the tallest."""

    def tiles(tile_rows: int) -> int:
        return sum(ceil_div(height, tile_rows) for height in heights)

    tallest = _TALLEST_TILE[token_tile]
    most_tiles = ceil_div(tiles(tallest), clusters) * clusters
    candidates = range(_GROUP_ROWS, tallest + 1, _PROJECTION_ROW_MULTIPLE)
    tile_rows = next(n for n in candidates if tiles(n) <= most_tiles)
    pipeline = _pipeline(device, token_tile, tile_rows)
    early = _EARLY_PROJECTION_STAGES
    return Plan(token_tile, tile_rows, tiles(tile_rows), splits, *pipeline, early)
