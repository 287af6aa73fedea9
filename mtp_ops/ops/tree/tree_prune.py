"""Prunes a dynamic tree to the best entries of its pool."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.ops.tree.tree_arguments import ABSENT, Pool
from mtp_ops.runtime import bindings, registry
from mtp_ops.runtime.signature import Ids, Integer, Values


def tree_prune(
    root_tokens: Tensor,
    pool_tokens: Tensor,
    pool_parents: Tensor,
    pool_scores: Tensor,
    num_nodes: int,
) -> tuple[Tensor, Tensor]:
    """Returns the tokens and parents ``[B, num_nodes]`` of the root and the pool's best, in order.

    ``root_tokens`` is ``[B]`` and the pool ``[B, entries]``, where entry e has id e + 1 and the
    root id 0. The lower id wins a tie, and NaN counts as -inf. An entry scores no higher than its
    ancestors, so the tree is connected; one whose parents do not lead down to 0 is left out. Unused
    nodes hold -1.
    """
    return _TreePrune.dispatch(root_tokens, pool_tokens, pool_parents, pool_scores, num_nodes)


@registry.register("tree_prune", anchor="pool_tokens")
class _TreePrune(registry.Op):
    root_tokens: Annotated[Tensor, Ids("B")]
    pool_tokens: Annotated[Tensor, Ids("B", "entries")]
    pool_parents: Annotated[Tensor, Ids("B", "entries")]
    pool_scores: Annotated[Tensor, Values("B", "entries")]
    num_nodes: Annotated[int, Integer(least=1, most=tree_arguments.MAX_NODES, static=True)]

    def check(self) -> None:
        self.pool = Pool(self.pool_tokens, self.pool_parents, self.pool_scores)
        tree_arguments.check_pool_size(self.pool)

    def fake(self) -> tuple[Tensor, Tensor]:
        shape = (self.root_tokens.shape[0], self.num_nodes)
        return self.pool.tokens.new_empty(shape), self.pool.parents.new_empty(shape)

    def reference(self) -> tuple[Tensor, ...]:
        pool = self.pool
        links = tree_arguments.links_of(F.pad(pool.parents, (1, 0)))
        scores = F.pad(tree_arguments.usable_scores(pool.scores), (1, 0), value=torch.inf)
        present, scores = tree_arguments.climb(links, scores, torch.minimum)
        # An entry that is present may score -inf, and must still beat an absent one.
        scores = scores.double().clamp(min=-1e300).where(present, -torch.inf)
        best = torch.zeros_like(present).scatter_(
            1, tree_arguments.best_in_order(scores, self.num_nodes), True
        )
        kept = best & present
        nodes = kept.cumsum(1) - 1

        def placed(values: Tensor) -> Tensor:
            blank = values.new_full((len(values), self.num_nodes + 1), ABSENT)
            return blank.scatter_(1, nodes.where(kept, self.num_nodes), values)[:, :-1]

        tokens = torch.cat([self.root_tokens[:, None], pool.tokens], 1)
        parents = F.pad(nodes.gather(1, links)[:, 1:], (1, 0), value=ABSENT)
        return registry.filled(self.fake(), (placed(tokens), placed(parents)))

    def kernel(self) -> tuple[Tensor, ...]:
        results = self.fake()
        if len(self.root_tokens):
            roots, pool = bindings.ids(self.root_tokens), tree_arguments.native_pool(self.pool)
            with bindings.launching(self.root_tokens) as stream:
                bindings.extension.tree_prune(stream, roots, pool, *map(bindings.ids, results))
        return results
