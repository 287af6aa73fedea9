"""Gives a format the tensors of one layer, and the checks and steps that formats share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from mtp_ops.layers.quantization.window import Window, length_of, shifted, units_of
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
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

    def read(self, name: str, *index: slice) -> Tensor:
        """Reads only these ranges of the first dimensions, to the CPU and as they are stored."""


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

    def read(self, part: str, device: torch.device, *index: slice) -> Tensor:
        return self.tensors.read(self.name(part), *index).to(device)

    def read_nibbles(self, part: str, device: torch.device, window: Window, packed: int) -> Tensor:
        """Returns a window of 4-bit codes as uint8. ``packed`` is the dimension that they share."""
        per_word, index = 2 * self.dtype(part).itemsize, list(window)
        index[packed] = units_of(window[packed], per_word)
        codes = nibbles(self.read(part, device, *index).movedim(packed, -1))
        own = shifted(window[packed], -index[packed].start * per_word)
        return codes[:, own].movedim(-1, packed)

    def read_scales(
        self, part: str, device: torch.device, shape: Sequence[int], block: Sequence[int],
        blocks: Window,
    ) -> Tensor:  # fmt: skip
        """Returns a window of the grid of scales that :meth:`check_scales` has checked."""
        spans = (span for span, size, step in zip(blocks, shape, block, strict=True) if size > step)
        index = [slice(0, 1) if size == 1 else next(spans) for size in self.shape(part)]
        return self.read(part, device, *index).reshape(*map(length_of, blocks))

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
    # A single word counts as contiguous whatever its stride.
    octets = packed.contiguous().as_strided((packed.numel(),), (1,)).view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).view(*packed.shape[:-1], -1)


def blocks_under(
    window: Window, shape: Sequence[int], block: Sequence[int], shuffled: bool
) -> Window:
    """Returns the blocks whose scales a window needs. Shuffled columns may lie in any group."""
    return (window._replace(columns=slice(0, shape[1])) if shuffled else window).blocks(block)


def in_blocks(
    code_type: str,
    codes: Tensor,
    scales: Tensor,
    block: Sequence[int],
    window: Window,
    *,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> QuantizedMatrix:
    """Returns a window of a matrix, from its codes and the scales of :func:`blocks_under` it.

    ``groups`` may shuffle the columns, and has all of the matrix's.
    """
    bands, own_groups = (
        torch.arange(span.start, span.stop, device=codes.device) // step - span.start // step
        for span, step in zip(window, block, strict=True)
    )
    scales = scales.float() if scales.dtype == torch.float64 else scales
    matrix = QuantizedMatrix(
        code_type,
        codes,
        scales[bands],
        own_groups if groups is None else groups[window.columns].long(),
        zero_points,
        None if global_scale is None else global_scale.float().reshape(()),
    )
    if groups is not None and (most := int(groups.unique(return_counts=True)[1].max())) > block[1]:
        raise ValueError(f"its g_idx puts {most} columns in a group, but group_size is {block[1]}")
    return matrix
