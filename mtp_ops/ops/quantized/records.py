"""Lays a quantised matrix out in the records that csrc/quantized/packed_weights.cuh reads.

A record holds 16 rows by 128 columns, so that a warp copies all that it needs in one piece:

1. The codes, in 16-byte vectors for the 32 threads in turn. A thread has the tensor cores' two
   rows, and of each 8 columns two. A word of 4-bit codes has the first of each such pair in its
   low half, so that one mask picks both.
2. For each group of columns, the rows' scales in the order 0, 8, 1, 9 and so on, since a thread's
   rows are 8 apart. If the rows share a scale, it is repeated to fill 16 bytes.
3. Any zero points, a byte each, in that order too.
4. Any global scale, repeated to fill 16 bytes.
"""

import functools
import re
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.quantized.matrix import CODE_BITS, SCALE_DTYPES, code_values
from mtp_ops.runtime.sizes import ceil_div

ROWS, COLUMNS = 16, 128
GROUP_SIZES = (128, 64, 32, 16)  # One instruction multiplies 16 columns.
_THREADS, _VECTOR_BYTES = 32, 16
_SCALE_TYPES = {str(dtype).removeprefix("torch."): dtype for dtype in SCALE_DTYPES}
_NAME = re.compile(
    rf"({'|'.join(CODE_BITS)}) ({'|'.join(_SCALE_TYPES)}) "
    rf"(1|{ROWS})x({'|'.join(map(str, GROUP_SIZES))})( zero_points)?( global_scale)?"
)


class Scheme(NamedTuple):
    """Says what a record holds. Ops take its name, such as ``uint4 float16 1x128 zero_points``."""

    code_type: str
    scale_dtype: torch.dtype
    group_rows: int
    group_size: int
    has_zero_points: bool
    has_global_scale: bool

    @property
    def name(self) -> str:
        scale_type = str(self.scale_dtype).removeprefix("torch.")
        extras = " zero_points" * self.has_zero_points + " global_scale" * self.has_global_scale
        return f"{self.code_type} {scale_type} {self.group_rows}x{self.group_size}{extras}"

    @property
    def section_bytes(self) -> tuple[int, int, int, int]:
        """These are the sizes of the codes, the scales, the zero points and the global scale."""
        groups = COLUMNS // self.group_size
        scales = ROWS * self.scale_dtype.itemsize if self.group_rows == 1 else _VECTOR_BYTES
        return (
            ROWS * COLUMNS * CODE_BITS[self.code_type] // 8,
            groups * scales,
            groups * ROWS * self.has_zero_points,
            _VECTOR_BYTES * self.has_global_scale,
        )

    @property
    def record_bytes(self) -> int:
        return sum(self.section_bytes)

    def records_shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        return ceil_div(rows, ROWS), ceil_div(columns, COLUMNS), self.record_bytes


@functools.cache
def scheme_named(name: str) -> Scheme:
    match = _NAME.fullmatch(name)
    if not match or not _can_be_packed(match[1], match[2], bool(match[5]), bool(match[6])):
        raise ValueError(f"scheme must be that of a PackedWeight, got {name!r}")
    code_type, scale_type, rows, columns, *extras = match.groups()
    return Scheme(code_type, _SCALE_TYPES[scale_type], int(rows), int(columns), *map(bool, extras))


def check_scheme(name: str, scheme: object) -> str:
    """Checks only the type, since Dynamo traces this. The op reads the name."""
    if not isinstance(scheme, str):
        raise TypeError(f"{name} must be a string, got {scheme!r}")
    return scheme


def _can_be_packed(code_type: str, scale_type: str, zero_points: bool, global_scale: bool) -> bool:
    if code_type == "e2m1":
        return scale_type == "float8_e4m3fn" and not zero_points
    if code_type == "e4m3":
        return scale_type == "float32" and not zero_points and not global_scale
    return scale_type != "float8_e4m3fn" and not global_scale


class Sections(NamedTuple):
    """Holds a matrix that is padded to whole records. Scales have a column for each group."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    global_scale: Tensor | None


def write(scheme: Scheme, sections: Sections) -> Tensor:
    """Returns uint8 ``[rows / 16, columns / 128, record_bytes]``."""
    codes, scales, zero_points, global_scale = sections
    grid = len(codes) // ROWS, codes.shape[1] // COLUMNS
    # This gives [tile, step, row in 8, thread of that row, upper or lower row, its 32 columns].
    codes = codes.reshape(grid[0], 2, 8, grid[1], 16, 4, 2).permute(0, 3, 2, 5, 1, 4, 6).flatten(5)
    if CODE_BITS[scheme.code_type] == 4:
        words = codes.unflatten(-1, (4, 2, 2, 2))  # Code 4a + 2b + c is nibble 4c + 2a + b.
        codes = (words[..., 0, :] | words[..., 1, :] << 4).mT
    vectors = scheme.section_bytes[0] // (_THREADS * _VECTOR_BYTES)
    codes = codes.reshape(*grid, _THREADS, vectors, _VECTOR_BYTES).transpose(2, 3)
    scales = _by_thread(scales)
    if scheme.group_rows > 1:
        scales = scales[..., :1].expand(-1, -1, _VECTOR_BYTES // scales.element_size())
    parts = [
        codes,
        scales,
        None if zero_points is None else _by_thread(zero_points),
        None if global_scale is None else global_scale.expand(*grid, _VECTOR_BYTES // 4),
    ]
    return torch.cat(
        [
            part.contiguous().view(-1).view(torch.uint8).view(*grid, size)
            for part, size in zip(parts, scheme.section_bytes, strict=True)
            if part is not None
        ],
        dim=2,
    )


def read(scheme: Scheme, records: Tensor) -> Sections:
    """Undoes :func:`write`, without waiting for the device. There must be at least one record.

    Each row gets its own global scale.
    """
    tiles, steps, _ = records.shape
    codes, scales, zero_points, global_scale = records.split(list(scheme.section_bytes), dim=2)
    codes = codes.unflatten(2, (-1, _THREADS, _VECTOR_BYTES)).transpose(2, 3)
    if CODE_BITS[scheme.code_type] == 4:
        halves = codes.unflatten(-1, (-1, 2, 2))
        codes = torch.stack([halves & 15, halves >> 4], -1).movedim(-3, -1)
    codes = codes.reshape(tiles, steps, 8, 4, 2, 16, 2).permute(0, 4, 2, 1, 5, 3, 6)
    groups = steps * COLUMNS // scheme.group_size
    scales = scales.reshape(-1).clone().view(scheme.scale_dtype).view(tiles, groups, -1)
    if scheme.group_rows > 1:
        scales = scales[..., :1].expand(-1, -1, ROWS)
    return Sections(
        codes.reshape(tiles * ROWS, steps * COLUMNS),
        _by_row(scales),
        _by_row(zero_points.reshape(tiles, groups, ROWS)) if scheme.has_zero_points else None,
        _global_scales(global_scale) if scheme.has_global_scale else None,
    )


def expand(scheme: Scheme, records: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the padded matrix's weights, as ``QuantizedMatrix.dequantize`` rounds them."""
    if not records.numel():
        return records.new_empty(len(records) * ROWS, records.shape[1] * COLUMNS, dtype=dtype)
    codes, scales, zero_points, global_scale = read(scheme, records)
    scales = scales.float() if global_scale is None else scales.float() * global_scale
    values = code_values(
        scheme.code_type,
        codes.unflatten(1, (-1, scheme.group_size)),
        None if zero_points is None else zero_points[..., None],
    )
    return values.mul_(scales[..., None]).flatten(1).to(dtype)


def _global_scales(section: Tensor) -> Tensor:
    """Returns ``[rows, 1]``, since the records may be those of several matrices in a row."""
    return (
        section[:, 0].reshape(-1).clone().view(torch.float32)[::4, None].repeat_interleave(ROWS, 0)
    )


def _by_thread(values: Tensor) -> Tensor:
    """Turns ``[rows, groups]`` into ``[rows / 16, groups, 16]``."""
    tiles, groups = len(values) // ROWS, values.shape[1]
    return values.reshape(tiles, 2, ROWS // 2, groups).permute(0, 3, 2, 1).flatten(2)


def _by_row(values: Tensor) -> Tensor:
    return values.unflatten(2, (ROWS // 2, 2)).permute(0, 3, 2, 1).flatten(0, 2)
