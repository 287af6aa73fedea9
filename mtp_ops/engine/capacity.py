"""How large the cache may grow, and the errors for requests that it cannot hold."""

import bisect
from collections.abc import Iterable, Mapping

import torch

from mtp_ops.engine.allocator import total_cost
from mtp_ops.engine.plan import SchedulerConfig
from mtp_ops.engine.request import Request
from mtp_ops.runtime.memory import available_bytes

# The rest is for activations and graphs, and for the user's own code.
_MEMORY_SHARE = 0.8
# By default the cache grows by no more than this to keep the prefixes of finished requests.
_KEPT_PREFIX_TOKENS = 16384
_MOST_BLOCKS = 1 << 31


class Capacity:
    """Follows ``max_cache_tokens`` if it is given, and else the device's free memory."""

    def __init__(
        self,
        max_tokens: int | None,
        config: SchedulerConfig,
        block_bytes: int,
        page_bytes: Mapping[int, int],
        device: torch.device,
    ) -> None:
        self._max_tokens, self._config = max_tokens, config
        self._block_bytes, self._device = block_bytes, device
        self.kept_blocks = config.blocks_for(max_tokens or _KEPT_PREFIX_TOKENS)
        windows = [page_bytes[window] for window in config.windows]
        self._bytes = [block_bytes - sum(windows), *windows]
        # `max_cache_tokens` counts the tokens of the texts, whichever layers keep them.
        self.costs = self._bytes if max_tokens is None else [1, *[0] * len(windows)]

    def limit(self, sizes: list[int], unclaimed_bytes: int = 0) -> int:
        """Returns the most blocks in all layers, for an ``Allocator`` that has ``sizes`` now.

        Up to half of the free memory is left for the ``unclaimed_bytes`` of other caches.
        """
        if self._max_tokens is not None:
            return self._config.blocks_for(self._max_tokens)
        size, free = self._whole_blocks(sizes), available_bytes(self._device)
        possible = size + (free - min(unclaimed_bytes, free // 2)) // self._block_bytes
        return max(int(possible * _MEMORY_SHARE), size)

    def check(self, requests: Iterable[Request], sizes: list[int]) -> None:
        """Raises ValueError for a request that can never fit."""
        longest = max((r for r in requests if not r.finished), key=self._length, default=None)
        if longest is None:
            return
        tokens = self._length(longest)
        what = (
            f"prompts[{longest.prompt_index}] has {longest.prompt_length} tokens and "
            f"max_new_tokens is {longest.max_new_tokens}, but"
        )
        if self._max_tokens is not None:
            if tokens > self._max_tokens:
                raise ValueError(f"{what} max_cache_tokens is {self._max_tokens}")
        else:
            needed = self._bytes_alone(self._config.blocks_for(tokens))
            is_beyond = needed > total_cost(sizes, self._bytes)
            if is_beyond and needed > (limit := self.limit(sizes)) * self._block_bytes:
                raise ValueError(f"{what} {self._room(limit)}")

    def outgrown(self, request: Request, limit: int) -> str:
        """Returns the message for a request that has filled the cache on its way."""
        return (
            f"prompts[{request.prompt_index}]{{where}} has come to {len(request.tokens)} tokens "
            f"without a stop id, but {self._room(limit)}"
        )

    def _length(self, request: Request) -> int:
        """Unless the user has set a limit, a request that can stop may well end in time."""
        may_stop = self._max_tokens is None and (request.stop_ids or request.stop_rule)
        return request.prompt_length if may_stop else request.max_length

    def _whole_blocks(self, sizes: list[int]) -> int:
        return total_cost(sizes, self._bytes) // self._block_bytes

    def _bytes_alone(self, blocks: int) -> int:
        return total_cost(self._config.most_held(blocks), self._bytes)

    def _room(self, limit: int) -> str:
        room = limit * self._block_bytes
        blocks = bisect.bisect_right(range(1, _MOST_BLOCKS), room, key=self._bytes_alone)
        return (
            f"the free memory of {self._device} has room for a KV cache of only "
            f"{blocks * self._config.block_size} tokens ({room / 1e9:.3g} GB)"
        )
