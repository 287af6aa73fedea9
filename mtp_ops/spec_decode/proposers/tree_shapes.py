"""How a tree grows from a drafter's best tokens: to a fixed shape, or where it is most sure.

The drafter runs once a level, on the frontier: that level's nodes which may get children. Only
those enter its cache, after the root and in the order in which they ran.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.ops.tree.draft_tree import DraftTree
from mtp_ops.ops.tree.tree_arguments import mask_words
from mtp_ops.ops.tree.tree_grow import tree_grow
from mtp_ops.ops.tree.tree_mask import tree_mask
from mtp_ops.ops.tree.tree_prune import tree_prune
from mtp_ops.spec_decode.proposers.base import Drafts


class Frontier(NamedTuple):
    tokens: Tensor  # [B, F]
    parent_rows: Tensor  # [B, F], in the frontier before
    mask: Tensor  # [B, F, words], over the cached nodes
    places: Tensor  # [1, F], among the cached nodes
    depth: Tensor  # [1, 1]


# The log-probabilities and ids [B, F, k] of the k best children of each node. None is the root.
Expand = Callable[[Frontier | None, int], tuple[Tensor, Tensor]]


class TreeShape(Protocol):
    nodes: int  # with the root
    cached_nodes: int

    def draft(self, expand: Expand, requests: int) -> Drafts: ...


class _Level(NamedTuple):
    k: int
    children: Tensor  # each node's column in the flattened [F, k]
    frontier: Frontier | None  # for one request, with columns in place of tokens


class StaticShape:
    def __init__(self, tree: DraftTree, device: torch.device) -> None:
        def row(values: list[int]) -> Tensor:
            return torch.tensor([values], device=device)

        cached, depths = sorted(set(tree.parents[1:])), tree.depths
        place = {node: index for index, node in enumerate(cached)}
        _, mask = tree_mask(row([place.get(tree.parents[node], -1) for node in cached]))
        self.nodes, self.cached_nodes = len(tree), len(cached)
        self._parents, self._levels = row(list(tree.parents)), []
        above = [0]
        for depth in range(1, tree.max_depth + 1):
            nodes = [node for node in range(len(tree)) if depths[node] == depth]
            k = 1 + max(tree.ranks[node] for node in nodes)
            rows = {node: above.index(tree.parents[node]) for node in nodes}
            columns = {node: rows[node] * k + tree.ranks[node] for node in nodes}
            frontier = None
            if above := [node for node in nodes if node in place]:
                picked, parent_rows, places = (
                    row([table[node] for node in above]) for table in (columns, rows, place)
                )
                frontier = Frontier(picked, parent_rows, mask[:, places[0]], places, row([depth]))
            self._levels.append(_Level(k, row(list(columns.values()))[0], frontier))

    def draft(self, expand: Expand, requests: int) -> Drafts:
        frontier, drafts = None, []
        for level in self._levels:
            ids = expand(frontier, level.k)[1].flatten(1)
            drafts.append(ids.index_select(1, level.children))
            if (fixed := level.frontier) is not None:
                frontier = fixed._replace(
                    tokens=ids.index_select(1, fixed.tokens[0]),
                    parent_rows=fixed.parent_rows.expand(requests, -1),
                    mask=fixed.mask.expand(requests, -1, -1),
                )
        return Drafts(drafts, self._parents.expand(requests, -1))


class DynamicShape:
    def __init__(self, k: int, depth: int, nodes: int, device: torch.device) -> None:
        self.nodes, self.cached_nodes, self._k = nodes, 1 + (depth - 1) * k, k
        self._places = [
            (
                torch.arange(k, device=device)[None] + level * k + 1,
                torch.tensor([[level + 1]], device=device),
            )
            for level in range(depth - 1)
        ]
        self._root_id = torch.zeros(1, 1, dtype=torch.int64, device=device)
        self._root_score = torch.zeros(1, 1, dtype=torch.float32, device=device)
        words = mask_words(self.cached_nodes)
        self._root_mask = torch.eye(1, words, dtype=torch.int32, device=device)[None]

    def draft(self, expand: Expand, requests: int) -> Drafts:
        roots = ids = self._root_id.expand(requests, 1)
        scores, mask = self._root_score.expand(requests, 1), self._root_mask.expand(requests, 1, -1)
        frontier = pool = None
        for level, places in enumerate(self._places):
            best = expand(frontier, self._k)
            pool, tokens, ids, scores, rows, mask = tree_grow(
                *best, ids, scores, level, pool=pool, frontier_mask=mask
            )
            frontier = Frontier(tokens, rows, mask, *places)
        last = tree_grow(*expand(frontier, self._k), ids, scores, len(self._places), pool=pool)
        tokens, parents = tree_prune(roots[:, 0], *last.pool, self.nodes)
        return Drafts([tokens[:, 1:]], parents)


def shape_of(config: SpeculativeConfig, device: torch.device) -> TreeShape:
    if config.eagle_choices:
        return StaticShape(DraftTree.from_choices(config.eagle_choices), device)
    return DynamicShape(config.branching, config.max_draft_len, config.num_nodes, device)
