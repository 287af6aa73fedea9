"""GLM-5 to 5.2. In GLM-5.2, three layers of four attend to the picks of an earlier one."""

from mtp_ops.hf.adapting.sparse_attention import Indexer
from mtp_ops.hf.families import DEEPSEEK, Family

FAMILY = Family(
    "glm_moe_dsa",
    layouts=(DEEPSEEK,),
    latent_attention=True,
    indexer=Indexer(interleaved_rope=True, shares_picks=True),
    has_experts=True,
    router_scoring="sigmoid",
    # An MTP layer has an indexer of its own, whatever the pattern of the model's layers.
    mtp_layer_settings={"mlp_layer_types": ["sparse"], "indexer_types": ["full"]},
)
