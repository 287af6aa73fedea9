"""Drafts a tree with one module, which runs once for each level."""

from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.attention.visibility import TreeMask
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.ops.tree.topk_logprobs import topk_logprobs
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import DraftModule, Target
from mtp_ops.spec_decode.proposers.base import Drafts
from mtp_ops.spec_decode.proposers.chain import ChainProposer
from mtp_ops.spec_decode.proposers.module_calls import (
    last_rows,
    later,
    project,
    run_layers,
    take_rows,
)
from mtp_ops.spec_decode.proposers.tree_shapes import Frontier, TreeShape


class TreeProposer(ChainProposer):
    def __init__(self, target: Target, module: DraftModule, depth: int, shape: TreeShape) -> None:
        super().__init__(target, module, depth)
        self.shape, self.lookahead_entries = shape, shape.cached_nodes

    def _draft(
        self,
        run: CompileWrapper,
        hidden: Tensor,
        metadata: AttentionMetadata,
        noise: Noise | None,
        depth: int,
    ) -> Drafts:
        module, roots = self.module, metadata.positions

        def expand(frontier: Frontier | None, k: int) -> tuple[Tensor, Tensor]:
            nonlocal hidden, roots
            if frontier is None:
                hidden, roots, logprobs, ids = run(_expand_root, module, hidden, roots, k, noise)
                return logprobs, ids
            inputs, positions, entries = run(_prepare, module, frontier, hidden, roots, metadata)
            tree = TreeMask(frontier.mask, roots[:, 0])
            level = metadata._replace(positions=positions, entries=entries, tree=tree)
            hidden = run_layers(run, module, self.cache, *inputs, level)
            hidden, logprobs, ids = run(_expand, module, hidden, k, noise, frontier.depth)
            return logprobs, ids

        return self.shape.draft(expand, len(hidden))


def _expand(
    module: DraftModule, hidden: Tensor, k: int, noise: Noise | None, depth: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the states to draft on from, and each node's k best children under the noise."""
    state, scores = module.read(hidden)
    logprobs, ids = topk_logprobs(scores.logits(later(noise, depth.expand(hidden.shape[:2]))), k)
    return state, logprobs, module.in_target_vocabulary(ids)


def _expand_root(
    module: DraftModule, hidden: Tensor, positions: Tensor, k: int, noise: Noise | None
) -> tuple[Tensor, ...]:
    hidden, roots = last_rows(hidden, positions)
    state, logprobs, ids = _expand(module, hidden, k, noise, torch.zeros_like(roots))
    return state, roots, logprobs, ids


def _prepare(
    module: DraftModule,
    frontier: Frontier,
    states: Tensor,
    roots: Tensor,
    metadata: AttentionMetadata,
) -> tuple[tuple[Tensor, Any], Tensor, Tensor]:
    """A node shares its rotary position with its siblings, but has a cache entry of its own."""
    rotary_positions = (roots + frontier.depth).expand_as(frontier.tokens)
    states = take_rows(states, frontier.parent_rows)
    positions = (roots + frontier.places).where(roots >= 0, -1)
    inputs = project(module, frontier.tokens, states, rotary_positions)
    return inputs, positions, metadata.entries_at(positions)
