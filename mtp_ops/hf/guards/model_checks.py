"""Refuses a model whose tokens the decoder would not reproduce."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mtp_ops.hf.families import family_of, text_config
from mtp_ops.hf.guards import autocast
from mtp_ops.hf.guards.alterations import alteration, is_transformers
from mtp_ops.hf.guards.forward_wrappers import unwrapped
from mtp_ops.layers.quantization.registry import check_declared, refuse_quantised
from mtp_ops.layers.quantization.sharded_linear import ShardedLinear
from mtp_ops.runtime import torch_compat

_SKIPPED = (
    "the decoder would skip that, since it calls the embedding, layers, norm and lm_head itself; "
    "apply it to one of those, or generate without the decoder"
)


def check_model(model: PreTrainedModel) -> None:
    """Looks at all of the model's parts, so call it only for a new or changed model."""
    if not isinstance(model, PreTrainedModel) or not hasattr(model, "lm_head"):
        raise TypeError(f"model must be a transformers causal LM, got {type(model).__name__}")
    _check_floats(model)  # This goes first, since a quantiser may also put a hook on the model.
    check_outer_calls(model)
    _check_place(model)
    _check_attention(model)


def _check_attention(model: PreTrainedModel) -> None:
    """Our attention replaces the model's, which must therefore be plain and causal."""
    implementation = text_config(model)._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get(implementation)
    if function is not None and not is_transformers(function):
        raise ValueError(
            f"the decoder would replace the custom attention function {implementation!r} with its "
            f'own; call model.set_attn_implementation("sdpa"), or generate without the decoder'
        )
    of_text = set(model.get_decoder().modules())  # An encoder's attention stays its own.
    for name, module in model.named_modules():
        if module not in of_text:
            continue
        if name.endswith("self_attn") and not getattr(module, "is_causal", True):
            raise ValueError(f"{name} has is_causal=False, but a token must not see later drafts")
        if name.endswith("kv_b_proj") and type(module) not in (nn.Linear, ShardedLinear):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise ValueError(
                f"latent attention reads the weight of {name} directly, so would skip this {kind}; "
                f"merge the adapter, as with peft's merge_and_unload(), or leave kv_b_proj out of "
                f"its target_modules"
            )


def check_outer_calls(model: PreTrainedModel) -> None:
    """The model and its trunk are never called, so they must do only what their family does."""
    family = family_of(model.config)
    if torch_compat.has_global_hooks():
        raise ValueError(
            "a forward hook is registered for all modules, and the decoder would skip it for the "
            "model and its trunk; remove it, or register it on the layers"
        )
    for path, plain in family.plain_classes(model.config).items():
        name, module = f"model.{path}" if path else "the model", model.get_submodule(path)
        methods = ("forward",) if path else ("forward", "prepare_inputs_for_generation")
        if what := alteration(module):
            raise ValueError(f"{name} has {what}; {_SKIPPED}")
        for method in ("__call__", *methods):
            if getattr(type(module), method) is not getattr(plain, method):
                raise ValueError(
                    f"{type(module).__name__} overrides {plain.__name__}.{method}; {_SKIPPED}"
                )
            own = unwrapped(module).forward if method == "forward" else getattr(module, method)
            own = torch_compat.uncompiled(own)
            if not is_transformers(getattr(own, "__func__", own)):
                raise ValueError(f"{name} has a replaced {method}; {_SKIPPED}")


def check_autocast(model: PreTrainedModel) -> None:
    """Looks at the caller's autocast, and at any around the ``forward`` that is never called."""
    wrappers: list[torch.autocast] = []
    for path in sorted(family_of(model.config).plain_classes(model.config), key=len):
        wrappers += unwrapped(model.get_submodule(path)).autocasts
        autocast.check(model, wrappers)


def _check_floats(model: PreTrainedModel) -> None:
    settings = getattr(model.config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    has_codes = any(w.element_size() == 1 or not w.is_floating_point() for w in model.parameters())
    # The layers of GPTQ and AWQ keep their codes in buffers.
    if has_codes or any(name.endswith(".qweight") for name, _ in model.named_buffers()):
        if not settings:
            raise refuse_quantised("the model", "weights of integers or of 8 bits")
        check_declared("the model", settings)
        raise ValueError(
            "the model is quantised in another library's layers; load its checkpoint with "
            "SpeculativeDecoder.from_pretrained, which reads that format and keeps it quantised"
        )
    # Their scale comes from all tokens in a batch, so drafts and other requests would change it.
    if any(type(module).__module__.startswith("torch.ao.") for module in model.modules()):
        raise refuse_quantised("the model", "torch.ao.quantization")
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(
            f"the model's dtype must be float32, float16 or bfloat16, got {model.dtype}"
        )


def _check_place(model: PreTrainedModel) -> None:
    if any(map(torch_compat.is_dtensor, model.parameters())):
        raise ValueError(
            "the model holds DTensors; to shard it, pass device_mesh to "
            "SpeculativeDecoder.from_pretrained"
        )
    # Its layers gather their weights at each call, and ranks take different numbers of steps.
    if any(type(part).__module__.startswith("torch.distributed.fsdp") for part in model.modules()):
        raise ValueError("the model has layers in FSDP; generate without the decoder")
    devices = {str(weight.device) for weight in model.parameters()}
    hooked = any(hasattr(module, "_hf_hook") for module in model.modules())
    if len(devices) > 1 or hooked or model.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"the model must lie whole on one GPU or on the CPU, with no device_map hooks; "
            f"it is on {', '.join(sorted(devices))}"
        )
