"""Cuts Dynamo's graph into pieces around the calls that must not be captured."""

import itertools
import operator
import re
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module

from compile_passes import torch_compat as compat
from compile_passes.options import Options
from compile_passes.passes import collectives, floats
from compile_passes.patterns.calls import call_name, input_tensors, tensors_of
from compile_passes.patterns.nodes import replace_argument
from compile_passes.piecewise import counters, hazards
from compile_passes.reporting import findings

# Calls that change a global setting until a later call restores it.
_SETTING_CALLS = re.compile(r"_sdpa_kernel|_nesting$|deterministic")
# These change a tensor's shape in place, so its recorded example is wrong for the earlier pieces.
_IN_PLACE_VIEWS = re.compile(r"::(t|transpose|swapaxes|(un)?squeeze|resize(_as)?|as_strided|set)_$")
_PRODUCTS = re.compile(r"^aten::(linear|matmul|mm|addmm|bmm)$")
_ALLOCATIONS = re.compile(r"^aten::(new_)?(empty|zeros)(_like)?$")
_ARGMAXES = re.compile(r"::(argmax|max|topk|accept_drafts)$")


class Segment(NamedTuple):
    name: str  # of the submodule; empty when the graph is not split
    calls: int
    outside_because: str | None  # why it must not be captured
    eager: bool  # nothing but split calls, which there is no point in compiling


def split(module: GraphModule, options: Options) -> tuple[GraphModule, list[Segment]]:
    """Returns a module that calls a submodule for each segment, or ``module`` if there is one."""
    graph = module.graph
    counting = counters.find(graph) if options.cudagraphs and _is_on_gpu(graph) else []
    for node in counting:
        graph.output_node().prepend(node)
    if counting or any(_reasons(graph, options).values()):
        _keep_tuples_local(graph)
        _keep_floats_local(graph)
        module.recompile()
    reasons = _reasons(graph, options) | dict.fromkeys(counting, "it only counts on the host")
    if not any(reasons.values()):
        return module, [Segment("", len(reasons), None, eager=False)]

    # A run of calls that cannot be cut apart goes outside as a whole if one of them must.
    runs = _uncuttable_runs(graph, [node for node in _calls(graph) if node not in counting])
    sides = itertools.groupby(runs, lambda run: any(map(reasons.get, run)))
    groups = [list(itertools.chain.from_iterable(same_side)) for _, same_side in sides]
    groups += [counting] if counting else []
    segments = [
        Segment(
            f"submod_{index}" if len(groups) > 1 else "",
            len(group),
            next(filter(None, map(reasons.get, group)), None),
            eager=all(_runs_eagerly(node, reasons) for node in group),
        )
        for index, group in enumerate(groups)
    ]
    if len(groups) == 1:
        return module, segments
    group_of = {node: index for index, group in enumerate(groups) for node in group}
    return split_module(module, module, group_of.__getitem__, keep_original_order=True), segments


def _calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.startswith("call")]


def _is_on_gpu(graph: Graph) -> bool:
    return any(any(map(hazards.on_gpu, tensors_of(node))) for node in graph.nodes)


def _reasons(graph: Graph, options: Options) -> dict[Node, str | None]:
    on_gpu = _is_on_gpu(graph)
    reasons = {}
    for node in _calls(graph):
        reason = hazards.why_split(node, options.split_ops, options.cudagraphs)
        if not reason and options.cudagraphs and on_gpu and hazards.works_on_host(node):
            reason = f"{call_name(node)} runs on the CPU"
        reasons[node] = reason and f"{reason} ({findings.location(node)})"
    return reasons


def _runs_eagerly(node: Node, reasons: dict[Node, str | None]) -> bool:
    if isinstance(node.target, compat.HigherOrderOperator):
        return False
    on_gpu = any(tensor.is_cuda for tensor in tensors_of(node))
    if on_gpu and collectives.may_gather(call_name(node)):
        return False  # see collectives.needs_other_gather
    if any(map(compat.depends_on_data, compat.tree_leaves(node.meta.get("example_value")))):
        return False
    return bool(reasons[node]) or _unpacks(node)


def _unpacks(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and isinstance(source.meta.get("example_value"), tuple | list)


def _keep_tuples_local(graph: Graph) -> None:
    """Unpacks each tuple where it is made, since only its items can pass between pieces."""
    for node in _calls(graph):
        example = node.meta.get("example_value")
        if isinstance(example, torch.Size):
            whole_users = [user for user in node.users if not _unpacks(user)]
            sizes = [
                size if isinstance(size, int) else _item_of(node, index)
                for index, size in enumerate(example)
                if whole_users
            ]
            for user in whole_users:
                replace_argument(user, node, tuple(sizes))
        for user in filter(_unpacks, list(node.users)):
            if user.all_input_nodes == [node]:
                node.append(user)


def _item_of(node: Node, index: int) -> Node:
    with node.graph.inserting_after(node):
        item = node.graph.call_function(operator.getitem, (node, index))
    item.meta["example_value"] = node.meta["example_value"][index]
    return item


def _keep_floats_local(graph: Graph) -> None:
    """Recomputes each symbolic float where it is used, as a piece takes one only as a tensor."""
    for node in reversed(_calls(graph)):
        if floats.is_symbolic_float(node):
            for user in list(node.users):
                with graph.inserting_before(user):
                    user.replace_input_with(node, graph.node_copy(node))
            graph.erase_node(node)


def _can_pass_between_pieces(node: Node) -> bool:
    example = node.meta.get("example_value")
    passable = compat.is_plain_tensor(example) or isinstance(example, int | torch.SymInt)
    # split_module enters and leaves autocast in each piece.
    return (passable and not compat.depends_on_data(example)) or compat.enters_autocast(node)


def _uncuttable_runs(graph: Graph, calls: list[Node]) -> list[list[Node]]:
    """Returns the calls in order, grouped so that the graph can be cut between any two groups."""
    position = {node: index for index, node in enumerate(calls)}

    def last_use(node: Node) -> int:
        return max((position.get(user, -1) for user in node.users), default=-1)

    spans = [(position[n], last_use(n)) for n in calls if not _can_pass_between_pieces(n)]
    spans += _sharded_heads(calls)
    if settings := [position[n] for n in calls if _SETTING_CALLS.search(call_name(n))]:
        spans.append((settings[0], settings[-1]))
    if any(_IN_PLACE_VIEWS.search(call_name(node)) for node in calls):
        spans.append((0, len(calls) - 1))
    # A piece that writes one of two inputs which share memory needs their common base.
    for aliases in _written_aliases(graph):
        for earlier, later in itertools.combinations(aliases, 2):
            if later in position:
                spans.append((position[later], min(last_use(earlier), last_use(later))))

    joined_to_next = {index for start, end in spans for index in range(start, end)}
    runs: list[list[Node]] = []
    for index, node in enumerate(calls):
        if index - 1 not in joined_to_next:
            runs.append([])
        runs[-1].append(node)
    return runs


def _sharded_heads(calls: list[Node]) -> list[tuple[int, int]]:
    """Finds each span from a product, over a gather, to an argmax, which must stay in one piece.

    Without a product it starts at the gather's buffers, which as inputs would have to be filled.
    """
    spans: list[tuple[int, int]] = []
    opening = start = None
    for index, name in enumerate(map(call_name, calls)):
        if _PRODUCTS.search(name) or (_ALLOCATIONS.search(name) and opening is None):
            opening, start = index, None
        elif collectives.may_gather(name) and start is None:
            opening = start = index if opening is None else opening
        elif _ARGMAXES.search(name) and start is not None:
            spans.append((start, index))
            opening = start = None
    return spans


def _written_aliases(graph: Graph) -> list[list[Node]]:
    """Returns, for each storage that may be written in place, the nodes whose tensors lie in it."""
    aliases = defaultdict(list)
    written = set()
    for node in graph.nodes:
        if compat.is_plain_tensor(example := node.meta.get("example_value")):
            aliases[compat.storage_id(example)].append(node)
            if compat.was_written(example):
                written.add(compat.storage_id(example))
        # Ops defined with torch.library.Library do not bump the version of what they write.
        if any(map(compat.writes_arguments, compat.overloads(node.target))):
            inputs = filter(compat.is_plain_tensor, input_tensors(node))
            written.update(map(compat.storage_id, inputs))
    return [aliases[storage] for storage in written]
