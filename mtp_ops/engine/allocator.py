"""Gives sequences their blocks, for a model whose layers all keep the whole text."""

import collections.abc

from mtp_ops.cache.block_pool import BlockPool
from mtp_ops.cache.window_pool import PageChanges
from mtp_ops.engine.plan import SchedulerConfig, Sequence

# The cache starts with room for so many new tokens of each request, and grows when they are used.
FIRST_NEW_TOKENS = 256


class Allocator:
    """``WindowAllocator`` overrides most of this, and explains what only windows need."""

    def __init__(self, config: SchedulerConfig, pool: BlockPool) -> None:
        self.config, self.pool, self.limit = config, pool, pool.limit
        # A sequence has found no room, though much memory lies idle in another pool.
        self.is_lopsided = False

    def set_limit(self, blocks: int, costs: collections.abc.Sequence[int]) -> None:
        """Lets the cache take the memory of so many blocks in all layers.

        ``costs`` has what a block takes in the full layers, and then in those of each window.
        """
        self.limit = self.pool.limit = max(blocks, self.pool.size)

    def sizes(self) -> list[int]:
        """Returns the number of blocks, and then of each window's pages."""
        return [self.pool.size]

    def take_page_changes(self) -> PageChanges:
        return {}

    def reserve(self, blocks: int, sequences: list[Sequence]) -> None:
        """Grows once for waiting sequences, which will hold so many more blocks."""
        self.pool.reserve(blocks)

    def make_way_for(self, sequence: Sequence) -> None:
        """Tells that the sequence is next, and that no other is running."""

    def start_anew(self) -> None:
        """Gives up all memory, and with it the prefixes. No sequence may be running."""
        self.pool.clear()

    def has_room(self, sequence: Sequence, shared: list[int], spare: int) -> bool:
        """Whether it can be admitted, and leave ``spare`` blocks for the others."""
        return self.pool.has_room(sequence.blocks_needed() - len(shared) + spare, shared)

    def admit(self, sequence: Sequence, end: int) -> None:
        """Takes a sequence with its shared blocks, whose first chunk goes up to ``end``."""
        sequence.blocks += self.pool.allocate(sequence.blocks_needed() - len(sequence.blocks))

    def extend(self, sequence: Sequence) -> bool:
        """Gives it what its next chunk or step needs. Returns False if there is no room."""
        if sequence.can_step and (missing := sequence.blocks_needed() - len(sequence.blocks)) > 0:
            if not self.pool.has_room(missing):
                return False
            sequence.blocks += self.pool.allocate(missing)
        return True

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)

    def reusable(self, blocks: list[int]) -> int:
        """Returns after how many of a prefix's blocks a sequence can go on."""
        return len(blocks)

    def publish(self, key: bytes, block: int) -> None:
        self.pool.index.add(key, block)

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()


def total_cost(sizes: list[int], costs: collections.abc.Sequence[int]) -> int:
    return sum(size * cost for size, cost in zip(sizes, costs, strict=True))
