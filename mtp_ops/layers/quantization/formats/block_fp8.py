"""Block FP8, as DeepSeek-V3 stores it, has e4m3 values and a scale for each block of a matrix."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.quantization.base import FLOAT_DTYPES, Tensors, WeightFormat, check_shape
from mtp_ops.runtime.sizes import ceil_div

_SCALE = "_scale_inv"  # It multiplies, despite its name.
_DEFAULT_BLOCK = [128, 128]


class BlockFp8(WeightFormat):
    description = f"block FP8 (float8_e4m3fn with weight{_SCALE})"

    def __init__(self, tensors: Tensors, settings: Mapping[str, Any]) -> None:
        super().__init__(tensors, settings)
        match block := settings.get("weight_block_size", _DEFAULT_BLOCK):
            case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
                self._block = [outputs, inputs]
            case _:
                raise ValueError(
                    f"weight_block_size in {tensors.source} must be two positive integers, "
                    f"got {block!r}"
                )

    @staticmethod
    def is_declared_by(settings: Mapping[str, Any]) -> bool:
        return settings.get("quant_method") == "fp8" and bool(settings.get("weight_block_size"))

    def find(self, names: Collection[str]) -> dict[str, list[str]]:
        scaled = [name.removesuffix(_SCALE) for name in names if name.endswith(_SCALE)]
        return {name: [name, name + _SCALE] for name in scaled}

    def shape(self, name: str) -> list[int]:
        shape = self.tensors.shape(name)
        blocks = [ceil_div(shape[dim], self._block[dim]) for dim in _blocked_dims(len(shape))]
        reason = f"{shape} in blocks of {self._block}"
        check_shape(name + _SCALE, self.tensors.shape(name + _SCALE), shape[:-2] + blocks, reason)
        return shape

    def dequantize(self, name: str, device: torch.device) -> Tensor:
        weight, scale = self.tensors.read(name), self.tensors.read(name + _SCALE).to(device)
        if weight.dtype not in (torch.float8_e4m3fn, *FLOAT_DTYPES):
            raise ValueError(
                f"{name} is quantised as {weight.dtype}, but its {name + _SCALE} is for "
                f"float8_e4m3fn"
            )
        if not scale.is_floating_point():
            raise ValueError(f"{name + _SCALE} must be floating-point, got {scale.dtype}")
        for dim in _blocked_dims(weight.dim()):
            scale = scale.float().repeat_interleave(self._block[dim], dim)
            scale = scale.narrow(dim, 0, weight.shape[dim])
        return weight.to(device).float() * scale


def _blocked_dims(count: int) -> range:
    """Blocks divide the last two dimensions, so each expert of a stack has its own scales."""
    return range(-min(count, 2), 0)


FORMAT = BlockFp8
