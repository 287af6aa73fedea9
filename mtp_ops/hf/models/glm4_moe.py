"""GLM-4.5 to 4.7."""

from mtp_ops.hf.families import DEEPSEEK, Family

FAMILY = Family(
    "glm4_moe",
    layouts=(DEEPSEEK,),
    has_experts=True,
    router_scoring="sigmoid",
    mtp_layer_settings={"first_k_dense_replace": 0},
)
