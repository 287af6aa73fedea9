"""Finds the model in a peft wrapper, and refuses adapters that act outside its layers.

The decoder calls the layers itself, on tokens of several requests in a row. So it follows an
adapter only if that lies within the layers' ``forward`` and treats each token alone.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mtp_ops.runtime import torch_compat

# By peft's ``PeftType``. A method that is not known to be of that kind is refused.
WITHIN_LAYERS = frozenset({
    "ADALORA", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA",
    "GRALORA", "HIRA", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS", "OFT", "OSF",
    "PACA", "PEANUT", "PSOFT", "PVERA", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA",
    "TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT",
})  # fmt: skip
# peft passes these to the layers by hooks, which last for one call of ``generate``.
_CALL_ARGUMENTS = {"adapter_names": "adapter_names", "alora_offsets": "aLoRA"}


def unwrap(model: nn.Module) -> nn.Module:
    """The transformers model in a peft wrapper, or else the argument."""
    if not _is_pefts(model):
        return model
    return next((part for part in model.modules() if isinstance(part, PreTrainedModel)), model)


def check(model: nn.Module) -> None:
    """Raises ValueError if the decoder would not give peft's tokens. Takes a wrapper or a model."""
    inner = unwrap(model)
    if not isinstance(inner, PreTrainedModel):
        return
    if what := next(_unsupported(model, inner), None):
        raise ValueError(
            f"SpeculativeDecoder does not support peft's {what}; generate without the decoder, or "
            f"use an adapter that treats every token alike, such as LoRA"
        )


def call_arguments(model: nn.Module) -> list[str]:
    """Names those that peft has passed for the running call. Unlike ``check``, it leaves them."""
    parts = filter(_is_pefts, model.modules()) if hasattr(model, "peft_config") else ()
    hooks = (hook for part in parts for hook in torch_compat.forward_hooks(part))
    return sorted({label for hook in hooks for label in _arguments_of(hook)})


def _unsupported(model: nn.Module, inner: Any) -> Iterator[str]:
    # Prompt learning leaves no trace in the model, but for this method while ``generate`` runs.
    running = getattr(inner.prepare_inputs_for_generation, "__self__", None)
    configs = [
        item
        for owner in (model, running, inner)
        for item in getattr(owner, "peft_config", {}).items()
    ]
    parts = [part for part in inner.modules() if _is_pefts(part)] if configs else []
    yield from _take_call_arguments(parts)
    for name, config in configs:
        if config.peft_type.value not in WITHIN_LAYERS:
            yield config.peft_type.value
        if getattr(config, "alora_invocation_tokens", None) and _is_active(name, parts):
            yield "aLoRA"
        if getattr(config, "sample_at_inference", False) and _is_active(name, parts):
            yield "PVERA with sample_at_inference"
    # Adaption prompts leave no config in the model.
    for layer in getattr(inner.get_decoder(), "layers", ()):
        if type(getattr(layer, "self_attn", None)).__name__ == "AdaptedAttention":
            yield "ADAPTION_PROMPT"


def _is_pefts(module: object) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _is_active(adapter: str, parts: list[Any]) -> bool:
    return any(
        adapter in getattr(part, "active_adapters", ()) and not part.disable_adapters
        for part in parts
    )


def _take_call_arguments(parts: list[nn.Module]) -> list[str]:
    """Removes their hooks, since after an error peft would leave those to act on later calls."""
    found = set()
    for part in parts:
        for hook in torch_compat.pop_pre_hooks(part, _arguments_of):
            found.update(_arguments_of(hook))
    return sorted(found)


def _arguments_of(hook: Any) -> list[str]:
    if not getattr(getattr(hook, "func", None), "__module__", "").startswith("peft."):
        return []
    return [label for name, label in _CALL_ARGUMENTS.items() if name in hook.keywords]
