"""The dense Qwen3.5, 3.6 and 3.8 models, in which three layers of four are recurrent."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from mtp_ops.hf import gated_delta
from mtp_ops.hf.families import QWEN, Family, Heads, ModelParts, Multimodal

_MIXER = "layers.*.linear_attn."
_MIXER_PLAN = {
    f"{_MIXER}in_proj_z": "colwise",
    f"{_MIXER}in_proj_a": "colwise",
    f"{_MIXER}in_proj_b": "colwise",
    f"{_MIXER}out_proj": "rowwise",
}


class _TextRotary(nn.Module):
    """The model's positions have an axis each for time, height and width, which agree for text."""

    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary

    def forward(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.rotary(hidden, positions.expand(3, -1, -1))


class _Qwen35(Family):
    @property
    def can_be_sharded(self) -> bool:
        return not self.has_experts

    def parts(self, model: Any) -> ModelParts:
        parts = super().parts(model)
        return parts._replace(rotary=_TextRotary(parts.rotary))

    def sharding_plan(self, config: PreTrainedConfig) -> Mapping[str, str]:
        """transformers' plan would have each rank keep and update the whole recurrent state.

        Its plan for attention holds, since a head's gate lies next to its query in ``q_proj``.
        """
        theirs = super().sharding_plan(config)
        return {name: theirs[name] for name in theirs if not name.startswith(_MIXER)} | _MIXER_PLAN

    def sharded_heads(self) -> Mapping[str, Heads]:
        key_heads = Heads("recurrent key head", "linear_num_key_heads", is_recurrent=True)
        return {**super().sharded_heads(), "linear_attn": key_heads}

    def cut_recurrence(self, mixer: nn.Module, heads: slice) -> list[str]:
        return gated_delta.keep_key_heads(mixer, heads)


FAMILY = _Qwen35(
    "qwen3_5_text",
    layouts=(QWEN,),
    has_recurrence=True,
    multimodal=Multimodal("qwen3_5", encoders=("model.visual.",)),
    mtp_count_settings=("mtp_num_hidden_layers",),
    mtp_layer_settings={"layer_types": ["full_attention"]},
)
