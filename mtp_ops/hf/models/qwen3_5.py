"""The dense Qwen3.5, 3.6 and 3.8 models, in which three layers of four are recurrent."""

from typing import Any

from torch import Tensor, nn

from mtp_ops.hf.families import QWEN, Family, ModelParts, Multimodal


class _TextRotary(nn.Module):
    """The model's positions have an axis each for time, height and width, which agree for text."""

    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary

    def forward(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.rotary(hidden, positions.expand(3, -1, -1))


class _Qwen35(Family):
    def parts(self, model: Any) -> ModelParts:
        parts = super().parts(model)
        return parts._replace(rotary=_TextRotary(parts.rotary))


WHOLE_MODEL = Multimodal(
    "qwen3_5",
    encoders=("model.visual.",),
    image_inputs=("pixel_values", "image_grid_thw"),
    position_axes=3,
)
FAMILY = _Qwen35(
    "qwen3_5_text",
    layouts=(QWEN,),
    has_recurrence=True,
    multimodal=WHOLE_MODEL,
    mtp_count_settings=("mtp_num_hidden_layers",),
    mtp_layer_settings={"layer_types": ["full_attention"]},
)
