"""Gemma 4 12B, which projects images and audio straight into its text model."""

import dataclasses

from mtp_ops.hf.models import gemma4

FAMILY = dataclasses.replace(
    gemma4.FAMILY,
    transformers_type="gemma4_unified_text",
    multimodal=gemma4.WHOLE_MODEL._replace(model_type="gemma4_unified"),
)
