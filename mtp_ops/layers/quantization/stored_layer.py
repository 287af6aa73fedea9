"""Gives a format the tensors of one layer, and the checks and steps that formats share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from mtp_ops.ops.quantized.matrix import QuantizedMatrix, groups_of
from mtp_ops.ops.quantized.quantize import WHOLE
from mtp_ops.runtime.sizes import ceil_div

FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64)


class Tensors(Protocol):
    """Gives the tensors of a checkpoint, by their stored names."""

    source: str

    def shape(self, name: str) -> list[int]:
        """Reads only a header."""

    def stored_dtype(self, name: str) -> torch.dtype:
        """Reads only a header."""

    def read(self, name: str) -> Tensor:
        """Returns the tensor on the CPU, as it is stored."""


class StoredLayer:
    """A part is what a tensor is called within its ``module``, such as ``weight_scale``.

    ``names`` maps the parts to their stored names. Asking for an absent part raises ValueError.
    """

    def __init__(self, tensors: Tensors, module: str, names: Mapping[str, str]) -> None:
        self.tensors, self.module, self.names = tensors, module, names

    def __contains__(self, part: str) -> bool:
        return part in self.names

    def name(self, part: str) -> str:
        if part not in self.names:
            raise ValueError(
                f"weights are missing from {self.tensors.source}: {self.module}.{part}"
            )
        return self.names[part]

    def shape(self, part: str) -> list[int]:
        return self.tensors.shape(self.name(part))

    def dtype(self, part: str) -> torch.dtype:
        return self.tensors.stored_dtype(self.name(part))

    def read(self, part: str, device: torch.device) -> Tensor:
        return self.tensors.read(self.name(part)).to(device)

    def check_dtype(self, part: str, dtypes: Collection[torch.dtype]) -> None:
        if (dtype := self.dtype(part)) not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise ValueError(f"{self.name(part)} is quantised as {dtype}, but must be {expected}")

    def check(
        self, part: str, dtypes: Collection[torch.dtype], shape: Sequence[int], reason: str
    ) -> None:
        self.check_dtype(part, dtypes)
        check_shape(self.name(part), self.shape(part), shape, reason)

    def matrix_shape(self, part: str, dtypes: Collection[torch.dtype]) -> list[int]:
        """Returns the shape of a part that must be a matrix of one of these dtypes."""
        self.check_dtype(part, dtypes)
        if len(shape := self.shape(part)) != 2 or not all(shape):
            raise ValueError(f"{self.name(part)} has shape {shape}, but must be a matrix")
        return shape

    def check_scales(self, part: str, shape: Sequence[int], block: Sequence[int]) -> None:
        """There must be a scale for each block. Writers may drop the dimensions of size 1."""
        grid = [ceil_div(size, step) for size, step in zip(shape, block, strict=True)]
        if [size for size in self.shape(part) if size != 1] != [size for size in grid if size != 1]:
            sizes = [
                size if step == WHOLE else step for size, step in zip(shape, block, strict=True)
            ]
            reason = f"{list(shape)} in blocks of {sizes}"
            check_shape(self.name(part), self.shape(part), grid, reason)


def check_shape(name: str, shape: Sequence[int], expected: Sequence[int], reason: str) -> None:
    if list(shape) != list(expected):
        raise ValueError(f"{name} has shape {list(shape)}, but {reason} needs {list(expected)}")


def nibbles(packed: Tensor) -> Tensor:
    """Unpacks the last dimension of bytes or words into uint8, with the lowest four bits first."""
    octets = packed.contiguous().view(-1).view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).view(*packed.shape[:-1], -1)


def in_blocks(
    code_type: str,
    codes: Tensor,
    scales: Tensor,
    block: Sequence[int],
    *,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> QuantizedMatrix:
    """Returns the matrix with a scale for each block. ``groups`` may shuffle the columns."""
    (rows, columns), (height, width) = codes.shape, block
    scales = scales.float() if scales.dtype == torch.float64 else scales
    scales = scales.reshape(ceil_div(rows, height), ceil_div(columns, width))
    matrix = QuantizedMatrix(
        code_type,
        codes,
        scales[groups_of(rows, height, codes.device)],
        groups_of(columns, width, codes.device) if groups is None else groups.long(),
        zero_points,
        None if global_scale is None else global_scale.float().reshape(()),
    )
    if groups is not None and (most := int(matrix.groups.bincount().max())) > width:
        raise ValueError(f"its g_idx puts {most} columns in a group, but group_size is {width}")
    return matrix
