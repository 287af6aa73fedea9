"""Owns what outlives a call: the caches, each batch size's rows, and the captured passes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.decoding.acceptors import Acceptor
from mtp_ops.decoding.compiling import EAGER, Compiler
from mtp_ops.decoding.drafters import Drafter, ModulePerDraft, ReusedModule
from mtp_ops.decoding.model import DraftModule, Target
from mtp_ops.decoding.placement import Pack, Piece
from mtp_ops.decoding.rows import Prompts, Rows
from mtp_ops.decoding.step import Passes
from mtp_ops.decoding.tree_drafter import TreeDrafter
from mtp_ops.decoding.tree_shapes import shape_of
from mtp_ops.ops.screening import screen_store
from mtp_ops.runtime import caller, cuda_graphs, interrupts, torch_compat

MIN_REACH = 256
# Past the longest, a large model's padding would cost more than its launches.
_SHORTEST_PADDED, _LONGEST_PADDED = 64, 1024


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
    if config.has_trees:
        return TreeDrafter(target, modules[0], depth, shape_of(config, target.device))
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
        lock: threading.RLock,
    ) -> None:
        self.config, self.device, self.cpu_group = config, target.device, target.cpu_group
        self._shares_head = target.own_requests and target.cpu_group.size > 1
        with torch.inference_mode(False):
            self.passes = Passes(target, _drafter(target, modules, config), config.has_trees)
        self._caches = self.passes.drafter.cache, self.passes.cache
        screens = config.draft_screen, config.verify_screen
        heads = [target.head_weights, *(module.head_weights for module in modules)]
        weights = {id(weight): weight for head in heads for weight in head}
        self._watched = list(weights.values()) if any(screens) else []
        self._memories: list[int | None] = []  # of those weights, when the graphs were captured
        self._run = (
            EAGER
            if compile_options is None
            else Compiler(compile_options, self.device.type == "cuda", *screens)
        )
        self.captures = (
            compile_options is not None
            and compile_options.get("cudagraphs", True)
            and self.device.type == "cuda"
        )
        if self.captures and target.why_not_captured:
            self.captures = False
            caller.warn(f"Steps will run without CUDA graphs, because {target.why_not_captured}.")
        self._rows: dict[int, Rows] = {}
        self._padded: dict[int, tuple[Prompts, Pack]] = {}
        self.graphs: dict[Hashable, cuda_graphs.Graph] = {}
        self._uncapturable: set[Hashable] = set()
        self._pool = cuda_graphs.Pool()
        self._lock = lock
        self.owner: object = None  # the generation whose state the caches hold
        self._stream: torch.cuda.Stream | None = None
        self.closed = False

    def close(self) -> None:
        """Frees the caches, graphs and pools, and lets go of the model, which a stream that is
        still held would keep alive through this object. That stream raises at its next step.
        """
        with self._lock, interrupts.deferred():
            if self.closed:
                return
            self.closed = True
            for held in (self.graphs, self._rows, self._padded, self._watched):
                held.clear()
            del self.passes, self._caches, self._run, self._pool
            if self.device.type == "cuda":
                cuda_graphs.release_memory(self.device.index)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Whatever the caller's modes, and after the work queued on any earlier stream."""
        on_gpu = self.device.type == "cuda"
        with (
            self._lock,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext(),
        ):
            if self.closed:
                raise RuntimeError("this stream cannot go on, because its decoder has been closed")
            if on_gpu and (stream := torch.cuda.current_stream()) != self._stream:
                self._move_to(stream)
            yield

    def _move_to(self, stream: torch.cuda.Stream) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        owners = self.passes, self.passes.drafter, *self._caches
        torch_compat.record_stream([*map(vars, owners), self._rows, self._padded], stream)
        self.graphs.clear()  # they share memory with the other graphs of their stream
        self._stream, self._pool = stream, cuda_graphs.Pool()

    def rows(self, size: int) -> Rows:
        if size not in self._rows:
            self._rows[size] = self._blank_rows(size)
        return self._rows[size]

    def _blank_rows(self, size: int) -> Rows:
        return Rows.blank(size, self.config.num_nodes, self.config.max_draft_len, self.device)

    @property
    def capacity(self) -> int:
        """Cache entries for each slot."""
        return self.passes.cache.capacity

    def assign(self, slots: int, capacity: int) -> None:
        """At least this much room for a new generation. Graphs last unless memory has to move."""
        if self._watched:
            self._follow_screened_weights()
        with interrupts.deferred():  # or graphs could outlive the pools that they write
            if self.passes.drafter.widen_pools(slots):
                self.graphs.clear()
        if any(cache.entries < slots * capacity for cache in self._caches):
            self.resize(0, 0)
            self.resize(slots, capacity)
        for cache in self._caches:
            cache.divide(slots)

    def _follow_screened_weights(self) -> None:
        """A copy is freed with its weight's memory, also if the weight returns to its address."""
        memories = [screen_store.verify(weight) for weight in self._watched]
        [moved] = self.cpu_group.most("checking the screens", memories != self._memories)
        if moved:
            self.graphs.clear()
        self._memories = memories

    def resize(self, slots: int, capacity: int) -> None:
        """If this fails, the caches are left empty, so that they hold no memory and are alike."""
        self.graphs.clear()
        try:
            for cache in self._caches:
                cache.resize(slots, capacity)
        except BaseException as error:
            for cache in self._caches:
                cache.resize(0, 0)
            if isinstance(error, RuntimeError):
                entry_bytes = sum(cache.nbytes for cache in self._caches)  # only the spare is left
                needed = slots * capacity * entry_bytes
                error.add_note(
                    f"The KV caches need {needed / 1e9:.3g} GB, for {slots} requests of {capacity} "
                    f"tokens. Use fewer or shorter prompts."
                )
            raise

    def prefill(self, rows: Rows, texts: list[list[int]], accept: Acceptor, chunk: int) -> None:
        """A lone short prompt is padded and replayed: its launches take longer than its work."""
        chunk = min(chunk, self.passes.target.longest_pack)
        text = texts[0] if texts else []
        length = bucket(max(len(text), _SHORTEST_PADDED))
        fits = len(texts) == 1 and length <= min(_LONGEST_PADDED, chunk, self.capacity)
        replays = self.captures and fits and not self._shares_head
        packs = self.passes.count_packs(texts, chunk)
        most_packs, plainly = self.cpu_group.most("reading prompts", packs, not replays)
        if plainly:
            # A shared head needs every rank for each pack. Real packs overwrite these ones' work.
            for _ in range(most_packs - packs):
                self.passes.prefill(self._blank_rows(1), [[0]], accept, chunk)
            return self.passes.prefill(rows, texts, accept, chunk)
        if length not in self._padded:
            whole = [Piece(0, 0, length)]
            blank = Prompts.of(whole, [[0] * length], self.device)
            self._padded[length] = blank, Pack.of(whole, length, self.device)
        prompts, pack = self._padded[length]
        prompts.ids.copy_(torch.tensor(text + [0] * (length - len(text)), device="cpu"))
        prompts.seq_lens.fill_(len(text))
        run = functools.partial(self.passes.prefill_pack, rows, prompts, pack, accept)
        self._replay(("prefill", length, accept), run)

    def step(self, rows: Rows, accept: Acceptor, reach: int) -> None:
        run = functools.partial(self.passes.step, self._run, rows, accept, reach)
        if not self.captures:
            return run()
        if [screen_store.watch(weight) for weight in self._watched] != self._memories:
            raise RuntimeError("this stream cannot go on, because the model has since been moved")
        self._replay(("step", len(rows.tokens), reach, accept), run)

    def _replay(self, key: tuple[Hashable, ...], run: Callable[[], None]) -> None:
        """A new shape runs plainly, which also compiles it, and is then captured for next time."""
        lane, kind = cuda_graphs.of_current_stream(self.device.index), key[0]
        if key in self.graphs:
            with lane.lock:
                return self.graphs[key].replay()
        if self._uncapturable & {key, kind}:
            return run()
        # New kernels are tuned in this run, whose waits would spoil another thread's capture. Ranks
        # go without the lock, under which they could wait for each other for ever.
        alone = self.cpu_group.size == 1
        with torch_compat.compile_lock() if alone else contextlib.nullcontext():
            run()
        try:
            self.graphs[key], _ = lane.capture(run, (), self._pool)
        except RuntimeError as error:
            if not alone:
                raise  # ranks must capture alike
            if not self.graphs:
                self._pool = cuda_graphs.Pool()  # frees what the attempt took
            # Any other fault would recur at each shape.
            self._uncapturable.add(key if isinstance(error, torch.OutOfMemoryError) else kind)
            cause = cuda_graphs.cause_of(error)
            caller.warn(f"A pass will run without CUDA graphs, because its capture failed: {cause}")
