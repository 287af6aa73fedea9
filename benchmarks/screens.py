"""The rows of ``head.py --screens``: norm, head and argmax, with and without a screen."""

from collections.abc import Callable
from typing import Any

import timing
import torch
from head_model import MIN_CALLS, SHAPES, check_tokens, normal, parameter, rms_norm
from torch import Tensor, nn

import compile_passes
from mtp_ops import ScreenedHead
from mtp_ops.ops.gemm.planning import max_screened_tokens

TOKENS = (1, 4, 8, 16, 32, 64, 128)
Pick = Callable[[Tensor, Tensor, Tensor], Tensor]


def logits_of(hidden: Tensor, norm_weight: Tensor, weight: Tensor) -> Tensor:
    return nn.functional.linear(rms_norm(hidden, norm_weight), weight)


def pick(hidden: Tensor, norm_weight: Tensor, weight: Tensor) -> Tensor:
    return logits_of(hidden, norm_weight, weight).argmax(-1)


def check(picks: dict[str, Pick], hidden: Tensor, *weights: Tensor) -> None:
    tokens = picks["fused"](hidden, *weights)
    check_tokens(tokens, logits_of(hidden, *weights))
    for screen, bits in (("int8", 8), ("int4", 4)):
        with compile_passes.record() as report:
            # On Gaussian rows a wrong guess is too rare to be met here.
            assert torch.equal(picks[screen](hidden, *weights), tokens), screen
        limit = max_screened_tokens(bits, True, weights[-1].nbytes)
        assert report.screens[screen] == (len(hidden) <= limit), report


def compiled_picks() -> dict[str, Pick]:
    torch.compiler.reset()
    screens: dict[str, Any] = {"fused": None, "int8": "int8", "int4": "int4"}
    return {
        "inductor": torch.compile(pick, dynamic=False),
        "max-autotune": torch.compile(pick, dynamic=False, mode="max-autotune-no-cudagraphs"),
        **{
            label: torch.compile(pick, dynamic=False, backend="mtp", options={"screen": screen})
            for label, screen in screens.items()
        },
    }


def measure_shape(name: str, token_counts: list[int], results: timing.Results) -> None:
    width, _, rows = SHAPES[name]
    dtype = torch.bfloat16
    count = max(2, timing.copies_past_l2(rows * width // 2))
    heads = [parameter(rows, width, dtype=dtype) for _ in range(count)]
    heads *= -(-MIN_CALLS // count)
    norm_weight = nn.Parameter(normal(width, dtype=dtype).mul_(0.1).add_(1), requires_grad=False)
    read = timing.fastest_read(heads)
    copies = [ScreenedHead(heads[0], bits=bits, norm_weight=norm_weight) for bits in (8, 4)]

    for tokens in token_counts:
        calls = [(normal(tokens, width, dtype=dtype), norm_weight, weight) for weight in heads]
        picks = compiled_picks()
        check(picks, *calls[0])
        contenders = {"floor": lambda hidden, norm_weight, weight: read(weight), **picks}
        graphs = {name: timing.bound(function, calls) for name, function in contenders.items()}

        # The worst case: every row survives for every token.
        spoilt = [(hidden * torch.nan, *rest) for hidden, *rest in calls]
        assert copies[0].survivors(spoilt[0][0]).per_token.min() == rows
        graphs["int8, all survive"] = timing.bound(picks["int8"], spoilt)

        times = timing.each_microseconds({"eager": pick}, calls) | timing.graph_microseconds(graphs)
        stock = min(times["inductor"], times["max-autotune"])
        results.add(
            {
                "shape": name,
                "tokens": tokens,
                **times,
                "int8 speed-up": stock / times["int8"],
                "int4 speed-up": stock / times["int4"],
                "all survive / fused": times["int8, all survive"] / times["fused"],
                "int8 union": int(copies[0].survivors(calls[0][0]).union),
                **{f"int{copy.bits} memory": copy.nbytes / heads[0].nbytes for copy in copies},
            }
        )
