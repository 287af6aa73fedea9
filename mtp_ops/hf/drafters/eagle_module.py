"""Builds an EAGLE drafter from transformers' layer classes, under the checkpoints' names."""

import copy
import dataclasses
import itertools
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeAttention, Glm4MoeRotaryEmbedding

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.adapting.layers import adapt_head, adapt_layer, matrices_of, with_our_attention
from mtp_ops.hf.drafters.base import Drafter, d2t_identity
from mtp_ops.spec_decode.models import DraftModule, Target


@dataclasses.dataclass(frozen=True)
class EagleLayout:
    """EAGLE-3 reads aux hidden states, or else has no fc. EAGLE-1 and 2 have the same weights."""

    config: PreTrainedConfig  # This describes the drafter's own layers.
    target_hidden_size: int
    aux_layers: tuple[int, ...] = ()  # The inputs of these target layers are the aux hidden states.
    head_rows: int | None = None  # With None, the drafter shares the target's head.
    has_embedding: bool = False
    has_d2t: bool = False
    without_fc: bool = False  # EAGLE-3's layer then reads the target's last hidden state.
    fc_bias: bool = False
    has_first_norm: bool = False  # EAGLE-1's authors leave out these two; EAGLE-3 always has them.
    has_last_norm: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    windows: tuple[int | None, ...] = ()  # Each layer sees keys under so many positions away.

    @property
    def is_third(self) -> bool:
        return bool(self.aux_layers) or self.without_fc

    def check_fits(self, target: PreTrainedConfig, name: str) -> None:
        def refuse(what: str, ours: object, theirs: object) -> None:
            raise ValueError(
                f"{name} does not fit the model: {what} {ours}, but the model's is {theirs}"
            )

        hidden_size, vocabulary = self.config.hidden_size, self.config.vocab_size
        if self.target_hidden_size != target.hidden_size:
            refuse(
                "it was made for a width (hidden_size) of",
                self.target_hidden_size,
                target.hidden_size,
            )
        if hidden_size != target.hidden_size and not (
            self.aux_layers and self.has_embedding and self.head_rows
        ):
            refuse("its width (hidden_size) is", hidden_size, target.hidden_size)
        if vocabulary != target.vocab_size:
            refuse("its vocabulary (vocab_size) is", vocabulary, target.vocab_size)
        if not self.has_d2t and self.head_rows not in (None, vocabulary):
            refuse("it has no d2t, and its lm_head's vocabulary is", self.head_rows, vocabulary)
        aux_layers = list(self.aux_layers)
        if not all(0 <= layer <= target.num_hidden_layers for layer in aux_layers):
            raise ValueError(
                f"{name} does not fit the model: its aux layers are {aux_layers} as inputs of "
                f"layers, or {[layer - 1 for layer in aux_layers]} as eagle3_layers_to_capture "
                f"counts them, but the model has {target.num_hidden_layers} layers"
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
    """The attention of EAGLE-3's first layer reads an embedding and a state side by side."""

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


class EagleModule(Drafter):
    """A new drafter has fresh weights. An embedding or head that is None is the target's."""

    kind, decoding_types, drafts_trees = "EAGLE drafter", ("Eagle", "Eagle3"), True
    d2t: Tensor | None  # A draft id plus its entry here is the target's id.

    def __init__(self, layout: EagleLayout) -> None:
        super().__init__()
        config, hidden_size = layout.config, layout.config.hidden_size
        trunk = transformers.MODEL_MAPPING[type(config)](config)

        def norm(size: int) -> nn.Module:
            return type(trunk.norm)(size, eps=config.rms_norm_eps)

        self.layout, self.layers = layout, trunk.layers
        # An instance's frequencies would be rounded along with the weights, so this is the class.
        self.rotary_class = type(trunk.rotary_emb)
        if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
            self.rotary_class = Glm4MoeRotaryEmbedding
            for layer in self.layers:
                layer.self_attn = _rotating_in_part(layer.self_attn)
        self.embed_tokens = trunk.embed_tokens if layout.has_embedding else None
        self.lm_head = nn.Linear(hidden_size, layout.head_rows, False) if layout.head_rows else None
        d2t = torch.zeros(layout.head_rows or 0, dtype=torch.int64) if layout.has_d2t else None
        self.register_buffer("d2t", d2t)
        self.norm = trunk.norm if layout.is_third or layout.has_last_norm else nn.Identity()
        if not layout.is_third:
            self.fc = nn.Linear(2 * hidden_size, hidden_size, layout.fc_bias)
            if not layout.has_first_norm:
                self.layers[0].input_layernorm = nn.Identity()
            return
        self.layers[0] = _JoiningLayer(
            self.layers[0], norm(hidden_size), layout.norm_before_residual
        )
        if layout.without_fc:
            return
        aux_size = len(layout.aux_layers) * layout.target_hidden_size
        self.fc = nn.Linear(aux_size, hidden_size, layout.fc_bias)
        self.input_norm = norm(aux_size) if layout.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            norm(layout.target_hidden_size) if layout.fc_norm else nn.Identity()
            for _ in layout.aux_layers
        )

    def merge(self, aux_hidden_states: list[Tensor]) -> Tensor:
        normed = [norm(state) for norm, state in zip(self.fc_norm, aux_hidden_states, strict=True)]
        return self.fc(self.input_norm(torch.cat(normed, -1)))

    def stem(self, embeds: Tensor, hidden: Tensor) -> Tensor:
        """Returns the first layer's input, for a token's embedding and the state before it."""
        joined = torch.cat([embeds, hidden], -1)
        return joined if self.layout.is_third else self.fc(joined)

    def check(self, model_config: PreTrainedConfig, config: SpeculativeConfig) -> None:
        self.layout.check_fits(model_config, "the drafter")
        outputs = tuple(index - 1 for index in self.layout.aux_layers)
        if config.eagle3_layers_to_capture not in (None, outputs):
            raise ValueError(
                f"eagle3_layers_to_capture is {config.eagle3_layers_to_capture}, but the "
                f"drafter was loaded with {outputs}"
            )

    def adapt(self, target: Target, model_config: PreTrainedConfig) -> DraftModule:
        layout, config = self.layout, with_our_attention(self.layout.config)
        return DraftModule(
            embed=self.embed_tokens or target.embed,
            rotary=self.rotary_class(config).to(target.device),
            layers=[
                adapt_layer(layer, config, window)
                for layer, window in itertools.zip_longest(self.layers, layout.windows)
            ],
            norm=self.norm,
            head=adapt_head(self.lm_head) if self.lm_head else target.head,
            head_weights=matrices_of(self.lm_head) if self.lm_head else target.head_weights,
            aux_layers=layout.aux_layers,
            d2t=self.d2t,
            project=self.stem,
            feeds_normed=layout.norm_output,
            merge=self.merge if layout.aux_layers else None,
        )

    def identity(self) -> Any:
        layout = self.layout
        return layout.aux_layers, layout.head_rows, layout.windows, d2t_identity(self.d2t)
