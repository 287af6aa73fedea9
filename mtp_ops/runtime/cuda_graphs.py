"""CUDA graph capture, for the backend and the decoder alike."""

import collections
import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mtp_ops.runtime import availability, interrupts, torch_compat


class Pool:
    """Memory that some graphs of one stream share. It is freed with this object and them."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.anchors: list[torch.cuda.CUDAGraph] = []  # torch frees a pool that has no graph
        self.owner: StreamGraphs | None = None


class Graph(NamedTuple):
    """Keeps its pool alive, and through that its stream's workspace."""

    pieces: list[Callable[[], None]]  # The replays of CUDA graphs, and any calls between them.
    pool: Pool

    def replay(self) -> None:
        for piece in self.pieces:
            piece()


class _Capturing(threading.local):
    # While this thread captures: ends the current piece, and begins another after the given call.
    split: Callable[[Callable[[], None]], None] | None = None


_CAPTURING = _Capturing()


def is_capturing() -> bool:
    """Whether this thread is inside :meth:`StreamGraphs.capture`."""
    return _CAPTURING.split is not None


def run_between_pieces(function: Callable[..., None], *args: Any) -> None:
    """Calls the function. During a capture it splits the graph instead, for each replay to call."""
    if _CAPTURING.split is None:
        return function(*args)
    # Tensors that owned their memory would keep it from every later piece and graph in the pool.
    aliases = [torch_compat.unowned_alias(a) if isinstance(a, torch.Tensor) else a for a in args]
    _CAPTURING.split(functools.partial(function, *aliases))


class _Workspace:
    """A stream to capture on, and the pool in which its cuBLAS workspaces lie.

    torch keeps those for each stream that has used cuBLAS, and cannot free just one stream's. So
    this passes from a StreamGraphs that has ended to the next one.
    """

    def __init__(self, device: int) -> None:
        self.stream = _private_stream(device)
        self.pool = Pool()
        self.replayed_on: int | None = None  # the id of a stream


_SPARE_WORKSPACES: dict[int, list[_Workspace]] = collections.defaultdict(list)  # by device


class StreamGraphs:
    """The graphs that replay on one stream. They never overlap, so they can share memory."""

    def __init__(self, device: int, stream_id: int) -> None:
        self.device, self._stream_id = device, stream_id
        # Held from copying in to copying out, since any replay may overwrite the pool.
        self.lock = threading.RLock()
        self._shared_pool: Callable[[], Pool | None] = lambda: None
        spares = _SPARE_WORKSPACES[device]
        self._workspace = spares.pop() if spares else _Workspace(device)
        self._capture_stream = self._workspace.stream
        weakref.finalize(self, spares.append, self._workspace)

    def capture(
        self, run: Callable[..., Any], args: Sequence[Any], pool: Pool | None = None
    ) -> tuple[Graph, Any]:
        """Graphs that are given no pool share one, which lasts as long as any of them."""
        # Compiling waits for the whole device, and the random generator has one flag for all
        # captures. So no other thread may do either meanwhile. Ctrl-C at either end would leave the
        # stream capturing.
        with torch_compat.compile_lock(), self.lock, interrupts.deferred():
            if self._workspace.replayed_on not in (None, self._stream_id):
                torch.cuda.synchronize(self.device)  # the last owner's replays may still run
            self._workspace.replayed_on = self._stream_id
            if pool is None:
                pool = self._shared_pool() or Pool()
                self._shared_pool = weakref.ref(pool)
            pool.owner = self
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._attempt(run, args, pool)
            torch.cuda.empty_cache()  # which the allocator cannot do during a capture
            return self._attempt(run, args, pool)

    def _attempt(
        self, run: Callable[..., Any], args: Sequence[Any], pool: Pool
    ) -> tuple[Graph, Any]:
        self._use_cublas()  # a thread's first use cannot be captured
        _with_workspaces = self._capture(self._use_cublas, (), self._workspace.pool)
        pieces, results = self._capture(run, args, pool)
        return Graph(pieces, pool), results

    def _use_cublas(self) -> None:
        square = torch.zeros(16, 16, dtype=torch.float16, device=f"cuda:{self.device}")
        torch.addmm(square[0], square, square @ square)  # the bias calls for cuBLASLt's workspace

    def _capture(
        self, run: Callable[..., Any], args: Sequence[Any], pool: Pool
    ) -> tuple[list[Callable[[], None]], Any]:
        pieces: list[Callable[[], None]] = []
        begun: list[torch.cuda.CUDAGraph] = []  # It holds the piece that is being captured.

        def begin() -> None:
            graph = torch.cuda.CUDAGraph()
            _begin(graph, pool)
            begun.append(graph)

        def end() -> None:
            while begun:
                graph = begun.pop()
                self._end(graph, pool)
                pieces.append(functools.partial(_replay, self.lock, graph))

        def split(call: Callable[[], None]) -> None:
            end()
            pieces.append(call)
            begin()

        with self._on_capture_stream():
            if pool.handle is None:
                self._start(pool)
            begin()
            try:
                _CAPTURING.split = split
                results = run(*args)
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error names the cause
                    end()
                raise
            finally:
                _CAPTURING.split = None
            end()
        return pieces, results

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

    def _start(self, pool: Pool) -> None:
        pool.handle = torch.cuda.graph_pool_handle()
        anchor = torch.cuda.CUDAGraph()
        _begin(anchor, pool)
        _end_even_if_empty(anchor)
        pool.anchors.append(anchor)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Pool) -> None:
        try:
            _end_even_if_empty(graph)
        except RuntimeError:
            torch_compat.abandon_capture(graph, self.device, pool.handle)
            # Now, because the random generator refuses to run until some capture has ended well.
            self._start(pool)
            raise


def _replay(lock: contextlib.AbstractContextManager[Any], graph: torch.cuda.CUDAGraph) -> None:
    """The calls between pieces go without the lock, since a user's code there may compile."""
    with lock:
        graph.replay()


def _begin(graph: torch.cuda.CUDAGraph, pool: Pool) -> None:
    # This makes the generator's state tensors, which later calls update in any mode.
    with torch.inference_mode(False):
        graph.capture_begin(pool=pool.handle, capture_error_mode="thread_local")


def _end_even_if_empty(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()


def cause_of(error: Exception) -> str:
    """Of a failed capture or trace, without the advice on debugging that follows it."""
    return str(error).strip().partition("\n")[0]


def _private_stream(device: int) -> torch.cuda.Stream:
    """torch hands its 32 streams out in turn, so another thread's work could end up in a graph."""
    if availability.obstacle(device):
        return torch.cuda.Stream(device, priority=-1)  # of a set that few others draw from
    with torch.cuda.device(device):
        return torch.cuda.ExternalStream(availability.extension.create_stream(device), device)


def release_memory(device: int) -> None:
    """Hands the pools that have ended back to the driver, with the rest of torch's cache."""
    with torch_compat.compile_lock():  # or this would spoil another thread's capture
        torch.cuda.synchronize(device)  # a replay may still run
        torch.cuda.empty_cache()


_BY_STREAM: weakref.WeakValueDictionary[tuple[int, int], StreamGraphs] = (
    weakref.WeakValueDictionary()
)
_BY_STREAM_LOCK = threading.Lock()


def of_current_stream(device: int) -> StreamGraphs:
    """Of the device's current stream. It lasts as long as any pool that it has captured into."""
    key = device, torch_compat.current_stream_id(device)
    with _BY_STREAM_LOCK:
        if (found := _BY_STREAM.get(key)) is None:
            found = _BY_STREAM[key] = StreamGraphs(*key)
    return found
