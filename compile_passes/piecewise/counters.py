"""Finds the arithmetic on Python ints that a graph only returns, such as a cache's length.

A capture holds its piece's ints as constants, so one that counts the steps would never be replayed.
"""

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.calls import tensors_of


def find(graph: Graph) -> list[Node]:
    """Returns the calls, in order. No tensor's size or value depends on the ints that they read."""
    idle: set[Node] = set()  # These ints reach nothing but each other and the output.
    for node in reversed(graph.nodes):
        if _is_int(node) and all(user in idle or user.op == "output" for user in node.users):
            idle.add(node)
    if not idle:
        return []
    sizes = compat.symbols_in([tensor for n in graph.nodes for tensor in tensors_of(n)])
    counters: dict[Node, None] = {}
    for node in graph.nodes:
        is_own = node in idle and not sizes & compat.symbols_in([node.meta["example_value"]])
        if is_own and all(source in counters for source in node.all_input_nodes):
            counters[node] = None
    return [node for node in counters if node.op != "placeholder"]


def _is_int(node: Node) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, torch.SymInt) and not compat.depends_on_data(example)
