"""Keeps track of the blocks of layers with one sliding window. It holds numbers only."""

import collections
from collections.abc import Iterable, Mapping, Sequence

PageChanges = Mapping[int, Mapping[int, int]]  # For each window, some blocks and their new pages.
_NULL_PAGE = 0


class WindowPool:
    """Lends pages 1 to ``size`` to blocks of the ``BlockPool``, while a window covers them.

    A page holds a block's entries in those layers. Once no request holds it, it stays with its
    block until another needs it, so that the prefix may still be reused. The pool wants room for
    ``kept`` such pages of marked blocks. The others are spare, and go first.
    """

    def __init__(self, kept: int) -> None:
        self._most_kept = kept
        self._holders: collections.Counter[int] = collections.Counter()  # by block, as all below
        self.clear()

    def __contains__(self, block: int) -> bool:
        return block in self._pages

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def kept(self) -> int:
        return min(len(self._kept), self._most_kept)

    def clear(self) -> None:
        """Gives up all pages. None may be held."""
        self.size = 0
        self._pages: dict[int, int] = {}
        self._changes: dict[int, int] = {}
        self._marked: set[int] = set()
        self._lasting: set[int] = set()  # of the marked ones
        self._kept: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._spare: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._free: list[int] = []

    def needed(self, count: int, shared: Sequence[int] = ()) -> int:
        """Returns the size that holds so many new blocks beside the ``shared`` ones."""
        return self.held + count + sum(block not in self._holders for block in shared)

    def grow(self, size: int) -> None:
        self._free[:0] = range(size, self.size, -1)
        self.size = size

    def hold(self, blocks: Sequence[int]) -> None:
        """There must be room. Those that have a page must come first, or they could lose it."""
        for block in blocks:
            if block in self._pages:
                self._kept.pop(block, None)
                self._spare.pop(block, None)
            else:
                if not self._free:
                    self._take_page(next(iter(self._spare or self._kept)))
                self._pages[block] = self._changes[block] = self._free.pop()
        self._holders.update(blocks)

    def release(self, blocks: Iterable[int]) -> None:
        """The first to be released is the first to lose its page."""
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                (self._kept if block in self._marked else self._spare)[block] = None

    def mark(self, blocks: Iterable[int]) -> None:
        """Takes blocks that a later request is likely to need, before they are released."""
        self._marked.update(blocks)

    def mark_fork(self, blocks: Sequence[int]) -> None:
        """Takes the window before the place where a request parts from a known text.

        If that was not marked, it is no text's end, and so is likely a prefix of many.
        """
        if not self._marked.issuperset(blocks):
            self._lasting.update(blocks)
            self.mark(blocks)

    def unmark(self, blocks: Iterable[int]) -> None:
        """Takes blocks that a text has left behind. Only those of a fork stay marked."""
        for block in blocks:
            if block in self._marked and block not in self._lasting:
                self._marked.remove(block)
                if block in self._kept:
                    self._spare[block] = self._kept.pop(block)

    def forget(self, blocks: Iterable[int]) -> None:
        """Takes blocks whose entries nobody will ask for again, unless it holds them now."""
        for block in blocks:
            self._marked.discard(block)
            self._lasting.discard(block)
            if block in self._pages and block not in self._holders:
                self._take_page(block)

    def forget_prefixes(self) -> None:
        self.forget([*self._marked, *self._pages])

    def take_changes(self) -> dict[int, int]:
        """Returns the page of each block that has got or lost one since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _take_page(self, block: int) -> None:
        self._kept.pop(block, None)
        self._spare.pop(block, None)
        self._free.append(self._pages.pop(block))
        # Attention may read a hidden block, which must be finite. A new owner's need not be.
        self._changes[block] = _NULL_PAGE
