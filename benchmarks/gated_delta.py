"""A step through one Gated DeltaNet layer and its commit, beside the floor of reading the state.

The commit also writes the state, so it cannot take less than about twice the floor. A prefill
through the layer needs the fla extra. Its floor is that of reading its input, and "host" is the
time that its launches take to queue.
"""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any

import timing
import torch
from torch import Tensor

import mtp_ops
from mtp_ops.layers.gated_delta import prefill_in_torch
from mtp_ops.layers.packed_prompts import PackedPrompts
from mtp_ops.ops.recurrent import gated_delta_prefill

KEY_HEADS, HEAD_SIZE, TAPS = 16, 128, 4
TOLERANCE = 1e-2


def make_layer(requests: int, tokens: int, heads: int) -> list[Tensor]:
    """Returns the arguments of ``gated_delta`` that come before ``slots``."""
    channels = (2 * KEY_HEADS + heads) * HEAD_SIZE

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    return [
        normal(requests, tokens, channels),
        normal(requests, tokens, heads),
        normal(requests, tokens, heads),
        normal(channels, TAPS) / 2,
        normal(heads) - 2,
        normal(heads),
        normal(requests, heads, HEAD_SIZE, HEAD_SIZE).float(),
        normal(requests, TAPS - 1, channels),
        normal(requests, tokens, heads, 2 * HEAD_SIZE + 1).float(),
        normal(requests, tokens, channels),
    ]


def commit(layers: list[list[Tensor]], slots: Tensor, counts: Tensor) -> None:
    states, conv_states, updates, conv_inputs = zip(*(layer[6:] for layer in layers), strict=True)
    mtp_ops.gated_delta_commit(states, conv_states, updates, conv_inputs, slots, counts)


def check(layer: list[Tensor], slots: Tensor, counts: Tensor, parents: Tensor | None) -> None:
    results = []
    for device in ("cuda", "cpu"):
        copies: Any = [each.to(device, copy=True) for each in (*layer, slots)]
        tree = [] if parents is None else [parents.to(device)]
        output = mtp_ops.gated_delta(*copies, *tree)
        commit([copies[:-1]], copies[-1], counts.to(device))
        results.append((output.cpu(), copies[6].cpu()))
    torch.testing.assert_close(results[0], results[1], atol=TOLERANCE, rtol=TOLERANCE)


def measure(requests: int, tokens: int, heads: int, is_tree: bool) -> dict[str, float]:
    state_bytes = requests * heads * HEAD_SIZE**2 * torch.float32.itemsize
    count = max(2, timing.copies_past_l2(state_bytes))
    layers = [make_layer(requests, tokens, heads) for _ in range(count)]
    slots = torch.arange(requests, device="cuda")
    counts = torch.full_like(slots, min(tokens, 3))
    binary_tree = (torch.arange(tokens, device="cuda") - 1) // 2
    parents = binary_tree.expand(requests, -1) if is_tree else None
    check(layers[0], slots, counts, parents)
    states = [layer[6] for layer in layers]
    times = timing.graph_microseconds(
        {
            "floor": timing.bound(timing.fastest_read(states), [(each,) for each in states]),
            "step": timing.bound(mtp_ops.gated_delta, [(*each, slots, parents) for each in layers]),
            "commit": timing.bound(commit, [(layers, slots, counts)]),
        }
    )
    return times | {"commit": times["commit"] / count}


def measure_prefill(prompts: int, tokens: int, heads: int) -> dict[str, float]:
    inputs = make_layer(1, prompts * tokens, heads)[:6]
    states = make_layer(prompts, 1, heads)[6:8]
    if not gated_delta_prefill.can_run(inputs[0], *states):
        raise SystemExit("A prefill needs the fla extra. Pass an empty --prefills to leave it out.")
    bounds = list(range(0, prompts * tokens + 1, tokens))
    unused = torch.empty(0, device="cuda")
    packed = PackedPrompts(bounds, bounds, unused, unused, list(range(prompts)))
    tables = gated_delta_prefill.PromptTables.of(
        bounds, packed.slots, prompts, lambda _, table: torch.tensor(table, device="cuda")
    )
    prefill = functools.partial(gated_delta_prefill.prefill, tables)

    copies = [each.clone() for each in states]
    with packed.as_current():
        expected = [prefill_in_torch(*inputs, *copies), *copies]
    for ours, theirs in zip([prefill(*inputs, *states), *states], expected, strict=True):
        error = (ours - theirs).float().norm() / theirs.float().norm()
        assert error < 2 * TOLERANCE, f"the prefill's relative error is {error}"

    count = max(2, timing.copies_past_l2(inputs[0].nbytes))
    qkvs = [inputs[0].clone() for _ in range(count)]
    calls = timing.bound(prefill, [(qkv, *inputs[1:], *states) for qkv in qkvs])
    floor = timing.bound(timing.fastest_read(qkvs), [(qkv,) for qkv in qkvs])
    times = timing.graph_microseconds({"floor": floor, "prefill": calls})
    return times | timing.host_microseconds({"host": calls[0]}, rounds=3)


def prefill_shape(text: str) -> tuple[int, int]:
    prompts, tokens = map(timing.positive, text.split("x"))
    return prompts, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", nargs="*", type=timing.positive, default=[1, 8, 64])
    parser.add_argument("--tokens", nargs="+", type=timing.positive, default=[4])
    parser.add_argument("--heads", nargs="+", type=int, choices=[16, 32, 48, 64], default=[16, 48])
    parser.add_argument("--tree", action="store_true", help="verify a binary tree, not a chain")
    parser.add_argument(
        "--prefills",
        nargs="*",
        type=prefill_shape,
        default=[(16, 512), (1, 8192)],
        metavar="PROMPTSxTOKENS",
    )
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    for heads, tokens, requests in itertools.product(
        arguments.heads, arguments.tokens, arguments.requests
    ):
        times = measure(requests, tokens, heads, arguments.tree)
        results.add({"value heads": heads, "tokens": tokens, "requests": requests, **times})
    for heads, (prompts, tokens) in itertools.product(arguments.heads, arguments.prefills):
        times = measure_prefill(prompts, tokens, heads)
        results.add({"value heads": heads, "tokens": tokens, "prompts": prompts, **times})


if __name__ == "__main__":
    main()
