"""Reads and builds the nodes of an FX graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from compile_passes import torch_compat as compat

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
ADDS = (aten.add.Tensor, aten.add.Scalar)

_SIZE_READS = (aten.sym_size.int, aten.sym_numel.default)
_NEAR_MISS_DEPTH = 8


class Miss(Exception):
    """Says why a pattern does not match, as a clause for the report."""


def value(node: Node) -> torch.Tensor:
    return node.meta["val"]


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_like(node: Any, model: Node) -> bool:
    return (
        is_tensor(node)
        and value(node).dtype == value(model).dtype
        and compat.known_equal(value(node).shape, value(model).shape)
    )


def argument(node: Node, position: int, name: str = "", default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def operand_orders(node: Node) -> list[tuple[Any, Any]]:
    """Returns both orders of a commutative call's operands; none if it has an ``alpha``."""
    if len(node.args) != 2 or node.kwargs.get("alpha", 1) != 1:
        return []
    first, second = node.args
    return [(first, second), (second, first)]


def is_last_dim(dim: Any, tensor: Node) -> bool:
    rank = value(tensor).dim()
    return isinstance(dim, int) and rank > 0 and dim % rank == rank - 1


def is_vector_for(vector: Any, rows: Node) -> bool:
    """Says whether ``vector`` is 1-D, on ``rows``' device, with an element for each column."""
    return (
        is_tensor(vector)
        and value(vector).dim() == 1
        and value(vector).device == value(rows).device
        and compat.known_equal(value(vector).shape, value(rows).shape[-1:])
    )


def is_widening(node: Any) -> bool:
    """Says whether the node is a cast that keeps every value, and so every order and tie."""
    if not is_call(node, CONVERT):
        return False
    source, target = value(node.args[0]).dtype, value(node).dtype
    return (
        source.is_floating_point
        and target in (source, torch.float32, torch.float64)
        and (target.itemsize >= source.itemsize)
    )


def strip_widening(node: Any) -> Any:
    while is_widening(node):
        node = node.args[0]
    return node


def describe(node: Node) -> str:
    if is_call(node, CONVERT):
        return f"a cast to {value(node).dtype}"
    return f"`{getattr(node.target, '__name__', str(node.target)).partition('.')[0]}`"


def readers(node: Node) -> list[Node]:
    """Returns the users that read the node's values, and not just its size."""
    return [user for user in node.users if not is_call(user, *_SIZE_READS)]


def is_shared(node: Node) -> bool:
    return len(readers(node)) > 1


def nearby(node: Node, wanted: Callable[[Node], bool]) -> bool:
    """Says whether a wanted node is a few steps upstream, past no matmul or collective."""
    frontier = {node}
    for _ in range(_NEAR_MISS_DEPTH):
        if any(map(wanted, frontier)):
            return True
        frontier = {
            source
            for current in frontier
            if not is_call(current, *MATMULS, compat.WAIT)
            for source in current.all_input_nodes
        }
    return False


def any_depends_on(nodes: Iterable[Node | None], source: Node) -> bool:
    pending = [node for node in nodes if node is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node is source:
            return True
        if not is_call(node, *_SIZE_READS):
            unseen = set(node.all_input_nodes) - seen
            seen |= unseen
            pending += unseen
    return False


def replace_argument(user: Node, old: Node, new: Any) -> None:
    """Does what ``replace_input_with`` does, but the new argument need not be a node."""
    user.args, user.kwargs = map_arg(
        (user.args, user.kwargs), lambda source: new if source is old else source
    )


def fold_fixed_sizes(graph: Graph) -> None:
    """A match may have fixed a dynamic size, and older versions of Inductor fail on reading one."""
    for target in _SIZE_READS:
        for node in list(graph.find_nodes(op="call_function", target=target)):
            example = node.meta.get("val")  # a user's pass may have left none
            size = None if example is None else compat.size_hint(example)
            if size is not None and compat.known_equal(example, size):
                for user in list(node.users):
                    replace_argument(user, node, size)
                graph.erase_node(node)


class Builder:
    """Adds nodes in front of an anchor, then puts the graph back in order."""

    def __init__(self, anchor: Node) -> None:
        self._anchor = anchor
        self._graph: Graph = anchor.graph

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), value)
        with compat.fake_mode():
            result = target(*fake_args, **fake_kwargs)
        with self._graph.inserting_before(self._anchor):
            node = self._graph.call_function(target, args, kwargs)
        node.meta["val"] = result
        # The whole meta would apply the anchor's stride records to the new inputs.
        for key in ("stack_trace", "source_fn_stack", "custom"):
            if key in self._anchor.meta:
                node.meta[key] = self._anchor.meta[key]
        return node

    def inline(self, function: Callable[..., torch.Tensor], *args: Node) -> Node:
        """Adds the calls that a function of tensors makes."""
        [result] = self.inline_all(lambda *tensors: [function(*tensors)], *args)
        return result

    def inline_all(
        self, function: Callable[..., Sequence[torch.Tensor]], *args: Node
    ) -> list[Node]:
        graph = compat.traced(function, [value(node) for node in args])
        ours = dict(zip(graph.find_nodes(op="placeholder"), args, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                inner_args, kwargs = map_arg((node.args, node.kwargs), ours.__getitem__)
                ours[node] = self.call(node.target, *inner_args, **kwargs)
        return [ours[node] for node in compat.tree_leaves(graph.output_node().args)]

    def size(self, tensor: Node, dim: int) -> int | Node:
        size = value(tensor).shape[dim]
        return size if isinstance(size, int) else self.call(aten.sym_size.int, tensor, dim)

    def sizes(self, tensor: Node) -> list[int | Node]:
        return [self.size(tensor, dim) for dim in range(value(tensor).dim())]

    def width(self, tensor: Node) -> int | Node:
        return self.size(tensor, value(tensor).dim() - 1)

    def cast_like(self, node: Node, model: Node) -> Node:
        dtype = value(model).dtype
        return node if value(node).dtype == dtype else self.call(CONVERT, node, dtype)

    def replace(self, replacements: dict[Node, Node]) -> None:
        for old, new in replacements.items():
            # Sizes may feed the new nodes, so they stay with the old; Inductor drops its buffer.
            old.replace_all_uses_with(new, lambda user: not is_call(user, *_SIZE_READS))
        compat.stable_topological_sort(self._graph)
        self.erase_unused(list(replacements))

    def erase_unused(self, candidates: list[Node]) -> None:
        """Erases dead nodes at once, so that the next match counts only live users."""
        erased = set()
        while candidates:
            node = candidates.pop()
            if node in erased or node.users or node.op != "call_function" or node.is_impure():
                continue
            candidates += node.all_input_nodes
            erased.add(node)
            self._graph.erase_node(node)
