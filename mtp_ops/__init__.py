"""Speculative decoding in plain PyTorch. Importing this also registers ``torch.ops.mtp.*``."""

import importlib
from typing import TYPE_CHECKING, Any

from mtp_ops import parallel
from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.engine.outputs import GenerationResult, Statistics, StepTree
from mtp_ops.ops.attention.cache_compact import cache_compact
from mtp_ops.ops.attention.cached_attention import cached_attention
from mtp_ops.ops.attention.latent_attention import latent_attention
from mtp_ops.ops.drafting.draft_inputs import draft_inputs
from mtp_ops.ops.drafting.prepare_drafter_inputs import prepare_drafter_inputs
from mtp_ops.ops.drafting.update_history import update_history
from mtp_ops.ops.experts import grouped_linear as _grouped_linear  # noqa: F401  (for the decoder)
from mtp_ops.ops.experts.fused_experts import fused_experts
from mtp_ops.ops.experts.route_tokens import route_tokens
from mtp_ops.ops.gemm import linear as _linear  # noqa: F401  (only the backend calls it)
from mtp_ops.ops.gemm.eh_proj import eh_proj
from mtp_ops.ops.gemm.lm_head_argmax import lm_head_argmax, lm_head_outputs
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantize import quantize
from mtp_ops.ops.quantized.quantized_linear import quantized_linear
from mtp_ops.ops.recurrent.gated_delta import gated_delta
from mtp_ops.ops.recurrent.gated_delta_commit import gated_delta_commit
from mtp_ops.ops.sampling import gumbel_sample as _gumbel_sample  # noqa: F401  (only an op)
from mtp_ops.ops.sampling.accept_drafts import accept_drafts, accept_tokens
from mtp_ops.ops.sampling.accept_drafts_relaxed import accept_drafts_relaxed
from mtp_ops.ops.sampling.accept_drafts_sampled import accept_drafts_sampled
from mtp_ops.ops.sampling.argmax import argmax
from mtp_ops.ops.sampling.sample_targets import sample_targets
from mtp_ops.ops.screening.screened_head import ScreenedHead, refresh_screens
from mtp_ops.ops.topk import topk as _topk  # noqa: F401  (likewise)
from mtp_ops.ops.topk.indexer_topk import indexer_topk
from mtp_ops.ops.tree.draft_tree import DraftTree
from mtp_ops.ops.tree.topk_logprobs import topk_logprobs
from mtp_ops.ops.tree.tree_accept import tree_accept
from mtp_ops.ops.tree.tree_grow import tree_grow
from mtp_ops.ops.tree.tree_mask import additive_tree_mask, tree_mask
from mtp_ops.ops.tree.tree_prune import tree_prune

if TYPE_CHECKING:
    from mtp_ops.hf.decoder import SpeculativeDecoder as SpeculativeDecoder
    from mtp_ops.hf.integration.acceleration import accelerate as accelerate
    from mtp_ops.hf.integration.acceleration import undo_accelerate as undo_accelerate

# These need transformers. So they are imported on first use, and `__all__` leaves them out.
_LAZY_MODULES = {
    "SpeculativeDecoder": "mtp_ops.hf.decoder",
    "accelerate": "mtp_ops.hf.integration.acceleration",
    "undo_accelerate": "mtp_ops.hf.integration.acceleration",
}
__all__ = [
    "DraftTree",
    "GenerationResult",
    "PackedWeight",
    "QuantizedMatrix",
    "ScreenedHead",
    "SpeculativeConfig",
    "Statistics",
    "StepTree",
    "accept_drafts",
    "accept_drafts_relaxed",
    "accept_drafts_sampled",
    "accept_tokens",
    "additive_tree_mask",
    "argmax",
    "cache_compact",
    "cached_attention",
    "draft_inputs",
    "eh_proj",
    "fused_experts",
    "gated_delta",
    "gated_delta_commit",
    "indexer_topk",
    "latent_attention",
    "lm_head_argmax",
    "lm_head_outputs",
    "parallel",
    "prepare_drafter_inputs",
    "quantize",
    "quantized_linear",
    "refresh_screens",
    "route_tokens",
    "sample_targets",
    "topk_logprobs",
    "tree_accept",
    "tree_grow",
    "tree_mask",
    "tree_prune",
    "update_history",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
    except ImportError as error:
        raise ImportError(
            f"{name} needs transformers 5.17 or later ({error}): pip install 'transformers>=5.17'"
        ) from error
