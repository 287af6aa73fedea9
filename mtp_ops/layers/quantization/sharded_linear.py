"""Holds a rank's part of a linear, whether it is quantised or not."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mtp_ops.layers.quantization.linear import PackedLinear, QuantizedLinear


def as_shard(linear: Any) -> nn.Module:
    """Returns a module with the weight and the bias of a linear that was loaded in part.

    It is not an ``nn.Linear``, which peft would take for a whole layer.
    """
    if type(linear) not in (nn.Linear, QuantizedLinear):
        raise TypeError(f"only a linear can be sharded, got a {type(linear).__name__}")
    linear.requires_grad_(False)
    if isinstance(linear, QuantizedLinear):
        return PackedLinear(linear.packed, linear.bias, linear.weight.dtype)
    return ShardedLinear(linear.weight, linear.bias)


class ShardedLinear(nn.Module):
    def __init__(self, weight: Any, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)
