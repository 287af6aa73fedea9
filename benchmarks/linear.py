"""A decoder layer's four launches, as the decoder makes them, and the head, in bf16."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import timing
import torch
from torch import Tensor

import mtp_ops
from mtp_ops.ops.gemm import planning
from mtp_ops.ops.gemm.planning import Plan
from mtp_ops.runtime import bindings

# It takes all of a launch's weights as one tensor, which the floor reads at once.
Op = Callable[[Tensor], list[Tensor]]

_MIN_CALLS = 3


class Model(NamedTuple):
    hidden: int
    key_value: int
    intermediate: int
    vocabulary: int


MODELS = {"mimo-7b": Model(4096, 1024, 11008, 151680), "1.5b": Model(1536, 256, 8960, 151936)}


def shapes(model: Model) -> dict[str, tuple[tuple[int, ...], int]]:
    """Returns the heights of each launch's weights, and their width."""
    hidden, key_value, intermediate, vocabulary = model
    return {
        "qkv": ((hidden, key_value, key_value), hidden),
        "o": ((hidden,), hidden),
        "gate_up": ((intermediate, intermediate), hidden),
        "down": ((hidden,), intermediate),
        "head": ((vocabulary,), hidden),
    }


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def make_op(launch: str, heights: tuple[int, ...], width: int, tokens: int) -> Op:
    rows, scale = normal(tokens, width), normal(width)

    def head(weight: Tensor) -> list[Tensor]:
        values = mtp_ops.lm_head_outputs(rows, weight, norm_weight=scale, values=True).values
        assert values is not None
        return [values]  # unlike tokens, these agree between paths at a near tie

    if launch == "head":
        return head
    arguments = fused_arguments(launch, heights, width, tokens)
    return lambda weights: torch.ops.mtp.linear(rows, weights.split(heights), **arguments)


def fused_arguments(
    launch: str, heights: tuple[int, ...], width: int, tokens: int
) -> dict[str, object]:
    """Returns what the backend passes to a projection, beside its input and weights."""
    scale, residual = normal(width), normal(tokens, heights[0])
    fused: dict[str, dict[str, object]] = {
        "qkv": {"norm_weight": scale, "biases": [normal(height) for height in heights]},
        "o": {"residual": residual},
        "gate_up": {"norm_weight": scale},
        "down": {"gate": normal(tokens, width), "residual": residual},
    }
    return {"biases": [], "settled": True, **fused[launch]}


def by_matmul(op: Op, weights: Tensor) -> list[Tensor]:
    with mock.patch.dict(os.environ, {bindings.PATH_VARIABLE: "matmul"}):
        return op(weights)


def by_plan(op: Op, plan: Plan, weights: Tensor) -> list[Tensor]:
    with mock.patch.multiple(planning, for_projection=lambda *_: plan, for_head=lambda *_: plan):
        return op(weights)


def other_plans(chosen: Plan, clusters: list[Plan]) -> Iterator[Plan]:
    """Varies the cluster, and then the chosen plan's pipeline."""
    yield from (plan for plan in clusters if chosen.splits <= 2 * plan.splits <= 4 * chosen.splits)
    k_tiles = chosen.stages * chosen.k_tiles_per_stage
    for each in (1, 2):
        yield chosen._replace(stages=k_tiles // each, k_tiles_per_stage=each)
    yield chosen._replace(early_stages=3 - chosen.early_stages)


def describe(plan: Plan) -> str:
    return (
        f"{plan.row_blocks}x{plan.tile_rows} rows{' paired' * plan.paired}, {plan.splits} splits, "
        f"{plan.stages}x{plan.k_tiles_per_stage} K-tiles, "
        f"{plan.early_stages} early"
    )


def plans_of(launch: str, heights: tuple[int, ...], weights: Tensor, tokens: int) -> list[Plan]:
    """Returns the chosen plan, and then its rivals if it is wide."""
    device = bindings.device_of(weights)
    if launch == "head":
        chosen = planning.for_head(device, tokens, weights)
    else:
        chosen = planning.for_projection(device, tokens, weights.split(heights))
    if chosen is None:
        raise SystemExit(f"The weight stream does not run here with {tokens} tokens.")
    if tokens <= planning.MAX_NARROW_TOKENS:
        return [chosen]
    if launch == "head":
        clusters = [chosen._replace(paired=False)]
    else:
        clusters = planning.wide_projection_plans(device, heights)
    return list(dict.fromkeys([chosen, *other_plans(chosen, clusters)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=timing.positive, default=[4, 64, 128])
    parser.add_argument("--plans", action="store_true", help="time other plans past 64 tokens")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    for model in arguments.models:
        for launch, (heights, width) in shapes(MODELS[model]).items():
            count = max(timing.copies_past_l2(2 * sum(heights) * width), _MIN_CALLS)
            copies = [normal(sum(heights), width).mul_(width**-0.5) for _ in range(count)]
            read = timing.fastest_read(copies)
            for tokens in arguments.tokens:
                op = make_op(launch, heights, width, tokens)
                plans = plans_of(launch, heights, copies[0], tokens)
                streams = {
                    describe(plan): functools.partial(by_plan, op, plan)
                    for plan in (plans if arguments.plans else plans[:1])
                }
                expected = by_matmul(op, copies[0])
                for stream in streams.values():
                    torch.testing.assert_close(stream(copies[0]), expected, rtol=0.02, atol=0.05)
                contenders: dict[str, Callable[..., object]] = {
                    "floor": read,
                    "matmul": functools.partial(by_matmul, op),
                    **streams,
                }
                calls = [(copy,) for copy in copies]
                times = timing.graph_microseconds(
                    {name: timing.bound(each, calls) for name, each in contenders.items()}, rounds=3
                )
                row = {"model": model, "launch": launch, "tokens": tokens}
                peers = {name: times[name] for name in ("floor", "matmul")}
                for name in streams:
                    results.add({**row, **peers, "stream": times[name], "plan": name})


if __name__ == "__main__":
    main()
