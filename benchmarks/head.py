"""Stem and head through the mtp backend, beside eager, stock Inductor and the read floor.

python benchmarks/head.py --shapes qwen3.5-0.8b --tokens 1 64 --json results/head.json

With --screens there is no stem, and the head is also timed through its int8 and int4 copies.
"""

import argparse
import functools
from pathlib import Path

import screens
import timing
import torch
from head_model import (
    MIN_CALLS,
    SHAPES,
    Inputs,
    Shape,
    Step,
    Weights,
    check_tokens,
    logits_of,
    random_inputs,
    read_floor,
    rotating_weights,
    step,
)

import compile_passes

TOKENS = (1, 4, 16, 32, 64, 128, 512, 4096)
TINY = Shape(256, 256, 1024)
DECODE_TOKENS = 64


def check(ours: Step, weights: Weights, inputs: Inputs) -> None:
    with compile_passes.record() as report:
        projected, tokens = ours(weights, inputs)
    assert report.fusions == {"eh_proj": 1, "lm_head_argmax": 1}, report
    torch.testing.assert_close(projected, step(weights, inputs)[0], rtol=0.02, atol=0.02)
    check_tokens(tokens, logits_of(weights, inputs, projected))


def extra_megabytes(ours: Step, weights: Weights, inputs: Inputs) -> float:
    """The peak over a plain call, the capture and a replay, results included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        ours(weights, inputs)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def compiled_steps() -> dict[str, Step]:
    torch.compiler.reset()
    return {
        "inductor": torch.compile(step, dynamic=False),
        "max-autotune": torch.compile(step, dynamic=False, mode="max-autotune-no-cudagraphs"),
        "mtp": torch.compile(step, dynamic=False, backend="mtp"),
    }


def measure_shape(name: str, token_counts: list[int], results: timing.Results) -> None:
    all_weights = rotating_weights(SHAPES[name])
    floor = read_floor(all_weights)
    for tokens in token_counts:
        # With more tokens, the logits alone push everything out of L2.
        used = all_weights if tokens <= DECODE_TOKENS else all_weights[:MIN_CALLS]
        calls = [(weights, random_inputs(SHAPES[name], tokens)) for weights in used]
        steps = compiled_steps()
        check(steps["mtp"], *calls[0])
        megabytes = extra_megabytes(steps["mtp"], *calls[1])
        # Eager draws less power, which would lend a faster clock to whatever ran after it.
        times = timing.each_microseconds({"eager": step}, calls) | timing.each_microseconds(
            {"floor": floor, **steps}, calls
        )
        results.add(
            {
                "shape": name,
                "tokens": tokens,
                **times,
                "mtp / floor": times["mtp"] / times["floor"],
                "speed-up": min(times["inductor"], times["max-autotune"]) / times["mtp"],
                "extra MB": megabytes,
            }
        )


def measure_host_time(results: timing.Results) -> None:
    """Of a head so small that the device never holds the host up."""
    weights, inputs = rotating_weights(TINY)[0], random_inputs(TINY, 4)
    torch.compiler.reset()
    steps: dict[str, Step] = {
        "eager": step,
        "inductor": torch.compile(step),
        "reduce-overhead": torch.compile(step, mode="reduce-overhead"),
        "mtp": torch.compile(step, backend="mtp"),
    }
    check(steps["mtp"], weights, inputs)
    times = timing.host_microseconds(
        {label: functools.partial(function, weights, inputs) for label, function in steps.items()}
    )
    ratio = times["mtp"] / times["reduce-overhead"]
    results.add({"measure": "host time per call", **times, "mtp / reduce-overhead": ratio})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=timing.positive)
    parser.add_argument("--screens", action="store_true", help="time the head alone, and screened")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    if not arguments.screens:
        measure_host_time(results)
    measure, tokens = (
        (screens.measure_shape, screens.TOKENS) if arguments.screens else (measure_shape, TOKENS)
    )
    for name in arguments.shapes:
        measure(name, arguments.tokens or list(tokens), results)


if __name__ == "__main__":
    main()
