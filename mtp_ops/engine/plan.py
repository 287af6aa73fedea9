"""The scheduler's records: its limits, its state for each request, and a plan of work."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mtp_ops.cache.prefix_index import block_keys
from mtp_ops.cache.window_pool import PageChanges
from mtp_ops.engine.request import Request
from mtp_ops.runtime.sizes import ceil_div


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
    max_snapshots: int | None = None  # Set if a prefix also needs a snapshot of recurrent state.
    snapshot_margin: int = 0  # A next turn may lack so many of a prompt's last tokens.
    windows: tuple[int, ...] = ()  # of the sliding layers, in the target and the drafter
    max_chunk_tokens: int | None = None  # Set if one prompt may not take a whole plan's.

    @property
    def chunk_tokens(self) -> int:
        return min(self.max_prefill_tokens, self.max_chunk_tokens or self.max_prefill_tokens)

    def chunk_blocks(self, prompts: int) -> int:
        """Returns the most blocks that the chunks of so many prompts fill in one plan."""
        return ceil_div(min(prompts * self.chunk_tokens, self.max_prefill_tokens), self.block_size)

    def blocks_for(self, length: int) -> int:
        """Returns the blocks that a step needs after so many cached tokens."""
        return ceil_div(length + self.entries_per_step, self.block_size)

    def first_read(self, window: int, position: int) -> int:
        """Returns the first block that a sliding layer reads in a pass from that position on.

        An assistant drafter sees one key more of the target's cache than the target does.
        """
        return max(position - self.lookahead_tokens - window, 0) // self.block_size

    def first_kept(self, window: int, position: int) -> int:
        return self.first_read(window, position - self._reuse_margin)

    def pages_for(self, window: int, tokens: int) -> int:
        """Returns the most pages that a sequence holds for so many new tokens and a step."""
        behind = window + self.lookahead_tokens + self._reuse_margin
        return self.blocks_for(behind + tokens) + 1

    def most_held(self, blocks: int) -> list[int]:
        """Returns a sequence's blocks, and then the most pages that it needs in each window."""
        pages = (self.pages_for(window, self.chunk_tokens) for window in self.windows)
        return [blocks, *(min(blocks, count) for count in pages)]

    @property
    def _reuse_margin(self) -> int:
        """A request that reuses a text goes on from up to so many tokens before its end."""
        return self.block_size + self.lookahead_tokens + self.snapshot_margin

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
        self.first_snapshot = 0  # Its recurrent state starts from this one, or from none.
        self.snapshot_ends: list[int] = []  # After so many tokens, a snapshot is still to come.
        self.drafts = 0  # Its next step will have so many in hand.
        self.wanted_drafts = 0  # So many seemed best at its last step.
        self.trial_gap = 0.0  # Without drafts, one is tried after so many steps.
        self.undrafted_steps = 0  # So many of its last steps in a row made none.
        self.unread_tokens = 0  # A drafter that rests will lack so many of its last tokens.
        self.may_publish = self.may_publish_reply = True

    @functools.cached_property
    def keys(self) -> list[bytes]:
        return self._config.keys_of(self.request.key_ids(self.prefill_length))

    @functools.cached_property
    def usable_keys(self) -> list[bytes]:
        """The last token must always be computed, because its hidden state is not cached."""
        return self.keys[: (self.prefill_length - 1) // self._config.block_size]

    @property
    def steps_before_gap(self) -> int:
        return self.planned_steps - self.undrafted_steps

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
    snapshot: int = 0  # If not 0, the state after the chunk is saved to it.

    @property
    def is_first(self) -> bool:
        return self.start == self.sequence.shared_tokens

    @property
    def is_last(self) -> bool:
        return self.end == self.sequence.prefill_length


def unread_chunks(sequences: Iterable[Sequence], limit: int) -> Iterator[list[Chunk]]:
    """Yields what a drafter that has rested lacks, up to ``limit`` tokens at a time."""
    chunks, room = [], limit
    for sequence in sequences:
        end = len(sequence.request.tokens)
        start = end - sequence.unread_tokens
        while start < end:
            chunks.append(Chunk(sequence, start, min(start + room, end)))
            start, room = chunks[-1].end, room - (chunks[-1].end - start)
            if not room:
                yield chunks
                chunks, room = [], limit
    if chunks:
        yield chunks


class DraftLengths(NamedTuple):
    """All sequences of a plan have the same. For a tree, these are its depth."""

    checked: int  # of the drafts that the step before has left
    drafted: int  # for the step after


@dataclasses.dataclass
class Plan:
    """A prefill of the chunks, whose last ones give their first tokens, and a step of the rest."""

    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    decodes: list[Sequence] = dataclasses.field(default_factory=list)
    too_long: list[Request] = dataclasses.field(default_factory=list)  # even with the whole pool
    lengths: DraftLengths = DraftLengths(0, 0)  # noqa: RUF009  (It is a tuple.)
    drafts_in_hand: dict[Sequence, int] = dataclasses.field(default_factory=dict)
    # The drafter has not read these, so the drafts that it makes for them count for nothing.
    resting: set[Sequence] = dataclasses.field(default_factory=set)
    page_changes: PageChanges = dataclasses.field(default_factory=dict)  # They come before all.

    @property
    def starts(self) -> list[Sequence]:
        return [chunk.sequence for chunk in self.chunks if chunk.is_last]

    def set_lengths(self, lengths: DraftLengths) -> None:
        self.lengths, self.drafts_in_hand = lengths, {s: s.drafts for s in self.decodes}
        for sequence in (*self.decodes, *self.starts):
            sequence.drafts = 0 if sequence in self.resting else lengths.drafted
            sequence.undrafted_steps = 0 if lengths.drafted else sequence.undrafted_steps + 1

    @property
    def has_work(self) -> bool:
        return bool(self.chunks or self.decodes)
