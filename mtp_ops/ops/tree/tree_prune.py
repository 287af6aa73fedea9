"""The last stage of a dynamic tree: the best entries of its pool."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.ops.tree.tree_arguments import ABSENT, Pool
from mtp_ops.runtime import bindings, checks, registry


def tree_prune(
    root_tokens: Tensor,
    pool_tokens: Tensor,
    pool_parents: Tensor,
    pool_scores: Tensor,
    num_nodes: int,
) -> tuple[Tensor, Tensor]:
    """The tokens and parents ``[B, num_nodes]`` of the root and the pool's best, in order.

    ``root_tokens`` is ``[B]`` and the pool ``[B, entries]``, where entry e has id e + 1 and the
    root id 0. The lower id wins a tie, and NaN counts as -inf. An entry scores no higher than its
    ancestors, so the tree is connected; one whose parents do not lead down to 0 is left out. Unused
    nodes hold -1.
    """
    checks.tensors(
        root_tokens=root_tokens,
        pool_tokens=pool_tokens,
        pool_parents=pool_parents,
        pool_scores=pool_scores,
    )
    nodes = checks.integer("num_nodes", num_nodes)
    return torch.ops.mtp.tree_prune(root_tokens, pool_tokens, pool_parents, pool_scores, nodes)


class _Call(NamedTuple):
    root_tokens: Tensor
    pool: Pool
    nodes: int


def _checked(
    root_tokens: Tensor,
    pool_tokens: Tensor,
    pool_parents: Tensor,
    pool_scores: Tensor,
    num_nodes: int,
) -> _Call:
    pool = Pool(pool_tokens, pool_parents, pool_scores)
    tree_arguments.check_pool(pool)
    checks.ids("root_tokens", root_tokens, pool_tokens.shape[:1], "to match the pool")
    checks.integer("num_nodes", num_nodes, least=1, most=tree_arguments.MAX_NODES)
    checks.same_device("pool_tokens", pool_tokens, root_tokens=root_tokens)
    return _Call(root_tokens, pool, num_nodes)


def _fake(call: _Call) -> tuple[Tensor, ...]:
    shape = (call.root_tokens.shape[0], call.nodes)
    return call.pool.tokens.new_empty(shape), call.pool.parents.new_empty(shape)


def _reference(call: _Call) -> tuple[Tensor, ...]:
    pool = call.pool
    links = tree_arguments.links_of(F.pad(pool.parents, (1, 0)))
    scores = F.pad(tree_arguments.usable_scores(pool.scores), (1, 0), value=torch.inf)
    present, scores = tree_arguments.climb(links, scores, torch.minimum)
    # Below -inf, which an entry that is present may score.
    scores = scores.double().clamp(min=-1e300).where(present, -torch.inf)
    best = torch.zeros_like(present).scatter_(
        1, tree_arguments.best_in_order(scores, call.nodes), True
    )
    kept = best & present
    nodes = kept.cumsum(1) - 1

    def placed(values: Tensor) -> Tensor:
        blank = values.new_full((len(values), call.nodes + 1), ABSENT)
        return blank.scatter_(1, nodes.where(kept, call.nodes), values)[:, :-1]

    tokens = torch.cat([call.root_tokens[:, None], pool.tokens], 1)
    parents = F.pad(nodes.gather(1, links)[:, 1:], (1, 0), value=ABSENT)
    return registry.filled(_fake(call), (placed(tokens), placed(parents)))


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    results = _fake(call)
    if len(call.root_tokens):
        roots, pool = bindings.ids(call.root_tokens), tree_arguments.native_pool(call.pool)
        with bindings.launching(call.root_tokens) as queue:
            bindings.extension.tree_prune(queue, roots, pool, *map(bindings.ids, results))
    return results


registry.register(
    "tree_prune(Tensor root_tokens, Tensor pool_tokens, Tensor pool_parents, Tensor pool_scores,"
    " int num_nodes) -> (Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
