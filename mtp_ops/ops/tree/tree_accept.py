"""The path through a tree that the target accepts."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, checks, registry


class AcceptedPaths(NamedTuple):
    tokens: Tensor  # [B, max_depth + 1]: the target's token at each node, then -1
    nodes: Tensor  # likewise, from the root down
    counts: Tensor  # int32 [B], at least 1


def tree_accept(
    targets: Tensor, tokens: Tensor, parents: Tensor, *, max_depth: int
) -> AcceptedPaths:
    """The deepest path on which each node's token is the target token of its parent.

    All three are ``[B, N]``, root included. The lowest node wins a tie, and nodes deeper than
    ``max_depth`` are ignored. The results have the dtypes of ``targets`` and ``parents``.
    """
    checks.tensors(targets=targets, tokens=tokens, parents=parents)
    depth = checks.integer("max_depth", max_depth)
    return AcceptedPaths(*torch.ops.mtp.tree_accept(targets, tokens, parents, max_depth=depth))


class _Call(NamedTuple):
    targets: Tensor
    tokens: Tensor
    parents: Tensor
    width: int


def _checked(targets: Tensor, tokens: Tensor, parents: Tensor, *, max_depth: int) -> _Call:
    tree_arguments.check_parents(parents)
    checks.ids("targets", targets, parents.shape, "to match parents")
    checks.ids("tokens", tokens, parents.shape, "to match parents")
    checks.integer("max_depth", max_depth, most=tree_arguments.MAX_NODES)
    checks.same_device("parents", parents, targets=targets, tokens=tokens)
    return _Call(targets, tokens, parents, max_depth + 1)


def _fake(call: _Call) -> tuple[Tensor, ...]:
    shape = (call.parents.shape[0], call.width)
    counts = call.parents.new_empty(shape[0], dtype=torch.int32)
    return call.targets.new_empty(shape), call.parents.new_empty(shape), counts


def _reference(call: _Call) -> tuple[Tensor, ...]:
    passes = call.tokens == call.targets.gather(1, tree_arguments.links_of(call.parents))
    links = tree_arguments.links_of(call.parents.where(passes, tree_arguments.ABSENT))
    depths = tree_arguments.depths_of(links)
    last, node = depths.where(depths < call.width, tree_arguments.ABSENT).max(1, keepdim=True)

    places = torch.arange(call.width, device=links.device)
    steps, nodes = (last - places).clamp(min=0), node.expand(-1, call.width)
    for bit in range(call.width.bit_length()):
        nodes = torch.where(steps >> bit & 1 == 1, links.gather(1, nodes), nodes)
        links = links.gather(1, links)
    paths = [each.where(places <= last, -1) for each in (call.targets.gather(1, nodes), nodes)]
    return registry.filled(_fake(call), (*paths, last[:, 0] + 1))


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    results = _fake(call)
    if len(call.parents):
        paths = bindings.extension.Paths(*map(bindings.ids, results))
        with bindings.launching(call.parents) as queue:
            bindings.extension.tree_accept(queue, *map(bindings.ids, call[:3]), paths)
    return results


registry.register(
    "tree_accept(Tensor targets, Tensor tokens, Tensor parents, *, int max_depth)"
    " -> (Tensor, Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
