"""Runs a transformers layer's router and experts on our ops."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from mtp_ops.hf.guards.alterations import is_transformers
from mtp_ops.layers.quantization.experts import QuantizedExperts, activation_name, unfused_experts
from mtp_ops.layers.quantization.linear import PackedLinear
from mtp_ops.layers.quantization.sharded_linear import ShardedLinear
from mtp_ops.ops.experts.fused_experts import Weight, fused_experts
from mtp_ops.ops.experts.route_tokens import route_tokens
from mtp_ops.ops.quantized.packed_weight import PackedWeight

_NAME = "mtp_ops"
_IS_FUSABLE = "_is_fusable"  # This marks a view of experts whose gating is the op's own.


def use_our_experts(config: Any) -> None:
    ExpertsInterface.register(_NAME, _run_experts)
    config._experts_implementation = _NAME


def mark_fusable(layer: nn.Module) -> None:
    """Notes in a view of a layer which of its experts ``fused_experts`` can stand for."""
    for experts in (part for part in layer.modules() if hasattr(part, "gate_up_proj")):
        setattr(experts, _IS_FUSABLE, _has_plain_gate(experts))


def replace_routers(layer: nn.Module, scoring: str) -> None:
    """Changes a view of a layer. A part that has been wrapped, as by peft, or patched stays."""
    block: Any
    for name, block in list(layer.named_modules()):
        if not (hasattr(block, "experts") and _is_plain(getattr(block, "gate", None))):
            continue
        block.gate = _Router(block.gate, scoring)
        shared: Any = getattr(block, "shared_experts", getattr(block, "shared_expert", None))
        if _is_plain(block) and _can_join(block, shared):
            layer.set_submodule(name, _WithSharedExpert(block, shared))


def _is_plain(module: object) -> bool:
    """Whether it computes what transformers wrote, so that our ops can stand for it."""
    kind: Any = type(module)
    return kind.__module__.startswith("transformers.models.") and is_transformers(kind.forward)


def _plain_activation(module: nn.Module) -> str | None:
    return activation_name(module) if is_transformers(type(module).forward) else None


def _has_plain_gate(experts: Any) -> bool:
    gating = getattr(getattr(experts, "_apply_gate", None), "__func__", None)
    is_default = (
        is_transformers(gating) and getattr(gating, "__name__", "") == "_default_apply_gate"
    )
    return is_default and _plain_activation(experts.act_fn) is not None


def _is_plain_linear(linear: Any) -> bool:
    is_torchs = type(linear) is nn.Linear and is_transformers(nn.Linear.forward)
    return (is_torchs or isinstance(linear, ShardedLinear | PackedLinear)) and linear.bias is None


def _stacks_of(experts: Any) -> list[Weight] | None:
    """Returns the gate, up and down projections, if ``fused_experts`` can take them."""
    if isinstance(experts, QuantizedExperts):
        return experts.stacks()
    if not getattr(experts, _IS_FUSABLE, False):
        return None
    return [*experts.gate_up_proj.chunk(2, 1), experts.down_proj]


def _fused(experts: Any, *arguments: Any, shared: list[Weight] | None = None) -> Tensor:
    return fused_experts(*arguments, shared=shared, activation=str(activation_name(experts.act_fn)))


def _run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if stacks := _stacks_of(experts):
        return _fused(experts, hidden_states, top_k_index, top_k_weights, *stacks)

    def projection(weight: Tensor) -> Any:
        return lambda rows, ids: torch.ops.mtp.grouped_linear(
            rows, ids, weight, out_features=weight.shape[1]
        )

    def gating(gate: Tensor, up: Tensor) -> Tensor:
        return experts._apply_gate(torch.cat([gate, up], -1))

    projections = map(projection, (*experts.gate_up_proj.chunk(2, 1), experts.down_proj))
    return unfused_experts(hidden_states, top_k_index, top_k_weights, gating, *projections)


def _weights_of(mlp: Any) -> list[Weight]:
    linears = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    return [each.packed if isinstance(each, PackedLinear) else each.weight for each in linears]


def _can_join(block: Any, shared: Any) -> bool:
    """Whether the shared expert has the form of the others, so that their launches can run it."""
    if not (_is_plain(block.experts) or isinstance(block.experts, QuantizedExperts)):
        return False
    activation = activation_name(block.experts.act_fn)
    if not _is_plain(shared) or _plain_activation(shared.act_fn) != activation:
        return False
    gate = getattr(block, "shared_expert_gate", None)
    if gate is not None and not (type(gate) is nn.Linear and _is_plain_linear(gate)):
        return False
    if not all(map(_is_plain_linear, (shared.gate_proj, shared.up_proj, shared.down_proj))):
        return False
    return [*map(_form, _weights_of(shared))] == [*map(_form, _stacks_of(block.experts) or ())]


def _form(weight: Weight) -> tuple[Any, ...]:
    if isinstance(weight, PackedWeight):
        return weight.scheme, weight.order is None, weight.out_features, weight.in_features
    return weight.dtype, *weight.shape[-2:]


class _Router(nn.Module):
    """Stands for DeepSeek's router, which scores by a sigmoid, or for Qwen's."""

    def __init__(self, router: Any, scoring: str) -> None:
        super().__init__()
        self.router, self.scoring = router, scoring

    def route(self, rows: Tensor, shared_gate: Tensor | None = None) -> tuple[Tensor, Tensor]:
        router = self.router
        # Qwen3.5's router has no such setting, and always normalises.
        rules = {"normalize": bool(getattr(router, "norm_topk_prob", True))}
        if self.scoring == "sigmoid":
            rules |= {"bias": router.e_score_correction_bias, "scale": router.routed_scaling_factor}
            rules |= {"groups": router.num_group, "top_groups": router.topk_group}
        return route_tokens(
            rows, router.weight, router.top_k, scoring=self.scoring, shared_gate=shared_gate,
            **rules,  # type: ignore[arg-type]
        )  # fmt: skip

    def forward(self, hidden_states: Tensor) -> tuple[None, Tensor, Tensor]:
        """transformers' routers return their logits first, which only training reads."""
        ids, weights = self.route(hidden_states.flatten(0, -2))
        return None, weights, ids


class _WithSharedExpert(nn.Module):
    def __init__(self, block: Any, shared: nn.Module) -> None:
        super().__init__()
        self.gate, self.experts, self.shared = block.gate, block.experts, shared
        self.shared_gate = getattr(block, "shared_expert_gate", None)

    def forward(self, hidden_states: Tensor) -> Tensor:
        rows, stacks = hidden_states.flatten(0, -2), _stacks_of(self.experts)
        assert stacks is not None
        shared_gate = None if self.shared_gate is None else self.shared_gate.weight
        ids, weights = self.gate.route(rows, shared_gate)
        mixed = _fused(self.experts, rows, ids, weights, *stacks, shared=_weights_of(self.shared))
        return mixed.view(hidden_states.shape)
