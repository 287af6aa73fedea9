"""Keeps a CUDA graph for each shape of the model's work."""

import contextlib
from collections.abc import Callable, Hashable

import torch

from mtp_ops.runtime import caller, cuda_graphs, torch_compat


class GraphCache:
    """Its graphs share one memory pool, so they must replay on one stream."""

    def __init__(self, device: torch.device, alone: bool) -> None:
        self._device, self._alone = device, alone
        self.graphs: dict[tuple[Hashable, ...], cuda_graphs.Graph] = {}
        self._failed_kinds: set[Hashable] = set()
        self._too_large: set[Hashable] = set()  # These keys ran out of memory.
        self._pool = cuda_graphs.Pool()

    def clear(self) -> None:
        self.graphs.clear()
        self._too_large.clear()
        self._pool = cuda_graphs.Pool()

    def run(self, key: tuple[Hashable, ...], work: Callable[[], None]) -> None:
        """A new key runs plainly, which also compiles it, and is then captured for next time.

        A key starts with the kind of the work. The same key must mean the same tensors.
        """
        if key in self.graphs:
            return self.graphs[key].replay()
        stream_graphs, kind = cuda_graphs.of_current_stream(self._device.index), key[0]
        if kind in self._failed_kinds or key in self._too_large:
            return work()
        # New kernels are tuned in this run, whose waits would spoil another thread's capture. Ranks
        # go without the lock, under which they could wait for each other for ever.
        with torch_compat.compile_lock() if self._alone else contextlib.nullcontext():
            work()
        try:
            self.graphs[key], _ = stream_graphs.capture(work, (), self._pool)
        except RuntimeError as error:
            if not self._alone:
                raise  # Ranks must capture alike.
            if not self.graphs:
                self._pool = cuda_graphs.Pool()  # This frees what the attempt took.
            if isinstance(error, torch.OutOfMemoryError):
                self._too_large.add(key)
            else:
                self._failed_kinds.add(kind)  # Any other fault would recur at each shape.
            cause = cuda_graphs.cause_of(error)
            caller.warn(
                f"A {kind} will run without CUDA graphs, because its capture failed: {cause}"
            )
