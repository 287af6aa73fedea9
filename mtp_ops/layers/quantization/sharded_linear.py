"""Cuts a rank's part out of a linear, whether its weight is quantised or not."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mtp_ops.layers.quantization.linear import PackedLinear, QuantizedLinear
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.parallel.layers import copy_of


def shard_linear(linear: nn.Module, outputs: slice | Tensor, inputs: slice) -> nn.Module:
    """Returns a module for these features, with those outputs' bias, in memory of its own.

    It is not an ``nn.Linear``, which peft would take for a whole layer.
    """
    if type(linear) not in (nn.Linear, QuantizedLinear):
        raise TypeError(f"only a linear can be sharded, got a {type(linear).__name__}")
    whole: Any = linear
    bias = None if whole.bias is None else copy_of(whole.bias[outputs])
    if isinstance(linear, QuantizedLinear):
        packed = PackedWeight.pack(linear.packed.unpack().part(outputs, inputs))
        return PackedLinear(packed, bias, linear.weight.dtype)
    return _ShardedLinear(copy_of(whole.weight[outputs, inputs]), bias)


class _ShardedLinear(nn.Module):
    def __init__(self, weight: Any, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)
