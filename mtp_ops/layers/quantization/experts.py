"""Takes the place of transformers' experts, when their weights stay quantised."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mtp_ops.layers.quantization.linear import PackedModule
from mtp_ops.layers.quantization.read_only_weight import refuse_write
from mtp_ops.ops.experts import grouped_linear
from mtp_ops.ops.experts.fused_experts import Weight, fused_experts
from mtp_ops.ops.experts.stack import Stack
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.runtime import torch_compat

# Takes rows and the expert of each. An id outside the experts gives zeros.
Projection = Callable[[Tensor, Tensor], Tensor]
Gating = Callable[[Tensor, Tensor], Tensor]  # Joins the results of the gate and the up.
Weights = Sequence[PackedWeight]
# The last two are transformers' classes.
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


def quantized_experts(blank: nn.Module, gate: Weights, up: Weights, down: Weights) -> nn.Module:
    """Returns the module to run for transformers' ``blank``, from each expert's three weights."""
    count, hidden, inner = blank.get_parameter("down_proj").shape
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    for (name, shape), weights in zip(shapes.items(), (gate, up, down), strict=True):
        if [(each.out_features, each.in_features) for each in weights] != [shape] * count:
            raise ValueError(f"{name} must hold {count} weights of shape {list(shape)}")
    return QuantizedExperts(gate, up, down, blank.get_submodule("act_fn"))


def activation_name(module: nn.Module) -> str | None:
    """Returns the ops' name for it, if they have it."""
    return _ACTIVATIONS.get(type(module).__name__)


def unfused_experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, gating: Gating, *projections: Projection
) -> Tensor:
    """Serves where ``fused_experts`` does not, with a launch for the gate, the up and the down."""
    gate, up, down = projections
    rows, experts = hidden.repeat_interleave(ids.shape[1], dim=0), ids.flatten()
    rows = down(gating(gate(rows, experts), up(rows, experts)), experts)
    return (rows.unflatten(0, ids.shape) * weights[..., None].float()).sum(1).to(hidden.dtype)


class QuantizedExperts(nn.Module):
    """An index outside the experts adds nothing."""

    def __init__(self, gate: Weights, up: Weights, down: Weights, act_fn: nn.Module) -> None:
        super().__init__()
        self.num_experts, self.act_fn = len(gate), act_fn
        # Under a linear's name, peft would try to put an adapter on each of these.
        self.gates, self.ups, self.downs = _Projection(gate), _Projection(up), _Projection(down)
        self._is_regular = (
            all(len(each) == 1 for each in (self.gates, self.ups, self.downs))
            and all(each[0].order is None for each in (gate, up, down))
            and gate[0].scheme == up[0].scheme
        )

    def stacks(self) -> list[Weight] | None:
        """Returns the three projections, if ``fused_experts`` can take them."""
        projections: tuple[Any, ...] = self.gates, self.ups, self.downs
        # A model with hooks is never compiled.
        has_hooks = not torch.compiler.is_compiling() and torch_compat.is_altered(self.act_fn)
        fuses = self._is_regular and activation_name(self.act_fn) and not has_hooks
        return [each[0].packed for each in projections] if fuses else None

    def _gating(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.act_fn(gate) * up

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routed, stacks = (hidden_states, top_k_index, top_k_weights), self.stacks()
        if stacks and not (hidden_states.requires_grad or top_k_weights.requires_grad):
            return fused_experts(*routed, *stacks, activation=str(activation_name(self.act_fn)))
        return unfused_experts(*routed, self._gating, self.gates, self.ups, self.downs)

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
        super().__init__(PackedWeight.stack([weights[expert] for expert in experts]))
        self.register_buffer("places", torch.full((len(weights),), -1, device=self.records.device))
        self.places[experts] = torch.arange(len(experts), device=self.records.device)

    def forward(self, rows: Tensor, experts: Tensor) -> Tensor:
        inside = experts.clamp(0, len(self.places) - 1)
        places = self.places[inside].where(inside == experts, -1)
        if self.order is not None:
            order = self.order[places]
            rows = rows.gather(1, order.clamp(min=0)).masked_fill(order < 0, 0)
        if rows.requires_grad:  # The op has no gradients.
            stack = Stack(self.records, None, self.scheme, self.out_features, rows.shape[1])
            return grouped_linear.products(rows, places, stack)
        return torch.ops.mtp.grouped_linear(
            rows, places, self.records, out_features=self.out_features, scheme=self.scheme
        )


def _weight_at(stack: PackedWeight, place: int) -> PackedWeight:
    order = None if stack.order is None else stack.order[place]
    return stack._replace(records=stack.records[place], order=order)
