"""Chooses a top-k's launch from shapes and the device. benchmarks/topk.py times the choices."""

import functools
import math
import os
import sys
from typing import NamedTuple

from mtp_ops.runtime import bindings
from mtp_ops.runtime.bindings import Device
from mtp_ops.runtime.sizes import ceil_div

WIDTH_VARIABLE = "MTP_OPS_TOPK_NMIN"
ROWS_VARIABLE = "MTP_OPS_TOPK_BSMAX"
TRACE_VARIABLE = "MTP_OPS_TOPK_DEBUG"
_RANGES = {WIDTH_VARIABLE: (1024, 200000), ROWS_VARIABLE: (1, 65536), TRACE_VARIABLE: (0, 1)}

NEVER = 2**31 - 1  # a length that no row has
_DEVIATIONS, _SKEW = 4.25, 3  # as in Sample::safe_rank, in csrc/topk/guess.cuh
_CANDIDATE_BYTES, _RING_BYTES_A_THREAD, _TALLY_BYTES = 8, 128, 8576  # as in csrc/topk
# Each size of cluster needs rows this wide. Below that, its barriers cost more than it saves.
_CLUSTER_WIDTHS = {16: 65536, 8: 8192, 4: 4096, 2: 8192}
_SHORTEST_SAMPLED = 16384  # A block's slice of a row is sampled only from this length on.
# A denser sample lets fewer candidates through, but reads more lines of the row twice.
_SPACINGS, _SAMPLED_BYTES = (128, 64, 32, 16), 4096
_MOST_CANDIDATES = 8192
_MOST_PREFETCHED_BYTES = 2 << 20  # They are wasted if the rows turn out to be short.
# With these, two blocks of 512 threads, or three of 256, fit in a multiprocessor of Hopper's.
_CANDIDATES_OF_TWO, _CANDIDATES_OF_THREE = 5120, 4096
_EIGHTH_BYTES = 18432  # With scores and winners this small, eight blocks fit in a multiprocessor.
# Without clusters, pieces of a row are selected apart and merged, which takes several launches.
_SHORTEST_SPLIT, _MOST_PIECES, _MOST_PIECE_RESULTS = 1 << 18, 16, 1 << 16


class Plan(NamedTuple):
    """Mirrors ``TopkPlan`` in csrc/topk/topk.h."""

    threads: int
    pieces: int
    piece_columns: int
    blocks: int
    guesses: bool
    sampled_length: int
    spacing: int
    capacity: int
    prefetches: bool = False

    @property
    def path(self) -> str:
        if not self.guesses:
            return "radix"
        return "sampled" if self.sampled_length <= self.piece_columns else "binned"


def _setting(name: str, default: int) -> int:
    text, (least, most) = os.environ.get(name, "").strip(), _RANGES[name]
    if not text:
        return default
    if not (text.isdecimal() and least <= int(text) <= most):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, got {text!r}")
    return int(text)


def for_rows(device: Device, rows: int, width: int, k: int, element_bytes: int) -> Plan:
    narrowest = _setting(WIDTH_VARIABLE, _RANGES[WIDTH_VARIABLE][0])
    row_limit = _setting(ROWS_VARIABLE, NEVER)
    plan = _shaped(
        device, rows, width, k, element_bytes, guesses=width >= narrowest and rows < row_limit
    )
    if _setting(TRACE_VARIABLE, 0):
        print(
            f"mtp-ops top-k: rows={rows} N={width} k={k} -> {plan.path}, "
            f"{plan.pieces * plan.blocks} x {plan.threads} threads a row",
            file=sys.stderr,
        )
    return plan


@functools.cache
def _resident_clusters(ordinal: int, blocks: int) -> int:
    return bindings.extension.topk_resident_clusters(ordinal, blocks)


def _blocks(device: Device, rows: int, width: int) -> int:
    """Returns the largest cluster with which all rows run at once."""
    fitting = (
        size
        for size, narrowest in _CLUSTER_WIDTHS.items()
        if device.hopper and width >= narrowest and rows <= _resident_clusters(device.ordinal, size)
    )
    return next(fitting, 1)


def _pieces(device: Device, rows: int, width: int, k: int) -> int:
    if device.hopper or width < _SHORTEST_SPLIT:
        return 1
    most = min(_MOST_PIECES, device.multiprocessors // rows, _MOST_PIECE_RESULTS // (rows * k))
    return most if most > 2 else 1


def most_candidates(k: int, spacing: int) -> int:
    """Bounds how many pass a sample's threshold, in all but about one row in 100,000."""
    expected = k + _DEVIATIONS * math.sqrt(k * spacing) + _SKEW * spacing
    return math.ceil(expected + _DEVIATIONS * math.sqrt(expected * spacing))


def _sampling(row_bytes: int, k: int, room: int) -> tuple[int, int] | None:
    """Returns the spacing and the capacity, unless k is too large for the room."""
    widest = max(row_bytes // _SAMPLED_BYTES, 2 * min(_SPACINGS))
    for spacing in _SPACINGS:
        if spacing <= widest and (most := most_candidates(k, spacing)) <= room:
            limit = _CANDIDATES_OF_TWO if most <= _CANDIDATES_OF_TWO else room
            return spacing, min(most * 9 // 8, limit, room)  # Ties take more room.
    return None


def _shortest_sampled(blocks: int, capacity: int) -> int:
    """A sample pays only if the slices are long, and most of the row is then left out."""
    return max(_SHORTEST_SAMPLED * blocks, 4 * capacity * min(blocks, 2))


def _threads_in_one_wave(columns: int, blocks: int) -> int:
    """Each warp repeats the work that is not on scores, so more are not always quicker."""
    if blocks == 1:
        return 1024 if columns >= 32768 else 512
    return 1024 if columns >= 131072 else 512 if columns > 4096 else 256


def _threads_in_many_waves(row_bytes: int, k: int, is_crowded: bool, capacity: int | None) -> int:
    """Several blocks in a multiprocessor hide each other's waits."""
    if capacity is None:
        is_small = row_bytes + 4 * k <= _EIGHTH_BYTES
        return 128 if is_crowded and is_small else 512 if row_bytes > 32768 else 256
    is_small = row_bytes <= 65536 and capacity <= _CANDIDATES_OF_THREE
    return 256 if is_small or capacity > _CANDIDATES_OF_TWO else 512


@functools.lru_cache(maxsize=1024)
def _shaped(
    device: Device, rows: int, width: int, k: int, element_bytes: int, guesses: bool
) -> Plan:
    pieces, blocks = _pieces(device, rows, width, k), _blocks(device, rows, width)
    columns = ceil_div(width, pieces)
    free_bytes = device.shared_bytes - _TALLY_BYTES
    room = min((free_bytes - 256 * _RING_BYTES_A_THREAD) // _CANDIDATE_BYTES, _MOST_CANDIDATES)
    sampling = _sampling(columns * element_bytes, k, room) if guesses else None
    sampled_length = _shortest_sampled(blocks, sampling[1]) if sampling else NEVER
    if sampling and sampled_length <= columns:
        spacing, capacity = sampling
    else:  # The list only stages the winners, two in a candidate's place.
        sampled_length, spacing, capacity = NEVER, 1, min(ceil_div(k, 2), _CANDIDATES_OF_THREE)

    waves = rows * pieces * blocks / device.multiprocessors
    if waves <= 1:
        threads = _threads_in_one_wave(ceil_div(columns, blocks), blocks)
    else:
        listed = None if sampled_length == NEVER else capacity
        threads = _threads_in_many_waves(columns * element_bytes, k, waves > 4, listed)
    while threads * _RING_BYTES_A_THREAD + capacity * _CANDIDATE_BYTES > free_bytes:
        threads //= 2
    is_few = pieces == 1 and rows * width * element_bytes <= _MOST_PREFETCHED_BYTES
    prefetches = is_few and sampled_length == NEVER
    return Plan(
        threads, pieces, columns, blocks, guesses, sampled_length, spacing, capacity, prefetches
    )
