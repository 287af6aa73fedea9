"""Keeps what the pass learns about a graph, so that it survives a hit in Inductor's caches.

On a hit no pass runs, but Inductor replays the counters of the first compilation. So each finding
is a counter whose name holds its content.
"""

import contextlib
import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_passes import torch_compat as compat

_PREFIX = "mtp:"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@dataclasses.dataclass
class Findings:
    fusions: Counter[str] = dataclasses.field(default_factory=Counter)
    screens: Counter[str] = dataclasses.field(default_factory=Counter)
    screened_inputs: list[int] = dataclasses.field(default_factory=list)
    misses: list[str] = dataclasses.field(default_factory=list)
    unfused: Counter[str] = dataclasses.field(default_factory=Counter)
    capture_blockers: list[str] = dataclasses.field(default_factory=list)
    # For the graph and each of its subgraphs: how many inputs, and which are written in place.
    writes: list[tuple[int, list[int]]] = dataclasses.field(default_factory=list)


def _note(*content: Any) -> None:
    compat.cached_counters()[_PREFIX + json.dumps(content)] += 1


def note_fusion(name: str) -> None:
    _note("fusion", name)


def note_screen(screen: str) -> None:
    _note("screen", screen)


def note_screened_input(index: int) -> None:
    _note("screened input", index)


def note_miss(fusion: str, node: Node, reason: str) -> None:
    _note("miss", fusion, _traced_call(node), reason)


def note_unfused(fusion: str, node: Node, reason: str) -> None:
    _note("unfused", fusion, _traced_call(node), reason)


def note_capture_blocker(reason: str) -> None:
    _note("blocker", reason)


def note_writes(input_count: int, written: list[int]) -> None:
    _note("writes", input_count, written)


@contextlib.contextmanager
def collect(module: GraphModule) -> Iterator[Findings]:
    """Fills the result with what is noted while Dynamo's graph ``module`` compiles."""
    # Line numbers are not in the cache key, so they are looked up in the present graph.
    calls = {_traced_call(node): node for node in module.graph.nodes}
    found = Findings()

    def sentence(fusion: str, call: str, reason: str) -> str:
        where = location(calls[call]) if call and call in calls else "the graph"
        return f"{fusion} at {where}: {reason}."

    try:
        yield found
    finally:
        counters = compat.cached_counters()
        notes = {name: counters.pop(name) for name in list(counters) if name.startswith(_PREFIX)}
    for name, count in notes.items():
        match json.loads(name.removeprefix(_PREFIX)):
            case ["fusion", fusion]:
                found.fusions[fusion] += count
            case ["screen", screen]:
                found.screens[screen] += count
            case ["screened input", index]:
                found.screened_inputs.append(index)
            case ["miss", *miss]:
                found.misses += [sentence(*miss)] * count
            case ["unfused", *unfused]:
                found.unfused[sentence(*unfused)] += count
            case ["blocker", reason]:
                found.capture_blockers.append(reason)
            case ["writes", input_count, written]:
                found.writes += [(input_count, written)] * count


def _traced_call(node: Node) -> str:
    """Returns the name of the call in Dynamo's graph that this node is, or came from."""
    stack = node.meta.get("source_fn_stack")
    return stack[-1][0] if stack else ""


def location(node: Node) -> str:
    """Returns the innermost line outside torch that made the node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    torch_folder = Path(torch.__file__).parent
    outside = [frame for frame in frames if not Path(frame[0]).is_relative_to(torch_folder)]
    if not frames:
        return f"node {node.name}"
    path, line = (outside or frames)[-1]
    return f"{Path(path).name}:{line}"
