"""Finds the blocks that hold the state of a known prefix."""

import array
import hashlib
from collections.abc import Iterable, Sequence

_KEY_BYTES = 16


def block_keys(tokens: Sequence[int], block_size: int, lookahead: int) -> list[bytes]:
    """Returns a key for each block whose state these tokens settle.

    A key stands for all tokens up to its block's end, and ``lookahead`` more, because a drafter's
    entry also depends on the tokens after it.
    """
    ids, keys, key = array.array("q", tokens), [], b""
    for end in range(block_size + lookahead, len(ids) + 1, block_size):
        own = ids[end - lookahead - block_size : end]
        key = hashlib.blake2b(key + own.tobytes(), digest_size=_KEY_BYTES).digest()
        keys.append(key)
    return keys


class PrefixIndex:
    """Maps keys to blocks, one to one."""

    def __init__(self) -> None:
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def add(self, key: bytes, block: int) -> None:
        """A key keeps the block that it has."""
        if key not in self._blocks:
            self._blocks[key], self._keys[block] = block, key

    def remove(self, block: int) -> None:
        del self._blocks[self._keys.pop(block)]

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the keys before the first unknown one."""
        blocks = []
        for key in keys:
            if key not in self._blocks:
                break
            blocks.append(self._blocks[key])
        return blocks
