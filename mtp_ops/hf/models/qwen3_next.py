"""Qwen3-Next, which has experts, and in which three layers of four are recurrent."""

from mtp_ops.hf.families import QWEN, Family

FAMILY = Family(
    "qwen3_next",
    layouts=(QWEN,),
    has_experts=True,
    router_scoring="softmax",
    has_recurrence=True,
    releases_hide_mtp=True,
    mtp_layer_settings={
        "layer_types": ["full_attention"],
        "mlp_only_layers": [],
        "decoder_sparse_step": 1,
    },
)
