"""The rows of ``parallel.py`` on one GPU: rank 0's kernels, with what the others send in place.

The steps are those of ``mtp_ops.parallel``'s layers, with :func:`receive` for each collective.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import timing
import torch
import torch.nn.functional as F
from head_model import (
    MIN_CALLS,
    Inputs,
    Shape,
    Weights,
    check_tokens,
    joined_of,
    logits_of,
    random_inputs,
    random_weights,
    read_floor,
    rms_norm,
    step,
)
from torch import Tensor, nn

import compile_passes
from mtp_ops.ops.gemm.planning import max_screened_tokens
from mtp_ops.ops.gemm.projection import wide_product
from mtp_ops.parallel import keys


class Received(NamedTuple):
    """What each collective leaves behind."""

    logits: Tensor  # [tokens, vocabulary], which spares the naive head a rearrangement
    columns: Tensor  # [shards, tokens, hidden / shards]
    sums: Tensor  # fp32 [tokens, hidden]
    keys: Tensor  # [shards, tokens]


# The results are the tokens, and then what the rank sends.
RankStep = Callable[[Weights, Inputs, Received], tuple[Tensor, ...]]


@torch.library.custom_op("benchmark::receive", mutates_args=["received"])
def receive(sent: Tensor, received: Tensor) -> None:
    """Keeps the kernels on either side apart and in order, as a collective does. Launches none."""


def naive(weights: Weights, inputs: Inputs, received: Received) -> tuple[Tensor, ...]:
    logits = logits_of(weights, inputs, F.linear(joined_of(weights, inputs), weights.eh_proj))
    receive(logits, received.logits)
    return received.logits.argmax(-1), logits


def _pick(weights: Weights, state: Tensor, received: Received) -> tuple[Tensor, Tensor]:
    values, columns = F.linear(rms_norm(state, weights.norms[2]), weights.lm_head).max(-1)
    own = keys.pack(values, columns, 0)
    receive(own, received.keys)
    return keys.column_of(received.keys.amax(0)), own


def by_output(weights: Weights, inputs: Inputs, received: Received) -> tuple[Tensor, ...]:
    columns = F.linear(joined_of(weights, inputs), weights.eh_proj)
    receive(columns, received.columns)
    return *_pick(weights, received.columns.transpose(0, 1).flatten(1), received), columns


def by_input(weights: Weights, inputs: Inputs, received: Received) -> tuple[Tensor, ...]:
    own = joined_of(weights, inputs)[:, : weights.eh_proj.shape[1]]
    sums = wide_product(own, weights.eh_proj)
    receive(sums, received.sums)
    return *_pick(weights, received.sums.to(own.dtype), received), sums


def from_every_rank(whole: Weights, inputs: Inputs, shards: int) -> Received:
    state = step(whole, inputs)[0]
    logits = logits_of(whole, inputs, state)
    best = [
        keys.pack(*part.max(-1), first_column=rank * part.shape[-1])
        for rank, part in enumerate(logits.chunk(shards, -1))
    ]
    return Received(logits, torch.stack(state.chunk(shards, -1)), state.float(), torch.stack(best))


def rotating_shards(whole: Weights, shards: int) -> dict[RankStep, list[Weights]]:
    """Rank 0's weights for each step, in enough copies that none is found in L2."""
    count = max(MIN_CALLS, timing.copies_past_l2(whole.eh_proj.nbytes // shards))

    def copies(weight: Tensor) -> list[Tensor]:
        contiguous = torch.contiguous_format
        return [nn.Parameter(weight.clone(memory_format=contiguous), False) for _ in range(count)]

    heads = copies(whole.lm_head.chunk(shards)[0])
    stems: dict[RankStep, Tensor] = {
        naive: whole.eh_proj,
        by_output: whole.eh_proj.chunk(shards)[0],
        by_input: whole.eh_proj.chunk(shards, 1)[0],
    }
    return {
        function: [
            whole._replace(eh_proj=own, lm_head=head)
            for own, head in zip(copies(stem), heads, strict=True)
        ]
        for function, stem in stems.items()
    }


def compiled_steps() -> dict[str, tuple[RankStep, RankStep]]:
    """Each one as it is written, and compiled."""
    torch.compiler.reset()
    settings: dict[str, tuple[RankStep, dict]] = {
        "inductor": (naive, {}),
        "max-autotune": (naive, {"mode": "max-autotune-no-cudagraphs"}),
        "by output": (by_output, {"backend": "mtp"}),
        "by input": (by_input, {"backend": "mtp"}),
        "int8": (by_output, {"backend": "mtp", "options": {"screen": "int8"}}),
    }
    return {
        name: (function, torch.compile(function, dynamic=False, fullgraph=True, **arguments))
        for name, (function, arguments) in settings.items()
    }


def check(
    plain: RankStep, compiled: RankStep, weights: Weights, inputs: Inputs, received: Received
) -> Counter[str]:
    """Returns the screens in use."""
    with compile_passes.record() as report:
        tokens, *sent = compiled(weights, inputs, received)
    assert torch.equal(tokens, received.logits.argmax(-1))
    expected = plain(weights, inputs, received)[-1]
    torch.testing.assert_close(sent[-1], expected, rtol=0.03, atol=0.06)
    if plain is not naive:
        assert report.fusions == {"eh_proj": 1, "lm_head_argmax": 1}, report
        check_tokens(keys.column_of(sent[0]), received.logits[:, : len(weights.lm_head)])
    return report.screens


def speed_ups(times: dict[str, float]) -> dict[str, float]:
    stock = min(times["inductor"], times["max-autotune"])
    return {f"{name}, speed-up": stock / times[name] for name in ("by output", "by input", "int8")}


def measure(shape: Shape, shards: int, token_counts: list[int], results: timing.Results) -> None:
    whole = random_weights(shape)
    weights_of = rotating_shards(whole, shards)
    floor = read_floor(weights_of[by_output])
    for tokens in token_counts:
        inputs = [random_inputs(shape, tokens) for _ in weights_of[naive]]
        received = [from_every_rank(whole, each, shards) for each in inputs]
        contenders = {
            "floor": timing.bound(floor, list(zip(weights_of[by_output], inputs, strict=True)))
        }
        for name, (plain, compiled) in compiled_steps().items():
            calls = list(zip(weights_of[plain], inputs, received, strict=True))
            screens = check(plain, compiled, *calls[0])
            limit = max_screened_tokens(8, True, calls[0][0].lm_head.nbytes)
            assert bool(screens) == (name == "int8" and tokens <= limit), screens
            contenders[name] = timing.bound(compiled, calls)
        times = timing.graph_microseconds(contenders)
        results.add({"shards": shards, "tokens": tokens, **times, **speed_ups(times)})
