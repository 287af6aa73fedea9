"""Gemma 4 E2B, E4B, 26B-A4B and 31B. The first two have shared KV layers and per-layer inputs."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mtp_ops.cache.paged_kv import KVSpec
from mtp_ops.cache.state_cache import LayerSpec, SharedKVSpec
from mtp_ops.hf.families import LayerArguments, ModelParts, Multimodal, attention_of, text_config
from mtp_ops.hf.models.gemma3 import Gemma3
from mtp_ops.layers.image_attention import InImages


class _WithoutPlaceholders(nn.Module):
    """The whole model embeds the ids that stand for images, video and audio as padding."""

    def __init__(self, embed: nn.Module, config: PreTrainedConfig) -> None:
        super().__init__()
        ids = config.image_token_id, config.video_token_id, config.audio_token_id
        self.embed, self.ids = embed, [each for each in ids if each is not None]
        self.padding = config.text_config.pad_token_id

    def forward(self, tokens: Tensor) -> Tensor:
        for placeholder in self.ids:
            tokens = tokens.masked_fill(tokens == placeholder, self.padding)
        return self.embed(tokens)


class _PerLayerInputs(nn.Module):
    """Gives ``[B, T, layers, width]``, from tokens and their embeddings."""

    def __init__(self, trunk: Any, embed: nn.Module) -> None:
        super().__init__()
        self.trunk, self.embed = trunk, embed

    def forward(self, tokens: Tensor, embeds: Tensor) -> Tensor:
        looked_up = self.embed(tokens).unflatten(-1, (-1, self.trunk.hidden_size_per_layer_input))
        return self.trunk.project_per_layer_inputs(embeds, looked_up)


class _Arguments(LayerArguments):
    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.layer_type, self.is_shared = attention.layer_type, attention.is_kv_shared_layer
        self.index = None
        if _has_per_layer_inputs(attention.config):
            # As a tensor, it lets layers share a compilation.
            self.index = torch.tensor([attention.layer_idx], device=attention.q_norm.weight.device)

    def forward(self, inputs: Any, cache: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if self.index is not None:
            inputs, per_layer = inputs
            arguments["per_layer_input"] = per_layer.index_select(2, self.index)[:, :, 0]
        arguments["position_embeddings"] = inputs[self.layer_type]
        arguments["shared_kv_states"] = {self.layer_type: cache.read()} if self.is_shared else {}
        return arguments


def _has_per_layer_inputs(config: PreTrainedConfig) -> bool:
    """The unified model has none, whatever its config says."""
    return config.model_type == "gemma4_text" and bool(config.hidden_size_per_layer_input)


def last_with_own_kv(config: PreTrainedConfig) -> dict[str, int]:
    """Returns, for each type of layer, the one whose keys and values shared layers read."""
    own = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    return {kind: index for index, kind in enumerate(own)}


class Gemma4(Gemma3):
    def parts(self, model: Any) -> ModelParts:
        parts, trunk = super().parts(model), model.get_decoder()
        is_whole = self.is_multimodal(model.config.model_type)

        def as_called(embed: nn.Module) -> nn.Module:
            return _WithoutPlaceholders(embed, model.config) if is_whole else embed

        if _has_per_layer_inputs(text_config(model)):
            inputs = _PerLayerInputs(trunk, as_called(trunk.embed_tokens_per_layer))
            parts = parts._replace(per_layer_inputs=inputs)
        return parts._replace(embed=as_called(parts.embed))

    def layer_arguments(self, layer: nn.Module) -> LayerArguments:
        return _Arguments(attention_of(layer))

    def attention_in_images(self, config: PreTrainedConfig, is_sliding: bool) -> InImages:
        is_two_way = is_sliding and config.use_bidirectional_attention == "vision"
        return "within_window" if is_two_way else "causal"

    def unused_weights(self, config: PreTrainedConfig) -> tuple[str, ...]:
        count = config.num_hidden_layers
        return tuple(
            f".layers.{index}.self_attn.{name}."
            for index in range(count - config.num_kv_shared_layers, count)
            for name in ("k_proj", "v_proj", "k_norm")
        )

    def state_spec(self, layer: nn.Module, config: PreTrainedConfig) -> LayerSpec:
        attention = attention_of(layer)
        if attention.is_kv_shared_layer:
            return SharedKVSpec(last_with_own_kv(config)[attention.layer_type])
        shape = config.num_attention_heads // attention.num_key_value_groups, attention.head_dim
        return KVSpec(shape, shape)


_ENCODERS = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")
WHOLE_MODEL = Multimodal(
    "gemma4",
    encoders=tuple(f"model.{name}." for name in _ENCODERS),
    image_inputs=("pixel_values", "image_position_ids"),
    encoder_settings=("vision_config", "audio_config"),
)
FAMILY = Gemma4(
    "gemma4_text",
    layouts=(),
    mtp_count_settings=(),
    top_k_setting="top_k_experts",
    can_shard=False,
    multimodal=WHOLE_MODEL,
)
