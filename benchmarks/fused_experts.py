"""A layer's experts against transformers' grouped matmul, with uniform or skewed routing."""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import timing
import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import mtp_ops
from mtp_ops import PackedWeight
from mtp_ops.ops.experts import grouped_planning


class Layer(NamedTuple):
    experts: int
    top_k: int
    inner: int
    width: int


LAYERS = {
    "glm-4.7-flash": Layer(64, 4, 1536, 2048),
    "qwen3.5-35b": Layer(256, 8, 512, 2048),
    "deepseek-v3-tp8": Layer(256, 8, 256, 7168),
}
CALLS = 8  # Each has other experts, so that none is read from L2.


def transformers_experts(layer: Layer) -> Any:
    config = Qwen3MoeConfig(
        num_experts=layer.experts, moe_intermediate_size=layer.inner, hidden_size=layer.width
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config).bfloat16()
    for weight in experts.to_empty(device="cuda").parameters():
        weight.normal_(std=0.02)
    return experts


def packed(stack: Tensor, method: str) -> PackedWeight:
    """All experts are copies of the first, which changes no time."""
    return PackedWeight.stack([PackedWeight.pack(mtp_ops.quantize(stack[0], method))] * len(stack))


def with_plan(warps: int, stages: int, call: Any, *arguments: Tensor) -> Tensor:
    def choose(device: object, work: grouped_planning.GroupedWork) -> grouped_planning.GroupedPlan:
        return grouped_planning.plan_of(work, warps, stages)

    with mock.patch.object(grouped_planning, "choose", choose):
        return call(*arguments)


def measure(
    layer: Layer,
    peer: Any,
    stacks: list[Any],
    tokens: int,
    bandwidth: float,
    plans: bool,
    skew: float,
) -> dict[str, Any]:
    def ours(input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return mtp_ops.fused_experts(input, ids, weights, *stacks)

    def route(input: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        return mtp_ops.route_tokens(input, router, layer.top_k)

    def theirs(input: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return peer(input, ids.long(), weights)

    router = peer.down_proj.new_empty(layer.experts, layer.width).normal_(std=0.02)
    inputs = router.new_empty(CALLS, tokens, layer.width).normal_()
    inputs += skew * router.new_empty(CALLS, 1, layer.width).normal_()
    calls = [(input, *route(input)) for input in inputs]
    contenders: dict[str, Any] = {"ours": ours, "routing": route}
    if is_plain := isinstance(stacks[0], Tensor):
        torch.testing.assert_close(ours(*calls[0]), theirs(*calls[0]), rtol=0.03, atol=0.03)
        contenders["transformers"] = theirs
    data = [each if is_plain else each.records for each in stacks]
    for choice in itertools.product(grouped_planning.WARPS, grouped_planning.STAGES):
        if plans:
            contenders[str(choice)] = functools.partial(with_plan, *choice, ours)
    bound = {name: timing.bound(each, calls) for name, each in contenders.items()}
    times = timing.graph_microseconds(bound, rounds=2 if plans else 7, replays=1 if plans else 3)
    chosen = sum(len(ids.unique()) for _, ids, _ in calls) / CALLS
    floor = chosen * sum(each[0].nbytes for each in data) / bandwidth
    others = sorted((time, name) for name, time in times.items() if name.startswith("("))
    return {
        "most tokens of an expert": max(int(ids.flatten().bincount().max()) for _, ids, _ in calls),
        "floor": floor,
        "ours": times["ours"],
        "ours / floor": times["ours"] / floor,
        "transformers": times.get("transformers", ""),
        "routing": times["routing"],
    } | ({"plans": " ".join(f"{name} {time:.1f}" for time, name in others)} if plans else {})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8", "int4"])
    parser.add_argument("--tokens", nargs="+", type=timing.positive, default=[1, 4, 32, 128])
    parser.add_argument(
        "--skew", type=float, default=0, help="the size of a part that all tokens share"
    )
    parser.add_argument("--plans", action="store_true", help="also time the plans not chosen")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    timing.wait_for_turn()
    bandwidth = timing.bytes_per_microsecond()
    for name in arguments.layers:
        peer = transformers_experts(layer := LAYERS[name])
        floats = [*peer.gate_up_proj.chunk(2, 1), peer.down_proj]
        for method in arguments.formats:
            stacks = floats if method == "bf16" else [packed(each, method) for each in floats]
            for tokens in arguments.tokens:
                plans = arguments.plans and tokens <= 128
                figures = measure(layer, peer, stacks, tokens, bandwidth, plans, arguments.skew)
                results.add({"layer": name, "weights": method, "tokens": tokens} | figures)


if __name__ == "__main__":
    main()
