"""Matches views that select or rearrange whole rows, and so commute with row-wise ops."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import Builder, argument, aten, is_call, is_last_dim, value

RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
COPIES = (aten.clone.default, aten.alias.default)
_WHOLE_VIEWS = (*RESHAPES, aten.expand.default, aten.clone.default)


def is_row_view(node: Any) -> bool:
    if is_call(node, *COPIES):
        return True
    if is_call(node, *RESHAPES):
        before, after = value(node.args[0]), value(node)
        return after.dim() > 0 and compat.known_equal(before.shape[-1:], after.shape[-1:])
    if is_call(node, aten.expand.default):
        return _keeps_shape(node)
    if is_call(node, aten.slice.Tensor):
        return _keeps_shape(node) or not is_last_dim(argument(node, 1, "dim", 0), node)
    if is_call(node, aten.select.int, aten.squeeze.dim):
        return not is_last_dim(node.args[1], node.args[0])
    if is_call(node, aten.squeeze.dims):
        return not any(is_last_dim(dim, node.args[0]) for dim in node.args[1])
    if is_call(node, aten.unsqueeze.default):
        return not is_last_dim(node.args[1], node)
    if is_call(node, aten.permute.default):
        return bool(node.args[1]) and is_last_dim(node.args[1][-1], node)
    return False


def _keeps_shape(view: Node) -> bool:
    return compat.known_equal(value(argument(view, 0)).shape, value(view).shape)


def trace(node: Node) -> tuple[Node, list[Node]]:
    """Returns the tensor that ``node`` is a row view of, and the views from there on."""
    views: list[Node] = []
    while is_row_view(node):
        views.insert(0, node)
        node = argument(node, 0)
    return node, views


def is_reshape(node: Node) -> bool:
    """Says whether the node is a reshape that keeps the rows."""
    return is_call(node, *RESHAPES) and is_row_view(node)


def only_reshape(views: Sequence[Node]) -> bool:
    """Says whether these row views leave every row in."""
    return all(is_call(view, *_WHOLE_VIEWS) for view in views)


def replay(builder: Builder, views: Sequence[Node], tensor: Node) -> Node:
    """Applies the views to a tensor that has the same rows as their source, of any width."""
    changing = [
        view for view in views if is_call(view, aten.permute.default) or not _keeps_shape(view)
    ]
    for index, view in enumerate(changing):
        if not is_call(view, *RESHAPES):
            tensor = builder.call(view.target, tensor, *view.args[1:], **view.kwargs)  # type: ignore[arg-type]
            continue
        # Reshaping a strided tensor may copy it, so leave out those that change nothing in the end.
        superseded = index + 1 < len(changing) and is_call(changing[index + 1], *RESHAPES)
        if not superseded and not compat.known_equal(
            value(tensor).shape[:-1], value(view).shape[:-1]
        ):
            shape = [*argument(view, 1)[:-1], builder.width(tensor)]
            tensor = builder.call(aten.reshape.default, tensor, shape)
    return tensor
