"""Matches an argmax, spelt as ``argmax``, ``max(dim)``, ``topk(1)`` or our own op."""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns import row_views
from compile_passes.patterns.nodes import (
    Builder,
    argument,
    aten,
    is_call,
    is_last_dim,
    is_widening,
    value,
)

TORCH_ARGMAXES = (aten.argmax.default, aten.max.dim, aten.topk.default)
ARGMAXES = (*TORCH_ARGMAXES, torch.ops.mtp.argmax.default)
# This key in a node's meta asks for rounded logits, which Inductor's own fusion would not give.
ANY_WIDTH = "mtp_any_width"


class Argmax(NamedTuple):
    logits: Node
    index_nodes: list[Node]
    value_nodes: list[Node]
    over_rows: bool  # False if it reduces anything but the last dimension

    def replacements(self, builder: Builder, tokens: Node, values: Node | None) -> dict[Node, Node]:
        """Maps the old nodes to ``tokens`` and ``values``, which have the shape ``[..., 1]``."""

        def fitted(new: Node, old: Node) -> Node:
            dropped = range(value(old).dim(), value(new).dim())
            if dropped:
                new = builder.call(aten.squeeze.dims, new, list(dropped))
            if not compat.is_contiguous(value(new)):  # It is only some rows of the op's result.
                new = builder.call(aten.clone.default, new, memory_format=torch.contiguous_format)
            return builder.cast_like(new, old)

        replacements = {old: fitted(tokens, old) for old in self.index_nodes}
        if values is not None:
            replacements |= {old: fitted(values, old) for old in self.value_nodes}
        return replacements


def match_argmax(node: Node) -> Argmax | None:
    """Returns None if the node does not ask for the index of one maximum."""
    logits = argument(node, 0)
    if value(logits).dim() == 0:
        return None
    if is_call(node, torch.ops.mtp.argmax.default):
        return Argmax(logits, [node], [], True)
    if is_call(node, aten.argmax.default):
        dim = argument(node, 1, "dim")
        one_row = compat.known_equal(value(logits).numel(), value(logits).shape[-1])
        return Argmax(logits, [node], [], one_row if dim is None else is_last_dim(dim, logits))

    if is_call(node, aten.max.dim):
        dim = argument(node, 1, "dim")
    elif argument(node, 1, "k") == 1 and argument(node, 3, "largest", True):
        dim = argument(node, 2, "dim", -1)
    else:
        return None
    if not all(is_call(user, operator.getitem) for user in node.users):
        return None
    values, indices = ([user for user in node.users if user.args[1] == i] for i in (0, 1))
    return Argmax(logits, indices, values, is_last_dim(dim, logits)) if indices else None


def is_vocabulary_slice(node: Node) -> bool:
    return is_call(node, aten.slice.Tensor) and not row_views.is_row_view(node)


def path_to(logits: Node) -> list[Node]:
    """Returns the steps that a rewrite can absorb, after the first node that it cannot."""
    path = [logits]
    while row_views.is_row_view(path[0]) or is_widening(path[0]) or is_vocabulary_slice(path[0]):
        path.insert(0, argument(path[0], 0))
    return path
