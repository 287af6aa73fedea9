"""Shares a layer's routed experts out, whole, between ranks with requests of their own."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from mtp_ops.hf.checkpoints.parts import STACKS, Part
from mtp_ops.hf.sharding.base import Cutter, mark_cut
from mtp_ops.layers.quantization.window import length_of
from mtp_ops.parallel.experts import run_sharded_experts


class SharedMixture(nn.Module):
    """Joins a family's own class of mixture, whose ``experts`` are then only this rank's.

    A wrapper would change the paths of the router and the shared experts, which adapters name.
    """

    experts: Any
    group: ProcessGroup
    first_expert: int
    plain_forward: Callable[[Any, Tensor], Tensor]

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.plain_forward(_WithAllExperts(self), hidden_states)


class _WithAllExperts:
    """Stands for a mixture in its family's ``forward``."""

    def __init__(self, mixture: SharedMixture) -> None:
        self._mixture = mixture

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mixture, name)

    def experts(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        own = self._mixture
        return run_sharded_experts(
            own.experts, own.first_expert, hidden_states, top_k_index, top_k_weights, own.group
        )


@functools.cache
def _shared_class(plain: Any) -> Any:
    """It must not pass for transformers' own, whose experts are run with no exchange."""
    members = {"plain_forward": staticmethod(plain.forward), "__module__": __name__}
    return type(f"Shared{plain.__name__}", (SharedMixture, plain), members)


class ExpertParallel(Cutter):
    def check(self, layers: list[Any]) -> None:
        for layer in filter(has_experts, layers):
            if (count := layer.mlp.experts.num_experts) < self.group.size():
                raise ValueError(
                    f"each of the {self.group.size()} ranks needs an expert, but the model has "
                    f"{count}"
                )

    def parts(self, layer: Any, quantized: bool) -> dict[str, Part]:
        if not has_experts(layer):
            return {}
        own = Part(experts=self.share(layer.mlp.gate.weight.shape[0]))
        return {f"mlp.experts.{stack}": own for stack in STACKS}

    def finish(self, layer: Any) -> None:
        if not has_experts(layer):
            return
        mixture, own = layer.mlp, self.share(layer.mlp.gate.weight.shape[0])
        experts = mark_cut(mixture.experts).requires_grad_(False)
        experts.num_experts = length_of(own)
        # Newer versions of transformers look for other ranks' experts only if this is set.
        experts._is_expert_parallel = True
        mixture.__class__ = _shared_class(mixture.__class__)
        mixture.group, mixture.first_expert = self.group, own.start


def has_experts(layer: Any) -> bool:
    return hasattr(layer.mlp, "experts")


def group_of_experts(owner: nn.Module) -> ProcessGroup | None:
    """Returns the ranks that share the routed experts of a model or a drafter, if any do."""
    return next((part.group for part in owner.modules() if isinstance(part, SharedMixture)), None)


def check_no_copied_experts(model: nn.Module) -> None:
    """peft trains a copy of whatever ``modules_to_save`` names, with all that it holds."""
    for path, part in model.named_modules():
        if isinstance(part, SharedMixture) and (
            ".modules_to_save." in path or hasattr(part.experts, "modules_to_save")
        ):
            raise ValueError(
                f"a peft adapter has its own copy of {path}.experts, but this rank's experts serve "
                f"all ranks; merge it into the checkpoint, and load that"
            )
