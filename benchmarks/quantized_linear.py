"""A decoder layer's four launches on the register stream, with quantised and 16-bit weights.

Set MTP_OPS_PATH=portable to time it without Hopper's instructions, as bf16 weights need.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import timing
import torch
from linear import MODELS, by_matmul, fused_arguments, normal, shapes
from torch import Tensor

from mtp_ops import PackedWeight, QuantizedMatrix, quantize
from mtp_ops.ops.gemm import register_planning
from mtp_ops.ops.gemm.register_planning import TILE_ROWS, RegisterPlan, Work
from mtp_ops.ops.quantized.matrix import groups_of
from mtp_ops.runtime import bindings

FORMATS = ("fp8", "int4", "nvfp4", "bf16")
_MIN_CALLS = 3


def random_weight(name: str, rows: int, width: int) -> tuple[Tensor, str | None]:
    """Returns the weight or its records, and their scheme."""
    floats = normal(rows, width).mul_(width**-0.5)
    if name == "bf16":
        return floats, None
    if name == "nvfp4":
        matrix = QuantizedMatrix(
            "e2m1",
            torch.randint_like(floats, 16, dtype=torch.uint8),
            torch.rand(rows, width // 16, device="cuda").to(torch.float8_e4m3fn),
            groups_of(width, 16, floats.device),
            global_scale=torch.tensor(width**-0.5, device="cuda"),
        )
    else:
        matrix = quantize(floats, name)
    packed = PackedWeight.pack(matrix)
    return packed.records, packed.scheme


def make_op(
    launch: str, heights: tuple[int, ...], width: int, tokens: int, scheme: str | None
) -> Callable[[Tensor], list[Tensor]]:
    rows, arguments = normal(tokens, width), fused_arguments(launch, heights, width, tokens)
    if scheme is None:
        return lambda weights: torch.ops.mtp.linear(rows, weights.split(heights), **arguments)
    tiles = [height // TILE_ROWS for height in heights]
    arguments |= {"scheme": scheme, "out_features": heights}
    return lambda records: torch.ops.mtp.quantized_linear(rows, records.split(tiles), **arguments)


def by_plan(op: Callable[[Tensor], Any], plan: RegisterPlan, weights: Tensor) -> Any:
    with mock.patch.object(register_planning, "choose", lambda *_: plan):
        return op(weights)


def fastest_plan(
    op: Callable[[Tensor], Any], copies: list[Tensor], work: Work
) -> dict[str, str | float]:
    plans = register_planning.candidates(bindings.device_of(copies[0]), work)
    calls = [(copy,) for copy in copies]
    times = timing.graph_microseconds(
        {
            str(tuple(plan)): timing.bound(functools.partial(by_plan, op, plan), calls)
            for plan in plans
        },
        rounds=1,
    )
    best = min(times, key=times.__getitem__)
    return {"best": times[best], "best plan": best}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="mimo-7b")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:-1])
    parser.add_argument("--tokens", nargs="+", type=timing.positive, default=[4, 32, 128])
    parser.add_argument("--plans", action="store_true", help="also time every other plan")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    launches = {
        name: shape for name, shape in shapes(MODELS[arguments.model]).items() if name != "head"
    }
    for name, (launch, (heights, width)) in itertools.product(arguments.formats, launches.items()):
        weight, scheme = random_weight(name, sum(heights), width)
        count = max(timing.copies_past_l2(weight.nbytes), _MIN_CALLS)
        copies = [weight.clone() for _ in range(count)]
        read = timing.fastest_read(copies)
        for tokens in arguments.tokens:
            op = make_op(launch, heights, width, tokens, scheme)
            torch.testing.assert_close(op(weight), by_matmul(op, weight), rtol=0.02, atol=0.05)
            contenders: dict[str, Callable[..., object]] = {
                "floor": read,
                "matmul": functools.partial(by_matmul, op),
                "ours": op,
            }
            row: dict[str, Any] = {"format": name, "launch": launch, "tokens": tokens}
            row |= timing.each_microseconds(contenders, [(copy,) for copy in copies])
            if arguments.plans:
                work = Work.of(tokens, heights, width, *weight.shape[2:])
                row |= fastest_plan(op, copies, work)
            results.add(row)


if __name__ == "__main__":
    main()
