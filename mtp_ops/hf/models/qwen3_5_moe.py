"""The Qwen3.5 and 3.6 models with experts."""

import dataclasses

from mtp_ops.hf.models import qwen3_5

FAMILY = dataclasses.replace(
    qwen3_5.FAMILY,
    transformers_type="qwen3_5_moe_text",
    has_experts=True,
    router_scoring="softmax",
    multimodal=qwen3_5.WHOLE_MODEL._replace(model_type="qwen3_5_moe"),
)
