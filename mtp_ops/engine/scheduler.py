"""Decides which requests run in each step, and gives them slots and blocks. It has no tensors.

Plans run ahead: the next one is made before the tokens of the last are known. So a request gets
blocks as if all of its drafts were accepted, and may take a step after it has stopped.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping

from mtp_ops.cache.block_pool import BlockPool
from mtp_ops.engine.allocator import FIRST_NEW_TOKENS, Allocator
from mtp_ops.engine.plan import Chunk, Plan, SchedulerConfig, Sequence
from mtp_ops.engine.prefix_reuse import PrefixReuse
from mtp_ops.engine.request import Request
from mtp_ops.engine.window_allocator import WindowAllocator

# A prefill reads all weights, so a call that is under way waits for this share of the slots.
_REFILL_SHARE = 1 / 16
# Past `max_padded_entries`, a step may gather so many times the entries that are held.
_PADDING_FACTOR = 4
# To divide the memory anew, all requests are prefilled again. So many steps pay for that.
_STEPS_BETWEEN_DIVISIONS = 512


class Scheduler:
    """Each plan that has work must be passed to :meth:`update`, in order, once it has run."""

    def __init__(self, config: SchedulerConfig, pool: BlockPool) -> None:
        self.config, self.pool = config, pool
        self.waiting: dict[int, collections.deque[Sequence]] = {}  # by call
        self.running: dict[int, Sequence] = {}  # by slot, the oldest first
        self._free_slots = list(reversed(range(config.max_batch_size)))
        self._unread_plans = self._steps_until_division = 0
        self.allocator = (WindowAllocator if config.windows else Allocator)(config, pool)
        self.prefixes = PrefixReuse(config, self.allocator)

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if not request.finished:
                self._queue_of(request).append(Sequence(request, self.config))
        self._reserve_for(self._next_in_line())

    def cancel(self, call_id: int) -> None:
        self.waiting.pop(call_id, None)
        for sequence in list(self.running.values()):
            if sequence.request.call_id == call_id:
                self._remove(sequence)

    def forget_prefixes(self) -> None:
        self.prefixes.forget(self.running.values())

    def is_running(self, sequence: Sequence) -> bool:
        return self.running.get(sequence.slot) is sequence

    def can_prefill(self) -> bool:
        """Whether the next plan would go on with a prompt, or admit or refuse one."""
        return bool(self._prefilling()) or any(
            not self.running or self._fits(first, self.prefixes.match(first))
            for first in self._next_in_line()[:1]
        )

    def plan(self, weights_checked: bool = True) -> Plan:
        """Unless the weights are known to be the cache's, nothing is reused or left for reuse."""
        plan = Plan()
        if not self._make_room():
            return plan
        ready = [sequence for sequence in self.running.values() if sequence.can_step]
        prefilling_calls = self._plan_prefill(plan) if weights_checked else set()
        # A call's first requests wait for the rest of its prompts, and then all step together.
        stepping_calls = {s.request.call_id for s in ready if s.planned_steps > 1}
        starting_calls = prefilling_calls - stepping_calls
        plan.decodes = [s for s in ready if s.request.call_id not in starting_calls]
        for sequence in plan.decodes:
            sequence.planned_steps += 1
            sequence.may_publish_reply &= weights_checked
        if plan.has_work:
            self._unread_plans += 1
            self._steps_until_division -= bool(plan.decodes)
            plan.page_changes = self.allocator.take_page_changes()
        return plan

    def update(self, plan: Plan, new_tokens: Mapping[Sequence, list[int]]) -> None:
        """Takes the wanted tokens of the plan's sequences that are still running."""
        self._unread_plans -= plan.has_work
        for chunk in plan.chunks:
            self.prefixes.publish_chunk(chunk, self.is_running(chunk.sequence))
        for sequence, tokens in new_tokens.items():
            sequence.request.append(tokens)
            if sequence.request.finished:
                self._retire(sequence)

    def _make_room(self) -> bool:
        """Preempts the youngest requests if need be. Returns False if that has to wait."""
        if self.allocator.is_lopsided and self._steps_until_division <= 0:
            if self._unread_plans:
                return False
            while self.running:
                self._preempt_youngest()
            self.allocator.start_anew()
            self._steps_until_division = _STEPS_BETWEEN_DIVISIONS
        self.allocator.is_lopsided = False
        for sequence in list(self.running.values()):
            while self.is_running(sequence) and not self.allocator.extend(sequence):
                if self._unread_plans:
                    return False  # Their tokens may free blocks, and a preemption would lose them.
                self._preempt_youngest()
        return True

    def _preempt_youngest(self) -> None:
        youngest = next(reversed(self.running.values()))
        self._retire(youngest)
        self._queue_of(youngest.request).appendleft(Sequence(youngest.request, self.config))

    def _plan_prefill(self, plan: Plan) -> set[int]:
        """Goes on with running prompts, and then admits others. Returns the calls concerned."""
        room, calls = self.config.max_prefill_tokens, set()
        for sequence in [*self._prefilling(), *self._next_in_line()]:
            if not room:
                break
            length = min(room, self.config.chunk_tokens)
            if not self.is_running(sequence):
                if not self.running:
                    self.allocator.make_way_for(sequence)
                shared = self.prefixes.match(sequence)
                if self.prefixes.should_wait(sequence, len(shared), self.running.values()):
                    calls.add(sequence.request.call_id)
                    continue
                if not self._fits(sequence, shared):
                    if not self.running:
                        plan.too_long.append(sequence.request)
                    break
                start = len(shared) * self.config.block_size
                if sequence.request.uncut(start + length) == start:
                    break  # Its next image needs more room than is left.
                self._admit(sequence, shared, length)
            end = min(sequence.request.uncut(sequence.prefilled + length), sequence.prefill_length)
            if end == sequence.prefilled:
                break
            chunk = self.prefixes.cut_for_snapshot(Chunk(sequence, sequence.prefilled, end))
            plan.chunks.append(chunk)
            sequence.prefilled, room = chunk.end, room - (chunk.end - chunk.start)
            sequence.planned_steps += chunk.is_last and not sequence.resumes
            calls.add(sequence.request.call_id)
        return calls

    def _prefilling(self) -> list[Sequence]:
        return [s for s in self.running.values() if s.prefilled < s.prefill_length]

    def _next_in_line(self) -> list[Sequence]:
        """Returns one for each free slot. Calls take turns, so a large one starves no other."""
        if not self.waiting or not self._free_slots:
            return []
        counts = collections.Counter(s.request.call_id for s in self.running.values())
        is_nearly_full = len(self._free_slots) < self.config.max_batch_size * _REFILL_SHARE
        if is_nearly_full and self.waiting.keys() <= counts.keys():
            return []
        queues = (self.waiting[call] for call in sorted(self.waiting, key=counts.__getitem__))
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues)))
        return list(itertools.islice(in_turn, len(self._free_slots)))

    def _fits(self, sequence: Sequence, shared: list[int]) -> bool:
        config, blocks = self.config, sequence.blocks_needed()
        missing = blocks - len(shared)
        if config.max_padded_entries and self.running:
            longest = max(blocks, *(len(other.blocks) for other in self.running.values()))
            allowed = _PADDING_FACTOR * (self.pool.held + missing) * config.block_size
            padded = (len(self.running) + 1) * longest * config.block_size
            if padded > max(allowed, config.max_padded_entries):
                return False
        # With no block to spare for each running request, a preemption would follow at once.
        return self.allocator.has_room(sequence, shared, len(self.running))

    def _admit(self, sequence: Sequence, shared: list[int], chunk_length: int) -> None:
        request = sequence.request
        queue = self.waiting[request.call_id]
        queue.remove(sequence)
        if not queue:
            del self.waiting[request.call_id]
        self.prefixes.share(sequence, shared)
        self.allocator.admit(sequence, sequence.prefilled + chunk_length)
        sequence.slot = self._free_slots.pop()
        self.running[sequence.slot] = sequence
        if not sequence.resumes:
            request.cached_prompt_tokens = sequence.shared_tokens

    def _reserve_for(self, sequences: list[Sequence]) -> None:
        """Grows the pool once for a whole batch, in which equal blocks count once."""
        new_keys: set[bytes] = set()
        own_blocks = 0
        for sequence in sequences:
            keys = sequence.usable_keys
            new_keys.update(keys[len(self.prefixes.match(sequence)) :])
            own_blocks += sequence.blocks_needed(FIRST_NEW_TOKENS) - len(keys)
        self.allocator.reserve(len(new_keys) + own_blocks, sequences)

    def _retire(self, sequence: Sequence) -> None:
        """Leaves the sequence's whole text in the prefix index, for when it goes on."""
        self.prefixes.publish_reply(sequence)
        self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self.running[sequence.slot]
        self._free_slots.append(sequence.slot)
        self.allocator.release(sequence)

    def _queue_of(self, request: Request) -> collections.deque[Sequence]:
        return self.waiting.setdefault(request.call_id, collections.deque())
