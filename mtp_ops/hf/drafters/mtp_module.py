"""Builds an MTP module from the target's own layer and norm classes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from mtp_ops.hf.adapting.layers import adapt_layer
from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.checkpoints.compressing import weights_of
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.families import Layout, family_of, text_config
from mtp_ops.hf.sharding import Mode, Sharding
from mtp_ops.spec_decode.models import DraftModule, Target


class InputProjection(nn.Module):
    """Joins a token's embedding and the hidden state before it."""

    def __init__(self, norm_class: Any, hidden_size: int, eps: float, hidden_first: bool) -> None:
        super().__init__()
        self.enorm = norm_class(hidden_size, eps=eps)
        self.hnorm = norm_class(hidden_size, eps=eps)
        self.eh_proj = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.hidden_first = hidden_first

    def forward(self, embeds: Tensor, hidden: Tensor) -> Tensor:
        halves = [self.enorm(embeds), self.hnorm(hidden)]
        return self.eh_proj(torch.cat(halves[::-1] if self.hidden_first else halves, dim=-1))


class MtpModule(Drafter):
    """Holds an input projection, a decoder layer and a norm. It shares the embedding and head."""

    kind, decoding_types, drafts_trees = "MTP head", ("MTP",), True

    def __init__(self, model: PreTrainedModel, layout: Layout | None = None) -> None:
        super().__init__()
        family, config = family_of(model.config), copy.deepcopy(text_config(model))
        config.update(dict(family.mtp_layer_settings))
        layout = layout or family.layouts[0]
        trunk = model.get_decoder()
        norm_class = type(trunk.norm)
        self.layout = layout
        self.stem = InputProjection(
            norm_class, config.hidden_size, config.rms_norm_eps, layout.hidden_first
        )
        self.layer = type(trunk.layers[-1])(config, 0)
        self.norm = norm_class(config.hidden_size, eps=config.rms_norm_eps)

    def forward(self, embeds: Tensor, hidden: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
        """Runs whole sequences ``[B, T, H]``, for training. With SDPA, attention is causal."""
        return self.norm(self.layer(self.stem(embeds, hidden), position_embeddings=rotary))

    def materialise(
        self, fill: weights.Fill, model: PreTrainedModel, quantization: str | None
    ) -> None:
        """Its layer is cut as the model's are."""
        sharding, stem = Sharding.of(model), self.stem
        cutter, cuts_stem = (
            sharding.cutter(text_config(model)),
            sharding.mode is Mode.TENSOR_PARALLEL,
        )
        quantized = weights.packs_any(self.layer, fill, "layer.", quantization)
        parts = {f"layer.{key}": part for key, part in cutter.parts(self.layer, quantized).items()}
        parts |= sharding.head_parts(stem.eh_proj, "stem.eh_proj") if cuts_stem else {}
        weights.materialise_drafter(self, fill, model, quantization, parts)
        cutter.finish(self.layer)
        if cuts_stem:
            stem.eh_proj = sharding.finish_head(stem.eh_proj)
        sharding.note_origin(self, fill)

    def adapt(self, target: Target, model_config: PreTrainedConfig) -> DraftModule:
        return DraftModule(
            embed=target.embed,
            rotary=target.rotary,
            layers=[adapt_layer(self.layer, model_config)],
            norm=self.norm,
            head=target.head,
            head_weights=target.head_weights,
            expert_share=target.expert_share,
            project=self.stem,
        )

    def spellings(self, model_config: PreTrainedConfig, name: str) -> list[str]:
        """Without tensors, nothing shows which of its family's layouts it would have."""
        layouts = family_of(model_config).layouts
        return [each.module_prefix(model_config, 0) + self.stored_name(name) for each in layouts]

    def stored_state(self, config: PreTrainedConfig, index: int = 0) -> dict[str, Any]:
        """Returns the tensors and any packed weights, by module ``index``'s stored names."""
        prefix = self.layout.module_prefix(config, index)
        return {prefix + self.stored_name(name): each for name, each in weights_of(self).items()}

    def stored_name(self, name: str) -> str:
        """Returns a ``state_dict`` key's name in a checkpoint, without the module's prefix."""
        owner, _, rest = name.removeprefix("stem.").partition(".")
        if owner == "layer":
            return self.layout.layer_prefix + rest
        return f"{getattr(self.layout, owner)}.{rest}"
