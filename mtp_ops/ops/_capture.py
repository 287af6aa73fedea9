"""CUDA graph capture, for the backend and the decoder alike."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mtp_ops import _torch_compat

# The random generator has one flag for all captures.
_ONE_CAPTURE_AT_A_TIME = threading.Lock()


class Lane:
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
            with warnings.catch_warnings():
                # A call that only makes views launches nothing, which is no fault.
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
        except RuntimeError:
            self._kept.append(graph)
            _torch_compat.stop_allocating_to_pool(self.device, self._pool)
            # Now, because the random generator refuses to run until some capture has ended well.
            self._start_pool()
            raise


def lane(device: int) -> Lane:
    """Of the device's current stream."""
    return _lane_of_stream(device, _torch_compat.current_stream_id(device))


@functools.cache
def _lane_of_stream(device: int, stream_id: int) -> Lane:
    return Lane(device)
