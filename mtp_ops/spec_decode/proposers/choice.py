"""Picks the proposer for a config and its drafter."""

from collections.abc import Sequence
from typing import Any

import torch

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.spec_decode.models import Assistant, BlockDraftModule, DraftModel, Target
from mtp_ops.spec_decode.proposers.assistant import AssistantProposer
from mtp_ops.spec_decode.proposers.base import Proposer
from mtp_ops.spec_decode.proposers.block import BlockProposer
from mtp_ops.spec_decode.proposers.chain import ChainProposer
from mtp_ops.spec_decode.proposers.draft_model import DraftModelProposer
from mtp_ops.spec_decode.proposers.ngram import NGramProposer
from mtp_ops.spec_decode.proposers.tree import TreeProposer
from mtp_ops.spec_decode.proposers.tree_shapes import shape_of
from mtp_ops.spec_decode.proposers.vanilla_mtp import VanillaMtpProposer


@torch.inference_mode(False)  # Later calls write its tensors, in whatever mode they are.
def choose_proposer(config: SpeculativeConfig, target: Target, modules: Sequence[Any]) -> Proposer:
    depth = config.max_draft_len
    if depth == 0:
        return Proposer(target)
    if not config.needs_weights:
        sizes = config.min_matching_ngram_size, config.max_matching_ngram_size
        return NGramProposer(target, depth, *sizes)
    if isinstance(modules[0], BlockDraftModule):
        return BlockProposer(target, modules[0], depth)
    if isinstance(modules[0], DraftModel):
        return DraftModelProposer(target, modules[0], depth)
    if isinstance(modules[0], Assistant):
        return AssistantProposer(target, modules[0], depth)
    if config.has_trees:
        return TreeProposer(target, modules[0], depth, shape_of(config, target.device))
    if len(modules) == 1 and not config.use_mtp_vanilla:
        return ChainProposer(target, modules[0], depth)
    return VanillaMtpProposer(target, modules, depth)
