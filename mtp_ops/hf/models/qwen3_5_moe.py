"""The Qwen3.5 and 3.6 models with experts."""

import dataclasses

from mtp_ops.hf.families import Multimodal
from mtp_ops.hf.models import qwen3_5

FAMILY = dataclasses.replace(
    qwen3_5.FAMILY,
    transformers_type="qwen3_5_moe_text",
    has_experts=True,
    router_scoring="softmax",
    multimodal=Multimodal("qwen3_5_moe", encoders=("model.visual.",)),
)
