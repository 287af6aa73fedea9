"""One captured call, with the copies that let it behave like a function."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_passes import _torch_compat as compat

# The random generator has one flag for all captures.
_ONE_CAPTURE_AT_A_TIME = threading.Lock()


def span_bytes(tensor: Tensor) -> int:
    """From the first element to the last, gaps included."""
    if tensor.numel() == 0:
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


def _whole_span(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span_bytes(tensor) // tensor.element_size(),), (1,))


class _Lane:
    """The graphs that replay on one stream. They never overlap, so they share one memory pool."""

    def __init__(self, device: int) -> None:
        self.device = device
        # Held from copying in to copying out, since any replay may overwrite the pool.
        self.lock = threading.RLock()
        self._capture_stream = torch.cuda.Stream(device)
        self._pool: Any = None
        # Never freed. Every graph here uses the cuBLAS workspace that lies in the first pool, and
        # the allocator keeps pointers to a graph whose capture failed.
        self._kept: list[torch.cuda.CUDAGraph] = []

    def capture(
        self, run: Callable[..., Any], args: Sequence[Any]
    ) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        with _ONE_CAPTURE_AT_A_TIME, self._on_capture_stream():
            if self._pool is None:
                self._start_pool()
            self._begin(graph)
            try:
                results = run(*args)
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error names the cause
                    self._end(graph)
                raise
            self._end(graph)
        return graph, results

    @contextlib.contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        # Collecting another graph in the middle of a capture would end it.
        collecting = gc.isenabled()
        callers_stream = torch.cuda.current_stream(self.device)
        self._capture_stream.wait_stream(callers_stream)
        gc.disable()
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._capture_stream):
                yield
        finally:
            if collecting:
                gc.enable()
            callers_stream.wait_stream(self._capture_stream)

    def _start_pool(self) -> None:
        """With a graph that keeps it alive."""
        self._pool = torch.cuda.graph_pool_handle()
        anchor = torch.cuda.CUDAGraph()
        self._begin(anchor)
        torch.zeros(1, device=f"cuda:{self.device}")  # torch warns of an empty graph
        anchor.capture_end()
        self._kept.append(anchor)

    def _begin(self, graph: torch.cuda.CUDAGraph) -> None:
        # This makes the generator's state tensors, which later calls update in any mode.
        with torch.inference_mode(False):
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._kept.append(graph)
            compat.stop_allocating_to_pool(self.device, self._pool)
            # Now, because the random generator refuses to run until some capture has ended well.
            self._start_pool()
            raise


@functools.cache
def _lane(device: int, stream_id: int) -> _Lane:
    return _Lane(device)


class _View(NamedTuple):
    """A result that lies in an argument, or in memory that it shares with other results."""

    in_argument: bool
    base: int
    offset_bytes: int  # from the base's first element
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor, in_argument: bool, index: int, base: Tensor) -> "_View":
        offset = _offset_bytes(tensor) - _offset_bytes(base)
        return cls(in_argument, index, offset, tensor.shape, tensor.stride(), tensor.dtype)

    def rebuild(self, base: Tensor) -> Tensor:
        offset = (_offset_bytes(base) + self.offset_bytes) // self.dtype.itemsize
        if base.dtype == self.dtype:
            return base.as_strided(self.shape, self.strides, offset)
        blank = base.new_empty(0, dtype=self.dtype)
        return blank.set_(base.untyped_storage(), offset, self.shape, self.strides)


def _offset_bytes(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


class CudaGraph:
    """Captures ``run(*args)`` without running it. Arguments not in ``copied`` must not move."""

    def __init__(
        self, run: Callable[..., Any], args: Sequence[Any], copied: list[int], device: int
    ) -> None:
        self._lane = _lane(device, compat.current_stream_id(device))
        own_args = list(args)
        with torch.inference_mode(False):
            for index in copied:
                given = args[index]
                own_args[index] = given.new_empty_strided(given.shape, given.stride())
        # copy_ refuses overlapping elements, so an input that is not dense is copied as its span.
        self._dense = [index for index in copied if compat.is_dense(args[index])]
        self._strided = [index for index in copied if index not in self._dense]
        self._buffers = [own_args[index] for index in self._dense]
        self._buffers += [_whole_span(own_args[index]) for index in self._strided]

        with self._lane.lock:
            self._copy_in(args)
            self._graph, results = self._lane.capture(run, own_args)
        self._is_sequence = isinstance(results, tuple | list)
        self._plan_results(results if self._is_sequence else [results], own_args)

    def _plan_results(self, results: Sequence[Any], args: Sequence[Any]) -> None:
        """Work out how to give each call its own results, with the aliasing that they have here."""
        argument_of = {
            compat.storage_id(argument): index
            for index, argument in enumerate(args)
            if isinstance(argument, Tensor)
        }
        storages = [compat.storage_id(r) if isinstance(r, Tensor) else None for r in results]
        base_of: dict[int, int] = {}
        self._bases: list[Tensor] = []  # cloned after each replay
        self._results: list[Callable[[Sequence[Any], list[Tensor]], Any]] = []
        for result, storage in zip(results, storages, strict=True):
            if storage is None:
                self._results.append(functools.partial(_constant, result))
            elif storage in argument_of:
                same = [index for index, argument in enumerate(args) if argument is result]
                index = argument_of[storage]
                view = _View.of(result, True, index, args[index])
                self._results.append(
                    functools.partial(_argument, same[0])
                    if same
                    else functools.partial(_view, view)
                )
            elif storages.count(storage) == 1 and compat.is_dense(result):
                self._results.append(functools.partial(_clone, len(self._bases)))
                self._bases.append(result)
            else:
                if storage not in base_of:
                    base_of[storage] = len(self._bases)
                    self._bases.append(result.new_empty(0).set_(result.untyped_storage()))
                view = _View.of(result, False, base_of[storage], self._bases[base_of[storage]])
                self._results.append(functools.partial(_view, view))

    def _copy_in(self, args: Sequence[Any]) -> None:
        sources = [args[index] for index in self._dense]
        if self._strided:
            sources += [_whole_span(args[index]) for index in self._strided]
        if sources:
            compat.copy_each(self._buffers, sources)

    def replay(self, args: Sequence[Any]) -> Any:
        with self._lane.lock:
            self._copy_in(args)
            self._graph.replay()
            clones = [base.clone() for base in self._bases]
        results = [make(args, clones) for make in self._results]
        return tuple(results) if self._is_sequence else results[0]


def _constant(value: Any, args: Sequence[Any], clones: list[Tensor]) -> Any:
    return value


def _argument(index: int, args: Sequence[Any], clones: list[Tensor]) -> Tensor:
    return args[index]


def _clone(index: int, args: Sequence[Any], clones: list[Tensor]) -> Tensor:
    return clones[index]


def _view(view: _View, args: Sequence[Any], clones: list[Tensor]) -> Tensor:
    return view.rebuild((args if view.in_argument else clones)[view.base])
