"""Describes a quantised matrix by its codes and scales, whatever a checkpoint packs them in."""

import dataclasses
from typing import Self

import torch
from torch import Tensor

from mtp_ops.runtime import checks

CODE_BITS = {"e4m3": 8, "uint4": 4, "e2m1": 4}
SCALE_DTYPES = (*checks.VALUE_DTYPES, torch.float8_e4m3fn)
SYMMETRIC_ZERO_POINT = 8
# The kernels multiply a scale by up to 2^14 before they apply it.
_MAX_SCALE = 2.0**100
_E4M3_NAN = 0x7F


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """Stands for the ``[N, K]`` weights ``(code - zero_point) * (scale * global_scale)``.

    ``codes`` is uint8 ``[N, K]``, with the bits of one ``code_type`` in each element. ``scales`` is
    ``[N, G]``, and ``groups`` ``[K]`` says which of them each column takes, in any order.
    Only uint4 has ``zero_points``, as uint8 ``[N, G]``; without them they are all 8.
    Only e2m1 has a ``global_scale``, which is one fp32 value, and its scales are float8_e4m3fn.
    A NaN, an infinity or a code out of range raises ValueError.
    """

    code_type: str
    codes: Tensor
    scales: Tensor
    groups: Tensor
    zero_points: Tensor | None = None
    global_scale: Tensor | None = None

    def __post_init__(self) -> None:
        self._check_shapes()
        self._check_values()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns ``[N, K]``. The products are taken in fp32, and then rounded to ``dtype``."""
        check_float_dtype(dtype)
        zero_points = None if self.zero_points is None else self.zero_points[:, self.groups]
        values = code_values(self.code_type, self.codes, zero_points)
        return values.mul_(self._whole_scales()[:, self.groups]).to(dtype)

    def part(self, rows: slice | Tensor, columns: slice) -> Self:
        """Returns these rows and columns. A cut may fall inside a group."""
        return dataclasses.replace(
            self,
            codes=self.codes[rows][:, columns],
            scales=self.scales[rows],
            groups=self.groups[columns],
            zero_points=None if self.zero_points is None else self.zero_points[rows],
        )

    def _whole_scales(self) -> Tensor:
        scales = self.scales.float()
        return scales if self.global_scale is None else scales * self.global_scale

    def _check_shapes(self) -> None:
        if self.code_type not in CODE_BITS:
            raise ValueError(
                f"code_type must be one of {', '.join(CODE_BITS)}, got {self.code_type!r}"
            )
        codes, scales = self.codes, self.scales
        optional = {"zero_points": self.zero_points, "global_scale": self.global_scale}
        checks.tensors(codes=codes, scales=scales, groups=self.groups)
        checks.optional_tensors(**optional)
        checks.dtype_in("codes", codes, (torch.uint8,))
        checks.dimensions("codes", codes, "N", "K")
        is_nvfp4 = self.code_type == "e2m1"
        checks.dtype_in(
            "scales", scales, (torch.float8_e4m3fn,) if is_nvfp4 else checks.VALUE_DTYPES
        )
        checks.dimensions("scales", scales, "N", "G")
        checks.shape("scales", scales, (len(codes), scales.shape[1]), "to match codes")
        checks.ids("groups", self.groups, codes.shape[1:], "to match codes")
        if self.zero_points is not None:
            if self.code_type != "uint4":
                raise ValueError(f"only uint4 codes have zero_points, not {self.code_type}")
            checks.dtype_in("zero_points", self.zero_points, (torch.uint8,))
            checks.shape("zero_points", self.zero_points, scales.shape, "to match scales")
        if self.global_scale is not None:
            if not is_nvfp4:
                raise ValueError(f"only e2m1 codes have a global_scale, not {self.code_type}")
            checks.dtype_in("global_scale", self.global_scale, (torch.float32,))
            checks.shape("global_scale", self.global_scale, (), "for one value")
        checks.same_device("codes", codes, scales=scales, groups=self.groups, **optional)

    def _check_values(self) -> None:
        count = self.scales.shape[1]
        if ((self.groups < 0) | (self.groups >= count)).any():
            raise ValueError(f"groups must lie from 0 to {count - 1}, to match scales")
        if self.code_type == "e4m3":
            if (self.codes & _E4M3_NAN == _E4M3_NAN).any():
                raise ValueError("codes must not be NaN")
        elif (self.codes > 15).any():
            raise ValueError(f"{self.code_type} codes must be at most 15, got {self.codes.max()}")
        if self.zero_points is not None and (self.zero_points > 15).any():
            raise ValueError(f"zero_points must be at most 15, got {self.zero_points.max()}")
        if not ((sizes := self._whole_scales().abs()) <= _MAX_SCALE).all():
            raise ValueError(f"scales must be finite and at most 2^100, got {sizes.max()}")


def check_float_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be one of torch's float types, got {dtype!r}")


def code_values(code_type: str, codes: Tensor, zero_points: Tensor | None) -> Tensor:
    """Returns what the codes stand for before any scale, as a new fp32 tensor."""
    if code_type == "uint4":
        return codes.float().sub_(SYMMETRIC_ZERO_POINT if zero_points is None else zero_points)
    # The bits go to their places in an fp16, whose exponent has a larger bias. That is several
    # times faster on a CPU than torch's own cast of 8-bit floats.
    if code_type == "e4m3":
        bits, bias = codes.view(torch.int8).short().mul_(1 << 7).bitwise_and_(~0x4000), 8
    else:
        bits, bias = (codes << 4).view(torch.int8).short().mul_(1 << 5).bitwise_and_(~0x7000), 14
    return bits.view(torch.float16).float().mul_(2**bias)


def groups_of(columns: int, group_size: int, device: torch.device) -> Tensor:
    """Returns the ``groups`` of a matrix whose neighbouring columns share their scales."""
    return torch.arange(columns, device=device) // group_size
