"""Finds the path through a tree that the target accepts."""

from dataclasses import KW_ONLY
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, registry
from mtp_ops.runtime.signature import Ids, Integer


class AcceptedPaths(NamedTuple):
    tokens: Tensor  # [B, max_depth + 1]: the target's token at each node, then -1
    nodes: Tensor  # likewise, from the root down
    counts: Tensor  # int32 [B], at least 1


def tree_accept(
    targets: Tensor, tokens: Tensor, parents: Tensor, *, max_depth: int
) -> AcceptedPaths:
    """Returns the deepest path on which each node's token is the target token of its parent.

    All three are ``[B, N]``, root included. The lowest node wins a tie, and nodes deeper than
    ``max_depth`` are ignored. The results have the dtypes of ``targets`` and ``parents``.
    """
    return AcceptedPaths(*_TreeAccept.dispatch(targets, tokens, parents, max_depth=max_depth))


@registry.register("tree_accept", anchor="parents")
class _TreeAccept(registry.Op):
    targets: Annotated[Tensor, Ids("B", "N")]
    tokens: Annotated[Tensor, Ids("B", "N")]
    parents: Annotated[Tensor, Ids("B", "N")]
    _: KW_ONLY
    max_depth: Annotated[int, Integer(most=tree_arguments.MAX_NODES, static=True)]

    def check(self) -> None:
        tree_arguments.check_tree_size(self.parents)
        self.path_length = self.max_depth + 1

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        shape = (self.parents.shape[0], self.path_length)
        counts = self.parents.new_empty(shape[0], dtype=torch.int32)
        return self.targets.new_empty(shape), self.parents.new_empty(shape), counts

    def reference(self) -> tuple[Tensor, ...]:
        passes = self.tokens == self.targets.gather(1, tree_arguments.links_of(self.parents))
        links = tree_arguments.links_of(self.parents.where(passes, tree_arguments.ABSENT))
        depths = tree_arguments.depths_of(links)
        last, node = depths.where(depths < self.path_length, tree_arguments.ABSENT).max(
            1, keepdim=True
        )

        places = torch.arange(self.path_length, device=links.device)
        steps, nodes = (last - places).clamp(min=0), node.expand(-1, self.path_length)
        for bit in range(self.path_length.bit_length()):
            nodes = torch.where(steps >> bit & 1 == 1, links.gather(1, nodes), nodes)
            links = links.gather(1, links)
        paths = [each.where(places <= last, -1) for each in (self.targets.gather(1, nodes), nodes)]
        return registry.filled(self.fake(), (*paths, last[:, 0] + 1))

    def kernel(self) -> tuple[Tensor, ...]:
        results = self.fake()
        if len(self.parents):
            paths = bindings.extension.Paths(*map(bindings.ids, results))
            trees = map(bindings.ids, (self.targets, self.tokens, self.parents))
            with bindings.launching(self.parents) as stream:
                bindings.extension.tree_accept(stream, *trees, paths)
        return results
