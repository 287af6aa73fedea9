"""DeepSeek-V3.2, which is V3 with an indexer in each layer."""

from mtp_ops.hf.adapting.sparse_attention import Indexer
from mtp_ops.hf.families import DEEPSEEK, Family

FAMILY = Family(
    "deepseek_v32",
    layouts=(DEEPSEEK,),
    latent_attention=True,
    indexer=Indexer(),
    has_experts=True,
    router_scoring="sigmoid",
    mtp_layer_settings={"mlp_layer_types": ["sparse"]},
)
