"""Matches every rank's columns, all-gathered and joined side by side in the order of the ranks.

The gather stacks them along the first dimension, and programs rearrange that in many ways. So the
match is by where each joined element lies in the gathered memory, and not by the ops on the way.
"""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import Miss, argument, aten, is_call, is_last_dim, value
from compile_passes.patterns.row_views import COPIES, RESHAPES

_VIEWS = (
    *RESHAPES,
    operator.getitem,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
)
_NOT_SIDE_BY_SIDE = "the ranks' logits are not joined along the last dimension, in rank order"

Walk = list[tuple[Any, Any]]  # sizes and strides, outermost first


class Gather(NamedTuple):
    wait: Node
    widths: list[int]  # how many of each rank's columns are kept
    steps: set[Node]  # from the wait to the joined columns

    @property
    def collective(self) -> Node:
        return argument(self.wait, 0)

    @property
    def local(self) -> Node:
        return argument(self.collective, 0)

    @property
    def group(self) -> Any:
        return argument(self.collective, 2)


def is_gathered(node: Node) -> bool:
    return is_call(node, compat.WAIT) and is_call(argument(node, 0), compat.ALL_GATHER)


def match_gather(joined: Node) -> Gather | None:
    """Returns None if the node is not made of one all-gather's result alone."""
    source, steps = joined, {joined}
    while is_call(source, *RESHAPES, *COPIES):  # these keep the order of the elements
        source = argument(source, 0)
        steps.add(source)
    concatenates = is_call(source, aten.cat.default)
    paths = [_path_to(part) for part in (argument(source, 0) if concatenates else [source])]
    wait = paths[0][0]
    if not is_gathered(wait) or any(path[0] is not wait for path in paths):
        return None

    local, ranks = value(argument(argument(wait, 0), 0)), argument(argument(wait, 0), 1)
    if not local.dim() or not value(joined).dim() or compat.depends_on_data(local):
        raise Miss("what is gathered is not rows of a size that the host knows")
    if compat.size_hint(local.numel()) == 0:
        raise Miss("the logits are empty")
    width = int(local.shape[-1])
    rows, parts = local.numel() // width, [_replayed(path) for path in paths]
    if concatenates:
        widths = [int(part.shape[-1]) for part in parts]
        fits = (
            len(parts) == ranks
            and is_last_dim(argument(source, 1, "dim", 0), source)
            and all(
                own <= width
                and _lies_at(part, wait, rank * rows * width, [(rows, width), (own, 1)])
                for rank, (part, own) in enumerate(zip(parts, widths, strict=True))
            )
        )
    else:
        widths = [width] * ranks
        fits = _lies_at(parts[0], wait, 0, [(rows, width), (ranks, rows * width), (width, 1)])
    if not fits or not compat.guarded_equal(value(joined).shape[-1], sum(widths)):
        raise Miss(_NOT_SIDE_BY_SIDE)
    return Gather(wait, widths, steps.union(*paths))


def _path_to(part: Node) -> list[Node]:
    path = [part]
    while is_call(path[0], *_VIEWS, *COPIES):
        path.insert(0, argument(path[0], 0))
    return path


def _replayed(path: list[Node]) -> Tensor:
    """Replays the views without the copies, as a node's example may lie in a dropped buffer."""
    tensor = value(path[0])
    with compat.fake_mode():
        for node in path[1:]:
            if not is_call(node, *COPIES):
                args, kwargs = map_arg((node.args[1:], node.kwargs), value)
                target: Any = torch.reshape if is_call(node, *RESHAPES) else node.target
                tensor = target(tensor, *args, **kwargs)
    return tensor


def _lies_at(view: Tensor, wait: Node, offset: Any, walk: Walk) -> bool:
    """Says whether the view's elements, in order, are those that ``walk`` meets from ``offset``."""
    if compat.size_hint(view.numel()) == 0:
        return any(compat.size_hint(size) == 0 for size, _ in walk)
    actual, wanted = _merged(zip(view.shape, view.stride(), strict=True)), _merged(walk)
    return (
        compat.storage_id(view) == compat.storage_id(value(wait))
        and compat.guarded_equal(view.storage_offset(), offset)
        and len(actual) == len(wanted)
        and all(map(compat.guarded_equal, actual, wanted))
    )


def _merged(walk: Iterable[tuple[Any, Any]]) -> Walk:
    """Returns the same walk in the fewest dimensions."""
    merged: Walk = []
    for size, stride in walk:
        if compat.guarded_equal(size, 1):
            continue
        if merged and compat.guarded_equal(merged[-1][1], size * stride):
            size = merged.pop()[0] * size
        merged.append((size, stride))
    return merged
