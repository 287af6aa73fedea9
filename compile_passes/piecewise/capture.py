"""Decides, call by call, whether a compiled piece runs, is captured or is replayed."""

import contextlib
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.fx import GraphModule

from compile_passes import torch_compat as compat
from compile_passes.patterns.calls import input_tensors, tensors_of
from compile_passes.piecewise import hazards
from compile_passes.piecewise.cuda_graph import CudaGraph, span_bytes
from compile_passes.reporting.findings import Findings
from mtp_ops.ops.screening import screen_store
from mtp_ops.runtime import cuda_graphs

# A larger input is read where it lies, and so needs a capture for each address.
MAX_COPIED_INPUT_BYTES = 1 << 20
# Past this, copying the results out of the graph costs more than the launches it saves.
MAX_RESULT_BYTES = 64 << 20
_MAX_REMEMBERED_CALLS = 4096
# A capture gives way to a new one only after this long unused, so that captures cannot thrash.
MAX_IDLE_CALLS = 4096


class Inputs(NamedTuple):
    """Sorts a piece's argument positions, by how a capture treats them."""

    device: int
    numbers: list[int]  # sizes, baked into the capture
    host_scalars: list[int]  # 0-d CPU tensors, baked in too
    written: list[int]
    pinned: list[int]  # always read in place: parameters, buffers, and memory that is written
    sharded: list[int]  # DTensors, whose local parts are read in place
    others: list[int]  # copied if they are small
    screened: list[int]  # pinned weights, whose low-bit copies a replay reads too


class NotCapturable(Exception):
    """Gives the reason, as a clause for the report."""


class Signature:
    """Records what a piece takes and returns, read before Inductor takes the graph over."""

    def __init__(self, module: GraphModule) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self._examples = [compat.real_example(node.meta["example_value"]) for node in placeholders]
        self._static = [i for i, node in enumerate(placeholders) if compat.has_static_address(node)]
        self._results = input_tensors(module.graph.output_node())
        self._devices = {
            tensor.device
            for node in module.graph.nodes
            for tensor in tensors_of(node)
            if hazards.on_gpu(tensor)
        }

    def inputs(self, found: Findings) -> Inputs:
        if len(self._devices) != 1:
            raise NotCapturable("it uses several GPUs" if self._devices else "it is not on a GPU")
        if found.capture_blockers:
            raise NotCapturable(found.capture_blockers[0])
        if not all(
            compat.is_plain_tensor(tensor) and hazards.on_gpu(tensor) for tensor in self._results
        ):
            raise NotCapturable("it returns something other than plain GPU tensors")
        numbers: list[int] = []
        scalars: list[int] = []
        on_gpu: list[int] = []
        sharded: list[int] = []
        for index, example in enumerate(self._examples):
            if isinstance(example, int | torch.SymInt):
                numbers.append(index)
            elif isinstance(example, DeviceMesh):
                continue  # Dynamo guards on it, and its groups are constants of the graph
            elif compat.is_dtensor(example) and index in self._static and hazards.on_gpu(example):
                sharded.append(index)
            elif compat.is_plain_tensor(example) and (
                hazards.on_gpu(example) or example.dim() == 0
            ):
                (on_gpu if hazards.on_gpu(example) else scalars).append(index)
            else:
                raise NotCapturable("it takes something other than sizes and plain GPU tensors")

        written, maybe_written = self._written(found, on_gpu + scalars)
        if set(maybe_written) & set(scalars):
            raise NotCapturable("it writes a CPU tensor")
        if any(compat.was_written(self._examples[index]) for index in sharded):
            raise NotCapturable("it writes a DTensor")
        written_storages = {compat.storage_id(self._examples[index]) for index in maybe_written}
        pinned = [
            index
            for index in on_gpu
            if index in self._static
            or index in found.screened_inputs
            or compat.storage_id(self._examples[index]) in written_storages
        ]
        others = [index for index in on_gpu if index not in pinned]
        device = next(iter(self._devices)).index
        return Inputs(
            device, numbers, scalars, written, pinned, sharded, others, found.screened_inputs
        )

    def _written(self, found: Findings, tensors: list[int]) -> tuple[list[int], list[int]]:
        """Returns the inputs known to be written, and those that may be."""
        if not any(written for _, written in found.writes) and found.writes:
            return [], []
        if len(found.writes) == 1 and found.writes[0][0] == len(self._examples):
            return found.writes[0][1], found.writes[0][1]
        # AOTAutograd has merged inputs, or there are subgraphs, so positions do not correspond.
        return [index for index in tensors if compat.was_written(self._examples[index])], tensors


@dataclasses.dataclass
class _Capture:
    graph: CudaGraph
    last_call: int
    owners: list[weakref.ref[torch.UntypedStorage]]


class CapturedPiece:
    """Runs a piece plainly when it first meets some sizes and addresses, and captures next time.

    So the warm-up is a real call, state changes once a call, and one-off shapes cost no capture.
    """

    def __init__(self, run: Callable[..., Any], inputs: Inputs, max_captures: int) -> None:
        self._run = run
        self._inputs = inputs
        self._max_captures = max_captures
        self._captures: dict[Hashable, _Capture] = {}
        self._in_place: dict[Hashable, list[int]] = {}  # by sizes
        self._met: dict[Hashable, list[weakref.ref[torch.UntypedStorage]]] = {}  # with its owners
        self._lock = threading.Lock()
        self._calls = 0
        self._has_run = False
        self.failure: str | None = None

    @property
    def captures(self) -> int:
        return len(self._captures)

    @property
    def is_full(self) -> bool:
        return len(self._captures) >= self._max_captures

    def __call__(self, *args: Any) -> Any:
        if self.failure or torch.cuda.is_current_stream_capturing():
            return self._run(*args)
        self._calls += 1
        inputs = self._inputs
        sizes = tuple([args[index] for index in inputs.numbers])
        in_place = self._in_place.get(sizes)
        if in_place is None:
            in_place = self._choose_in_place(sizes, args)
        key = (
            sizes,
            compat.current_stream_id(inputs.device),
            # A whole model has hundreds, and the GPU waits meanwhile.
            *map(torch.Tensor.data_ptr, map(args.__getitem__, in_place)),
            *[compat.local_part(args[index]).data_ptr() for index in inputs.sharded],
            *[screen_store.watch(args[index]) for index in inputs.screened],
            # They are text, because NaN is unequal to itself and -0.0 is equal to 0.0.
            *[repr(args[index].item()) for index in inputs.host_scalars],
        )
        capture = self._captures.get(key) or self._capture_if_met(key, in_place, args)
        if capture is None:
            return self._run_and_remember(key, args)
        capture.last_call = self._calls
        if inputs.written:
            torch.autograd.graph.increment_version([args[index] for index in inputs.written])
        return capture.graph.replay(args)

    def _choose_in_place(self, sizes: Hashable, args: Sequence[Any]) -> list[int]:
        if len(self._in_place) >= _MAX_REMEMBERED_CALLS:
            self._in_place.clear()
        large = [i for i in self._inputs.others if span_bytes(args[i]) > MAX_COPIED_INPUT_BYTES]
        in_place = self._in_place[sizes] = self._inputs.pinned + large
        return in_place

    def _run_and_remember(self, key: Hashable, args: Sequence[Any]) -> Any:
        # The first run tunes kernels, and its waits would spoil another thread's capture.
        with contextlib.nullcontext() if self._has_run else compat.compile_lock():
            results = self._run(*args)
        self._has_run = True
        tensors = [leaf for leaf in compat.tree_leaves(results) if isinstance(leaf, torch.Tensor)]
        sizes = {compat.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}
        for argument in args:
            if isinstance(argument, torch.Tensor):
                sizes.pop(compat.storage_id(argument), None)
        # With nothing new and nothing written there may be no kernel to capture.
        if (sizes or self._inputs.written) and sum(sizes.values()) <= MAX_RESULT_BYTES:
            if len(self._met) >= _MAX_REMEMBERED_CALLS:
                self._met.clear()
            # Each thread counts, because cuBLAS cannot make its handle during a capture.
            self._met[key, threading.get_ident()] = self._owners(args)
        return results

    def _owners(
        self, args: Sequence[Any], on_end: Callable[[object], None] | None = None
    ) -> list[weakref.ref[torch.UntypedStorage]]:
        """Refers to the parameters' and screened weights' memory. A capture ends with any of it."""
        return [
            weakref.ref(compat.local_part(args[index]).untyped_storage(), on_end)
            for index in self._inputs.pinned + self._inputs.sharded
            if isinstance(args[index], torch.nn.Parameter) or index in self._inputs.screened
        ]

    def _capture_if_met(
        self, key: Hashable, in_place: list[int], args: Sequence[Any]
    ) -> _Capture | None:
        owners = self._met.get((key, threading.get_ident()))
        # Weights that are made anew for each call would cost a capture each time.
        if owners is None or any(owner() is None for owner in owners):
            return None
        with self._lock:
            if not self._make_room():
                return None
            copied = [index for index in self._inputs.others if index not in in_place]
            try:
                graph = CudaGraph(self._run, args, copied, self._inputs.device)
            except torch.OutOfMemoryError:
                self._met.clear()  # a later call may find room
                return None
            except Exception as error:
                self.failure = f"its capture failed: {cuda_graphs.cause_of(error)}"
                warnings.warn(
                    f"A piece of the graph will run without CUDA graphs, because {self.failure}. "
                    f"Name the op that waits for the GPU in the split_ops option.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return None
            forget = functools.partial(_forget, weakref.ref(self), key)
            self._captures[key] = capture = _Capture(graph, self._calls, self._owners(args, forget))
            return capture

    def _make_room(self) -> bool:
        if self.is_full:
            # This reads a copy, since a capture may be forgotten at any moment.
            for key, capture in self._captures.copy().items():
                if self._calls - capture.last_call > MAX_IDLE_CALLS:
                    self._captures.pop(key, None)
        return not self.is_full


def _forget(piece: weakref.ref[CapturedPiece], key: Hashable, _: object) -> None:
    """Dynamo keeps a piece for as long as the model's class, and so past the model itself."""
    # Destroying a graph would end a capture that is under way.
    if (alive := piece()) and not torch.cuda.is_current_stream_capturing():
        alive._captures.pop(key, None)
