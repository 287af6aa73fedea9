"""The path through a tree that the target accepts."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops import _checks, _cuda, _library, _tree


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
    _checks.tensors(targets=targets, tokens=tokens, parents=parents)
    depth = _checks.integer("max_depth", max_depth)
    return AcceptedPaths(*torch.ops.mtp.tree_accept(targets, tokens, parents, max_depth=depth))


class _Call(NamedTuple):
    targets: Tensor
    tokens: Tensor
    parents: Tensor
    width: int


def _checked(targets: Tensor, tokens: Tensor, parents: Tensor, *, max_depth: int) -> _Call:
    _tree.check_parents(parents)
    _checks.ids("targets", targets, parents.shape, "to match parents")
    _checks.ids("tokens", tokens, parents.shape, "to match parents")
    _checks.integer("max_depth", max_depth, most=_tree.MAX_NODES)
    _checks.same_device("parents", parents, targets=targets, tokens=tokens)
    return _Call(targets, tokens, parents, max_depth + 1)


def _fake(call: _Call) -> tuple[Tensor, ...]:
    shape = (call.parents.shape[0], call.width)
    counts = call.parents.new_empty(shape[0], dtype=torch.int32)
    return call.targets.new_empty(shape), call.parents.new_empty(shape), counts


def _reference(call: _Call) -> tuple[Tensor, ...]:
    passes = call.tokens == call.targets.gather(1, _tree.links_of(call.parents))
    links = _tree.links_of(call.parents.where(passes, _tree.ABSENT))
    depths = _tree.depths_of(links)
    last, node = depths.where(depths < call.width, _tree.ABSENT).max(1, keepdim=True)

    places = torch.arange(call.width, device=links.device)
    steps, nodes = (last - places).clamp(min=0), node.expand(-1, call.width)
    for bit in range(call.width.bit_length()):
        nodes = torch.where(steps >> bit & 1 == 1, links.gather(1, nodes), nodes)
        links = links.gather(1, links)
    paths = [each.where(places <= last, -1) for each in (call.targets.gather(1, nodes), nodes)]
    return _library.filled(_fake(call), (*paths, last[:, 0] + 1))


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    results = _fake(call)
    if len(call.parents):
        paths = _cuda.extension.Paths(*map(_cuda.ids, results))
        with _cuda.launching(call.parents) as queue:
            _cuda.extension.tree_accept(queue, *map(_cuda.ids, call[:3]), paths)
    return results


_library.register(
    "tree_accept(Tensor targets, Tensor tokens, Tensor parents, *, int max_depth)"
    " -> (Tensor, Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
