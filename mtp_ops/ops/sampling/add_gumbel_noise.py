"""Adds Gumbel noise to logits, so that their argmax is a sample from their softmax.

The noise follows from a seed, a position and a token id alone. So a model and its drafter can
draw with the same noise, and no batch or order of work changes a sample.
"""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtp_ops.ops.rows import flatten_rows
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Values

_SEED_BITS = 62  # With any position, a counter then fits in an int64.
_KEPT_SEEDS = 4096
_POSITION_STRIDE = 2**31 + 11  # No vocabulary is as large.
# These mirror csrc/sampling/gumbel.cuh. The factors are SplitMix64's, as signed numbers.
_GAMMA, _FIRST_MIXER, _SECOND_MIXER = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
_HOTTEST = 1e30


@functools.lru_cache(_KEPT_SEEDS)
def first_counter(seed: int, stream: int) -> int:
    """Returns position 0's counter. They are scattered, so that no two seeds share any noise."""
    [word] = np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1, np.uint64)
    return int(word) % 2**_SEED_BITS


class Noise(NamedTuple):
    """Has an entry for each row of logits. A temperature of 0 adds nothing."""

    counters: Tensor  # int64: a `first_counter`, which `after` moves to the row's position
    temperatures: Tensor  # fp32
    d2t: Tensor | None = None  # int64 [V]: column c stands for token c + d2t[c].

    def after(self, positions: Tensor | int) -> "Noise":
        """Returns the noise of so many positions later. A tensor is broadcast."""
        if isinstance(positions, Tensor):
            # Inductor would multiply a range in 32 bits. This hides where the values came from.
            positions = (self.counters + positions) - self.counters
        counters = self.counters + positions * _POSITION_STRIDE
        return Noise(counters, self.temperatures.expand_as(counters), self.d2t)

    def checked(self, rows: Tensor, columns: int) -> "Noise":
        """``rows`` is ``[..., width]``, with the leading shape of the logits."""
        checks.dtype_in("counters", self.counters, (torch.int64,))
        checks.dtype_in("temperatures", self.temperatures, (torch.float32,))
        for name in ("counters", "temperatures"):
            checks.shape(name, getattr(self, name), rows.shape[:-1], "to match the rows")
        if self.d2t is not None:
            checks.dtype_in("d2t", self.d2t, (torch.int64,))
            checks.shape("d2t", self.d2t, (columns,), "to match the vocabulary")
        return self

    def flat(self) -> "Noise":
        """Converts the tensors for the kernels. Keep the result until they are launched."""
        counters, temperatures = (each.contiguous().view(-1) for each in self[:2])
        return Noise(counters, temperatures, bindings.contiguous(self.d2t))

    def reference(self, logits: Tensor) -> Tensor:
        tokens = torch.arange(logits.shape[-1], device=logits.device)
        state = (tokens if self.d2t is None else tokens + self.d2t) + self.counters[..., None]
        state.mul_(_GAMMA).bitwise_xor_(_high_bits(state, 34)).mul_(_FIRST_MIXER)
        state.bitwise_xor_(_high_bits(state, 37)).mul_(_SECOND_MIXER)
        tails = _high_bits(state, 32).float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
        noise = tails.neg_().log1p_().neg_().log_().neg_()
        scales = self.temperatures.nan_to_num(0.0).clamp(0, _HOTTEST)
        return noise.mul_(scales[..., None]).add_(logits)


def _high_bits(words: Tensor, count: int) -> Tensor:
    return (words >> (64 - count)).bitwise_and_(2**count - 1)


def native(noise: Noise | None) -> Any:
    """Takes a result of :meth:`Noise.flat`."""
    return bindings.extension.Noise(*map(bindings.address, noise or (None, None, None)))


def add_gumbel_noise(logits: Tensor, noise: Noise) -> Tensor:
    """Returns the fp32 ``logits + temperature * noise`` for ``logits`` ``[..., V]``.

    The noise is finite, so NaN and infinities stay. The backend fuses an LM head, this op and an
    argmax.
    """
    return _AddGumbelNoise.dispatch(logits, *noise)


def launch(stream: Any, logits: Tensor, noise: Noise) -> Tensor:
    """Returns the scores of non-empty ``logits`` ``[rows, V]``, given flat noise."""
    scores = logits.new_empty(logits.shape, dtype=torch.float32)
    values = bindings.values(logits)
    bindings.extension.add_gumbel_noise(stream, values, native(noise), scores.data_ptr())
    return scores


@registry.register("add_gumbel_noise")
class _AddGumbelNoise(registry.Op):
    logits: Annotated[Tensor, Values()]
    counters: Tensor
    temperatures: Tensor
    d2t: Tensor | None = None

    def check(self) -> None:
        checks.logits(self.logits)
        noise = Noise(self.counters, self.temperatures, self.d2t)
        self.noise = noise.checked(self.logits, self.logits.shape[-1])

    def fake(self) -> Tensor:
        return self.logits.new_empty(self.logits.shape, dtype=torch.float32)

    def reference(self) -> Tensor:
        return self.noise.reference(self.logits).contiguous()

    def kernel(self) -> Tensor:
        if not self.logits.numel():
            return self.fake()
        logits, noise = flatten_rows(self.logits), self.noise.flat()
        with bindings.launching(logits) as stream:
            return launch(stream, logits, noise).view(self.logits.shape)
