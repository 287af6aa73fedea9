"""Scores for the indexer's top-k, for its benchmark and tests. All use torch's seed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Each turns fp32 Gaussian noise ``[rows, N]`` into scores.
Law = Callable[[Tensor], Tensor]
_MEAN, _DEVIATION = -2.96, 1.68  # those of a DeepSeek-V3.2 layer


def _fitted(draws: Tensor) -> Tensor:
    return (draws - draws.mean()) / draws.std(correction=0) * _DEVIATION + _MEAN


def _uniform(like: Tensor) -> Tensor:
    return torch.rand_like(like).clamp(min=2**-24)


def _columns(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device).float().expand_as(like)


def _sprinkled(share: float, value: float) -> Law:
    return lambda x: x.masked_fill(_uniform(x) < share, value)


def _beta(like: Tensor) -> Tensor:
    shape = like.new_tensor(6.8)
    return torch.distributions.Beta(shape, shape).sample(like.shape)


def _tied_but_the_last(like: Tensor) -> Tensor:
    return (_columns(like) >= like.shape[1] - 10001).float() + (_columns(like) == like.shape[1] - 1)


REALISTIC: dict[str, Law] = {
    "gaussian": lambda x: x,
    "beta": lambda x: _fitted(_beta(x)),
    "logistic": lambda x: _fitted(_uniform(x).logit()),
    "log-normal": lambda x: _fitted((0.4 * x).exp()),
    "clipped log-normal": lambda x: _fitted((0.4 * x).exp()).clamp(max=_MEAN + 5 * _DEVIATION),
    "weibull": lambda x: _fitted((-_uniform(x).log()) ** 0.4),
    "correlated": lambda x: _fitted(sum((x.roll(shift, 1) for shift in range(1, 8)), x)),
}
HARD: dict[str, Law] = {
    "equal": torch.ones_like,
    "few values": lambda x: (_uniform(x) * 5).floor(),
    "1 + 1e-4 u": lambda x: 1 + 1e-4 * _uniform(x),
    "10 + 0.1 g": lambda x: 10 + 0.1 * x,
    "adjacent floats": lambda x: 1 + x.argsort() * 2.0**-23,
    "mostly -inf": _sprinkled(0.999, -math.inf),
    "all -inf": lambda x: torch.full_like(x, -math.inf),
    "masked tail": lambda x: x.masked_fill(_columns(x) > x.shape[1] // 5, -3e38),
    "+inf": _sprinkled(0.05, math.inf),
    "NaN": lambda x: _sprinkled(0.003, math.nan)(x).copysign(x),
    "signed zeros": lambda x: x * 0,
    "subnormal": lambda x: x * 1e-39,
    "every exponent": lambda x: x.sign() * (x.roll(1, 1) * 25).exp2(),
    "rising": lambda x: _columns(x) / x.shape[1],
    "falling": lambda x: -_columns(x) / x.shape[1],
    "periodic": lambda x: x + 9 * (_columns(x) % 256 < 8),
    "ties, then the best": _tied_but_the_last,
}


def draw(law: str, rows: int, width: int, dtype: torch.dtype, device: str) -> Tensor:
    noise = torch.randn(rows, width, device=device)
    return (REALISTIC | HARD)[law](noise).to(dtype).contiguous()


def check(scores: Tensor, columns: Tensor) -> None:
    """Of whole rows: the columns are distinct, and their scores are ``torch.topk``'s."""
    columns = columns.long().sort().values
    assert (columns[:, 0] >= 0).all() and (columns.diff() > 0).all(), "a column is -1 or repeated"
    assert (columns[:, -1] < scores.shape[1]).all(), "a column lies past the row"
    found, expected = (
        each.float().nan_to_num(math.nan, math.inf, -math.inf).sort().values
        for each in (scores.gather(1, columns), scores.topk(columns.shape[1], sorted=False).values)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
