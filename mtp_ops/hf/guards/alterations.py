"""Finds the hooks and patches in a model. A compiled or replayed step would skip their Python."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mtp_ops.hf.guards.forward_wrappers import unwrapped
from mtp_ops.runtime import torch_compat

# transformers leaves these on a model for good, and outside its own calls they change nothing.
_INERT_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
# transformers wraps its methods with decorators from the other two.
_OWN_PACKAGES = frozenset({"transformers", "kernels", "torch"})


def alteration(module: nn.Module) -> str | None:
    """What makes a call of this module more than its class's ``forward``, not counting children."""
    if not all(map(is_inert, torch_compat.forward_hooks(module))):
        return "a hook"
    if "forward" in vars(module) and not _is_own_forward(module):
        return "a replaced forward"
    return None


def first_alteration(named_modules: Iterable[tuple[str, nn.Module]]) -> str | None:
    """As a clause, such as "model.layers.0 has a hook"."""
    found = ((name, alteration(module)) for name, module in named_modules)
    return next((f"{name} has {what}" for name, what in found if what), None)


def has_alterations(module: nn.Module) -> bool:
    """Whether it, or any part of it, has an alteration."""
    return first_alteration(module.named_modules()) is not None


def replaced_part(layer: nn.Module, name: str, kind: str) -> Any:
    """Returns the child whose place a module of ours takes. A wrapper would hide it."""
    if not hasattr(layer, name):
        raise ValueError(f"{kind} cannot run inside a {type(layer).__name__}")
    return getattr(layer, name)


def check_uncalled(replaced: Mapping[str, nn.Module], others: Mapping[str, nn.Module]) -> None:
    """Raises ValueError for a change to the parts that we replace, or only copy or read."""
    for name, part in {**replaced, **others}.items():
        if what := alteration(part):
            raise ValueError(
                f"{name} has {what}, which the decoder cannot run; put it on that layer's norms, "
                f"other projections or mlp"
            )
    for name, part in replaced.items():
        if not is_transformers(type(part).forward):
            raise ValueError(f"{name} has another class's forward, which the decoder cannot run")


def is_transformers(function: Any) -> bool:
    """Asks which modules defined it and all that it wraps, since a patch may copy its names."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    if module.partition(".")[0] not in _OWN_PACKAGES:
        return False
    return not hasattr(function, "__wrapped__") or is_transformers(function.__wrapped__)


def is_inert(hook: object) -> bool:
    from_transformers = (getattr(hook, "__module__", None) or "").startswith("transformers.")
    return from_transformers and getattr(hook, "__name__", None) in _INERT_HOOKS


def _is_own_forward(module: nn.Module) -> bool:
    """Or a hub kernel, which transformers binds to norms and activations in this way."""
    # A model's wrappers are checked at each call. Those of a layer have to run.
    is_model = isinstance(module, PreTrainedModel)
    forward = unwrapped(module).forward if is_model else torch_compat.uncompiled(module.forward)
    if not inspect.ismethod(forward) or forward.__self__ is not module:
        return False
    return forward.__func__ is type(module).forward or hasattr(module, "kernel_layer_name")
