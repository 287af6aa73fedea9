"""GLM-4.7-Flash, which has DeepSeek-V3's attention and experts."""

from mtp_ops.hf.families import DEEPSEEK, Family

FAMILY = Family(
    "glm4_moe_lite",
    layouts=(DEEPSEEK,),
    latent_attention=True,
    has_experts=True,
    router_scoring="sigmoid",
    mtp_layer_settings={"mlp_layer_types": ["sparse"]},
)
