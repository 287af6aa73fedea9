"""Matches the residual add after a projection, with Gemma's norm before it and factor after."""

import contextlib
from typing import NamedTuple

from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns import row_views
from compile_passes.patterns.nodes import (
    Miss,
    any_depends_on,
    aten,
    is_call,
    is_like,
    is_tensor,
    operand_orders,
    readers,
    value,
)
from compile_passes.patterns.norm import Norm, match_norm

_MOST_NORM_NODES = 16


class Residual(NamedTuple):
    output: Node
    added: Node
    reshapes: list[Node]  # of the product, before all else
    norm: Norm | None = None
    factor: Node | None = None


def match_residual(product: Node) -> Residual | None:
    """Matches only if nothing else reads the product."""
    reshapes = []
    while len(readers(product)) == 1 and row_views.is_reshape(readers(product)[0]):
        product = readers(product)[0]
        reshapes.append(product)
    add = _add_after(product)
    if add is None or not compat.is_contiguous(value(add)):
        return None
    for ours, added in operand_orders(add):
        if not is_like(added, product) or any_depends_on([added], product):
            continue
        if ours is product:
            return Residual(add, added, reshapes)
        with contextlib.suppress(Miss):
            if is_like(ours, product) and (norm := match_norm(ours)).input is product:
                output, factor = _scaled(add)
                if not any_depends_on([norm.weight, factor], product):
                    return Residual(output, added, reshapes, norm, factor)
    return None


def _add_after(product: Node) -> Node | None:
    """Returns the first add through which all uses of the product go."""
    frontier = set(readers(product))
    for _ in range(_MOST_NORM_NODES):
        if not frontier:
            break
        frontier.remove(node := min(frontier))
        if not frontier and is_call(node, aten.add.Tensor):
            return node
        if node.op == "output":
            break
        frontier.update(readers(node))
    return None


def _scaled(add: Node) -> tuple[Node, Node | None]:
    """Returns the sum's product with a tensor of one element, and that tensor; or else the sum."""
    if len(readers(add)) == 1 and is_call(product := readers(add)[0], aten.mul.Tensor):
        for ours, factor in operand_orders(product):
            if ours is add and is_tensor(factor) and compat.known_equal(value(factor).shape, (1,)):
                own, theirs = value(add), value(factor)
                if (own.dtype, own.device) == (theirs.dtype, theirs.device):
                    return product, factor
    return add, None
