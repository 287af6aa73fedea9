"""Executes the scheduler's plans. It owns the buffers, the compiled parts and the CUDA graphs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from mtp_ops.cache.state_cache import CacheSize, ModelCache, total_page_bytes
from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.engine.graph_cache import GraphCache
from mtp_ops.engine.host_work import CatchUp, HostBatch
from mtp_ops.engine.inputs import BatchInputs, InputBuilder, PrefillInputs
from mtp_ops.engine.penalty_tables import PenaltyTables
from mtp_ops.engine.plan import Chunk, DraftLengths, Plan, SchedulerConfig, Sequence, unread_chunks
from mtp_ops.engine.plan_output import PlanOutput, Trees
from mtp_ops.engine.request import MAX_LOGPROBS, Request
from mtp_ops.engine.step import SpeculativeModel
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, NULL_BLOCK
from mtp_ops.ops.screening import screen_store
from mtp_ops.runtime import caller, cuda_graphs
from mtp_ops.runtime.compiling import EAGER, PrefillCompiler, StepCompiler
from mtp_ops.runtime.sizes import bucket, ceil_div, clamp, next_power_of_two, round_up
from mtp_ops.spec_decode.models import Target
from mtp_ops.spec_decode.proposers.base import Proposer
from mtp_ops.spec_decode.samplers import Needs, Sampler

MODEL_MOVED = "this stream cannot go on, because the model has since been moved"
MIN_TABLE_WIDTH = 16
# A prefill is captured until its matmuls hide the launches. That takes the first of these many
# tokens in a model of this width or more, and up to the second in a narrower one.
_CAPTURED_TOKENS, _WIDE_MODEL = (2048, 8192), 4096
_TOKEN_GRANULES = 64, 512
# Each size is compiled apart.
_TOP_LOGPROBS_SIZES = 1, 20, MAX_LOGPROBS
# A filler is never scheduled, so its limits do not matter.
_FILLER_CONFIG = SchedulerConfig(1, 1, BLOCK_SIZE, 1, 1, 0, prefix_caching=False)


class _BatchShape(NamedTuple):
    rows: int
    table_width: int
    needs: Needs


class _PrefillShape(NamedTuple):
    tokens: int = 0
    chunks: int = 0
    has_images: int = False

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "_PrefillShape":
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        return cls(tokens, len(chunks), any(chunk.sequence.request.images for chunk in chunks))


class ModelRunner:
    """``compile_options`` are the backend's. With None, nothing is compiled or captured.

    With ``prefills_together``, ranks with different prompts have collectives in their layers.
    """

    def __init__(
        self,
        target: Target,
        cache: ModelCache,
        proposer: Proposer,
        config: SpeculativeConfig,
        compile_options: Mapping[str, Any] | None,
        max_batch_size: int,
        prefills_together: bool = False,
    ) -> None:
        self._prefills_together = prefills_together
        self._config, self._device, self._cpu_group = config, target.device, target.cpu_group
        self._max_rows = bucket(max(max_batch_size, 2))
        self.model = SpeculativeModel(target, cache, proposer, config, self._max_rows)
        self._caches = self.model.cache, proposer.cache
        self.block_bytes = sum(cache.block_bytes for cache in self._caches)
        self.page_bytes = total_page_bytes(self._caches)
        self._slot_bytes = sum(cache.slot_bytes for cache in self._caches)
        self._size = CacheSize()

        screens, on_gpu = (config.draft_screen, config.verify_screen), self._device.type == "cuda"
        self._run_step = self._run_prefill = EAGER
        if compile_options is not None:
            self._run_step = StepCompiler(compile_options, on_gpu, *screens)
            self._run_prefill = PrefillCompiler(compile_options)
        self.captures = _captures(target, compile_options)
        self._max_captured_tokens = _max_captured_tokens(target.hidden_size)
        self.graph_cache = GraphCache(self._device, self._cpu_group.size == 1)
        self._tables = PenaltyTables(target.vocabulary, self._device)
        self._graph_inputs = InputBuilder(self._tables, config.max_draft_len, persistent=True)
        self._plain_inputs = InputBuilder(self._tables, config.max_draft_len, persistent=False)
        self._stream = torch.cuda.current_stream(self._device) if on_gpu else None

        heads = [target.head_weights, *(module.head_weights for module in proposer.modules)]
        weights = {id(weight): weight for head in heads for weight in head}
        self._screened = list(weights.values()) if any(screens) else []
        self._screened_memories: list[int | None] = []  # as when the graphs were captured

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Sets the caller's modes aside, and keeps all work on the stream of the first call."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self._device))
                if (callers := torch.cuda.current_stream()) != self._stream:
                    self._stream.wait_stream(callers)
                    stack.callback(callers.wait_stream, self._stream)
                    stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def stop_compiling(self) -> None:
        """Graphs go too, since Python that cannot be traced may wait for the GPU."""
        self._run_step = self._run_prefill = EAGER
        self.captures = False

    def refresh_screens(self) -> None:
        """A screen is freed with its weight's memory, also if the weight returns to its address."""
        if self._screened:
            memories = [screen_store.verify(weight) for weight in self._screened]
            moved = memories != self._screened_memories
            if any(self._cpu_group.exchange("checking the screens", moved)):
                self.graph_cache.clear()
            self._screened_memories = memories

    def cache_bytes(self, size: CacheSize | None = None) -> int:
        """Returns what the blocks and pages take at that size, or else now."""
        size = size or self._size
        unpaged = sum(self.page_bytes[key] * (size.blocks - n) for key, n in size.pages.items())
        return size.blocks * self.block_bytes - unpaged

    def unclaimed_bytes(self) -> int:
        """Returns what the recurrent states would still take, were the batch to fill."""
        return (self._max_rows - self._size.slots) * self._slot_bytes

    def resize(self, size: CacheSize) -> None:
        """This ends the graphs."""
        self.graph_cache.clear()
        # The slot after the last is for a rank that has nothing to prefill.
        has_spare = self._prefills_together and size.slots > 0
        # One pool may grow into the memory that another gives up, so all shrink first.
        pages = {key: min(count, self._size.pages.get(key, 0)) for key, count in size.pages.items()}
        shrunk = CacheSize(min(size.blocks, self._size.blocks), size.slots, pages)
        try:
            for stage, cache in itertools.product(
                [shrunk, size] if pages else [size], self._caches
            ):
                cache.resize(stage._replace(slots=size.slots + has_spare))
        except RuntimeError as error:
            error.add_note(
                f"The KV cache needs {self.cache_bytes(size) / 1e9:.3g} GB, for "
                f"{size.blocks * BLOCK_SIZE} tokens. Lower max_cache_tokens or max_batch_size."
            )
            raise
        self._size = size
        if self._device.type == "cuda":
            cuda_graphs.release_memory(self._device.index)

    def execute(
        self, plan: Plan, sizes: list[int], record_trees: bool, catch_up: CatchUp
    ) -> PlanOutput | None:
        """Queues the plan's work on caches of an allocator's ``sizes``, if any rank has work.

        If the host has a part in the step, it calls ``catch_up`` once the layers are queued.
        """
        # Attention gives the longest chunks a kernel of their own.
        chunks = sorted(plan.chunks, key=lambda chunk: chunk.start - chunk.end)
        starts = [chunk.sequence for chunk in chunks if chunk.is_last]
        pages = dict(zip(self.page_bytes, sizes[1:], strict=True))
        size = CacheSize(sizes[0], self._slots_for(chunks), pages)
        penalised = max((s.slot + 1 for s in starts if s.request.penalties), default=0)
        prefill_shape = _PrefillShape.of(chunks)
        shared = prefill_shape if self._prefills_together else ()
        unread = sum(sequence.unread_tokens for sequence in plan.decodes)
        numbers, start_shape, step_shape = self._agree(
            (plan.has_work, size != self._size, penalised, unread, *plan.lengths, *shared),
            self._shape(starts),
            self._shape(plan.decodes),
        )
        has_work, resizes, penalised, unread, checked, drafted, *largest = numbers
        if not has_work:
            return None
        if resizes:
            self.resize(size)
        if plan.page_changes:
            for cache in self._caches:
                cache.assign_pages(plan.page_changes)
        if penalised > self._tables.slots:
            self.graph_cache.clear()
            self._tables.grow(bucket(penalised))
        if plan.lengths != (checked, drafted):
            plan.lengths, plan.resting = DraftLengths(checked, drafted), set()
        prefill_shape = _PrefillShape(*largest) if largest else prefill_shape
        output = PlanOutput(plan)
        with self._cpu_group.equal_rows():
            if prefill_shape.tokens:
                self._prefill(chunks, prefill_shape, output)
            if start_shape.rows:
                self._start(starts, start_shape, catch_up, output)
            if unread and drafted:
                self._wake_drafter([s for s in plan.decodes if s not in plan.resting], catch_up)
            if step_shape.rows:
                # Attention starts its rows in order, so the longest should not come last.
                decodes = sorted(plan.decodes, key=lambda sequence: -len(sequence.blocks))
                self._step(decodes, step_shape, record_trees, catch_up, output)
        if self.model.proposer.rests:
            # A step in which the drafter rests checks nothing, and so gives one token.
            for sequence in (*starts, *plan.decodes):
                is_read = drafted and sequence not in plan.resting
                sequence.unread_tokens = 0 if is_read else sequence.unread_tokens + 1
        return output

    def _slots_for(self, chunks: list[Chunk]) -> int:
        """The scheduler reuses freed slots first, so recurrent state follows the batch."""
        used = [chunk.sequence.slot + 1 for chunk in chunks if self._slot_bytes]
        return max([self._size.slots, *map(bucket, used)])

    def _shape(self, sequences: list[Sequence]) -> _BatchShape:
        if not sequences:
            return _BatchShape(0, 0, Needs())
        rows, width = len(sequences), max(len(s.blocks) for s in sequences)
        # A size of 1 is compiled apart, which only a call with one prompt is worth.
        if rows == 1 and sequences[0].request.call_size > 1 and self._run_step is not EAGER:
            rows = 2
        if self.captures:
            rows, width = bucket(rows), max(next_power_of_two(width), MIN_TABLE_WIDTH)
        return _BatchShape(rows, max(width, 2), self._needs(sequences))

    def _needs(self, sequences: list[Sequence]) -> Needs:
        requests = [sequence.request for sequence in sequences]
        sampling = [request.sampling for request in requests if request.sampling]
        k = max((r.logprobs for r in requests if r.logprobs is not None), default=None)
        top_logprobs = 0 if k is None else min(size for size in _TOP_LOGPROBS_SIZES if size >= k)
        return Needs(
            bool(sampling),
            any(params.filters for params in sampling),
            any(request.penalties for request in requests),
            any(request.grammar for request in requests),
            any(request.processor for request in requests),
            min(top_logprobs, self.model.target.vocabulary),
        )

    def _agree(
        self, numbers: tuple[int, ...], *shapes: _BatchShape
    ) -> tuple[list[int], _BatchShape, _BatchShape]:
        """Ranks with collectives between them must run the same work, so all take the largest."""
        own = [*numbers, *(n for rows, width, needs in shapes for n in (rows, width, *needs))]
        most = iter(self._cpu_group.most("planning a step", *map(int, own)))
        agreed = [next(most) for _ in numbers]
        start, step = (
            _BatchShape(next(most), next(most), Needs._make(next(most) for _ in shape.needs))
            for shape in shapes
        )
        return agreed, start, step

    def _prefill(self, chunks: list[Chunk], shape: _PrefillShape, output: PlanOutput) -> None:
        for cache in self._caches:
            cache.restore(
                {c.sequence.slot: c.sequence.first_snapshot for c in chunks if c.is_first}
            )
        inputs = self._run_packed("prefill", self.model.prefill, chunks or [self._filler()], shape)
        for cache in self._caches:
            cache.save({chunk.sequence.slot: chunk.snapshot for chunk in chunks if chunk.snapshot})
        output.add_prefill(chunks, inputs.finite)

    def _wake_drafter(self, sequences: list[Sequence], catch_up: CatchUp) -> None:
        """The tokens come from the host, so this waits for the steps that are on their way."""
        running = set(catch_up())
        rested = sorted((s for s in sequences if s in running), key=lambda s: -s.unread_tokens)
        for chunks in unread_chunks(rested, self._max_captured_tokens):
            shape = _PrefillShape.of(chunks)
            self._run_packed("drafter's prefill", self.model.wake_drafter, chunks, shape)

    def _run_packed(
        self, kind: str, part: Callable[..., None], chunks: list[Chunk], shape: _PrefillShape
    ) -> PrefillInputs:
        size, count, has_images = shape
        is_captured = self.captures and not has_images and size <= self._max_captured_tokens
        if is_captured:
            size = _padded_tokens(size)
        elif self._run_prefill is not EAGER:
            size = max(size, 2)  # A size of 1 would be compiled apart.
        shifts = max(self.model.proposer.lookahead_tokens, 1)
        rows, builder = self._table_rows(count, is_captured), self._inputs(is_captured)
        inputs, prompts = builder.prefill(chunks, size, shifts, self._max_rows, rows)
        work = functools.partial(part, self._run_prefill, inputs)
        with prompts.as_current():
            self._run((kind, size, rows), work) if is_captured else work()
        return inputs

    def _filler(self) -> Chunk:
        """Returns a token of no request, which writes only the null block and the spare slot."""
        sequence = Sequence(Request([0, 0], 1), _FILLER_CONFIG)
        sequence.slot, sequence.blocks = self._size.slots, [NULL_BLOCK]
        return Chunk(sequence, 0, 1)

    def _table_rows(self, chunks: int, is_captured: bool) -> int:
        """Recurrent layers run inside the graph, so each takes up to 1, 4 or 16 chunks, etc."""
        if not self._slot_bytes:
            return 0
        power_of_four = 4 ** ceil_div((chunks - 1).bit_length(), 2)
        return min(power_of_four, self._max_rows) if is_captured else chunks

    def _start(
        self, sequences: list[Sequence], shape: _BatchShape, catch_up: CatchUp, output: PlanOutput
    ) -> None:
        batch, sampler = self._batch(sequences, shape, nodes=1)
        inputs = self._inputs(self.captures).start(sequences, shape.rows, sampler)
        self._tables.start(sequences)
        work = functools.partial(self.model.first_token, batch, inputs, sampler)
        host = HostBatch(sequences, sampler, batch.settings.sampling, None, catch_up, output)
        with self.model.host.serving(host):
            self._run(("first token", shape.rows, shape.needs), work)
        output.add_report(sequences, batch.report, batch.logprobs)
        depth = output.plan.lengths.drafted
        work = functools.partial(self.model.first_drafts, batch, inputs.positions, depth)
        self._run(("first draft", *batch.block_table.shape, shape.needs.samples, depth), work)

    def _step(
        self,
        sequences: list[Sequence],
        shape: _BatchShape,
        record_trees: bool,
        catch_up: CatchUp,
        output: PlanOutput,
    ) -> None:
        checked, drafted = lengths = output.plan.lengths
        nodes = self._config.num_nodes if self._config.has_trees else 1 + checked
        batch, sampler = self._batch(sequences, shape, nodes)
        states, trees = self.model.states, None
        if record_trees or shape.needs.masks or shape.needs.processors:
            rows = batch.slots, slice(nodes)
            trees = Trees(states.tokens[rows], states.parents[rows], self._cpu_group)
        if self.captures and [*map(screen_store.watch, self._screened)] != self._screened_memories:
            raise RuntimeError(MODEL_MOVED)
        work = functools.partial(self.model.step, self._run_step, batch, sampler, nodes, drafted)
        host = HostBatch(sequences, sampler, batch.settings.sampling, trees, catch_up, output)
        with self.model.host.serving(host):
            self._run(("step", *batch.block_table.shape, lengths, shape.needs), work)
        output.add_report(sequences, batch.report, batch.logprobs, trees if record_trees else None)

    def _batch(
        self, sequences: list[Sequence], shape: _BatchShape, nodes: int
    ) -> tuple[BatchInputs, Sampler]:
        rows, width, needs = shape
        batch = self._inputs(self.captures).batch(sequences, rows, width, nodes, needs)
        return batch, Sampler(self._config, needs)

    def _inputs(self, for_graph: bool) -> InputBuilder:
        return self._graph_inputs if for_graph else self._plain_inputs

    def _run(self, key: tuple[Hashable, ...], work: Callable[[], None]) -> None:
        self.graph_cache.run(key, work) if self.captures else work()


def _captures(target: Target, compile_options: Mapping[str, Any] | None) -> bool:
    """Whether to use CUDA graphs. Warns if they are wanted but cannot be had."""
    if compile_options is None or target.device.type != "cuda":
        return False
    if not compile_options.get("cudagraphs", True):
        return False
    if target.why_not_captured:
        caller.warn(f"Steps will run without CUDA graphs, because {target.why_not_captured}.")
    return not target.why_not_captured


def _max_captured_tokens(hidden_size: int) -> int:
    """A layer's work for each token grows with the square of the width."""
    return clamp(_CAPTURED_TOKENS[0] * _WIDE_MODEL**2 // hidden_size**2, *_CAPTURED_TOKENS)


def _padded_tokens(tokens: int) -> int:
    """Rounds up to a multiple of 64 up to 512 tokens, of 128 up to 1024, and so on to 512."""
    return round_up(tokens, clamp(next_power_of_two(tokens) // 8, *_TOKEN_GRANULES))
