"""Picks the proposer that a config asks for."""

from collections.abc import Sequence

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.spec_decode.models import DraftModule, Target
from mtp_ops.spec_decode.proposers.base import Proposer
from mtp_ops.spec_decode.proposers.chain import ChainProposer
from mtp_ops.spec_decode.proposers.tree import TreeProposer
from mtp_ops.spec_decode.proposers.tree_shapes import shape_of
from mtp_ops.spec_decode.proposers.vanilla_mtp import VanillaMtpProposer


def choose_proposer(
    config: SpeculativeConfig, target: Target, modules: Sequence[DraftModule]
) -> Proposer:
    depth = config.max_draft_len
    if depth == 0:
        return Proposer(target)
    if config.has_trees:
        return TreeProposer(target, modules[0], depth, shape_of(config, target.device))
    if len(modules) == 1 and not config.use_mtp_vanilla:
        return ChainProposer(target, modules[0], depth)
    return VanillaMtpProposer(target, modules, depth)
