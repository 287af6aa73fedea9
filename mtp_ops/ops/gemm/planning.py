"""Chooses, from shapes, between the weight stream and torch's matmul, and the stream's tiles.

benchmarks/paths.py times the paths against each other, and benchmarks/linear.py the plans.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime import bindings
from mtp_ops.runtime.bindings import VECTOR_BYTES, Device
from mtp_ops.runtime.sizes import ceil_div, round_up

# These mirror csrc/gemm/weight_stream.
_K_TILE_BYTES = 128
_GROUP_ROWS = 64
_TALLEST_TILE = {16: 256, 32: 256, 64: 256, 128: 192}  # by token tile
_TALLEST_PROJECTION_TILE = 256
_SWIZZLE_ROWS = 8
_MAX_CLUSTER = 8

# This leaves room for the pipeline's barriers and alignment, and for a block of the norm beside it.
_SPARE_SHARED_BYTES = 5120
_MIN_TILE_ROWS = 8
_PROJECTION_ROW_MULTIPLE = 8  # so that a tile's results are stored in aligned vectors
_MAX_PROJECTION_ROWS = 1 << 21  # a block for each tile, in a grid dimension of at most 65535
_MIN_SPLIT_K = 512
# Past this many tokens the tensor cores, not memory, set the pace, and cuBLAS multiplies faster.
MAX_TOKENS = 128
# Past this many, cuBLAS is faster than the portable loop on 16-bit weights.
_MAX_PORTABLE_TOKENS = 16
# Past this many, a plan is wide: its activations take as much of L2 and the pipeline as its weight.
MAX_NARROW_TOKENS = 64
_LOWEST_WIDE_TILE = 96  # below this, the activations cost more than another split's summing
# Memory delivers this much in the gap between two kernels. More holds up the norm's own loads.
_PREFETCH_BYTES = 8 << 20
# A screen's token tile has two planes for each token, and with 4 bits for each nibble.
SCREEN_PLANES = 2
RUN_ROWS = 16  # a screen's tiles are multiples of this
_TALLEST_SCREEN_TILE = {8: 192, 4: 256}
# A screen gains nothing past so many tokens. A large head's int4 copy is worth reading twice.
_LARGE_HEAD_BYTES, _SMALL_HEAD_TOKENS, _LARGE_HEAD_TOKENS = 768 << 20, 32, 64
_MAX_SCREENED_K = 1 << 16  # past this the integer sums could overflow
# So many stages load while the norm runs. More would hold up the norm's own loads.
_EARLY_STAGES = 1
_EARLY_PROJECTION_STAGES = 2  # A narrow projection's stages are smaller.


class Plan(NamedTuple):
    """This mirrors ``StreamPlan`` in csrc/kernels.h."""

    token_tile: int
    tile_rows: int
    row_blocks: int
    splits: int
    stages: int
    k_tiles_per_stage: int
    early_stages: int
    paired: bool = False


class Prefetch(NamedTuple):
    """This mirrors ``Prefetch`` in csrc/kernels.h."""

    address: int
    rows: int
    pitch_bytes: int
    row_bytes: int


def for_head(device: Device, tokens: int, weight: Tensor) -> Plan | None:
    """Returns None if torch's matmul should run instead."""
    if not can_stream(weight) or not _fits_hopper(device, tokens, weight):
        return None
    if tokens > MAX_NARROW_TOKENS:
        return _wide_head_plan(device, weight.shape[0])
    return _head_plan(device, tokens, weight.shape[0])


def max_screened_tokens(bits: int, on_gpu: bool, weight_bytes: int) -> int:
    """Returns the most tokens that gain from a screen."""
    if not on_gpu:
        return tokens_per_screen_pass(bits)
    return _SMALL_HEAD_TOKENS if weight_bytes < _LARGE_HEAD_BYTES else _LARGE_HEAD_TOKENS


def tokens_per_screen_pass(bits: int) -> int:
    return max(_TALLEST_TILE) // _plane_rows(1, bits)


def _plane_rows(tokens: int, bits: int) -> int:
    return tokens * SCREEN_PLANES * 8 // bits


def for_screen(device: Device, tokens: int, weight: Tensor, bits: int) -> Plan | None:
    """Plans the codes' GEMM for up to :func:`tokens_per_screen_pass`. None means no screen."""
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
    if not _can_project(weights) or not _fits_hopper(device, tokens, weight):
        return None
    if tokens > MAX_NARROW_TOKENS:
        return _wide_projection_plan(device, heights, weight.shape[1])
    return _projection_plan(device, tokens, heights, weight.shape[1])


def streams_portably(tokens: int, weights: Sequence[Tensor]) -> bool:
    """Says whether a GPU without Hopper's instructions streams these float weights."""
    return (
        _can_project(weights) and weights[0].element_size() == 2 and tokens <= _MAX_PORTABLE_TOKENS
    )


def _can_project(weights: Sequence[Tensor]) -> bool:
    heights = [weight.shape[0] for weight in weights]
    return (
        all(map(can_stream, weights)) and 0 not in heights and sum(heights) <= _MAX_PROJECTION_ROWS
    )


def wide_projection_plans(device: Device, heights: tuple[int, ...]) -> list[Plan]:
    """Returns a wide plan for each shape of cluster that the device runs, by rising splits."""
    plans = []
    for splits, pair in itertools.product((1, 2, 4, 8), (1, 2)):
        if clusters := _resident_clusters(device, splits * pair):
            tile_rows = _lowest_tile_rows(heights, clusters * pair)
            blocks = round_up(_tiles(heights, tile_rows), pair)
            plans.append(_wide_plan(device, tile_rows, blocks, splits, pair))
    return plans


def why_not_streamed(weight: Tensor) -> str | None:
    """Says why a weight does not get our GEMM. It reads no address, as the weight may be fake."""
    if not weight.is_cuda:
        return "its weight is not on a GPU"
    if weight.dtype not in (torch.bfloat16, torch.float16):
        return f"its weight is {weight.dtype}, not of 16 bits"
    if not _has_vector_strides(weight):
        return "its weight's rows are not contiguous multiples of 16 bytes"
    return None


def prefetch_rows(weight: Tensor) -> list[Prefetch]:
    """Describes the first rows of a weight."""
    row_bytes = weight.shape[1] * weight.element_size()
    rows = min(weight.shape[0], _PREFETCH_BYTES // row_bytes)
    pitch_bytes = weight.stride(0) * weight.element_size()
    return [Prefetch(weight.data_ptr(), rows, pitch_bytes, row_bytes)] if rows else []


def prefetch_columns(weights: Sequence[Tensor], size: int) -> list[Prefetch]:
    """Describes ``size`` bytes at the start of the weights' rows, where all blocks begin."""
    share = size // sum(map(len, weights)) // VECTOR_BYTES * VECTOR_BYTES
    row_bytes = min(share, weights[0].nbytes // len(weights[0]))
    return [
        Prefetch(
            weight.data_ptr(), len(weight), weight.stride(0) * weight.element_size(), row_bytes
        )
        for weight in weights
        if share
    ]


def can_stream(weight: Tensor) -> bool:
    """The main loop copies rows in aligned 16-byte vectors."""
    aligned = weight.data_ptr() % VECTOR_BYTES == 0
    return bindings.requested_path() != "matmul" and aligned and _has_vector_strides(weight)


def _has_vector_strides(weight: Tensor) -> bool:
    k = weight.shape[-1]
    row_stride, column_stride = weight.stride()[-2:]
    vector = VECTOR_BYTES // weight.element_size()
    return column_stride == 1 and row_stride >= k > 0 and k % vector == row_stride % vector == 0


def _fits_hopper(device: Device, tokens: int, weight: Tensor) -> bool:
    return device.hopper and weight.element_size() == 2 and tokens <= MAX_TOKENS


def _resident_clusters(device: Device, blocks: int) -> int:
    if blocks == 1:
        return device.multiprocessors
    if blocks > _MAX_CLUSTER:
        return 0
    clusters: int = bindings.extension.resident_clusters(device.ordinal, blocks)
    return clusters


def _even_tile_rows(rows: int, blocks: int, tallest: int, multiple: int = 1) -> int:
    """Returns a height that gives every block as many tiles, so that none idles at the end."""
    waves = ceil_div(rows, blocks * tallest)
    return max(ceil_div(rows, blocks * waves * multiple) * multiple, _MIN_TILE_ROWS)


def _token_tile(tokens: int) -> int:
    return next(tile for tile in _TALLEST_TILE if tokens <= tile)


def _pipeline(
    device: Device, token_tile: int, tile_rows: int, fewest_stages: int = 3
) -> tuple[int, int]:
    """Returns the stages and the K-tiles in each. Memory serves longer runs of a row faster."""
    k_tile_rows = round_up(tile_rows, _GROUP_ROWS) + token_tile
    k_tiles = (device.shared_bytes - _SPARE_SHARED_BYTES) // (k_tile_rows * _K_TILE_BYTES)
    k_tiles_per_stage = 4 if k_tiles >= fewest_stages * 4 else 2
    return k_tiles // k_tiles_per_stage, k_tiles_per_stage


def _wide_plan(device: Device, tile_rows: int, blocks: int, splits: int, pair: int) -> Plan:
    """Multiplying a stage takes nearly as long as loading it, so two others must be in flight."""
    k_tile_rows = round_up(tile_rows, _SWIZZLE_ROWS) + MAX_TOKENS
    k_tiles = (device.shared_bytes - _SPARE_SHARED_BYTES) // (k_tile_rows * _K_TILE_BYTES)
    k_tiles_per_stage = 2 if k_tiles >= 3 * 2 else 1
    return Plan(
        MAX_TOKENS,
        tile_rows,
        blocks,
        splits,
        k_tiles // k_tiles_per_stage,
        k_tiles_per_stage,
        _EARLY_STAGES,
        paired=pair == 2,
    )


@functools.lru_cache(maxsize=1024)
def _wide_head_plan(device: Device, rows: int) -> Plan:
    pair = 2 if _resident_clusters(device, 2) else 1
    clusters = _resident_clusters(device, pair)
    tile_rows = _even_tile_rows(rows, clusters * pair, _TALLEST_TILE[MAX_TOKENS])
    blocks = min(clusters, ceil_div(rows, pair * tile_rows)) * pair
    return _wide_plan(device, tile_rows, blocks, 1, pair)


@functools.lru_cache(maxsize=1024)
def _head_plan(device: Device, tokens: int, rows: int) -> Plan:
    token_tile = _token_tile(tokens)
    tile_rows = _even_tile_rows(rows, device.multiprocessors, _TALLEST_TILE[token_tile])
    blocks = min(device.multiprocessors, ceil_div(rows, tile_rows))
    pipeline = _pipeline(device, token_tile, tile_rows)
    return Plan(token_tile, tile_rows, blocks, 1, *pipeline, _EARLY_STAGES)


@functools.lru_cache(maxsize=1024)
def _screen_plan(device: Device, plane_rows: int, rows: int, bits: int) -> Plan:
    token_tile = _token_tile(plane_rows)
    tallest = min(_TALLEST_TILE[token_tile], _TALLEST_SCREEN_TILE[bits])
    tile_rows = _even_tile_rows(rows, device.multiprocessors, tallest, RUN_ROWS)
    # The loop may pair its blocks.
    pairs = min(device.multiprocessors // 2, ceil_div(rows, 2 * tile_rows))
    pipeline = _pipeline(device, token_tile, tile_rows)
    return Plan(token_tile, tile_rows, 2 * pairs, 1, *pipeline, _EARLY_STAGES)


@functools.lru_cache(maxsize=1024)
def _projection_plan(device: Device, tokens: int, heights: tuple[int, ...], k: int) -> Plan:
    """Splits K until full-height tiles fill the device, or the splits get too short."""
    token_tile = _token_tile(tokens)
    rows = sum(heights)
    # With few tokens, reading the activations again costs less than another split's summing.
    lowest_tile = _GROUP_ROWS * 3 // 4 if token_tile == min(_TALLEST_TILE) else _GROUP_ROWS
    splits, clusters = 1, device.multiprocessors
    for more in (2, 4, 8) if rows < 2 * clusters * _GROUP_ROWS else ():
        if not (resident := _resident_clusters(device, more)):
            break
        splits, clusters = more, resident
        if rows >= clusters * lowest_tile or k <= splits * _MIN_SPLIT_K:
            break
    tile_rows = _lowest_tile_rows(heights, clusters)
    # The fewest tokens multiply so quickly that two long stages keep memory busy.
    fewest_stages = 2 if token_tile == min(_TALLEST_TILE) else 3
    stages, k_tiles = _pipeline(device, token_tile, tile_rows, fewest_stages)
    early = min(_EARLY_PROJECTION_STAGES, stages - 1)
    return Plan(token_tile, tile_rows, _tiles(heights, tile_rows), splits, stages, k_tiles, early)


@functools.lru_cache(maxsize=1024)
def _wide_projection_plan(device: Device, heights: tuple[int, ...], k: int) -> Plan:
    """Splits K until the tiles are tall, and pairs the blocks unless that adds a group to each."""
    plans = wide_projection_plans(device, heights)
    splits = next(
        (
            plan.splits
            for plan in plans
            if plan.tile_rows >= _LOWEST_WIDE_TILE or k <= plan.splits * _MIN_SPLIT_K
        ),
        plans[-1].splits,
    )
    return min(
        (plan for plan in plans if plan.splits == splits),
        key=lambda plan: (_groups_in_turn(device, plan), not plan.paired),
    )


def _groups_in_turn(device: Device, plan: Plan) -> int:
    """Counts the groups of rows that the busiest multiprocessor multiplies."""
    pair = 2 if plan.paired else 1
    waves = ceil_div(plan.row_blocks, _resident_clusters(device, plan.splits * pair) * pair)
    return waves * ceil_div(plan.tile_rows, _GROUP_ROWS)


def _tiles(heights: tuple[int, ...], tile_rows: int) -> int:
    return sum(ceil_div(height, tile_rows) for height in heights)


def _lowest_tile_rows(heights: tuple[int, ...], tiles_per_wave: int) -> int:
    """Chooses a projection's lowest tiles that need no more waves than the tallest."""
    waves = ceil_div(_tiles(heights, _TALLEST_PROJECTION_TILE), tiles_per_wave)
    candidates = range(_GROUP_ROWS, _TALLEST_PROJECTION_TILE + 1, _PROJECTION_ROW_MULTIPLE)
    return next(n for n in candidates if _tiles(heights, n) <= waves * tiles_per_wave)
