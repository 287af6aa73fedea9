"""With ``dynamic=True`` Dynamo passes Python floats as inputs, but a kernel's eps is a constant."""

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.calls import call_name


def is_symbolic_float(node: Node) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, torch.SymFloat) and not compat.depends_on_data(example)


def specialize_eps(graph: Graph) -> None:
    """Restarts tracing with each norm's eps fixed. A temperature and the like stay dynamic."""
    compat.specialize_floats(
        node.meta["example_value"]
        for node in graph.find_nodes(op="call_method", target="item")
        if is_symbolic_float(node) and any(map(_takes_eps, node.users))
    )


def _takes_eps(node: Node) -> bool:
    return call_name(node) == "aten::rms_norm" or any(
        call_name(user) in ("aten::rsqrt", "aten::rsqrt_")
        or (call_name(user) == "aten::pow" and user.args[1:] == (-0.5,))
        for user in node.users
    )
