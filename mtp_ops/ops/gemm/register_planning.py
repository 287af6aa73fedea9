"""Chooses how the register stream covers a product, by a model of each plan's time.

csrc/gemm/register_stream/fragments.cuh defines the terms. With ``--plans``,
benchmarks/quantized_linear.py times every plan, and the model's costs are fitted to those times.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mtp_ops.runtime.bindings import Device
from mtp_ops.runtime.sizes import ceil_div, round_up

TILE_ROWS, STEP_COLUMNS = 16, 128
_ROW_BYTES = 2 * STEP_COLUMNS
_SPLITS = (1, 2, 3, 4, 6, 8)
_MAX_TEAMS, _MAX_STAGE_STEPS, _MIN_STAGES = 8, 16, 2
_SCHEDULERS = 4  # of a multiprocessor
# Every card since sm_80 has this much.
_PORTABLE_SHARED_BYTES = 99 << 10
# This leaves room for the pipeline's barriers and alignment, and for a block of the norm beside it.
_SPARE_SHARED_BYTES = 7168


class Loop(NamedTuple):
    """Describes a kernel that is compiled, within the limits that its loop in csrc declares."""

    token_tile: int
    max_warps: int
    warp_tiles: int = 1
    warp_multiple: int = 1  # of a team's warps


_PORTABLE_LOOPS = (Loop(8, 20), Loop(16, 20), Loop(32, 16, 2), Loop(64, 12, 2))
# With a 24th warp, the registers would leave no room for a block of the norm.
_HOPPER_LOOPS = (Loop(8, 23), Loop(16, 23), Loop(64, 16, 1, 4), Loop(128, 12, 1, 4))


class _Costs(NamedTuple):
    """These are fitted to an H100, and only their ratios matter."""

    tile_step: float
    token_tile_step: float
    idle_warps: float  # A scheduler with few warps waits as if it had so many more.
    byte: float
    token_share: float  # Activations come from L2, so their bytes cost less.
    tile_copy: float
    latency: float
    block: float
    first_stage_share: float
    tile_sum: float
    split: float
    split_sum: float


_PORTABLE_COSTS = _Costs(
    tile_step=0.064, token_tile_step=0.0031, idle_warps=1.5, byte=5.3e-5, token_share=0.13,
    tile_copy=0.0052, latency=0.39, block=0, first_stage_share=0.05, tile_sum=1.3e-3, split=1.8,
    split_sum=7.5e-5,
)  # fmt: skip
_HOPPER_COSTS = _Costs(
    tile_step=0.28, token_tile_step=0.0032, idle_warps=0.13, byte=3.3e-5, token_share=0.5,
    tile_copy=0.079, latency=0.84, block=2.1, first_stage_share=0.28, tile_sum=2.7e-4, split=3.0,
    split_sum=7e-5,
)  # fmt: skip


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
    return min(candidates(device, work), key=functools.partial(_cost, device, work))


def candidates(device: Device, work: Work) -> Iterator[RegisterPlan]:
    """Yields the plans whose blocks fill the device about evenly, with all the stages that fit."""
    limit = device.shared_bytes - _SPARE_SHARED_BYTES if device.hopper else _PORTABLE_SHARED_BYTES
    most_stages, lengths = (16, (1, 2, 4)) if device.hopper else (4, (1,))
    for loop, splits in itertools.product(_loops_for(device, work.tokens), _SPLITS):
        if splits > max(work.steps // 2, 1):
            continue
        for warps in _team_warps(device, work, loop, splits):
            tiles = warps * loop.warp_tiles
            most_teams = min(loop.max_warps // warps, _MAX_TEAMS, ceil_div(work.steps, splits))
            for teams, team_steps in itertools.product(range(1, most_teams + 1), lengths):
                steps = teams * team_steps
                if team_steps > 1 and steps > min(_MAX_STAGE_STEPS, work.steps // (2 * splits)):
                    continue
                fitting = limit // _stage_bytes(device, work, loop.token_tile, tiles, steps)
                stages = min(fitting, most_stages, ceil_div(work.steps, splits * steps) + 1)
                sums_bytes = 4 * teams * loop.token_tile * (tiles * TILE_ROWS + 4)
                if stages >= _MIN_STAGES and sums_bytes <= limit:
                    yield RegisterPlan(loop.token_tile, warps, teams, splits, team_steps, stages)


def _loops_for(device: Device, tokens: int) -> Sequence[Loop]:
    """Returns the least token tile that holds all tokens, and for many tokens the one below it."""
    loops = _HOPPER_LOOPS if device.hopper else _PORTABLE_LOOPS
    last = next((i for i, loop in enumerate(loops) if tokens <= loop.token_tile), len(loops) - 1)
    return loops[last - (tokens > 16) : last + 1]


def _team_warps(device: Device, work: Work, loop: Loop, splits: int) -> list[int]:
    """Returns the sizes of team that cover the rows in one to three waves, and a small one."""
    across = device.multiprocessors // (splits * ceil_div(work.tokens, loop.token_tile))
    groups = ceil_div(work.tiles, loop.warp_tiles * loop.warp_multiple * max(across, 1))
    sizes = {min(ceil_div(groups, n) * loop.warp_multiple, loop.max_warps) for n in (1, 2, 3)}
    return sorted(sizes | {min(4, *sizes)})


def _stage_bytes(device: Device, work: Work, token_tile: int, tiles: int, steps: int) -> int:
    step_bytes = token_tile * _ROW_BYTES + tiles * work.step_bytes
    if device.hopper:
        return round_up(steps * step_bytes, 1024)
    return steps * round_up(step_bytes, 128)


def _cost(device: Device, work: Work, plan: RegisterPlan) -> float:
    costs = _HOPPER_COSTS if device.hopper else _PORTABLE_COSTS
    [loop] = (
        each for each in _loops_for(device, work.tokens) if each.token_tile == plan.token_tile
    )
    tiles, stage_steps = plan.team_warps * loop.warp_tiles, plan.teams * plan.team_steps
    steps, tokens = ceil_div(work.steps, plan.splits), min(plan.token_tile, work.tokens)
    # A warp that has a scheduler to itself is no faster than one of two.
    warps = max(ceil_div(plan.team_warps * plan.teams, _SCHEDULERS), 2) + costs.idle_warps
    tile_step = costs.tile_step + costs.token_tile_step * plan.token_tile

    # The slowest of these three sets a block's pace, and more so if another comes close.
    arithmetic = ceil_div(steps, plan.teams) * warps * loop.warp_tiles * tile_step
    loads = steps * (tiles * work.step_bytes + costs.token_share * tokens * _ROW_BYTES) * costs.byte
    waits = ceil_div(steps, stage_steps) * (
        tiles * costs.tile_copy + costs.latency / (plan.stages - 1)
    )
    block = costs.block + (arithmetic**3 + loads**3 + waits**3) ** (1 / 3)
    stage_bytes = _stage_bytes(device, work, plan.token_tile, tiles, stage_steps)
    block += costs.first_stage_share * stage_bytes * costs.byte
    block += costs.tile_sum * plan.teams * plan.token_tile * tiles

    blocks = ceil_div(work.tiles, tiles) * plan.splits * ceil_div(work.tokens, plan.token_tile)
    summing = costs.split + costs.split_sum * plan.splits * work.tokens * work.tiles
    return ceil_div(blocks, device.multiprocessors) * block + (summing if plan.splits > 1 else 0)
