"""In the plain format, a weight is one tensor of floats under its own name."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.quantization import registry
from mtp_ops.layers.quantization.base import FLOAT_DTYPES, WeightFormat


class Plain(WeightFormat):
    description = "floats of 16 bits or more"

    @staticmethod
    def is_declared_by(settings: Mapping[str, Any]) -> bool:
        return not settings

    def find(self, names: Collection[str]) -> dict[str, list[str]]:
        return {name: [name] for name in names}

    def shape(self, name: str) -> list[int]:
        return self.tensors.shape(name)

    def dequantize(self, name: str, device: torch.device) -> Tensor:
        if (weight := self.tensors.read(name)).dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"{name} is quantised as {weight.dtype}; weights must be {registry.supported()}"
            )
        return weight


FORMAT = Plain
