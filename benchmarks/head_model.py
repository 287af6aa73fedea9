"""An MTP stem and head in plain PyTorch, with random weights at real sizes."""

from collections.abc import Callable
from typing import NamedTuple

import timing
import torch
from torch import Tensor, nn


class Shape(NamedTuple):
    hidden: int
    projected: int
    vocabulary: int


SHAPES = {
    "deepseek-v3": Shape(7168, 7168, 129280),
    "deepseek-v3-tp8": Shape(7168, 896, 16160),
    "qwen3.5-0.8b": Shape(1024, 1024, 248320),
}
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


def joined_of(weights: Weights, inputs: Inputs) -> Tensor:
    embeds = nn.functional.embedding(inputs.ids, weights.table)
    halves = [rms_norm(embeds, weights.norms[0]), rms_norm(inputs.hidden, weights.norms[1])]
    return torch.cat(halves, -1)


def step(weights: Weights, inputs: Inputs) -> tuple[Tensor, Tensor]:
    projected = nn.functional.linear(joined_of(weights, inputs), weights.eh_proj)
    return projected, logits_of(weights, inputs, projected).argmax(-1)


def check_tokens(tokens: Tensor, logits: Tensor) -> None:
    chosen = logits.gather(-1, tokens[:, None])[:, 0]
    torch.testing.assert_close(chosen, logits.amax(-1), rtol=2**-7, atol=0)  # one bf16 step


def normal(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def parameter(*shape: int, dtype: torch.dtype) -> Tensor:
    scale = shape[-1] ** -0.5 if len(shape) == 2 else 1.0
    return nn.Parameter(normal(*shape, dtype=dtype).mul_(scale), requires_grad=False)


def random_weights(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> Weights:
    return Weights(
        parameter(shape.vocabulary, shape.hidden, dtype=dtype),
        tuple(parameter(shape.hidden, dtype=dtype) for _ in range(3)),
        parameter(shape.projected, 2 * shape.hidden, dtype=dtype),
        parameter(shape.vocabulary, shape.hidden, dtype=dtype),
    )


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


def read_floor(copies: list[Weights]) -> Callable[[Weights, Inputs], None]:
    """A step that only reads the projection and the head."""
    read_stem = timing.fastest_read([weights.eh_proj for weights in copies])
    read_head = timing.fastest_read([weights.lm_head for weights in copies[:MIN_CALLS]])

    def floor(weights: Weights, _: Inputs) -> None:
        read_stem(weights.eh_proj)
        read_head(weights.lm_head)

    return floor


def random_inputs(shape: Shape, tokens: int, dtype: torch.dtype = torch.bfloat16) -> Inputs:
    ids = torch.randint(shape.vocabulary, (tokens,), device="cuda")
    return Inputs(ids, *(normal(tokens, shape.hidden, dtype=dtype) for _ in range(2)))
