"""Stem and head through the mtp backend, beside eager, stock Inductor and the read floor.

python benchmarks/head.py --shapes qwen3.5-0.8b --tokens 1 64 --json results/head.json
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timing
import torch
from torch import Tensor, nn

import compile_passes


class Shape(NamedTuple):
    hidden: int
    projected: int
    vocabulary: int


SHAPES = {
    "deepseek-v3": Shape(7168, 7168, 129280),
    "deepseek-v3-tp8": Shape(7168, 896, 16160),
    "qwen3.5-0.8b": Shape(1024, 1024, 248320),
}
TOKENS = (1, 4, 16, 32, 64, 128, 512, 4096)
TINY = Shape(256, 256, 1024)
DECODE_TOKENS = 64
MIN_CALLS = 4


class Weights(NamedTuple):
    table: Tensor
    norms: tuple[Tensor, ...]
    eh_proj: Tensor
    lm_head: Tensor


class Inputs(NamedTuple):
    ids: Tensor
    hidden: Tensor
    gathered: Tensor  # the head's input where the stem gives only a shard of it


Step = Callable[[Weights, Inputs], tuple[Tensor, Tensor]]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def logits_of(weights: Weights, inputs: Inputs, projected: Tensor) -> Tensor:
    state = projected if projected.shape == inputs.hidden.shape else inputs.gathered
    return nn.functional.linear(rms_norm(state, weights.norms[2]), weights.lm_head)


def step(weights: Weights, inputs: Inputs) -> tuple[Tensor, Tensor]:
    embeds = nn.functional.embedding(inputs.ids, weights.table)
    halves = [rms_norm(embeds, weights.norms[0]), rms_norm(inputs.hidden, weights.norms[1])]
    projected = nn.functional.linear(torch.cat(halves, -1), weights.eh_proj)
    return projected, logits_of(weights, inputs, projected).argmax(-1)


def normal(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def parameter(*shape: int, dtype: torch.dtype) -> Tensor:
    scale = shape[-1] ** -0.5 if len(shape) == 2 else 1.0
    return nn.Parameter(normal(*shape, dtype=dtype).mul_(scale), requires_grad=False)


def rotating_weights(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> list[Weights]:
    """Enough copies that even the small projection is never found in L2."""
    table = parameter(shape.vocabulary, shape.hidden, dtype=dtype)
    heads = [parameter(shape.vocabulary, shape.hidden, dtype=dtype) for _ in range(2)]
    copies = max(MIN_CALLS, timing.copies_past_l2(4 * shape.projected * shape.hidden))
    return [
        Weights(
            table,
            tuple(parameter(shape.hidden, dtype=dtype) for _ in range(3)),
            parameter(shape.projected, 2 * shape.hidden, dtype=dtype),
            heads[copy % len(heads)],
        )
        for copy in range(copies + copies % len(heads))
    ]


def random_inputs(shape: Shape, tokens: int, dtype: torch.dtype = torch.bfloat16) -> Inputs:
    ids = torch.randint(shape.vocabulary, (tokens,), device="cuda")
    return Inputs(ids, *(normal(tokens, shape.hidden, dtype=dtype) for _ in range(2)))


def check(ours: Step, weights: Weights, inputs: Inputs) -> None:
    with compile_passes.record() as report:
        projected, tokens = ours(weights, inputs)
    assert report.fusions == {"eh_proj": 1, "lm_head_argmax": 1}, report
    torch.testing.assert_close(projected, step(weights, inputs)[0], rtol=0.02, atol=0.02)
    logits = logits_of(weights, inputs, projected)
    chosen = logits.gather(-1, tokens[:, None])[:, 0]
    torch.testing.assert_close(chosen, logits.amax(-1), rtol=2**-7, atol=0)  # one bf16 step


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
    read_stem = timing.fastest_read([weights.eh_proj for weights in all_weights])
    read_head = timing.fastest_read([weights.lm_head for weights in all_weights[:MIN_CALLS]])

    def floor(weights: Weights, _: Inputs) -> None:
        read_stem(weights.eh_proj)
        read_head(weights.lm_head)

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
    parser.add_argument("--tokens", nargs="+", type=timing.positive, default=list(TOKENS))
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    measure_host_time(results)
    for name in arguments.shapes:
        measure_shape(name, arguments.tokens, results)


if __name__ == "__main__":
    main()
