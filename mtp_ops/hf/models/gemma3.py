"""Gemma 3, whose sliding and full layers each have a rotary embedding of their own."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from mtp_ops.hf.families import (
    Family,
    LayerArguments,
    ModelParts,
    Multimodal,
    attention_of,
    text_config,
)
from mtp_ops.layers.image_attention import InImages


class RotaryByType(nn.Module):
    """Gives the rotary embedding of each type of layer."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.rotary, self.layer_types = rotary, sorted(set(rotary.config.layer_types))

    def forward(self, hidden: Tensor, positions: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        positions = positions.flatten(0, -2)  # With images, they come as the only axis of several.
        return {kind: self.rotary(hidden, positions, kind) for kind in self.layer_types}


class _Arguments(LayerArguments):
    def __init__(self, layer_type: str) -> None:
        super().__init__()
        self.layer_type = layer_type

    def forward(self, inputs: Any, cache: Any) -> dict[str, Any]:
        return {"position_embeddings": inputs[self.layer_type]}


class Gemma3(Family):
    def parts(self, model: Any) -> ModelParts:
        parts, cap = super().parts(model), text_config(model).final_logit_softcapping
        whole = self.multimodal if self.is_multimodal(model.config.model_type) else None
        if whole and "final_logit_softcapping" in whole.ignored_settings:
            cap = None
        return parts._replace(rotary=RotaryByType(parts.rotary), logit_cap=cap)

    def layer_arguments(self, layer: nn.Module) -> LayerArguments:
        return _Arguments(attention_of(layer).layer_type)

    def attention_in_images(self, config: PreTrainedConfig, is_sliding: bool) -> InImages:
        return "within_window"


_ENCODERS = ("vision_tower.", "multi_modal_projector.")
FAMILY = Gemma3(
    "gemma3_text",
    layouts=(),
    mtp_count_settings=(),
    can_shard=False,
    multimodal=Multimodal(
        "gemma3",
        encoders=(*_ENCODERS, *(f"model.{name}" for name in _ENCODERS)),
        image_inputs=("pixel_values",),
        type_ids="token_type_ids",
        ignored_settings=("final_logit_softcapping",),
        renames_adapters=False,
    ),
)
