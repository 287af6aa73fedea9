"""Runs a transformers decoder layer over the engine's cache."""

import copy
import inspect
import types
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from mtp_ops.hf.adapting import experts, gated_delta, sparse_attention
from mtp_ops.hf.families import attention_of, family_of
from mtp_ops.hf.guards.alterations import has_alterations
from mtp_ops.layers.attention import AttentionState
from mtp_ops.layers.gated_delta import RecurrentState
from mtp_ops.layers.logit_cap import CappedHead
from mtp_ops.layers.spans import Span
from mtp_ops.layers.sparse_attention import SparseState
from mtp_ops.parallel.layers import DataParallelHead, OutputShardedLinear
from mtp_ops.runtime import torch_compat

ATTENTION_NAME = "mtp_ops"
# A layer's window is in its state. The others do not change the result.
_KNOWN_ARGUMENTS = ("scaling", "sliding_window", "dropout", "position_ids", "use_cache")
# The engine's cache makes these idle. If they differed, Dynamo would compile like layers apart.
_IDLE_ATTRIBUTES = {"layer_idx": 0, "store_full_length_kv": False}


def with_our_attention(config: Any) -> Any:
    AttentionInterface.register(ATTENTION_NAME, _attend)
    config = copy.deepcopy(config)
    config._attn_implementation = ATTENTION_NAME
    experts.use_our_experts(config)
    return config


def view(module: nn.Module, config: Any) -> Any:
    """The same classes and weights under another config, for a module with no alterations."""
    twin = copy.copy(module)
    twin._modules = {
        name: None if child is None else view(child, config)
        for name, child in module._modules.items()
    }
    twin.training = False
    torch_compat.drop_hooks(twin)
    if "forward" in vars(module):
        method: Any = torch_compat.uncompiled(module.forward)
        twin.forward = types.MethodType(method.__func__, twin)
    if hasattr(module, "config"):
        twin.config = config
    vars(twin).update({name: v for name, v in _IDLE_ATTRIBUTES.items() if hasattr(module, name)})
    return twin


def _layer_view(layer: nn.Module, config: Any) -> Any:
    twin = view(layer, config)
    experts.mark_fusable(twin)
    if scoring := family_of(config).router_scoring:
        experts.replace_routers(twin, scoring)
    return twin


def adapt_layer(
    layer: nn.Module, config: Any, window: int | None = None, causal: bool = True
) -> Any:
    """``config`` comes from :func:`with_our_attention`. ``Span`` explains the other two."""
    family = family_of(config)
    if family.is_recurrent(layer):
        return _RecurrentLayer(layer, config)
    if family.indexer is not None:
        return _SparseLayer(layer, config, family.indexer)
    adapted: Any
    if has_alterations(layer):
        adapted = _OriginalLayer(layer, config)
    else:
        adapted = _FusedLayer(layer, config)
    span = Span(window, causal, family.attention_in_images(config, window is not None))
    adapted.state_spec = adapted.state_spec._replace(span=span)
    return adapted


def adapt_head(head: nn.Module, logit_cap: float | None = None) -> nn.Module:
    """The engine uses a head's ``argmax`` if it has one, so one that must not be used is hidden."""
    if logit_cap is not None:
        return CappedHead(head, logit_cap)
    return nn.Sequential(head) if hasattr(head, "argmax") and not picks_from_keys(head) else head


def picks_from_keys(head: nn.Module) -> bool:
    """A head's own ``argmax`` would pass by its hooks, which may change the logits."""
    is_sharded = isinstance(head, OutputShardedLinear | DataParallelHead)
    return is_sharded and not torch_compat.is_altered(head)


def matrices_of(head: nn.Module) -> list[Tensor]:
    return [weight for weight in head.parameters() if weight.dim() == 2]


def _shell_of(layer: nn.Module, config: Any) -> Any:
    """A copy of the layer, in which a part can be replaced. Parts with hooks stay the originals."""
    shell = _layer_view(layer, config)
    if has_alterations(layer):
        shell._modules = dict(layer._modules)
    return shell


class _RecurrentLayer(nn.Module):
    """A copy of the layer around our own Gated DeltaNet."""

    def __init__(self, layer: nn.Module, config: Any) -> None:
        super().__init__()
        gated_delta.check_layer(layer)
        self.state_spec = family_of(config).state_spec(layer, config)
        self.layer = _shell_of(layer, config)
        self.layer.linear_attn = gated_delta.GatedDelta(self.layer.linear_attn)

    def forward(self, hidden: Tensor, rotary: Any, state: RecurrentState) -> Tensor:
        return self.layer(hidden, attention_mask=state, position_embeddings=rotary)


class _SparseLayer(nn.Module):
    """A copy of the layer around our own sparse attention."""

    def __init__(self, layer: nn.Module, config: Any, indexer: sparse_attention.Indexer) -> None:
        super().__init__()
        sparse_attention.check_layer(layer)
        self.state_spec = family_of(config).state_spec(layer, config)
        self.layer, self.returns_picks = _shell_of(layer, config), indexer.shares_picks
        self.layer.self_attn = sparse_attention.SparseAttention(self.layer.self_attn, indexer)

    def forward(self, hidden: Tensor, rotary: Any, state: SparseState) -> Tensor:
        output = self.layer(hidden, attention_mask=state, position_embeddings=rotary)
        return output[0] if self.returns_picks else output


class _Layer(nn.Module):
    def __init__(self, layer: nn.Module, config: Any) -> None:
        super().__init__()
        family = family_of(config)
        self.layer, self.latent = layer, family.latent_attention
        self.state_spec = family.state_spec(layer, config)
        self.arguments = family.layer_arguments(layer)
        # Renamed after 5.17, where the new name would vanish into **kwargs.
        parameters = inspect.signature(type(attention_of(layer)).forward).parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    def run(self, hidden: Tensor, rotary: Any, mask: object, cache: object) -> Tensor:
        arguments = self.arguments(rotary, cache)
        return self.layer(hidden, attention_mask=mask, **arguments, **{self.cache_keyword: cache})


class _FusedLayer(_Layer):
    """A view of the layer, whose attention is ours and reads the cache in place."""

    def __init__(self, layer: nn.Module, config: Any) -> None:
        super().__init__(layer, config)
        self.layer = _layer_view(layer, config)

    def forward(self, hidden: Tensor, rotary: Any, cache: AttentionState) -> Tensor:
        bridge = _Bridge(cache, self.latent)
        return self.run(hidden, rotary, bridge, bridge)


class _Bridge:
    """A layer gets this as its cache and as its mask, so both calls reach the engine's cache."""

    def __init__(self, cache: AttentionState, latent: bool) -> None:
        self.cache, self.latent = cache, latent

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.cache.store(keys.transpose(1, 2), values.transpose(1, 2))
        # Attention reads the cache itself, so the layer need not expand more than one token.
        return keys[:, :, :1], values[:, :, :1]

    def read(self) -> tuple[Tensor, ...]:
        """The layer only hands these to attention, which reads the cache itself."""
        return self.cache.keys, self.cache.values


def _attend(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, bridge: _Bridge, **kwargs: Any
) -> tuple[Tensor, None]:
    for name, value in kwargs.items():
        if name not in _KNOWN_ARGUMENTS and value is not None:
            raise ValueError(f"the decoder's attention does not support the argument {name}")
    query, scale = query.transpose(1, 2), kwargs["scaling"]
    if bridge.latent:
        return bridge.cache.attend_latent(query, module.kv_b_proj.weight, scale), None
    return bridge.cache.attend(query, scale), None


class _OriginalLayer(_Layer):
    """The layer itself, with its own attention, since hooks and patches refer to its modules."""

    def __init__(self, layer: nn.Module, config: Any) -> None:
        super().__init__(layer, config)
        implementation = attention_of(layer).config._attn_implementation
        if implementation not in ("sdpa", "eager", None):
            raise ValueError(
                f"a layer with a hook or a replaced forward cannot run on {implementation}; call "
                f'model.set_attn_implementation("sdpa")'
            )
        if layer.training and getattr(layer, "gradient_checkpointing", False):
            raise ValueError(
                "a layer with a hook or a replaced forward keeps no cache under gradient "
                "checkpointing; call model.eval()"
            )

    def forward(self, hidden: Tensor, rotary: Any, cache: AttentionState) -> Tensor:
        entries, visible = cache.visible_entries()
        mask = hidden.new_zeros(visible.shape).masked_fill_(~visible, torch.finfo(hidden.dtype).min)
        return self.run(hidden, rotary, mask[:, None], _GatheringCache(cache, entries))


class _GatheringCache:
    """Returns copies of the entries that a pass can see, as transformers' own caches do."""

    def __init__(self, cache: AttentionState, entries: Tensor) -> None:
        self.cache, self.entries = cache, entries

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.cache.store(keys.transpose(1, 2), values.transpose(1, 2))
        return self.read()

    def read(self) -> tuple[Tensor, ...]:
        buffers = self.cache.keys, self.cache.values
        return tuple(buffer[self.entries].transpose(1, 2) for buffer in buffers)
