"""Drafts a tree with one module."""

from typing import Any

from torch import Tensor

from mtp_ops.decoding.compiling import Runner
from mtp_ops.decoding.drafters import ReusedModule, last_rows
from mtp_ops.decoding.model import DraftModule, Target
from mtp_ops.decoding.placement import Grid
from mtp_ops.decoding.rows import Drafts, take_rows
from mtp_ops.decoding.tree_shapes import Frontier, TreeShape
from mtp_ops.ops.attention.cached_attention import TreeMask
from mtp_ops.ops.tree.topk_logprobs import topk_logprobs


class TreeDrafter(ReusedModule):
    def __init__(self, target: Target, module: DraftModule, depth: int, shape: TreeShape) -> None:
        super().__init__(target, [module], depth)
        self.shape = shape

    @property
    def overhang(self) -> int:
        return self.shape.cached_nodes

    def _draft(self, run: Runner, hidden: Tensor, grid: Grid) -> Drafts:
        [module], roots = self.modules, grid.positions

        def expand(frontier: Frontier | None, k: int) -> tuple[Tensor, Tensor]:
            nonlocal hidden, roots
            if frontier is None:
                hidden, roots, logprobs, ids = run(_expand_root, module, hidden, roots, k)
                return logprobs, ids
            hidden, rotary, entries = run(_frontier_stem, module, frontier, hidden, roots)
            masked = grid._replace(positions=entries, tree=TreeMask(frontier.mask, roots[:, 0]))
            hidden = self._layers(run, 0, hidden, rotary, masked)
            hidden, logprobs, ids = run(_expand, module, hidden, k)
            return logprobs, ids

        return self.shape.draft(expand, len(hidden))


def _expand(module: DraftModule, hidden: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The states to draft on from, and each node's best children."""
    state, scores = module.read(hidden)
    logprobs, ids = topk_logprobs(scores.logits(), k)
    return state, logprobs, module.in_target_vocabulary(ids)


def _expand_root(
    module: DraftModule, hidden: Tensor, positions: Tensor, k: int
) -> tuple[Tensor, ...]:
    hidden, roots = last_rows(hidden, positions)
    state, logprobs, ids = _expand(module, hidden, k)
    return state, roots, logprobs, ids


def _frontier_stem(
    module: DraftModule, frontier: Frontier, states: Tensor, roots: Tensor
) -> tuple[Tensor, Any, Tensor]:
    """A node turns with its depth, but has a cache entry of its own. A root of -1 masks a row."""
    hidden = module.stem(module.embed(frontier.tokens), take_rows(states, frontier.parent_rows))
    rotary = module.rotary(hidden, (roots + frontier.depth).expand_as(frontier.tokens))
    return hidden, rotary, (roots + frontier.places).where(roots >= 0, -1)
