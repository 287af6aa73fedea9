"""The Qwen3 models with experts."""

from mtp_ops.hf.families import Family

FAMILY = Family(
    "qwen3_moe",
    has_experts=True,
    router_scoring="softmax",
    mtp_layer_settings={"mlp_only_layers": [], "decoder_sparse_step": 1},
)
