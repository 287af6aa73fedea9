"""Chooses a top-k's launch from shapes and the device. benchmarks/topk.py times the choices."""

import functools
import math
import os
import sys
from typing import NamedTuple

from mtp_ops.ops import _cuda
from mtp_ops.ops._cuda import Device
from mtp_ops.ops._plan import ceil_div

WIDTH_VARIABLE = "MTP_OPS_TOPK_NMIN"
ROWS_VARIABLE = "MTP_OPS_TOPK_BSMAX"
TRACE_VARIABLE = "MTP_OPS_TOPK_DEBUG"
_RANGES = {WIDTH_VARIABLE: (1024, 200000), ROWS_VARIABLE: (1, 65536), TRACE_VARIABLE: (0, 1)}

NEVER = 2**31 - 1  # a length that no row has
_CLUSTER_SIZES = (16, 8, 4, 2)
_DEVIATIONS, _SKEW = 4.25, 3  # as in Sample::safe_rank, in csrc/topk/guess.cuh
_SPACINGS = (128, 64, 32, 16)
_SHORTEST_SLICE = 4096
_LONGEST_UNSAMPLED = 8192  # slice
# Two blocks with this many candidates fit in a multiprocessor of Hopper's.
_SHARED_CAPACITY, _LONE_CAPACITY = 5120, 8192
_CANDIDATE_BYTES, _RING_BYTES_A_THREAD, _TALLY_BYTES = 8, 128, 8448
# Without clusters, pieces of a row are selected apart and merged, which takes several launches.
_SHORTEST_SPLIT, _MOST_PIECES, _MOST_PIECE_RESULTS = 1 << 18, 16, 1 << 16


class Plan(NamedTuple):
    """``TopkPlan`` in csrc/topk/topk.h."""

    threads: int
    pieces: int
    piece_columns: int
    blocks: int
    guesses: bool
    sampled_length: int
    spacing: int
    capacity: int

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


def for_rows(device: Device, rows: int, width: int, k: int) -> Plan:
    narrowest = _setting(WIDTH_VARIABLE, _RANGES[WIDTH_VARIABLE][0])
    row_limit = _setting(ROWS_VARIABLE, NEVER)
    plan = _shaped(device, rows, width, k, guesses=width >= narrowest and rows < row_limit)
    if _setting(TRACE_VARIABLE, 0):
        print(
            f"mtp-ops top-k: rows={rows} N={width} k={k} -> {plan.path}, "
            f"{plan.pieces * plan.blocks} x {plan.threads} threads a row",
            file=sys.stderr,
        )
    return plan


@functools.cache
def _resident_clusters(ordinal: int, blocks: int) -> int:
    return _cuda.extension.topk_resident_clusters(ordinal, blocks)


def _blocks(device: Device, rows: int, width: int) -> int:
    """The largest cluster with which all rows run at once."""
    if not device.hopper or width <= 2 * _SHORTEST_SLICE:
        return 1
    fitting = (
        size
        for size in _CLUSTER_SIZES
        if width >= size * _SHORTEST_SLICE and rows <= _resident_clusters(device.ordinal, size)
    )
    return next(fitting, 1)


def _pieces(device: Device, rows: int, width: int, k: int) -> int:
    if device.hopper or width < _SHORTEST_SPLIT:
        return 1
    most = min(_MOST_PIECES, device.multiprocessors // rows, _MOST_PIECE_RESULTS // (rows * k))
    return most if most > 2 else 1


def most_candidates(k: int, spacing: int) -> int:
    """That a sample's threshold lets through, in all but about one row in 100,000."""
    expected = k + _DEVIATIONS * math.sqrt(k * spacing) + _SKEW * spacing
    return math.ceil(expected + _DEVIATIONS * math.sqrt(expected * spacing))


def _threads(device: Device, blocks: int, columns: int) -> int:
    """Few blocks are quickest when large. Of many, several small ones hide each other's waits."""
    if blocks <= device.multiprocessors:
        return 1024 if columns > _SHORTEST_SLICE else 512
    return 512 if columns > _LONGEST_UNSAMPLED else 256


@functools.lru_cache(maxsize=1024)
def _shaped(device: Device, rows: int, width: int, k: int, guesses: bool) -> Plan:
    pieces, blocks = _pieces(device, rows, width, k), _blocks(device, rows, width)
    piece_columns = ceil_div(width, pieces)
    threads = _threads(device, rows * pieces * blocks, ceil_div(piece_columns, blocks))
    room = _LONE_CAPACITY if threads == 1024 else _SHARED_CAPACITY
    while threads * _RING_BYTES_A_THREAD + room * _CANDIDATE_BYTES + _TALLY_BYTES > (
        device.shared_bytes
    ):
        threads, room = threads // 2, _SHARED_CAPACITY

    spacing = next((each for each in _SPACINGS if most_candidates(k, each) <= room), 0)
    if guesses and spacing:
        capacity = min(most_candidates(k, spacing) * 5 // 4, room)  # ties take more
        sampled_length = max(_LONGEST_UNSAMPLED * blocks + 1, 3 * capacity)
        if sampled_length <= piece_columns:
            return Plan(
                threads, pieces, piece_columns, blocks, True, sampled_length, spacing, capacity
            )
    # The list then only stages the winners, two in a candidate's place.
    return Plan(
        threads, pieces, piece_columns, blocks, guesses, NEVER, 1, min(ceil_div(k, 2), room)
    )
