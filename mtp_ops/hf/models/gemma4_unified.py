"""Gemma 4 12B, which projects images and audio straight into its text model."""

import dataclasses

from transformers import PreTrainedConfig

from mtp_ops.hf.models import gemma4
from mtp_ops.layers.image_attention import InImages


class _Unified(gemma4.Gemma4):
    def attention_in_images(self, config: PreTrainedConfig, is_sliding: bool) -> InImages:
        return "whole" if config.use_bidirectional_attention == "vision" else "causal"


FAMILY = dataclasses.replace(
    _Unified(**vars(gemma4.FAMILY)),
    transformers_type="gemma4_unified_text",
    multimodal=gemma4.WHOLE_MODEL._replace(model_type="gemma4_unified"),
)
