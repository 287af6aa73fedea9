"""Keeps track of the cache's blocks. It holds numbers only; the tensors follow its size."""

import collections
from collections.abc import Sequence

from mtp_ops.cache.prefix_index import PrefixIndex


class BlockPool:
    """Hands out blocks 1 to ``size``, and grows on demand up to ``limit`` of them.

    A block is held by requests, cached or free. A cached block is one that nobody holds and that
    the prefix index still lists. The pool grows to keep ``kept`` of those, and past that it evicts
    the one that was released first.
    """

    def __init__(self, limit: int, kept: int) -> None:
        self.size, self.limit, self.most_kept = 0, limit, kept
        self.index = PrefixIndex()
        self._holders: collections.Counter[int] = collections.Counter()
        self._cached: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._free: list[int] = []  # A stack, so that a CPU maps as few pages as it can.

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def kept(self) -> int:
        return min(len(self._cached), self.most_kept)

    def needed(self, count: int, shared: Sequence[int] = ()) -> int:
        """Returns the size that holds so many new blocks beside the ``shared`` ones."""
        return self.held + count + sum(block in self._cached for block in shared)

    def has_room(self, count: int, shared: Sequence[int] = ()) -> bool:
        return self.needed(count, shared) <= self.limit

    def reserve(self, count: int) -> None:
        """Grows until so many more blocks can be held, as far as the limit allows."""
        if (wanted := self.held + count + self.kept) > self.size:
            self.grow(max(min(self.size_for(wanted), self.limit), self.size))

    def size_for(self, wanted: int) -> int:
        """Growing moves the cache and ends its graphs, so it goes by large steps."""
        step = max(self.size // 4, min(3 * self.size, self.most_kept))
        return max(wanted, self.size + step) if wanted > self.size else self.size

    def grow(self, size: int) -> None:
        self._free[:0] = range(size, self.size, -1)
        self.size = size

    def clear(self) -> None:
        """Gives up all blocks. None may be held."""
        self.forget_prefixes()
        self.size, self._free = 0, []

    def allocate(self, count: int) -> list[int]:
        """There must be room for them."""
        self.reserve(count)
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._holders.update(blocks)
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Adds a holder to blocks that the index has matched."""
        self._holders.update(blocks)
        for block in blocks:
            self._cached.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # A block is useless without those before it, so the last is the first to be evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self.index:
                    self._cached[block] = None
                else:
                    self._free.append(block)

    def forget(self, block: int) -> None:
        """Takes a block out of the index."""
        self.index.remove(block)
        if block in self._cached:
            del self._cached[block]
            self._free.append(block)

    def forget_prefixes(self) -> None:
        self._free += self._cached
        self._cached.clear()
        self.index = PrefixIndex()

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        self.index.remove(block)
        return block
