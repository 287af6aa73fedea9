"""Estimates a step's time from the sizes of the weights, with no clock.

Times are in bytes: those that the device could read meanwhile. Only their ratios matter.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from mtp_ops.layers.quantization.experts import QuantizedExperts
from mtp_ops.layers.quantization.linear import PackedLinear
from mtp_ops.runtime import torch_compat
from mtp_ops.runtime.sizes import clamp
from mtp_ops.spec_decode.proposers.base import Proposer


class Device(NamedTuple):
    """docs/performance.md says where these figures come from."""

    layer_overhead: float  # The launches of a layer take so long.
    product_time: float  # A product of a weight and one token's activation takes so long.
    repacking: float  # The third and the fourth token each add this share to the reading.
    overlaps: bool  # It computes while it reads.
    doubling_overhead: float = (
        0  # A layer's small kernels take so much longer for twice the tokens.
    )
    noise_time: float = 0  # A sampled logit takes so long,
    sort_time: float = 0  # or so long under a filter with no top-k.


_GPU = Device(75e6, 1 / 85, 0, overlaps=True, doubling_overhead=6e6)
_CPU = Device(10e6, 0.27, 0.6, overlaps=False, noise_time=450, sort_time=2400)
# Without instructions for the dtype, a CPU takes a dot product for each token and row.
_EMULATING_CPU = _CPU._replace(product_time=1.6, repacking=0, overlaps=True)


class Weights(NamedTuple):
    """Those of one pass. A token meets ``expert_share`` of the routed ones, and all others."""

    layers: int
    dense_bytes: float
    dense_values: float
    routed_bytes: float = 0
    routed_values: float = 0
    expert_share: float = 1

    @classmethod
    def of_layers(cls, layers: Iterable[Any], expert_share: float) -> "Weights":
        layers = list(layers)
        experts = [p for each in layers for n, p in each.named_modules() if n.endswith(".experts")]
        (all_bytes, all_values), routed = _sizes(layers), _sizes(experts)
        return cls(
            len(layers), all_bytes - routed[0], all_values - routed[1], *routed, expert_share
        )

    @classmethod
    def of_head(cls, head: Any, read_share: float = 1) -> "Weights":
        """With the work around it, a head has about as many launches as a layer."""
        head_bytes, values = _sizes([head])
        return cls(1, head_bytes * read_share, values)

    def time(self, device: Device, tokens: int) -> float:
        touched = 1 - (1 - self.expert_share) ** tokens
        reading = self.dense_bytes + self.routed_bytes * touched
        reading *= 1 + device.repacking * clamp(tokens - 2, 0, 2)
        products = tokens * (self.dense_values + self.routed_values * self.expert_share)
        parts = reading, products * device.product_time
        work = math.hypot(*parts) if device.overlaps else sum(parts)
        overhead = device.layer_overhead + device.doubling_overhead * math.log2(tokens)
        return work + self.layers * overhead


def _sizes(modules: Iterable[nn.Module]) -> tuple[int, int]:
    """Returns the bytes of the weights, and their number."""
    size = values = 0
    for module in modules:
        size += sum(each.nbytes for each in (*module.parameters(), *module.buffers()))
        values += sum(weight.numel() for weight in module.parameters())
        for part in module.modules():
            packed = [part.packed] if isinstance(part, PackedLinear) else []
            packed += part.packed_weights().values() if isinstance(part, QuantizedExperts) else ()
            values += sum(each.out_features * each.in_features for each in packed)
    return size, values


class StepCost:
    """``draft_head_share`` is the share of the drafter's head that its screen reads."""

    def __init__(self, proposer: Proposer, draft_head_share: float) -> None:
        target, self._work = proposer.target, proposer.work
        self._rests = proposer.rests
        self._device = _GPU
        if target.device.type == "cpu":
            self._device = _CPU if torch_compat.cpu_has_matmul(target.dtype) else _EMULATING_CPU
        self._layers = Weights.of_layers(target.layers, target.expert_share)
        self._vocabulary = target.vocabulary
        self._head = Weights.of_head(target.head)
        self._drafting = [
            (
                Weights.of_layers(module.layers, module.expert_share),
                Weights.of_head(module.head, draft_head_share if module.head_weights else 1),
            )
            for module in proposer.modules[:1]
        ]

    def checking(self, requests: int, drafts: int) -> float:
        """Returns the time of the target's pass, without that of reading its caches."""
        tokens = requests * (1 + drafts)
        return self._layers.time(self._device, tokens) + self._head.time(self._device, tokens)

    def sampling(self, sorts: bool) -> float:
        """Returns the time of drawing from one row of logits that no top-k has cut."""
        return self._vocabulary * (self._device.sort_time if sorts else self._device.noise_time)

    def catching_up(self, tokens: int) -> float:
        """Returns the time in which a drafter that has rested reads so many tokens."""
        return self._drafting[0][0].time(self._device, tokens) if self._rests else 0

    def drafting(self, requests: int, depth: int) -> float:
        return sum(
            weights.time(self._device, requests * tokens)
            for parts in self._drafting
            for weights, passes in zip(parts, self._work(depth), strict=True)
            for tokens in passes
        )
