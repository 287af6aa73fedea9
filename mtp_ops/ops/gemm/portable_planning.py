"""Chooses how the portable weight stream covers a product, by a model of each plan's time.

``benchmarks/portable.py --plans`` times all plans beside the chosen one.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mtp_ops.runtime.bindings import Device
from mtp_ops.runtime.sizes import ceil_div

# These mirror csrc/gemm/portable.
TILE_ROWS, STEP_COLUMNS = 16, 128
ROW_PITCH_BYTES = 2 * STEP_COLUMNS + 16
_FLOAT_STEP_BYTES = TILE_ROWS * ROW_PITCH_BYTES
# By token tile and a warp's tiles.
_MAX_WARPS = {
    (8, 1): 24,
    (8, 2): 16,
    (16, 1): 24,
    (16, 2): 16,
    (32, 2): 16,
    (64, 2): 12,
    (128, 2): 8,
}
_MAX_TEAMS, _MIN_STAGES, _MAX_STAGES = 15, 2, 4

# Every card since sm_80 has this much.
_PORTABLE_SHARED_BYTES = 99 << 10
# This leaves room for a block of the norm.
_SPARE_SHARED_BYTES = 5120
_SPLITS = (1, 2, 3, 4, 6, 8)


class PortablePlan(NamedTuple):
    """This mirrors ``PortablePlan`` in csrc/gemm/portable/portable.h."""

    token_tile: int
    warp_tiles: int
    team_warps: int
    teams: int
    splits: int
    stages: int
    early_stages: int = 0


class Work(NamedTuple):
    """Describes a product. A step of one tile has ``step_bytes`` in shared memory."""

    tokens: int
    tiles: int
    steps: int
    step_bytes: int

    @classmethod
    def of(
        cls, tokens: int, heights: Sequence[int], width: int, step_bytes: int = _FLOAT_STEP_BYTES
    ) -> "Work":
        tiles = sum(ceil_div(height, TILE_ROWS) for height in heights)
        return cls(tokens, tiles, ceil_div(width, STEP_COLUMNS), step_bytes)


@functools.lru_cache(maxsize=4096)
def choose(device: Device, work: Work) -> PortablePlan:
    return min(candidates(device, work), key=lambda plan: _microseconds(device, work, plan))


def candidates(device: Device, work: Work) -> Iterator[PortablePlan]:
    """Yields the plans whose blocks fill the device about evenly, with all the stages that fit."""
    limit = _PORTABLE_SHARED_BYTES
    if device.hopper:
        limit = device.shared_bytes - _SPARE_SHARED_BYTES
    for ((token_tile, warp_tiles), max_warps), splits in itertools.product(
        _MAX_WARPS.items(), _SPLITS
    ):
        if token_tile >= 2 * max(work.tokens, 8) or 4 * token_tile < min(work.tokens, 256):
            continue
        if splits > 1 and splits > work.steps // 2:
            continue
        across = max(device.multiprocessors // (splits * ceil_div(work.tokens, token_tile)), 1)
        warps = ceil_div(work.tiles, warp_tiles * across)
        for team_warps in sorted(
            {min(ceil_div(warps, waves), max_warps) for waves in (1, 2, 3)} | {min(warps, 4)}
        ):
            for teams in range(
                1, min(max_warps // team_warps, _MAX_TEAMS, ceil_div(work.steps, splits)) + 1
            ):
                plan = PortablePlan(token_tile, warp_tiles, team_warps, teams, splits, _MAX_STAGES)
                while shared_bytes(work, plan) > limit and plan.stages > _MIN_STAGES:
                    plan = plan._replace(stages=plan.stages - 1)
                if shared_bytes(work, plan) <= limit:
                    yield plan


def shared_bytes(work: Work, plan: PortablePlan) -> int:
    tokens = min(work.tokens, 8) if plan.token_tile == 8 else plan.token_tile
    tiles = plan.team_warps * plan.warp_tiles
    pipeline = plan.stages * (tiles * work.step_bytes + tokens * ROW_PITCH_BYTES)
    return plan.teams * max(pipeline, 4 * tokens * (tiles * TILE_ROWS + 4))


def _microseconds(device: Device, work: Work, plan: PortablePlan) -> float:
    blocks = (
        ceil_div(work.tiles, plan.team_warps * plan.warp_tiles)
        * plan.splits
        * ceil_div(work.tokens, plan.token_tile)
    )
    return ceil_div(blocks, device.multiprocessors) * ceil_div(
        work.steps, plan.splits * plan.teams
    ) * max(plan.teams * plan.team_warps, 12) * plan.warp_tiles * (40 + plan.token_tile) + 2000 * (
        plan.splits > 1
    )
