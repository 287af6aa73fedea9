"""Finds which of a graph's collectives go through the host, and rewrites gloo's gathers."""

from typing import Any

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import Builder, argument, aten, value

_NAMESPACE = "_c10d_functional::"
# Dynamo's graph has these names, before AOTAutograd shows the collectives inside.
_REDISTRIBUTIONS = ("redistribute", "full_tensor")


def goes_through_host(node: Node, name: str) -> bool:
    """Says whether a Dynamo or ATen call is a collective without NCCL, which cannot be captured."""
    return any(group is None or not compat.uses_nccl(group) for group in _groups(node, name))


def may_gather(name: str) -> bool:
    return name.startswith(f"{_NAMESPACE}all_gather") or name.endswith(_REDISTRIBUTIONS)


def _groups(node: Node, name: str) -> list[Any]:
    """Returns the call's process groups. None stands for a group that is not known."""
    if name.endswith(_REDISTRIBUTIONS):
        examples: list[Any] = [source.meta.get("example_value") for source in node.all_input_nodes]
        meshes = [each.device_mesh for each in examples if compat.is_dtensor(each)]
        return [group for mesh in meshes for group in compat.real_example(mesh).get_all_groups()]
    if not name.startswith(_NAMESPACE):
        return []
    collective: Any = node.args[0] if name.endswith("wait_tensor") else node
    group = collective.args[-1] if collective.args else None
    return [group if isinstance(group, str) else None]


def needs_other_gather(node: Node) -> bool:
    """A traced all-gather is a coalesced one, for which gloo reads GPU memory as the host's."""
    group = node.args[2]
    return value(node).is_cuda and isinstance(group, str) and not compat.uses_nccl(group)


def replace_gloo_gathers(graph: Graph) -> None:
    """Replaces each with an all-to-all in which a rank sends the same to all."""
    for node in list(graph.find_nodes(op="call_function", target=compat.ALL_GATHER)):
        if needs_other_gather(node) and value(node).dim():
            builder = Builder(node)
            own, ranks, group = (argument(node, position) for position in range(3))
            rows, *rest = builder.sizes(own)
            sent = builder.call(aten.repeat.default, own, [ranks] + [1] * len(rest))
            sent = builder.call(aten.clone.default, sent, memory_format=torch.contiguous_format)
            splits = [rows] * ranks
            node.replace_all_uses_with(builder.call(compat.ALL_TO_ALL, sent, splits, splits, group))
            graph.erase_node(node)
