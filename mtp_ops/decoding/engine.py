"""Owns what outlives a call: the caches, each batch size's rows, and the captured steps."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from mtp_ops import _torch_compat
from mtp_ops.decoding.acceptors import Acceptor
from mtp_ops.decoding.compiling import EAGER, Compiler
from mtp_ops.decoding.config import SpeculativeConfig
from mtp_ops.decoding.drafters import Drafter, ModulePerDraft, ReusedModule
from mtp_ops.decoding.model import DraftModule, Target
from mtp_ops.decoding.rows import Rows
from mtp_ops.decoding.step import Passes
from mtp_ops.ops import _capture

MIN_REACH = 256


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ..., so less than a third of it is padding."""
    power = 1 << max(size - 1, 0).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def reach_bucket(length: int) -> int:
    return bucket(max(length, MIN_REACH))


def _drafter(target: Target, modules: Sequence[DraftModule], config: SpeculativeConfig) -> Drafter:
    depth = config.max_draft_len
    if depth == 0:
        return Drafter(target)
    if len(modules) == 1 and not config.use_mtp_vanilla:
        return ReusedModule(target, modules, depth)
    return ModulePerDraft(target, [modules[i % len(modules)] for i in range(depth)], depth)


class Engine:
    """``compile_options`` are the backend's; with None, nothing is compiled or captured."""

    def __init__(
        self,
        target: Target,
        modules: Sequence[DraftModule],
        config: SpeculativeConfig,
        compile_options: Mapping[str, Any] | None,
    ) -> None:
        self.config, self.device = config, target.device
        with torch.inference_mode(False):
            self.passes = Passes(target, _drafter(target, modules, config))
        self._run = (
            EAGER
            if compile_options is None
            else Compiler(compile_options, self.device.type == "cuda")
        )
        self.captures = (
            compile_options is not None
            and compile_options.get("cudagraphs", True)
            and self.device.type == "cuda"
        )
        if self.captures and target.why_not_captured:
            self.captures = False
            message = f"Steps will run without CUDA graphs, because {target.why_not_captured}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._rows: dict[int, Rows] = {}
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self.lock = threading.RLock()
        self.owner: object = None  # the generation whose state the caches hold
        self._stream: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Whatever the caller's modes, and after the work queued on any earlier stream."""
        on_gpu = self.device.type == "cuda"
        with (
            self.lock,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext(),
        ):
            if on_gpu and (stream := torch.cuda.current_stream()) != self._stream:
                if self._stream is not None:
                    self._stream.synchronize()
                self._stream = stream
                self.graphs.clear()  # they share memory with the other graphs of their stream
            yield

    def rows(self, size: int) -> Rows:
        if size not in self._rows:
            self._rows[size] = Rows.blank(size, self.config.max_draft_len + 1, self.device)
        return self._rows[size]

    def has_room(self, slots: int, capacity: int) -> bool:
        caches = (self.passes.cache, self.passes.drafter.cache)
        return all(cache.slots >= slots and cache.capacity >= capacity for cache in caches)

    def resize(self, slots: int, capacity: int) -> None:
        self.graphs.clear()
        self.passes.drafter.resize(slots, capacity)
        self.passes.cache.resize(slots, capacity)

    def step(self, rows: Rows, accept: Acceptor, reach: int) -> None:
        """A new shape runs plainly, which also compiles it, and is then captured for next time."""
        run_step = functools.partial(self.passes.step, self._run, rows, accept, reach)
        if not self.captures:
            return run_step()
        lane = _capture.lane(self.device.index, _torch_compat.current_stream_id(self.device.index))
        key = (len(rows.tokens), reach, accept)
        if key in self.graphs:
            with lane.lock:
                return self.graphs[key].replay()
        run_step()
        with lane.lock:
            self.graphs[key], _ = lane.capture(run_step, ())
