"""Gives sequences their blocks, and pages in sliding layers for those that are in view."""

import collections.abc

from mtp_ops.cache.block_pool import BlockPool
from mtp_ops.cache.window_pool import PageChanges, WindowPool
from mtp_ops.engine.allocator import FIRST_NEW_TOKENS, Allocator, total_cost
from mtp_ops.engine.plan import SchedulerConfig, Sequence

# Starting anew loses the prefixes and the graphs, so it must gain this share of the memory.
_MIN_GAIN = 1 / 8
# Running sequences would also be prefilled again, so for them it takes this share.
_LOPSIDED_SHARE = 1 / 4


class WindowAllocator(Allocator):
    """The pools share one limit, and grow together. They shrink only by starting anew.

    A page goes back as soon as the next plan will not read it. The plans before that one are
    already queued on the device, so they read it before a new owner writes it.
    """

    def __init__(self, config: SchedulerConfig, pool: BlockPool) -> None:
        super().__init__(config, pool)
        self.windows = {window: WindowPool(pool.most_kept) for window in config.windows}
        # These are the places among its blocks for which a sequence holds pages, in each window.
        self._held: dict[Sequence, list[range]] = {}
        self.set_limit(pool.limit, [1, *[0] * len(self.windows)])

    def set_limit(self, blocks: int, costs: collections.abc.Sequence[int]) -> None:
        self.limit, self._costs = blocks, costs
        self._budget = max(blocks * sum(costs), self._cost(self.sizes()))
        self.pool.limit = self.pool.size  # It must not grow by itself.

    def sizes(self) -> list[int]:
        return [self.pool.size, *(pages.size for pages in self.windows.values())]

    def take_page_changes(self) -> PageChanges:
        return {window: pages.take_changes() for window, pages in self.windows.items()}

    def reserve(self, blocks: int, sequences: list[Sequence]) -> None:
        config, needs = self.config, [self.pool.needed(blocks)]
        lengths = [sequence.blocks_needed(FIRST_NEW_TOKENS) for sequence in sequences]
        for window, pages in self.windows.items():
            stepping = config.pages_for(window, FIRST_NEW_TOKENS)
            own = sum(min(length, stepping) for length in lengths)
            needs.append(pages.needed(min(own + config.chunk_blocks(len(sequences)), blocks)))
        if not self._held:
            share = min(self._budget / max(self._cost(needs), 1), 1)
            if self._cost_with([int(n * share) for n in needs]) > self._budget * (1 + _MIN_GAIN):
                self.start_anew()
        self._grow(needs, len(sequences), is_certain=False)

    def make_way_for(self, sequence: Sequence) -> None:
        """Earlier requests of other lengths may have left the memory in the wrong pool."""
        needs = self.config.most_held(sequence.blocks_needed())
        if self._cost(needs) <= self._budget < self._cost_with(needs):
            self.start_anew()

    def start_anew(self) -> None:
        super().start_anew()
        self.pool.limit, self.is_lopsided = 0, False
        for pages in self.windows.values():
            pages.clear()

    def has_room(self, sequence: Sequence, shared: list[int], spare: int) -> bool:
        return self._fits(self._needs(sequence, shared, spare))

    def admit(self, sequence: Sequence, end: int) -> None:
        config, shared = self.config, list(sequence.blocks)
        # Alone it must be sure of all its chunks, or it could preempt itself for ever.
        self._grow(self._needs(sequence, shared, 0, end if self._held else None), 1)
        known = len(self.pool.index.match(sequence.usable_keys))
        self._allocate(sequence, sequence.blocks_needed() - len(shared))
        self._held[sequence] = []
        for window, pages in self.windows.items():
            places = range(self._first_read(window, len(shared)), self._end_of(sequence, end))
            pages.hold(sequence.blocks[places.start : places.stop])
            self._held[sequence].append(places)
            pages.unmark(shared[: places.start])  # or a chat would keep a window for each turn
            # Later prompts will part from it where it parts from known ones, or near its end.
            pages.mark_fork(sequence.blocks[self._first_read(window, known) : known])
            first = config.first_kept(window, sequence.prefill_length)
            pages.mark(sequence.blocks[first : len(sequence.keys)])

    def extend(self, sequence: Sequence) -> bool:
        if sequence.prefilled < sequence.prefill_length:
            position, missing = sequence.prefilled, 0
            end = self._end_of(sequence, position + self.config.chunk_tokens)
        elif sequence.can_step:
            # The device is at least this far, and no later step goes back.
            position = len(sequence.request.tokens) - 1
            missing = max(sequence.blocks_needed() - len(sequence.blocks), 0)
            end = len(sequence.blocks) + missing
        else:
            return True
        held = self._held[sequence]
        for number, (window, pages) in enumerate(self.windows.items()):
            places = held[number]
            if (first := self.config.first_kept(window, position)) > places.start:
                pages.release(sequence.blocks[places.start : first])
                held[number] = range(first, places.stop)
        if (count := end - held[0].stop) <= 0:
            return True
        needs = [self.pool.needed(missing), *(p.needed(count) for p in self.windows.values())]
        if not self._fits(needs):
            return False
        self._grow(needs, 0)
        self._allocate(sequence, missing)
        for number, pages in enumerate(self.windows.values()):
            pages.hold(sequence.blocks[end - count : end])
            held[number] = range(held[number].start, end)
        return True

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        unlisted = [block for block in sequence.blocks if block not in self.pool.index]
        for pages, places in zip(self.windows.values(), self._held.pop(sequence), strict=True):
            last = sequence.blocks[places.start : places.stop]
            pages.mark(last)
            pages.release(reversed(last))
            pages.forget(unlisted)

    def reusable(self, blocks: list[int]) -> int:
        """The blocks within each window of that place must still have their pages."""
        count = len(blocks)
        for place in reversed(range(count)):
            seeing = [p for w, p in self.windows.items() if place >= self._first_read(w, count)]
            if not seeing:
                break
            if not all(blocks[place] in pages for pages in seeing):
                count = place
        return count

    def publish(self, key: bytes, block: int) -> None:
        """A block that has lost pages gives way, or its prefix could never be reused again."""
        for old in self.pool.index.match([key]):
            if all(block in pages for pages in self.windows.values() if old in pages):
                self.pool.forget(old)
                self._forget([old])
        super().publish(key, block)

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        for pages in self.windows.values():
            pages.forget_prefixes()

    def _first_read(self, window: int, blocks: int) -> int:
        """Returns the first place that a sequence reads when it goes on after so many blocks."""
        return self.config.first_read(window, blocks * self.config.block_size)

    def _end_of(self, sequence: Sequence, tokens: int) -> int:
        """Returns the blocks that a prefill up to so many tokens writes, with its first drafts."""
        return min(self.config.blocks_for(tokens), sequence.blocks_needed())

    def _needs(
        self, sequence: Sequence, shared: list[int], spare: int, end: int | None = None
    ) -> list[int]:
        """Returns the sizes for its whole prefill, or only for a first chunk up to ``end``."""
        blocks, *most_pages = self.config.most_held(sequence.blocks_needed())
        needs = [self.pool.needed(blocks - len(shared) + spare, shared)]
        new = (blocks if end is None else self._end_of(sequence, end)) - len(shared)
        for (window, pages), most in zip(self.windows.items(), most_pages, strict=True):
            seen = shared[self._first_read(window, len(shared)) :]
            needs.append(min(pages.needed(new, seen), pages.needed(most)) + spare)
        return needs

    def _allocate(self, sequence: Sequence, count: int) -> None:
        blocks = self.pool.allocate(count)
        self._forget(blocks)  # An evicted one may still have pages.
        sequence.blocks += blocks

    def _forget(self, blocks: list[int]) -> None:
        for pages in self.windows.values():
            pages.forget(blocks)

    def _cost(self, sizes: list[int]) -> int:
        return total_cost(sizes, self._costs)

    def _cost_with(self, needs: list[int]) -> int:
        return self._cost(list(map(max, self.sizes(), needs)))

    def _fits(self, needs: list[int]) -> bool:
        if self._cost_with(needs) <= self._budget:
            return True
        # After a new start, the texts would be prefilled again, which takes a chunk's pages.
        anew = [min(need + self.config.chunk_blocks(1), needs[0]) for need in needs]
        self.is_lopsided |= self._cost(anew) <= self._budget * (1 - _LOPSIDED_SHARE)
        return False

    def _grow(self, needs: list[int], arrivals: int, is_certain: bool = True) -> None:
        """Grows to ``needs`` if those are certain, and further as far as the limit allows."""
        least = list(map(max, self.sizes(), needs)) if is_certain else self.sizes()
        extras = [
            max(n - own, 0) for n, own in zip(self._wanted(needs, arrivals), least, strict=True)
        ]
        if not any(extras) and least == self.sizes():
            return
        left, cost = self._budget - self._cost(least), self._cost(extras)
        added = [extra * left // cost if cost > left else extra for extra in extras]
        # Rounding leaves a little, which may be many blocks where the full layers are small.
        left -= self._cost(added)
        more = left // self._costs[0] if self._costs[0] else extras[0]
        added[0] = min(added[0] + more, extras[0])
        self.pool.limit = least[0] + added[0]
        self.pool.grow(self.pool.limit)
        for pages, own, extra in zip(self.windows.values(), least[1:], added[1:], strict=True):
            pages.grow(min(own + extra, self.pool.size))

    def _wanted(self, needs: list[int], arrivals: int) -> list[int]:
        """Short requests fill all pools alike, so those then grow at the same moments."""
        blocks = needs[0] + self.pool.kept
        sizes = [self.pool.size_for(blocks)]
        for (window, pages), need in zip(self.windows.items(), needs[1:], strict=True):
            size, wanted = pages.size, need + pages.kept
            if wanted > size:
                in_view = (len(self._held) + arrivals) * self.config.pages_for(window, 0)
                alike = min(wanted * sizes[0] // max(blocks, 1), in_view + 4 * pages.kept)
                size = max(wanted, size + size // 4, alike)
            sizes.append(min(size, sizes[0]))
        return sizes
