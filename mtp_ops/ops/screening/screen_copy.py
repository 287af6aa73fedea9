"""Builds a head's low-bit copy and the terms that bound its error; see docs/screening.md."""

import dataclasses
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from mtp_ops.ops.screening.row_hashes import row_hashes
from mtp_ops.runtime.sizes import ceil_div

# Lengths get the first added and may not pass the second, so no product underflows or overflows.
TINY, HUGE = 2.0**-48, 2.0**60
_ROW_ALIGNMENT = 16
_CHUNK_ELEMENTS = {"cuda": 1 << 22, "cpu": 1 << 19}
_HEADROOM = 1 + 2.0**-7  # for the rounding of a token's length, and of the margin itself
_ACTIVATION_ERROR = 0.51  # in steps: rounding to an integer, and the fp32 roundings before it
_NIBBLE_STEP = 16  # the kernels widen a nibble n to the int8 16 n + 8
_LARGEST_CODE = {8: 127, 4: 120}
# In theory both powers are a half. On real heads these do better, since a row's step follows its
# largest element. No column moves by more than the limit, so one bad hint cannot spoil the rest.
_SPREAD_POWER, _HINT_POWER, _RATIO_LIMIT = 0.75, 0.25, 256.0
# A queued kernel may set a flag after its copy has gone, so that memory is put to no other use.
_SPARE_HOST_FLAGS: list[Tensor] = []


def summing_error(hidden_size: int) -> float:
    """Bounds the error of an fp32 sum of products, as a share of the sum of their sizes."""
    return (hidden_size + 16) * 2.0**-23


@dataclasses.dataclass
class LowBitCopy:
    """A row ``w`` is about ``mean + scale * code * column_scales``."""

    bits: int
    codes: Tensor  # int8 [V, B]; with 4 bits, byte j has column j above column B + j
    row_terms: Tensor  # fp32 [V, 4]: scale, error, mass and drift; with 4 bits, the scale alone
    mean: Tensor  # bf16 [H]
    column_scales: Tensor  # bf16 [H]
    hint: Tensor  # fp32 [H]: how large each activation tends to be, going by the norm's weight
    hashes: Tensor  # int32 [V], of the weight's rows
    stale: Tensor  # an int32 scalar: once a call has met a changed row, every row survives
    stale_on_host: Tensor  # the same, where it can be read without waiting for the GPU

    @classmethod
    def empty(cls, weight: Tensor, bits: int) -> "LowBitCopy":
        rows, hidden_size = weight.shape
        row_bytes = ceil_div(hidden_size * bits, 8 * _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        copy = cls(
            bits,
            weight.new_empty(rows, row_bytes, dtype=torch.int8),
            weight.new_empty(rows, 4 if bits == 8 else 1, dtype=torch.float32),
            weight.new_empty(hidden_size, dtype=torch.bfloat16),
            weight.new_empty(hidden_size, dtype=torch.bfloat16),
            weight.new_ones(hidden_size, dtype=torch.float32),
            weight.new_empty(rows, dtype=torch.int32),
            stale := weight.new_ones((), dtype=torch.int32),
            _pinned_flag() if weight.is_cuda else stale,
        )
        if weight.is_cuda:
            weakref.finalize(copy, _SPARE_HOST_FLAGS.append, copy.stale_on_host)
        return copy

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, Tensor))

    def chunks(self) -> Iterator[slice]:
        """Yields slices of the rows, so that float64 temporaries stay small."""
        rows = ceil_div(_CHUNK_ELEMENTS[self.codes.device.type], len(self.mean))
        return (slice(first, first + rows) for first in range(0, len(self.codes), rows))

    def fill(self, weight: Tensor) -> None:
        """Rebuilds the copy in place, so that CUDA graphs which read it stay valid."""
        self.stale.fill_(1)  # A replay may come before the copy is complete.
        self._condition(weight)
        mean, column_scales = self.mean.double(), self.column_scales.double()
        for rows in self.chunks():
            scaled = weight[rows].double().div_(column_scales)
            codes, terms = _quantise(scaled, mean / column_scales, self.bits)
            self.codes[rows] = self._packed(codes)
            self.row_terms[rows] = terms[:, : self.row_terms.shape[1]]
        self.hashes.copy_(row_hashes(weight))
        self.stale.zero_()
        self.stale_on_host.zero_()

    def integers(self, rows: slice) -> Tensor:
        """Returns the int8 ``[rows, H]`` that the kernels multiply by."""
        codes = self.codes[rows]
        if self.bits == 4:
            codes = torch.cat([codes, codes << 4], 1) & -_NIBBLE_STEP | _NIBBLE_STEP // 2
        return codes[:, : len(self.mean)]

    def _packed(self, codes: Tensor) -> Tensor:
        padding = self.codes.shape[1] * 8 // self.bits - codes.shape[1]
        codes = torch.nn.functional.pad(codes.to(torch.int8), (0, padding))
        if self.bits == 8:
            return codes
        high, low = codes.chunk(2, 1)
        return high & -_NIBBLE_STEP | low >> 4 & _NIBBLE_STEP - 1

    def _condition(self, weight: Tensor) -> None:
        """Takes out the common offset, and evens out the columns. Any choice gives right tokens."""
        sums = weight.new_zeros(2, weight.shape[1], dtype=torch.float64)
        for rows in self.chunks():
            values = weight[rows].to(torch.float64, copy=True)
            values.masked_fill_(~(values.abs() < HUGE), 0)
            sums += torch.stack([values.sum(0), values.square_().sum(0)])
        mean, mean_square = sums / len(weight)
        spread = (mean_square - mean.square()).clamp(min=0).sqrt()
        self.mean.copy_(mean)
        self.column_scales.copy_(
            _beside_median(spread) ** _SPREAD_POWER / _beside_median(self.hint) ** _HINT_POWER
        )


def _pinned_flag() -> Tensor:
    try:
        return _SPARE_HOST_FLAGS.pop()
    except IndexError:
        return torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=True)


def _beside_median(sizes: Tensor) -> Tensor:
    return (sizes / sizes.median()).nan_to_num(1.0).clamp(1 / _RATIO_LIMIT, _RATIO_LIMIT)


def _quantise(scaled: Tensor, mean: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Returns codes and row terms from float64 rows and their mean, both over the column scales."""
    size = scaled.norm(dim=1) + mean.norm()
    wild = ~(size <= HUGE)[:, None]
    centred = scaled.sub_(mean).masked_fill_(wild, 0)
    peak = centred.norm(torch.inf, dim=1, keepdim=True).clamp(min=TINY)
    scale = (peak / _LARGEST_CODE[bits]).float().double()
    if bits == 8:
        codes = (centred / scale).round_()
    else:
        codes = (centred / (scale * _NIBBLE_STEP)).floor_().add_(0.5).mul_(_NIBBLE_STEP)
    drift = summing_error(scaled.shape[1]) * size + TINY
    error = centred.addcmul_(codes, scale, value=-1).norm(dim=1) + drift
    mass = _ACTIVATION_ERROR * scale[:, 0] * codes.norm(1, dim=1)
    terms = torch.cat([scale, torch.stack([error, mass, drift], 1) * _HEADROOM], 1)
    return codes, terms.masked_fill_(wild, torch.nan)
