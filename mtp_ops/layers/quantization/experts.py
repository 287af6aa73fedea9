"""Takes the place of transformers' experts, when their weights stay quantised."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from mtp_ops.layers.quantization.linear import PackedModule
from mtp_ops.layers.quantization.read_only_weight import refuse_write
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantized_linear import quantized_linear
from mtp_ops.ops.quantized.records import check_scheme
from mtp_ops.runtime import registry
from mtp_ops.runtime.signature import Ids, Values

Weights = Sequence[PackedWeight]


def quantized_experts(blank: nn.Module, gate: Weights, up: Weights, down: Weights) -> nn.Module:
    """Returns the module to run for transformers' ``blank``, from each expert's three weights."""
    count, hidden, inner = blank.get_parameter("down_proj").shape
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    for (name, shape), weights in zip(shapes.items(), (gate, up, down), strict=True):
        if [(each.out_features, each.in_features) for each in weights] != [shape] * count:
            raise ValueError(f"{name} must hold {count} weights of shape {list(shape)}")
    return QuantizedExperts(gate, up, down, blank.get_submodule("act_fn"))


class QuantizedExperts(nn.Module):
    """Rounds as transformers' ``grouped_mm`` experts do. It waits for the device."""

    def __init__(self, gate: Weights, up: Weights, down: Weights, act_fn: nn.Module) -> None:
        super().__init__()
        self.num_experts, self.act_fn = len(gate), act_fn
        # Under a linear's name, peft would try to put an adapter on each of these.
        self.gates, self.ups, self.downs = _Projection(gate), _Projection(up), _Projection(down)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = top_k_index.flatten()
        rows = hidden_states.repeat_interleave(top_k_index.shape[1], dim=0)
        rows = self.act_fn(self.gates(rows, experts)) * self.ups(rows, experts)
        rows = self.downs(rows, experts).unflatten(0, top_k_index.shape)
        return (rows * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def packed_weights(self) -> dict[str, PackedWeight]:
        """Returns each matrix by the name of its linear in a checkpoint, such as ``0.up_proj``."""
        projections: dict[str, Any]
        projections = {"gate_proj": self.gates, "up_proj": self.ups, "down_proj": self.downs}
        return {
            f"{expert}.{name}": _weight_at(stack.packed, place)
            for name, projection in projections.items()
            for stack in projection
            for expert, place in enumerate(stack.places.tolist())
            if place >= 0
        }

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        if any(prefix + name in state for name in ("gate_up_proj", "down_proj")):
            refuse_write()  # With strict=False, torch would pass over it.
        super()._load_from_state_dict(state, prefix, *rest)


class _Projection(nn.ModuleList):
    """Has a stack for each way in which the experts are packed, and so mostly a single one."""

    def __init__(self, weights: Weights) -> None:
        alike = defaultdict(list)
        for expert, weight in enumerate(weights):
            alike[weight.scheme, None if weight.order is None else len(weight.order)].append(expert)
        super().__init__(_Stack(weights, experts) for experts in alike.values())

    def forward(self, rows: Tensor, experts: Tensor) -> Tensor:
        first, *others = [stack(rows, experts) for stack in self]
        return sum(others, first)


class _Stack(PackedModule):
    """Holds some experts' weights along a first dimension, and gives zeros for the others' rows."""

    places: Tensor

    def __init__(self, weights: Weights, experts: list[int]) -> None:
        own = [weights[expert] for expert in experts]
        orders = [each.order for each in own if each.order is not None]
        records = torch.stack([each.records for each in own])
        order = torch.stack(orders) if orders else None
        super().__init__(own[0]._replace(records=records, order=order))
        self.register_buffer("places", torch.full((len(weights),), -1, device=records.device))
        self.places[experts] = torch.arange(len(experts), device=records.device)

    def forward(self, rows: Tensor, experts: Tensor) -> Tensor:
        places = self.places[experts]
        if rows.requires_grad:  # The op has no gradients.
            return _products(rows, places, self.packed)
        return torch.ops.mtp.quantized_grouped_linear(
            rows, places, self.records, self.order, scheme=self.scheme,
            out_features=self.out_features,
        )  # fmt: skip


def _weight_at(stack: PackedWeight, place: int) -> PackedWeight:
    order = None if stack.order is None else stack.order[place]
    return stack._replace(records=stack.records[place], order=order)


def _products(input: Tensor, places: Tensor, stack: PackedWeight) -> Tensor:
    output = input.new_zeros(len(input), stack.out_features)
    in_order, rows = places.sort(stable=True)
    chosen, counts = in_order.unique_consecutive(return_counts=True)
    for place, own in zip(chosen.tolist(), rows.split(counts.tolist()), strict=False):
        if 0 <= place < len(stack.records):
            # Under autocast, the product may have another dtype.
            output[own] = quantized_linear(input[own], _weight_at(stack, place)).to(input.dtype)
    return output


@registry.register("quantized_grouped_linear")
class _GroupedLinear(registry.Op):
    """Multiplies each row of ``input`` ``[S, K]`` by the stacked weight that ``places`` names.

    A place outside the stack gives zeros. The op hides a loop that waits for the device, so that a
    layer still compiles as one graph. It cannot be captured.
    """

    input: Annotated[Tensor, Values("S", "K")]
    places: Annotated[Tensor, Ids("S")]
    records: Tensor
    order: Tensor | None
    _: KW_ONLY
    scheme: Annotated[str, check_scheme]
    out_features: int

    def fake(self) -> Tensor:
        return self.input.new_empty(self.input.shape[0], self.out_features)

    def reference(self) -> Tensor:
        sizes = self.out_features, self.input.shape[1]
        stack = PackedWeight(self.records, self.order, self.scheme, *sizes)
        return _products(self.input, self.places, stack)

    def kernel(self) -> Tensor:
        return self.reference()
