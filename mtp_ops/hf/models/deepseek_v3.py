"""DeepSeek-V3 and R1."""

from mtp_ops.hf.families import DEEPSEEK, Family

FAMILY = Family(
    "deepseek_v3",
    layouts=(DEEPSEEK,),
    latent_attention=True,
    has_experts=True,
    router_scoring="sigmoid",
    mtp_layer_settings={"first_k_dense_replace": 0},
)
