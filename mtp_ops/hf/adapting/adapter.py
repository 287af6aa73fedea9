"""Presents a transformers model to the engine, and leaves the model itself as it is."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from mtp_ops.cache.paged_kv import KVSpec
from mtp_ops.hf.adapting.layers import (
    adapt_head,
    adapt_layer,
    matrices_of,
    view,
    with_our_attention,
)
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.families import attention_of, family_of, layer_windows, text_config
from mtp_ops.hf.guards.alterations import first_alteration, has_alterations
from mtp_ops.hf.sharding import Sharding
from mtp_ops.ops.attention import latent_attention
from mtp_ops.ops.attention.cached_attention import HEAD_SIZES, has_kernel
from mtp_ops.parallel.cpu_group import cpu_group_of
from mtp_ops.parallel.groups import uses_nccl
from mtp_ops.runtime import bindings, caller, torch_compat
from mtp_ops.spec_decode.models import DraftModel, DraftParts, Target

_OLDEST_TRITON_GENERATION, _OLDEST_BF16_GENERATION = 7, 8


def alteration_in(model: PreTrainedModel, modules: Sequence[Drafter]) -> str | None:
    """Names the first hook or replaced forward in the model or the drafter."""
    parts = [*model.named_modules(), *nn.ModuleList(modules).named_modules(prefix="mtp_modules")]
    return first_alteration(parts)


def why_not_compiled(model: PreTrainedModel, modules: Sequence[Drafter]) -> str | None:
    """The cause, and any remedy, if steps must run as plain Python."""
    if altered := alteration_in(model, modules):
        return f"{altered}, whose Python must run at every step"
    if model.device.type == "cpu" and not torch_compat.has_cpp_compiler():
        return "torch needs a C++ compiler on a CPU, and finds none"
    if model.device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(model.device)
        if major < _OLDEST_TRITON_GENERATION:
            return "torch cannot compile for this GPU"
        if major < _OLDEST_BF16_GENERATION and model.dtype == torch.bfloat16:
            return 'this GPU has no bfloat16; load the model with dtype="fp16"'
    return None


def why_not_our_attention(target: Target, modules: Sequence[DraftParts]) -> str | None:
    """Names the head sizes that alone keep a GPU from our kernel.

    It takes fp32 at no size, and released latent attention has only one, so those are not reported.
    """
    layers: list[Any] = [layer for module in modules for layer in module.layers]
    layers += target.layers
    attending = [layer for layer in layers if isinstance(layer.state_spec, KVSpec)]
    sizes = {layer.state_spec.keys[1] for layer in attending if not layer.latent}
    others = " or ".join(map(str, sorted(sizes.difference(HEAD_SIZES))))
    if not others or not has_kernel(target.dtype, HEAD_SIZES[0]):
        return None
    *smaller, largest = map(str, HEAD_SIZES)
    return f"our kernel takes heads of {', '.join(smaller)} or {largest}, not of {others}"


def _why_not_captured(model: PreTrainedModel, sharding: Sharding) -> str | None:
    if sharding.group is not None and not uses_nccl(sharding.group):
        return "only NCCL's collectives can be captured"
    routes_on_gpu = model.device.type == "cuda" and _expert_count(model)
    if routes_on_gpu and bindings.why_unusable(model.device.index):
        return "without our kernels, experts wait for the device"
    return None


def _pads_contexts(model: PreTrainedModel, layers: Sequence[nn.Module]) -> bool:
    family = family_of(model.config)
    if family.indexer is not None or any(map(has_alterations, layers)):
        return True
    if family.latent_attention:
        config = text_config(model)
        parts = config.kv_lora_rank, config.qk_rope_head_dim
        return model.device.type == "cpu" or not latent_attention.has_kernel(model.dtype, *parts)
    sizes = {attention_of(layer).head_dim for layer in layers if not family.is_recurrent(layer)}
    # On the CPU, the attention op groups the requests by length.
    return model.device.type != "cpu" and not all(has_kernel(model.dtype, size) for size in sizes)


def head_width(model: PreTrainedModel) -> int:
    return getattr(model.lm_head, "out_features", None) or text_config(model).vocab_size


def adapt_model(model: PreTrainedModel) -> Target:
    config = with_our_attention(text_config(model))
    family, sharding = family_of(config), Sharding.of(model)
    parts = family.parts(model)
    windows = zip(parts.layers, layer_windows(config), strict=True)
    return Target(
        parts.embed if has_alterations(parts.embed) else view(parts.embed, config),
        parts.rotary,
        [adapt_layer(layer, config, window) for layer, window in windows],
        parts.norm,
        adapt_head(parts.head, parts.logit_cap),
        [] if parts.logit_cap else matrices_of(parts.head),  # A screen serves only a fused argmax.
        hidden_size=config.hidden_size,
        vocabulary=head_width(model),
        dtype=model.dtype,
        device=model.device,
        expert_share=_expert_share(model),
        pads_contexts=_pads_contexts(model, parts.layers),
        cpu_group=cpu_group_of(sharding.group),
        largest_state_ratio=sharding.largest_state_ratio(config),
        why_not_captured=_why_not_captured(model, sharding),
        per_layer_inputs=parts.per_layer_inputs,
    )


def adapt(model: PreTrainedModel, modules: Sequence[Drafter]) -> tuple[Target, list[DraftParts]]:
    """The target that this returns also keeps to the drafter's limits."""
    target, config = adapt_model(model), with_our_attention(text_config(model))
    drafter = [module.adapt(target, config) for module in modules]
    for small in (each for each in drafter if isinstance(each, DraftModel)):
        target = dataclasses.replace(
            target,
            why_not_captured=target.why_not_captured or small.why_not_captured,
            pads_contexts=target.pads_contexts or small.pads_contexts,
        )
    if model.device.type == "cuda" and (reason := why_not_our_attention(target, drafter)):
        caller.warn(f"Steps will run torch's slower attention, because {reason}.")
    return target, drafter


def _expert_count(model: PreTrainedModel) -> int:
    counts = (part.num_experts for name, part in model.named_modules() if name.endswith(".experts"))
    return next(counts, 0)


def _expert_share(model: PreTrainedModel) -> float:
    if not (experts := _expert_count(model)):
        return 1.0
    picked = getattr(text_config(model), family_of(model.config).top_k_setting)
    # A rank with some of the experts serves all ranks' tokens, and so meets more of them.
    return min(picked / experts, 1.0)
