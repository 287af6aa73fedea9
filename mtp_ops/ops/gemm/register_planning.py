"""Chooses how the register stream covers a product, by a model of each plan's time.

csrc/gemm/register_stream/fragments.cuh defines the terms. ``benchmarks/quantized_linear.py --plans``
times all plans beside the chosen one.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mtp_ops.runtime.bindings import Device
from mtp_ops.runtime.sizes import ceil_div

TILE_ROWS, STEP_COLUMNS = 16, 128
_ROW_BYTES = 2 * STEP_COLUMNS
_SPLITS = (1, 2, 3, 4, 6, 8)
EARLY_BYTES = 80 << 10
_MAX_TEAMS, _MIN_STAGES = 8, 2
# Every card since sm_80 has this much.
_PORTABLE_SHARED_BYTES = 99 << 10
# This leaves room for a block of the norm.
_SPARE_SHARED_BYTES = 5120


class Loop(NamedTuple):
    """Describes a kernel that is compiled, as its loop in csrc declares it."""

    token_tile: int
    max_warps: int
    max_stages: int
    warp_tiles: int = 1
    warp_multiple: int = 1  # of a team's warps


_PORTABLE_LOOPS = (Loop(8, 20, 4), Loop(16, 20, 4), Loop(32, 16, 4, 2), Loop(64, 12, 4, 2))
_HOPPER_LOOPS = (Loop(8, 24, 16), Loop(16, 24, 16), Loop(64, 16, 16, 1, 4), Loop(128, 12, 16, 1, 4))


class RegisterPlan(NamedTuple):
    """This mirrors the start of ``RegisterPlan`` in csrc/gemm/register_stream/register_stream.h."""

    token_tile: int
    team_warps: int
    teams: int
    splits: int
    team_steps: int
    stages: int


class Work(NamedTuple):
    """Describes a product. A step of one tile has ``step_bytes``."""

    tokens: int
    tiles: int
    steps: int
    step_bytes: int

    @classmethod
    def of(
        cls,
        tokens: int,
        heights: Sequence[int],
        width: int,
        step_bytes: int = TILE_ROWS * _ROW_BYTES,
    ) -> "Work":
        tiles = sum(ceil_div(height, TILE_ROWS) for height in heights)
        return cls(tokens, tiles, ceil_div(width, STEP_COLUMNS), step_bytes)


@functools.lru_cache(maxsize=4096)
def choose(device: Device, work: Work) -> RegisterPlan:
    return min(candidates(device, work), key=lambda plan: _microseconds(device, work, plan))


def candidates(device: Device, work: Work) -> Iterator[RegisterPlan]:
    """Yields the plans whose blocks fill the device about evenly, with all the stages that fit."""
    limit = device.shared_bytes - _SPARE_SHARED_BYTES if device.hopper else _PORTABLE_SHARED_BYTES
    for loop, splits in itertools.product(_loops_for(device, work.tokens), _SPLITS):
        if splits > max(work.steps // 2, 1):
            continue
        across = device.multiprocessors // (splits * ceil_div(work.tokens, loop.token_tile))
        groups = ceil_div(work.tiles, loop.warp_tiles * loop.warp_multiple * max(across, 1))
        widths = {
            min(ceil_div(groups, waves) * loop.warp_multiple, loop.max_warps) for waves in (1, 2, 3)
        }
        for warps in sorted(widths | {min(4, *widths)}):
            most_teams = min(loop.max_warps // warps, _MAX_TEAMS, ceil_div(work.steps, splits))
            for teams, team_steps in itertools.product(
                range(1, most_teams + 1), (1, 2, 4) if device.hopper else (1,)
            ):
                tiles, steps = warps * loop.warp_tiles, teams * team_steps
                if team_steps > 1 and (steps > 16 or 2 * steps * splits > work.steps):
                    continue
                stage_bytes = _stage_bytes(device, work, loop.token_tile, tiles, steps)
                rounds = ceil_div(work.steps, splits * steps)
                stages = min(
                    (limit - 2048 * device.hopper) // stage_bytes, loop.max_stages, rounds + 1
                )
                sums_bytes = 4 * teams * loop.token_tile * (tiles * TILE_ROWS + 4)
                if stages >= _MIN_STAGES and sums_bytes <= limit:
                    yield RegisterPlan(loop.token_tile, warps, teams, splits, team_steps, stages)


def early_stages(work: Work, plan: RegisterPlan) -> int:
    stage_bytes = plan.team_warps * plan.teams * plan.team_steps * work.step_bytes
    return min(plan.stages, round(EARLY_BYTES / stage_bytes))


def _loops_for(device: Device, tokens: int) -> Sequence[Loop]:
    """Returns the least token tile that holds all tokens, and for many tokens the one below it."""
    loops = _HOPPER_LOOPS if device.hopper else _PORTABLE_LOOPS
    last = next((i for i, loop in enumerate(loops) if tokens <= loop.token_tile), len(loops) - 1)
    return loops[last - (tokens > 16) : last + 1]


def _stage_bytes(device: Device, work: Work, token_tile: int, tiles: int, teams: int) -> int:
    of_team = token_tile * _ROW_BYTES + tiles * work.step_bytes
    return (
        ceil_div(teams * of_team, 1024) * 1024
        if device.hopper
        else teams * ceil_div(of_team, 128) * 128
    )


def _microseconds(device: Device, work: Work, plan: RegisterPlan) -> float:
    warp_tiles = 2 if plan.token_tile > 16 and not device.hopper else 1
    blocks = (
        ceil_div(work.tiles, plan.team_warps * warp_tiles)
        * plan.splits
        * ceil_div(work.tokens, plan.token_tile)
    )
    return ceil_div(blocks, device.multiprocessors) * ceil_div(
        work.steps, plan.splits * plan.teams
    ) * max(plan.teams * plan.team_warps, 12) * warp_tiles * (40 + plan.token_tile) + 2000 * (
        plan.splits > 1
    )
