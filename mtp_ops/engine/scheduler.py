"""Decides which requests run in each step, and gives them slots and blocks. It has no tensors.

Plans run ahead: the next one is made before the tokens of the last are known. So a request gets
blocks as if all of its drafts were accepted, and may take a step after it has stopped.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mtp_ops.cache.block_pool import BlockPool
from mtp_ops.cache.prefix_index import block_keys
from mtp_ops.engine.request import Request
from mtp_ops.runtime.sizes import ceil_div

# The pool starts with room for so many new tokens of each request, and grows when they are used.
_FIRST_NEW_TOKENS = 256
# A prefill reads all weights, so a call that is under way waits for this share of the slots.
_REFILL_SHARE = 1 / 16
# Past `max_padded_entries`, a step may gather so many times the entries that are held.
_PADDING_FACTOR = 4


@dataclasses.dataclass(frozen=True)
class SchedulerConfig:
    max_batch_size: int
    max_prefill_tokens: int  # in one plan
    block_size: int
    tokens_per_step: int  # A step adds at most so many tokens to a request.
    entries_per_step: int  # A step writes at most so many entries, from the newest token's on.
    lookahead_tokens: int  # A cache entry depends on so many later tokens.
    prefix_caching: bool
    max_padded_entries: int | None = None  # Set if a step pads each context to the longest.

    def blocks_for(self, length: int) -> int:
        """Returns the blocks that a step needs after so many cached tokens."""
        return ceil_div(length + self.entries_per_step, self.block_size)

    def keys_of(self, tokens: list[int]) -> list[bytes]:
        if not self.prefix_caching:
            return []
        return block_keys(tokens, self.block_size, self.lookahead_tokens)


class Sequence:
    """A request, from when it starts to wait until it ends or is preempted."""

    def __init__(self, request: Request, config: SchedulerConfig) -> None:
        self.request, self._config = request, config
        # A request that resumes has its newest token already, and a step will read that one.
        self.resumes = request.steps > 0
        self.prefill_length = len(request.tokens) - self.resumes
        self.prefilled = 0  # This counts the tokens in plans, whether or not they have run.
        self.planned_steps = request.steps  # As there, the prefill counts as the first.
        self.slot = -1
        self.blocks: list[int] = []
        self.shared_tokens = 0  # They lie in blocks that it found in the cache.
        self.published = 0  # So many of its blocks have been offered to the prefix index.
        self.may_publish = self.may_publish_reply = True

    @functools.cached_property
    def keys(self) -> list[bytes]:
        return self._config.keys_of(self.request.tokens[: self.prefill_length])

    @property
    def can_step(self) -> bool:
        """False also if the steps that are on their way are sure to end it."""
        request = self.request
        unread = self.planned_steps - request.steps
        is_prefilled = self.prefilled == self.prefill_length
        return is_prefilled and len(request.tokens) + unread < request.max_length

    def blocks_needed(self, later_tokens: int = 0) -> int:
        """For its next step, or for the step after ``later_tokens`` more."""
        request, config = self.request, self._config
        unread = (self.planned_steps - request.steps) * config.tokens_per_step
        length = max(len(request.tokens) - 1 + unread, self.prefill_length) + later_tokens
        # Its last step reads the last token but one, after all tokens before that.
        return config.blocks_for(min(length, request.max_length - 2))


class Chunk(NamedTuple):
    """The tokens of a sequence from ``start`` to ``end``."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        return self.end == self.sequence.prefill_length


@dataclasses.dataclass
class Plan:
    """A prefill of the chunks, whose last ones give their first tokens, and a step of the rest."""

    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    decodes: list[Sequence] = dataclasses.field(default_factory=list)
    too_long: list[Request] = dataclasses.field(default_factory=list)  # even with the whole pool

    @property
    def has_work(self) -> bool:
        return bool(self.chunks or self.decodes)


class Scheduler:
    """Each plan that has work must be passed to :meth:`update`, in order, once it has run."""

    def __init__(self, config: SchedulerConfig, pool: BlockPool) -> None:
        self.config, self.pool = config, pool
        self.waiting: dict[int, collections.deque[Sequence]] = {}  # by call
        self.running: dict[int, Sequence] = {}  # by slot, the oldest first
        self._free_slots = list(reversed(range(config.max_batch_size)))
        self._unread_plans = 0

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
        """Nothing that has been computed so far will be shared."""
        self.pool.forget_prefixes()
        for sequence in self.running.values():
            sequence.may_publish = False

    def is_running(self, sequence: Sequence) -> bool:
        return self.running.get(sequence.slot) is sequence

    def can_prefill(self) -> bool:
        """Whether the next plan would go on with a prompt, or admit or refuse one."""
        return bool(self._prefilling()) or any(
            not self.running or self._fits(first, self._match(first))
            for first in self._next_in_line()[:1]
        )

    def plan(self, weights_checked: bool = True) -> Plan:
        """Unless the weights are known to be the cache's, nothing is reused or left for reuse."""
        plan = Plan()
        if not self._make_room_for_steps(plan):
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
        self._unread_plans += plan.has_work
        return plan

    def update(self, plan: Plan, new_tokens: Mapping[Sequence, list[int]]) -> None:
        """Takes the wanted tokens of the plan's sequences that are still running."""
        self._unread_plans -= plan.has_work
        for sequence, _, end in plan.chunks:
            if self.is_running(sequence):
                settled = max(end - self.config.lookahead_tokens, 0) // self.config.block_size
                self._publish(sequence, sequence.keys[:settled])
        for sequence, tokens in new_tokens.items():
            sequence.request.append(tokens)
            if sequence.request.finished:
                self._retire(sequence)

    def _make_room_for_steps(self, plan: Plan) -> bool:
        """Preempts the youngest requests if need be. Returns False if that has to wait."""
        for sequence in list(self.running.values()):
            while self.is_running(sequence) and sequence.can_step:
                missing = sequence.blocks_needed() - len(sequence.blocks)
                if missing <= 0:
                    break
                if self.pool.has_room(missing):
                    sequence.blocks += self.pool.allocate(missing)
                elif self._unread_plans:
                    return False  # Their tokens may free blocks, and a preemption would lose them.
                else:
                    youngest = next(reversed(self.running.values()))
                    self._retire(youngest)
                    request = youngest.request
                    self._queue_of(request).appendleft(Sequence(request, self.config))
        return True

    def _plan_prefill(self, plan: Plan) -> set[int]:
        """Goes on with running prompts, and then admits others. Returns the calls concerned."""
        room, calls = self.config.max_prefill_tokens, set()
        for sequence in [*self._prefilling(), *self._next_in_line()]:
            if not room:
                break
            if not self.is_running(sequence):
                shared = self._match(sequence)
                if self._awaits_another(sequence, len(shared)):
                    calls.add(sequence.request.call_id)
                    continue
                if not self._fits(sequence, shared):
                    if not self.running:
                        plan.too_long.append(sequence.request)
                    break
                self._admit(sequence, shared)
            end = min(sequence.prefilled + room, sequence.prefill_length)
            plan.chunks.append(chunk := Chunk(sequence, sequence.prefilled, end))
            sequence.prefilled, room = end, room - (end - chunk.start)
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

    def _usable_keys(self, sequence: Sequence) -> list[bytes]:
        """The last token must always be computed, because its hidden state is not cached."""
        return sequence.keys[: (sequence.prefill_length - 1) // self.config.block_size]

    def _match(self, sequence: Sequence) -> list[int]:
        return self.pool.index.match(self._usable_keys(sequence))

    def _awaits_another(self, sequence: Sequence, matched: int) -> bool:
        """Whether a running prompt is about to publish the next block that this one needs."""
        wanted = self._usable_keys(sequence)[matched : matched + 1]
        return bool(wanted) and any(
            other.may_publish and other.published <= matched
            and other.keys[matched : matched + 1] == wanted
            for other in self.running.values()
        )  # fmt: skip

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
        return self.pool.has_room(missing + len(self.running), shared)

    def _admit(self, sequence: Sequence, shared: list[int]) -> None:
        request, missing = sequence.request, sequence.blocks_needed() - len(shared)
        queue = self.waiting[request.call_id]
        queue.remove(sequence)
        if not queue:
            del self.waiting[request.call_id]
        self.pool.share(shared)
        sequence.blocks, sequence.published = shared + self.pool.allocate(missing), len(shared)
        sequence.prefilled = sequence.shared_tokens = len(shared) * self.config.block_size
        sequence.slot = self._free_slots.pop()
        self.running[sequence.slot] = sequence
        if not sequence.resumes:
            request.cached_prompt_tokens = sequence.shared_tokens

    def _reserve_for(self, sequences: list[Sequence]) -> None:
        """Grows the pool once for a whole batch, in which equal blocks count once."""
        new_keys: set[bytes] = set()
        own_blocks = 0
        for sequence in sequences:
            keys = self._usable_keys(sequence)
            new_keys.update(keys[len(self._match(sequence)) :])
            own_blocks += sequence.blocks_needed(_FIRST_NEW_TOKENS) - len(keys)
        self.pool.reserve(len(new_keys) + own_blocks)

    def _publish(self, sequence: Sequence, keys: list[bytes]) -> None:
        if sequence.may_publish:
            for place in range(sequence.published, len(keys)):
                self.pool.index.add(keys[place], sequence.blocks[place])
            sequence.published = max(sequence.published, len(keys))

    def _retire(self, sequence: Sequence) -> None:
        """Leaves the sequence's whole text in the prefix index, for when it goes on."""
        if sequence.may_publish_reply and sequence.prefilled == sequence.prefill_length:
            self._publish(sequence, self.config.keys_of(sequence.request.tokens[:-1]))
        self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self.running[sequence.slot]
        self._free_slots.append(sequence.slot)
        self.pool.release(sequence.blocks)

    def _queue_of(self, request: Request) -> collections.deque[Sequence]:
        return self.waiting.setdefault(request.call_id, collections.deque())
