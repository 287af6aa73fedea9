"""Finds a screen's survivors as csrc/screening does. docs/screening.md has the proof."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.screening.row_hashes import row_hashes
from mtp_ops.ops.screening.screen_copy import HUGE, TINY, LowBitCopy, summing_error

GUESSES = 48  # A 4-bit screen rescores so many rows for each token.
_SAMPLE_ROWS = 8  # Each call checks so many rows' hashes, beside those with the best estimates.
_LARGEST_INTEGER = 127 * 256 + 127  # in two signed bytes


class Estimates(NamedTuple):
    sums: Tensor  # fp32 [tokens, V], without the bias
    steps: Tensor  # [tokens, 1]
    lengths: Tensor  # [tokens, 1]


def estimate(copy: LowBitCopy, activations: Tensor) -> Estimates:
    """Estimates every row's sum for ``activations`` ``[tokens, H]``, from the copy.

    It gives NaN for a row or token with a value that is not finite, or is too large for the proof.
    """
    inputs = activations.float()
    conditioned = inputs * copy.column_scales.float()
    lengths = conditioned.square().sum(1, keepdim=True).sqrt() + TINY
    steps = conditioned.abs().amax(1, keepdim=True).clamp(min=TINY) / _LARGEST_INTEGER
    integers = (conditioned / steps).round().double()
    factors = inputs.any(1, keepdim=True).float().where(lengths <= HUGE, torch.nan)
    steps, lengths = steps * factors, lengths * factors

    sums = inputs.new_empty(len(inputs), len(copy.codes))
    for rows in copy.chunks():
        sums[:, rows] = integers @ copy.integers(rows).double().T
    offsets = (inputs * copy.mean.float()).sum(1, keepdim=True)
    return Estimates(sums.mul_(copy.row_terms[:, 0] * steps).add_(offsets), steps, lengths)


def upper_bounds(copy: LowBitCopy, linear: Linear, estimates: Estimates) -> Tensor:
    """Returns the highest logits ``[tokens, V]`` that the head can give. NaN is highest of all."""
    _, error, mass, _ = copy.row_terms.unbind(1)
    margins = error * estimates.lengths + mass * estimates.steps
    return _logits(linear, estimates.sums + margins, slice(None), side=1)


def thresholds(
    copy: LowBitCopy, linear: Linear, activations: Tensor, estimates: Estimates, best_rows: Tensor
) -> Tensor:
    """Returns the lowest logits that the head can give ``best_rows``. Both are ``[tokens, 1]``."""
    sums = (linear.weight[best_rows[:, 0]].float() * activations.float()).sum(1, keepdim=True)
    drift = copy.row_terms[best_rows, 3]
    return _logits(linear, sums - 2 * drift * estimates.lengths, best_rows, side=-1)


def survivors(copy: LowBitCopy, linear: Linear, activations: Tensor) -> Tensor:
    """Returns a ``[tokens, V]`` mask. With 8 bits it holds the winner for certain.

    If a sampled row, or a token's row with the best estimate, has changed, the copy is marked as
    stale and every row survives.
    """
    estimates = estimate(copy, activations)
    guesses = _logits(linear, estimates.sums, slice(None), side=0)
    best_rows = guesses.argmax(1, keepdim=True)
    _check_rows(copy, linear.weight, best_rows[:, 0])
    if copy.stale:
        return torch.ones_like(guesses, dtype=torch.bool)
    if copy.bits == 4:
        best = guesses.sort(descending=True, stable=True).indices[:, :GUESSES]
        return torch.zeros_like(guesses, dtype=torch.bool).scatter_(1, best, True)

    lowest = thresholds(copy, linear, activations, estimates, best_rows)
    highest = upper_bounds(copy, linear, estimates)
    loses_ties = torch.arange(highest.shape[1], device=best_rows.device) > best_rows
    return ~((highest < lowest) | ((highest == lowest) & loses_ties))


def _check_rows(copy: LowBitCopy, weight: Tensor, best_rows: Tensor) -> None:
    samples = torch.arange(_SAMPLE_ROWS, device=weight.device) * (len(weight) - 1)
    rows = torch.cat([best_rows, samples // (_SAMPLE_ROWS - 1)])
    if not torch.equal(row_hashes(weight[rows]), copy.hashes[rows]):
        copy.stale.fill_(1)
        copy.stale_on_host.fill_(1)


def _logits(linear: Linear, sums: Tensor, rows: slice | Tensor, side: int) -> Tensor:
    """Adds the bias and rounds as the head does, neither of which changes the order of two sums."""
    dtype = linear.weight.dtype
    if linear.bias is None:
        return sums.to(dtype)
    bias = linear.bias[rows].float()
    if linear.round_before_bias:
        sums = sums.to(dtype).float()
    else:
        # torch's addmm may start its sum from the bias, which then has a share in the error.
        sums = sums + side * summing_error(linear.weight.shape[1]) * bias.nan_to_num(0, 0, 0).abs()
    # A bias of +inf gives NaN with a sum that rounds to -inf.
    return (sums + bias.where(bias != torch.inf, torch.nan)).to(dtype)
