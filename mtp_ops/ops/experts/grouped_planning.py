"""Chooses the shape of the blocks in csrc/experts/grouped_stream.cuh.

With ``--plans``, benchmarks/fused_experts.py times the other choices.
"""

from typing import NamedTuple

from mtp_ops.ops.gemm.register_planning import PORTABLE_SHARED_BYTES, STEP_COLUMNS, TILE_ROWS
from mtp_ops.runtime.bindings import Device
from mtp_ops.runtime.sizes import ceil_div, clamp, round_up

# These mirror the kernel.
WARPS, STAGES = (4, 2, 1), (4, 3, 2)
MMA_TOKENS, MAX_TOKENS = 8, 64
_WARP_TILES, _GROUP_BYTES = 2, 1024
# The most popular expert has about so many times the mean of the tokens.
_SKEW, _MIN_TOKENS = 4, 16


class GroupedPlan(NamedTuple):
    token_tile: int
    warps: int
    stages: int


class GroupedWork(NamedTuple):
    """Describes the products of a launch. A step of one tile has ``step_bytes``."""

    tokens: int
    top_k: int
    experts: int
    rows: int  # of an expert, in all the launch's weights
    columns: int
    step_bytes: int


def choose(device: Device, work: GroupedWork) -> GroupedPlan:
    """Takes the widest blocks that fill the device, and the stages that fit."""
    pairs = work.tokens * work.top_k
    busiest = clamp(_SKEW * pairs // work.experts, _MIN_TOKENS, MAX_TOKENS)
    token_tile = round_up(min(work.tokens, busiest), MMA_TOKENS)
    all_warps = min(pairs, work.experts) * ceil_div(work.rows, _WARP_TILES * TILE_ROWS)
    plans = (
        GroupedPlan(token_tile, warps, stages)
        for warps in WARPS
        for stages in STAGES
        if warps == 1 or all_warps >= 2 * warps * device.multiprocessors
        if stages <= ceil_div(work.columns, STEP_COLUMNS) + 1
    )
    # On Hopper, two blocks share a multiprocessor.
    limit = device.shared_bytes // 2 - _GROUP_BYTES if device.hopper else PORTABLE_SHARED_BYTES
    return next(plan for plan in plans if shared_bytes(work, plan) <= limit)


def shared_bytes(work: GroupedWork, plan: GroupedPlan) -> int:
    weight_bytes = round_up(plan.warps * _WARP_TILES * work.step_bytes, 128)
    return _GROUP_BYTES + plan.stages * (plan.token_tile * 2 * STEP_COLUMNS + weight_bytes)
