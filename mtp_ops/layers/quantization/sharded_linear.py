"""Cuts a rank's part out of a linear or of experts, whether they are quantised or not."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mtp_ops.layers.quantization.experts import QuantizedExperts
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
        return PackedLinear(_part(linear.packed, outputs, inputs), bias, linear.weight.dtype)
    return ShardedLinear(copy_of(whole.weight[outputs, inputs]), bias)


def shard_experts(experts: Any, features: slice) -> nn.Module:
    """Leaves every expert these of its inner features, so that all ranks have equal work."""
    every = slice(None)
    if isinstance(experts, QuantizedExperts):
        weights, count = experts.packed_weights(), experts.num_experts
        cuts = {"gate": (features, every), "up": (features, every), "down": (every, features)}
        gate, up, down = (
            [_part(weights[f"{expert}.{name}_proj"], *cut) for expert in range(count)]
            for name, cut in cuts.items()
        )
        return QuantizedExperts(gate, up, down, experts.act_fn)
    halves = experts.gate_up_proj.unflatten(1, (2, -1))[:, :, features]
    experts.gate_up_proj = copy_of(halves.flatten(1, 2))
    experts.down_proj = copy_of(experts.down_proj, every, every, features)
    experts.intermediate_dim = experts.down_proj.shape[2]
    return experts


def _part(packed: PackedWeight, outputs: slice | Tensor, inputs: slice) -> PackedWeight:
    return PackedWeight.pack(packed.unpack().part(outputs, inputs))


class ShardedLinear(nn.Module):
    def __init__(self, weight: Any, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)
