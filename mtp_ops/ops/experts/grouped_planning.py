"""Chooses the shape of the blocks in csrc/experts/grouped_stream.cuh.

With ``--plans``, benchmarks/fused_experts.py times the other choices.
"""

from typing import NamedTuple

from mtp_ops.ops.gemm.register_planning import STEP_COLUMNS, TILE_ROWS
from mtp_ops.runtime.bindings import Device
from mtp_ops.runtime.sizes import ceil_div, round_up

# These mirror the kernel.
WARPS, STAGES = (1, 2, 4), (2, 3, 4)
MAX_TOKENS = 64
_MMA_TOKENS, _WARP_TILES = 8, 2
PLAIN_STEP_BYTES = TILE_ROWS * STEP_COLUMNS * 2


class GroupedPlan(NamedTuple):
    warps: int
    pipeline_bytes: int
    busiest_first: bool


class GroupedWork(NamedTuple):
    """Describes the products of a launch. A step of one tile has ``step_bytes``."""

    tokens: int
    top_k: int
    experts: int
    rows: int  # of an expert, in all the launch's weights
    columns: int
    step_bytes: int


def choose(device: Device, work: GroupedWork) -> GroupedPlan:
    """Many resident blocks serve better than deep pipelines, above all for packed weights."""
    if work.tokens > 2 * _MMA_TOKENS:
        plan = plan_of(work, warps=4, stages=2)
        # With a little more room, an expert with up to 16 tokens has three stages.
        deeper = plan_of(work._replace(tokens=2 * _MMA_TOKENS), warps=4, stages=3)
        is_worth_it = device.hopper and 3 * plan.pipeline_bytes > device.shared_bytes
        return max(plan, deeper._replace(busiest_first=True)) if is_worth_it else plan
    chosen = min(work.tokens * work.top_k, work.experts)
    all_warps = chosen * ceil_div(work.rows, _WARP_TILES * TILE_ROWS)
    warps = 2 if all_warps >= 4 * device.multiprocessors else 1
    is_short = work.columns <= 2 * STEP_COLUMNS
    return plan_of(work, warps, stages=2 if is_short or work.step_bytes < PLAIN_STEP_BYTES else 3)


def plan_of(work: GroupedWork, warps: int, stages: int) -> GroupedPlan:
    """Has so many stages for an expert that all tokens chose, and perhaps more for the others."""
    weight_bytes = round_up(warps * _WARP_TILES * work.step_bytes, 128)
    token_bytes = min(round_up(work.tokens, _MMA_TOKENS), MAX_TOKENS) * STEP_COLUMNS * 2
    return GroupedPlan(warps, stages * (weight_bytes + token_bytes), work.tokens > 2 * _MMA_TOKENS)
