"""An EAGLE drafter, built from transformers' own layer classes. Its names are the checkpoints'."""

import copy
import dataclasses
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeAttention, Glm4MoeRotaryEmbedding


@dataclasses.dataclass(frozen=True)
class EagleLayout:
    """EAGLE-3 has taps, or else no fc. The rest are EAGLE-1 or 2, which share their weights."""

    config: PreTrainedConfig  # of its layers
    target_width: int
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    head_rows: int | None = None  # None shares the target's head
    has_embedding: bool = False
    has_d2t: bool = False
    without_fc: bool = False  # EAGLE-3's layer on the target's last state
    fc_bias: bool = False
    has_first_norm: bool = False  # EAGLE-1's authors leave out these two; EAGLE-3 always has them
    has_last_norm: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    @property
    def is_third(self) -> bool:
        return bool(self.taps) or self.without_fc

    def check_fits(self, target: PreTrainedConfig, name: str) -> None:
        def refuse(what: str, ours: object, theirs: object) -> None:
            raise ValueError(
                f"{name} does not fit the model: {what} {ours}, but the model's is {theirs}"
            )

        width, vocabulary = self.config.hidden_size, self.config.vocab_size
        if self.target_width != target.hidden_size:
            refuse(
                "it was made for a width (hidden_size) of", self.target_width, target.hidden_size
            )
        if width != target.hidden_size and not (
            self.taps and self.has_embedding and self.head_rows
        ):
            refuse("its width (hidden_size) is", width, target.hidden_size)
        if vocabulary != target.vocab_size:
            refuse("its vocabulary (vocab_size) is", vocabulary, target.vocab_size)
        if not self.has_d2t and self.head_rows not in (None, vocabulary):
            refuse("it has no d2t, and its lm_head's vocabulary is", self.head_rows, vocabulary)
        if not all(0 <= tap <= target.num_hidden_layers for tap in self.taps):
            raise ValueError(
                f"{name} does not fit the model: its layer taps are {list(self.taps)} as inputs of "
                f"layers, or {[tap - 1 for tap in self.taps]} as eagle3_layers_to_capture counts "
                f"them, but the model has {target.num_hidden_layers} layers"
            )


def _rotating_in_part(plain: Any) -> nn.Module:
    """Llama's attention rotates whole heads. GLM's is the same, but for leading channels."""
    config = copy.copy(plain.config)
    config.attention_bias, config.use_qk_norm = False, hasattr(plain, "q_norm")
    attention = Glm4MoeAttention(config, plain.layer_idx)
    for name, child in plain.named_children():
        setattr(attention, name, child)
    return attention


class _JoiningLayer(nn.Module):
    """EAGLE-3's first layer. Its attention reads an embedding and a state side by side."""

    def __init__(self, plain: Any, hidden_norm: nn.Module, norm_before_residual: bool) -> None:
        super().__init__()
        self.input_layernorm, self.hidden_norm = plain.input_layernorm, hidden_norm
        self.self_attn, self.mlp = plain.self_attn, plain.mlp
        self.post_attention_layernorm = plain.post_attention_layernorm
        self.norm_before_residual = norm_before_residual
        for name in ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(self.self_attn, name)
            wide = nn.Linear(2 * narrow.in_features, narrow.out_features, narrow.bias is not None)
            setattr(self.self_attn, name, wide)

    def forward(self, joined: Tensor, **attention: Any) -> Tensor:
        embeds, state = joined.chunk(2, -1)
        normed = self.hidden_norm(state)
        attended, _ = self.self_attn(
            torch.cat([self.input_layernorm(embeds), normed], -1), **attention
        )
        state = (normed if self.norm_before_residual else state) + attended
        return state + self.mlp(self.post_attention_layernorm(state))


class EagleModule(nn.Module):
    """With fresh weights. An embedding or head that is None is the target's."""

    d2t: Tensor | None  # a row of the head, plus its entry here, is the target's id

    def __init__(self, layout: EagleLayout) -> None:
        super().__init__()
        config, width = layout.config, layout.config.hidden_size
        trunk = transformers.MODEL_MAPPING[type(config)](config)

        def norm(size: int) -> nn.Module:
            return type(trunk.norm)(size, eps=config.rms_norm_eps)

        self.layout, self.layers = layout, trunk.layers
        # Not an instance, whose frequencies would be rounded along with the weights.
        self.rotary_class = type(trunk.rotary_emb)
        if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
            self.rotary_class = Glm4MoeRotaryEmbedding
            for layer in self.layers:
                layer.self_attn = _rotating_in_part(layer.self_attn)
        self.embed_tokens = trunk.embed_tokens if layout.has_embedding else None
        self.lm_head = nn.Linear(width, layout.head_rows, False) if layout.head_rows else None
        d2t = torch.zeros(layout.head_rows or 0, dtype=torch.int64) if layout.has_d2t else None
        self.register_buffer("d2t", d2t)
        self.norm = trunk.norm if layout.is_third or layout.has_last_norm else nn.Identity()
        if not layout.is_third:
            self.fc = nn.Linear(2 * width, width, layout.fc_bias)
            if not layout.has_first_norm:
                self.layers[0].input_layernorm = nn.Identity()
            return
        self.layers[0] = _JoiningLayer(self.layers[0], norm(width), layout.norm_before_residual)
        if layout.without_fc:
            return
        tapped = len(layout.taps) * layout.target_width
        self.fc = nn.Linear(tapped, width, layout.fc_bias)
        self.input_norm = norm(tapped) if layout.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            norm(layout.target_width) if layout.fc_norm else nn.Identity() for _ in layout.taps
        )

    def merge(self, taps: list[Tensor]) -> Tensor:
        normed = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        return self.fc(self.input_norm(torch.cat(normed, -1)))

    def stem(self, embeds: Tensor, hidden: Tensor) -> Tensor:
        joined = torch.cat([embeds, hidden], -1)
        return joined if self.layout.is_third else self.fc(joined)
