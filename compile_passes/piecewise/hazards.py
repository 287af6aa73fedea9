"""Finds what a CUDA graph cannot hold.

Dynamo's graph shows where to split. A call there may hide more, so each piece's ATen graph is
checked again; what both miss makes the capture fail, and the piece then runs uncaptured.
"""

import torch
from torch.fx import GraphModule, Node

from compile_passes import torch_compat as compat
from compile_passes.passes import collectives
from compile_passes.patterns.calls import (
    call_name,
    input_tensors,
    storages_of,
    tensors_of,
    written_storages,
)
from compile_passes.reporting import findings
from mtp_ops.ops.experts.fused_experts import GROUPED_MM_GENERATIONS

# It calls tolist() and does not say so with a tag.
_UNTAGGED_SYNCING_OPS = ("transformers::grouped_mm_fallback",)
# Tagged as unsafe because its weight must be watched, which a captured piece does.
_WATCHED_OP = "mtp::screened_argmax"
_STORAGE_CHANGES = ("aten::set_", "aten::resize_", "inductor::resize_storage_bytes_")
_CONTROL_FLOW = ("cond", "while_loop")


def on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def why_split(node: Node, split_ops: tuple[str, ...], captured: bool) -> str | None:
    """Says why a call in Dynamo's graph must stay outside the captured pieces, if it must."""
    name = call_name(node)
    if name in split_ops:
        return f"{name} is in split_ops"
    if captured and (hazard := _hazard(node, name)):
        return f"{name} {hazard}"
    for source in node.all_input_nodes:
        body = getattr(node.graph.owning_module, str(source.target), None)
        if source.op == "get_attr" and isinstance(body, GraphModule):
            for inner in body.graph.nodes:
                if inner.op.startswith("call") and (why := why_split(inner, split_ops, captured)):
                    return why
    return None


def _hazard(node: Node, name: str) -> str | None:
    tagged = any(torch.Tag.cudagraph_unsafe in op.tags for op in compat.overloads(node.target))
    if tagged and name != _WATCHED_OP:
        return "is tagged cudagraph_unsafe"
    inputs = input_tensors(node)
    if name in _UNTAGGED_SYNCING_OPS or _is_syncing_grouped_mm(name, inputs):
        return "waits for the device"
    if any(map(compat.depends_on_data, compat.tree_leaves(node.meta.get("example_value")))):
        return "has a result whose size or value the host must read"
    if isinstance(node.target, compat.HigherOrderOperator) and node.target.name() in _CONTROL_FLOW:
        return "branches on a tensor"
    if collectives.goes_through_host(node, name):
        return "communicates through the host"
    if _mixes_in_host(inputs, tensors_of(node)):
        return "moves data between devices"
    return None


def _is_syncing_grouped_mm(name: str, inputs: list[torch.Tensor]) -> bool:
    if name not in ("aten::_grouped_mm", "aten::grouped_mm") or not inputs[0].is_cuda:
        return False
    major, _ = torch.cuda.get_device_capability(inputs[0].device)
    return inputs[0].dtype != torch.bfloat16 or major not in GROUPED_MM_GENERATIONS


def _mixes_in_host(inputs: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
    """A CPU scalar beside GPU tensors is fine: it becomes a kernel argument."""
    if any(map(on_gpu, inputs)):
        inputs = [tensor for tensor in inputs if on_gpu(tensor) or tensor.dim() > 0]
    return bool(results) and len({tensor.device for tensor in inputs + results}) > 1


def works_on_host(node: Node, key: str = "example_value") -> bool:
    """Says whether the node fills a CPU tensor, which a replay would not do again."""
    return any(not on_gpu(tensor) and tensor.dim() > 0 for tensor in tensors_of(node, key))


def note_capture_facts(graph: torch.fx.Graph) -> None:
    """Records which inputs of an ATen graph are written, and anything that rules out a capture."""
    inputs = graph.find_nodes(op="placeholder")
    written = written_storages(graph)
    findings.note_writes(
        len(inputs),
        [
            index
            for index, node in enumerate(inputs)
            for storage in storages_of(node)
            if storage in written
        ],
    )
    for node in graph.nodes:
        if node.op == "call_function" and _blocks_capture(node):
            findings.note_capture_blocker(f"{call_name(node)} needs the host")
            return


def _blocks_capture(node: Node) -> bool:
    results = tensors_of(node, "val")
    draws = any(
        torch.Tag.nondeterministic_seeded in op.tags for op in compat.overloads(node.target)
    )
    return (
        (compat.is_cudagraph_unsafe_fx_node(node) and call_name(node) != _WATCHED_OP)
        or call_name(node) in _STORAGE_CHANGES
        or collectives.goes_through_host(node, call_name(node))
        or works_on_host(node, "val")
        or _mixes_in_host(input_tensors(node, "val"), results)
        or (draws and not all(map(on_gpu, results)))
    )
