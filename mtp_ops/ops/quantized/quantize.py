"""Rounds a matrix of floats to the nearest codes, with no calibration data."""

import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.ops.quantized.matrix import (
    SYMMETRIC_ZERO_POINT,
    QuantizedMatrix,
    code_values,
    groups_of,
)
from mtp_ops.runtime import checks

WHOLE = sys.maxsize  # A block with this many rows or columns has all of them.
_E4M3_MAX, _E2M1_MAX, _UINT4_MAX = 448.0, 6.0, 15
_INTEGERS_BY_BYTES = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Recipe(NamedTuple):
    """Says how a matrix is quantised. The rows and columns of a ``block`` share a scale."""

    code_type: str
    block: tuple[int, int]
    has_zero_points: bool = False
    scale_dtype: torch.dtype | None = None  # With None, the scales have the weights' dtype.


NVFP4 = Recipe("e2m1", (1, 16), scale_dtype=torch.float8_e4m3fn)
METHODS = {
    "fp8": Recipe("e4m3", (128, 128), scale_dtype=torch.float32),
    "int4": Recipe("uint4", (1, 128), has_zero_points=True),
}


def quantize(weight: Tensor, method: str) -> QuantizedMatrix:
    """Quantises ``[N, K]`` on its device. A NaN or an infinity raises ValueError.

    ``"fp8"`` gives e4m3 codes, with an fp32 scale for each block of 128 by 128. ``"int4"`` gives
    each 128 columns of a row a zero point, and a scale in the weight's dtype.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be {' or '.join(map(repr, METHODS))}, got {method!r}")
    checks.dtype_in("weight", checks.tensor("weight", weight), checks.VALUE_DTYPES)
    checks.dimensions("weight", weight, "N", "K")
    return quantize_as(weight.detach(), METHODS[method])


def quantize_as(weight: Tensor, recipe: Recipe) -> QuantizedMatrix:
    if not weight.isfinite().all():
        raise ValueError("weight must be finite to be quantised, but has a NaN or an infinity")
    rows, columns = weight.shape
    height, width = (max(1, min(sizes)) for sizes in zip(recipe.block, weight.shape, strict=True))
    # Zeros widen no block's range, since every range includes zero.
    padded = F.pad(weight, [0, -columns % width, 0, -rows % height]).float()
    blocks = padded.reshape(len(padded) // height, height, padded.shape[1] // width, width)
    low = blocks.amin((1, 3), keepdim=True).clamp_(max=0)
    high = blocks.amax((1, 3), keepdim=True).clamp_(min=0)
    sizes, dtype = torch.maximum(high, -low), recipe.scale_dtype or weight.dtype
    zero_points = global_scale = None
    if recipe.code_type == "e4m3":
        scales = _rounded(sizes / _E4M3_MAX, dtype)
        values = (blocks / scales.float()).clamp_(-_E4M3_MAX, _E4M3_MAX)
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
    elif recipe.code_type == "e2m1":
        global_scale = _rounded(sizes.max() / (_E2M1_MAX * _E4M3_MAX), torch.float32)
        scales = _rounded(sizes / _E2M1_MAX / global_scale, dtype)
        codes = _e2m1_codes(blocks / (scales.float() * global_scale))
    elif recipe.has_zero_points:
        scales = _rounded(high / _UINT4_MAX - low / _UINT4_MAX, dtype)
        zero_points = _uint4_codes(-low, scales, 0)
        codes = _uint4_codes(blocks, scales, zero_points)
    else:
        scales = _rounded(sizes / (_UINT4_MAX / 2), dtype)
        codes = _uint4_codes(blocks, scales, SYMMETRIC_ZERO_POINT)

    bands = groups_of(rows, height, weight.device)
    return QuantizedMatrix(
        recipe.code_type,
        codes.view(padded.shape)[:rows, :columns],
        scales[bands, 0, :, 0],
        groups_of(columns, width, weight.device),
        None if zero_points is None else zero_points[bands, 0, :, 0],
        global_scale,
    )


def _rounded(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds up, so that the codes still reach the largest weight. No scale is zero."""
    scales = scales.clamp(torch.finfo(torch.float32).tiny, torch.finfo(dtype).max)
    nearest = scales.to(dtype)
    bits = nearest.view(_INTEGERS_BY_BYTES[dtype.itemsize])
    return (bits + (nearest.float() < scales)).view(dtype)


def _uint4_codes(values: Tensor, scales: Tensor, zero_points: Tensor | int) -> Tensor:
    return (values / scales.float()).round_().add_(zero_points).clamp_(0, _UINT4_MAX).byte()


def _e2m1_codes(values: Tensor) -> Tensor:
    sizes = code_values("e2m1", torch.arange(8, dtype=torch.uint8, device=values.device), None)
    nearest = torch.bucketize(values.abs(), (sizes[:-1] + sizes[1:]) / 2, out_int32=True)
    return nearest.byte() | (values < 0).byte() << 3
