"""Runs the requests of all calls in one batch.

It has no thread of its own. Whichever caller needs tokens runs the next iteration, for everybody.
"""

import collections
import itertools
import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mtp_ops.cache.block_pool import BlockPool
from mtp_ops.cache.state_cache import CacheSize, ModelCache
from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.engine.call import Call, Update
from mtp_ops.engine.capacity import Capacity
from mtp_ops.engine.draft_length import AdaptiveLength, FixedLength, LengthRule
from mtp_ops.engine.model_runner import MODEL_MOVED, ModelRunner
from mtp_ops.engine.plan import SchedulerConfig
from mtp_ops.engine.plan import Sequence as Scheduled
from mtp_ops.engine.plan_output import PlanOutput
from mtp_ops.engine.request import Request
from mtp_ops.engine.scheduler import Scheduler
from mtp_ops.engine.settings import SNAPSHOT_MARGIN, EngineSettings, max_snapshots, padded_entries
from mtp_ops.layers.attention_metadata import BLOCK_SIZE
from mtp_ops.ops.screening.screened_argmax import BITS
from mtp_ops.runtime import cuda_graphs, interrupts
from mtp_ops.runtime.checksum import checksum
from mtp_ops.runtime.compiling import Untraceable, warn_uncompiled
from mtp_ops.runtime.turns import Turns
from mtp_ops.spec_decode.proposers.base import Proposer
from mtp_ops.spec_decode.step_cost import StepCost

# A call's id, and why it has failed.
_Fault = tuple[int, str]


class Engine:
    """``weights`` are all tensors on which the caches' contents depend.

    Over several ``expert_ranks``, a layer's experts serve the tokens of them all.
    """

    def __init__(
        self,
        proposer: Proposer,
        weights: Sequence[Tensor],
        config: SpeculativeConfig,
        settings: EngineSettings,
        compile_options: Mapping[str, Any] | None,
        expert_ranks: int = 1,
    ) -> None:
        target = proposer.target
        self.config, self.cpu_group, self._device = config, target.cpu_group, target.device
        with torch.inference_mode(False):
            specs = [layer.state_spec for layer in target.layers]
            cache = ModelCache(specs, config.num_nodes, target.dtype, target.device)
            # All ranks must make the same plans, so their limits follow the largest state.
            slot_bytes = int(cache.slot_bytes * target.largest_state_ratio)
            slot_bytes += proposer.cache.slot_bytes
            nodes = 1 if config.adapts else config.num_nodes
            batch_size = settings.batch_size(target.device, nodes, slot_bytes)
            self.runner = ModelRunner(
                target, cache, proposer, config, compile_options, batch_size, expert_ranks > 1
            )
        prefill_tokens = settings.prefill_tokens(
            target.device, compile_options is not None, expert_ranks
        )
        step_tokens = config.max_draft_len + 1
        self._scheduling = SchedulerConfig(
            max_batch_size=batch_size,
            max_prefill_tokens=prefill_tokens,
            block_size=BLOCK_SIZE,
            tokens_per_step=step_tokens,
            entries_per_step=max(config.num_nodes, step_tokens + proposer.lookahead_entries),
            lookahead_tokens=proposer.lookahead_tokens,
            prefix_caching=settings.enable_prefix_caching,
            max_padded_entries=padded_entries(target.device) if target.pads_contexts else None,
            max_snapshots=max_snapshots(slot_bytes),
            snapshot_margin=SNAPSHOT_MARGIN,
            windows=tuple(self.runner.page_bytes),
            max_chunk_tokens=settings.chunk_tokens(slides=bool(cache.page_bytes)),
        )
        self._lengths = _length_rule(proposer, cache, config)
        self._capacity = Capacity(
            settings.max_cache_tokens,
            self._scheduling,
            self.runner.block_bytes,
            self.runner.page_bytes,
            target.device,
        )
        self.scheduler = Scheduler(self._scheduling, BlockPool(0, self._capacity.kept_blocks))
        self._weights, self._checksum = list(weights), ""
        self._weights_checked = True  # No caller's code has run since the checksum was taken.
        self._addresses = [weight.data_ptr() for weight in weights]

        self._turns, self._call_ids = Turns(), itertools.count()
        self._arrivals: collections.deque[tuple[int, Call]] = collections.deque()
        self._calls: dict[int, Call] = {}
        self._in_flight: collections.deque[PlanOutput] = collections.deque()
        self._suspects: set[int] = set()  # These calls have a part in the work in hand.
        self._faults: list[_Fault] = []
        self._has_read = self._has_ended_calls = self._interrupted = self.closed = False

    def check_fits(self, requests: Sequence[Request]) -> None:
        """Raises ValueError for a request that the whole cache, or a prefill, could not hold."""
        longest = max((len(run) for each in requests for run in each.two_way_images), default=0)
        if longest > (most := self._scheduling.chunk_tokens):
            raise ValueError(
                f"an image has {longest} tokens that see one another, but prefill_chunk_size is "
                f"{most}; raise it to at least {longest}"
            )
        self._capacity.check(requests, self.scheduler.allocator.sizes())

    def submit(self, call: Call) -> None:
        call_id = next(self._call_ids)
        for request in call.requests:
            request.call_id = call_id
        self._arrivals.append((call_id, call))

    def advance(self, call: Call) -> None:
        """Runs one iteration, unless other threads' iterations bring the call news meanwhile."""
        if self.cpu_group.size > 1:
            return self._turns.run(self._iterate_safely)  # All ranks must run every iteration.
        self._turns.run(self._iterate_safely, unless=call.has_news)

    def check_usable(self) -> None:
        """A stream calls this when it goes on, since its caller has had time to change things."""
        self._check_open()
        if self.runner.captures and [each.data_ptr() for each in self._weights] != self._addresses:
            raise RuntimeError(MODEL_MOVED)

    def note_pause(self) -> None:
        """Tells that a stream's caller has had control, and so may have written the weights."""
        self._weights_checked = not self._scheduling.prefix_caching

    def note_end(self) -> None:
        """Tells that all ranks have ended a call."""
        self._has_ended_calls = True

    def close(self) -> None:
        """Frees the caches and graphs, and lets go of the model. Unfinished calls then raise."""

        def free() -> None:
            with interrupts.deferred():
                self._weights, self._calls = [], {}
                self._in_flight.clear()
                vars(self).pop("runner", None)
                if self._device.type == "cuda":
                    cuda_graphs.release_memory(self._device.index)

        self.closed = True
        self._turns.run(free)

    def _check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this stream cannot go on, because its decoder has been closed")

    def _iterate_safely(self) -> None:
        """After Ctrl-C or an error, the calls that remain start again from their tokens so far."""
        self._check_open()
        with self.runner.working(), self.cpu_group.in_collectives():
            if self._interrupted:
                self._restart()
            self._interrupted = True
            try:
                self._iterate()
            except Exception as error:
                unfinished = {key for key, call in self._calls.items() if not call.is_finished()}
                if self.cpu_group.size > 1 or not unfinished:
                    raise
                self._recover_from(error, unfinished)
                self._restart()
            self._interrupted = False

    def _recover_from(self, error: Exception, unfinished: set[int]) -> None:
        if isinstance(error, Untraceable):
            self.runner.stop_compiling()
            warn_uncompiled(str(error))
            return
        if isinstance(error, torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
        # The youngest fails. If it was not the cause, the error comes again for the next.
        self._calls.pop(max(self._suspects & unfinished or unfinished)).errors.append(error)

    def _iterate(self) -> None:
        """Queues work until the device is a plan ahead of the host, and reads the oldest output."""
        self._suspects = set()
        # Ranks notice a dropped stream at different times, so they compare only now and then.
        if self._arrivals or self._has_ended_calls or self.cpu_group.size == 1:
            self._cancel_dropped_calls()
        if self._arrivals:
            self._admit_arrivals()
        self._faults, self._has_read = [], False
        while len(self._in_flight) < (2 if self.runner.captures else 1):
            if not self._queue_plan() or self._has_read:
                break
        self._suspects = set()
        if not self._has_read:
            self._read_output()

    def _cancel_dropped_calls(self) -> None:
        self._has_ended_calls = False
        wanted = [call_id for call_id, call in self._calls.items() if not call.dropped]
        by_any_rank = set().union(*self.cpu_group.exchange("comparing streams", wanted))
        for call_id in self._calls.keys() - by_any_rank:
            self.scheduler.cancel(call_id)
            del self._calls[call_id]

    def _admit_arrivals(self) -> None:
        with interrupts.deferred():
            arrivals = dict(self._arrivals.popleft() for _ in range(len(self._arrivals)))
            self._calls |= arrivals
        self._suspects = set(arrivals)
        self.runner.refresh_screens()
        self._check_weights()
        allocator, capacity = self.scheduler.allocator, self._capacity
        own = capacity.limit(allocator.sizes(), self.runner.unclaimed_bytes()), *capacity.costs
        # Ranks must make the same plans, though some may hold more heads than others.
        limits, *costs = zip(*self.cpu_group.exchange("starting a call", own), strict=True)
        allocator.set_limit(min(limits), list(map(max, costs)))
        wanted = (call for call in arrivals.values() if self.cpu_group.size > 1 or not call.dropped)
        self.scheduler.add(request for call in wanted for request in call.requests)

    def _check_weights(self) -> None:
        """Takes a checksum, since a write through ``.data`` leaves no trace but in the values."""
        if self._scheduling.prefix_caching:
            self._weights_checked = True  # Another thread may undo this at any time from here on.
            digest = checksum(self._weights)
            if any(self.cpu_group.exchange("checking the weights", digest != self._checksum)):
                self.scheduler.forget_prefixes()
            self._checksum = digest

    def _queue_plan(self) -> bool:
        """Returns whether any rank had work."""
        # A checksum costs as much as a step, so a stream takes one only before a prefill.
        if not self._weights_checked and any(
            self.cpu_group.exchange("resuming a stream", self.scheduler.can_prefill())
        ):
            self._check_weights()
        plan = self.scheduler.plan(self._weights_checked)
        plan.set_lengths(self._lengths.choose(plan))
        limit, sizes = self.scheduler.allocator.limit, self.scheduler.allocator.sizes()
        self._faults += [(r.call_id, self._capacity.outgrown(r, limit)) for r in plan.too_long]
        sequences = [chunk.sequence for chunk in plan.chunks] or plan.decodes
        self._suspects = {sequence.request.call_id for sequence in sequences}
        record_trees = any(call.record_trees for call in self._calls.values())
        output = self.runner.execute(plan, sizes, record_trees, self._catch_up)
        if output is not None:
            self._in_flight.append(output)
        return output is not None

    def _catch_up(self) -> Collection[Scheduled]:
        """The host's part in a step needs the whole text before it."""
        while self._in_flight:
            self._read_output()
        return self.scheduler.running.values()

    def _read_output(self) -> None:
        output, results = self._in_flight.popleft() if self._in_flight else None, []
        faults, self._faults, self._has_read = self._faults, [], True
        errors = {} if output is None else output.errors
        if output is not None:
            output.wait(self.cpu_group)
            running = (
                r for r in output.sequence_outputs() if self.scheduler.is_running(r.sequence)
            )
            results = [(r, r.sequence.request.wanted_of(r.tokens)) for r in running]
            overflowed = [chunk.sequence for chunk in output.overflowed_chunks()]
            overflowed += [r.sequence for r, wanted in results if r.finite_tokens < len(wanted)]
            faults += [_overflow(s.request) for s in filter(self.scheduler.is_running, overflowed)]
            for result, wanted in results:
                if (request := result.sequence.request).grammar is not None:
                    with output.noting_errors(request):
                        request.check_grammar(wanted)
        own = {key: error for key, error in errors.items() if key not in dict(faults)}
        faults += [(key, f"a request{{where}} failed with {error!r}") for key, error in own.items()]
        for rank, theirs in enumerate(self.cpu_group.exchange("reading a step", faults)):
            where = f" on rank {rank}" if self.cpu_group.size > 1 else ""
            for call_id, message in theirs:
                error = own.get(call_id) or RuntimeError(message.replace("{where}", where))
                self._fail(call_id, error)
        if output is None:
            return

        results = [each for each in results if self.scheduler.is_running(each[0].sequence)]
        # Other calls go on after Ctrl-C, so their requests and their updates must agree.
        with interrupts.deferred():
            self.scheduler.update(output.plan, {r.sequence: wanted for r, wanted in results})
            for result, wanted in results:
                request = result.sequence.request
                call = self._calls[request.call_id]
                if (drafts := result.drafts) is not None:
                    self._lengths.note(request.acceptance, drafts.hits, drafts.trials)
                tree = result.tree if call.record_trees else None
                reason, logprobs = request.finish_reason, result.logprobs[: len(wanted)]
                call.updates.append(Update(request, wanted, drafts, reason, tree, logprobs))

    def _fail(self, call_id: int, error: Exception) -> None:
        if call := self._calls.pop(call_id, None):
            call.errors.append(error)
            self.scheduler.cancel(call_id)

    def _restart(self) -> None:
        """Trusts nothing but the requests, and gives the caches' memory back."""
        self._in_flight.clear()
        self.runner.resize(CacheSize())
        self._checksum = ""
        self.scheduler = Scheduler(self._scheduling, BlockPool(0, self._capacity.kept_blocks))
        with interrupts.deferred():
            self._arrivals.extendleft(reversed(self._calls.items()))
            self._calls = {}


def _length_rule(proposer: Proposer, cache: ModelCache, config: SpeculativeConfig) -> LengthRule:
    if not config.adapts:
        return FixedLength(config.max_draft_len)
    head_share = BITS[config.draft_screen] / 16 if config.draft_screen else 1
    sliding = {window: size / BLOCK_SIZE for window, size in cache.page_bytes.items()}
    # A recurrent state is read, and then read and written by the commit.
    state_bytes = cache.block_bytes / BLOCK_SIZE, 3 * cache.slot_bytes, sliding
    # What a pass writes for a request that still rests must be written over, as a state cannot be.
    wakes_in_part = proposer.rests and not proposer.cache.slot_bytes
    costs = StepCost(proposer, head_share)
    return AdaptiveLength(config.max_draft_len, costs, *state_bytes, wakes_in_part)


def _overflow(request: Request) -> _Fault:
    return request.call_id, (
        f"the model's keys or values for prompts[{request.prompt_index}]{{where}} hold NaN or "
        f"infinity, so its text would be wrong. Check the weights; a model that overflows in fp16 "
        f"may run in bf16"
    )
