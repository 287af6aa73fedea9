"""Reads the name, tensors and storages of a call, in Dynamo's graph or in an ATen graph."""

import torch
from torch.fx import Node

from compile_passes import torch_compat as compat


def tensors_of(node: Node, key: str = "example_value") -> list[torch.Tensor]:
    leaves = compat.tree_leaves(node.meta.get(key))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def input_tensors(node: Node, key: str = "example_value") -> list[torch.Tensor]:
    return [tensor for source in node.all_input_nodes for tensor in tensors_of(source, key)]


def call_name(node: Node) -> str:
    """Returns ``namespace::name``. torch's functions and methods go by their ATen op's name."""
    if overloads := compat.overloads(node.target):
        return compat.op_name(overloads[0])
    return f"aten::{getattr(node.target, '__name__', node.target)}"


def storages_of(node: Node) -> list[int]:
    """Returns the storage ids of the plain tensors that a node of an ATen graph gives."""
    return list(map(compat.storage_id, filter(compat.is_plain_tensor, tensors_of(node, "val"))))


def written_storages(graph: torch.fx.Graph) -> set[int]:
    """Returns the ids of the storages that an ATen graph writes."""
    return {
        storage
        for node in graph.nodes
        for target in compat.written_arguments(node)
        for storage in storages_of(target)
    }
