"""Presents a transformers model to the decoding loop, and leaves the model itself as it is."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from mtp_ops import _torch_compat
from mtp_ops.decoding.kv_cache import LayerCache
from mtp_ops.decoding.model import DraftModule, Target
from mtp_ops.hf.eagle_module import EagleModule
from mtp_ops.hf.families import family_of
from mtp_ops.hf.mtp_module import MtpModule
from mtp_ops.hf.sharding import Mode, Sharding, picks_from_keys
from mtp_ops.parallel.groups import uses_nccl
from mtp_ops.parallel.peers import peers_of

DrafterModule = MtpModule | EagleModule

ATTENTION_NAME = "mtp_ops"
# batched_mm never waits for the device, but copies an expert for each token that it serves.
_MAX_COPIED_EXPERT_BYTES = 1 << 20
_MAX_COPIED_PACK_BYTES = 1 << 28
_GROUPED_MM_GENERATIONS = (9, 10)


class _Bridge:
    """A layer gets this as its cache and as its mask, so both calls reach the loop's cache."""

    def __init__(self, cache: LayerCache, latent: bool) -> None:
        self.cache, self.latent = cache, latent

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.cache.store(keys.transpose(1, 2), values.transpose(1, 2))
        # Attention reads the cache itself, so the layer need not expand more than one token.
        return keys[:, :, :1], values[:, :, :1]


def _attend(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, bridge: _Bridge, **kwargs: Any
) -> tuple[Tensor, None]:
    query, scale = query.transpose(1, 2), kwargs["scaling"]
    if bridge.latent:
        return bridge.cache.attend_latent(query, module.kv_b_proj.weight, scale), None
    return bridge.cache.attend(query, scale), None


def _view(module: nn.Module, config: Any) -> Any:
    """The same classes and the same weights, under another config."""
    view = copy.copy(module)
    view._modules = {
        name: None if child is None else _view(child, config)
        for name, child in module._modules.items()
    }
    view.training = False
    if hasattr(module, "config"):
        view.config = config
    if hasattr(module, "layer_idx"):
        view.layer_idx = 0  # type: ignore[assignment]  # or Dynamo would compile each layer apart
    return view


class _Layer(nn.Module):
    def __init__(self, layer: nn.Module, config: Any) -> None:
        super().__init__()
        self.layer = _view(layer, config)
        self.latent = family_of(config).latent_attention
        attention = self.layer.self_attn
        if self.latent:
            self.entry_shapes = (1, attention.kv_lora_rank), (1, attention.qk_rope_head_dim)
        else:
            # Not the config's number, since a rank may hold only some of the heads.
            width = getattr(attention.k_proj, "out_features", None)
            heads = width // attention.head_dim if width else config.num_key_value_heads
            shape = (heads, attention.head_dim)
            self.entry_shapes = shape, shape
        # Renamed after 5.17, where the new name would vanish into **kwargs.
        parameters = inspect.signature(attention.forward).parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    def forward(self, hidden: Tensor, rotary: Any, cache: LayerCache) -> Tensor:
        bridge = _Bridge(cache, self.latent)
        return self.layer(
            hidden,
            attention_mask=bridge,
            position_embeddings=rotary,
            **{self.cache_keyword: bridge},
        )


def check_model(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel) or not hasattr(model, "lm_head"):
        raise TypeError(f"model must be a transformers causal LM, got {type(model).__name__}")
    family_of(model.config)
    if any(map(_torch_compat.is_dtensor, model.parameters())):
        raise ValueError(
            "the model holds DTensors; to shard it, pass device_mesh to "
            "SpeculativeDecoder.from_pretrained"
        )
    devices = {str(weight.device) for weight in model.parameters()}
    hooked = any(hasattr(module, "_hf_hook") for module in model.modules())
    if len(devices) > 1 or hooked or model.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"the model must lie whole on one GPU or on the CPU, with no device_map hooks; "
            f"it is on {', '.join(sorted(devices))}"
        )
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(
            f"the model's dtype must be float32, float16 or bfloat16, got {model.dtype}"
        )
    if any(weight.element_size() == 1 for weight in model.parameters()):
        raise ValueError(
            "the model is quantised; load it with SpeculativeDecoder.from_pretrained, which "
            "dequantises block FP8"
        )
    for name, module in model.named_modules():
        if name.endswith("kv_b_proj") and type(module) is not nn.Linear:
            raise ValueError(f"{name} must be an nn.Linear, got {type(module).__name__}")


def _choose_experts(model: PreTrainedModel) -> tuple[str, dict[str, Any]]:
    """transformers' implementation of the experts, and the limits that it puts on the target."""
    config = model.config
    if model.device.type != "cuda" or not hasattr(config, "n_routed_experts"):
        return "grouped_mm", {}
    major, _ = torch.cuda.get_device_capability(model.device)
    if model.dtype == torch.bfloat16 and major in _GROUPED_MM_GENERATIONS:
        return "grouped_mm", {}
    expert_bytes = 3 * config.moe_intermediate_size * config.hidden_size * model.dtype.itemsize
    if expert_bytes <= _MAX_COPIED_EXPERT_BYTES:
        token_bytes = expert_bytes * config.num_experts_per_tok
        return "batched_mm", {"longest_pack": max(_MAX_COPIED_PACK_BYTES // token_bytes, 1)}
    reason = "experts wait for the device, except in bfloat16 on Hopper or Blackwell"
    return "grouped_mm", {"why_not_captured": reason}


def _with_our_attention(config: Any) -> Any:
    AttentionInterface.register(ATTENTION_NAME, _attend)
    config = copy.deepcopy(config)
    config._attn_implementation = ATTENTION_NAME
    return config


def _matrices(head: nn.Module) -> list[Tensor]:
    return [weight for weight in head.parameters() if weight.dim() == 2]


def _adapt_head(head: nn.Module) -> nn.Module:
    """The loop uses a head's ``argmax`` if it has one, so one that must not be used is hidden."""
    return nn.Sequential(head) if hasattr(head, "argmax") and not picks_from_keys(head) else head


def _adapt_drafter(module: DrafterModule, target: Target, config: Any) -> DraftModule:
    if isinstance(module, MtpModule):
        layers = [_Layer(module.layer, config)]
        return DraftModule(
            target.embed, module.stem, target.rotary, layers, module.norm, target.head,
            target.head_weights,
        )  # fmt: skip
    layout = module.layout
    config = _with_our_attention(layout.config)
    return DraftModule(
        module.embed_tokens or target.embed,
        module.stem,
        module.rotary_class(config).to(target.device),
        [_Layer(layer, config) for layer in module.layers],
        module.norm,
        _adapt_head(module.lm_head) if module.lm_head else target.head,
        _matrices(module.lm_head) if module.lm_head else target.head_weights,
        feeds_normed=layout.norm_output,
        taps=layout.taps,
        merge=module.merge if layout.taps else None,
        d2t=module.d2t,
    )


def adapt(
    model: PreTrainedModel, modules: Sequence[DrafterModule]
) -> tuple[Target, list[DraftModule]]:
    config = _with_our_attention(model.config)
    config._experts_implementation, limits = _choose_experts(model)
    trunk, sharding = model.get_decoder(), Sharding.of(model)
    if sharding.group is not None and not uses_nccl(sharding.group):
        limits["why_not_captured"] = "only NCCL's collectives can be captured"
    target = Target(
        trunk.embed_tokens,
        trunk.rotary_emb,
        [_Layer(layer, config) for layer in trunk.layers[: config.num_hidden_layers]],
        trunk.norm,
        _adapt_head(model.lm_head),
        _matrices(model.lm_head),
        vocabulary=trunk.embed_tokens.weight.shape[0],
        width=config.hidden_size,
        dtype=model.dtype,
        device=model.device,
        peers=peers_of(sharding.group),
        own_requests=sharding.mode is not Mode.TENSOR_PARALLEL,
        **limits,
    )
    return target, [_adapt_drafter(module, target, config) for module in modules]
