"""Decides what a sequence takes from the cache, and what it leaves there for others."""

from collections.abc import Collection

from mtp_ops.cache.block_pool import BlockPool
from mtp_ops.engine.allocator import Allocator
from mtp_ops.engine.plan import Chunk, SchedulerConfig, Sequence


class PrefixReuse:
    """With recurrent layers, a prefix is its blocks and a snapshot of the state at their end."""

    def __init__(self, config: SchedulerConfig, allocator: Allocator) -> None:
        self._config, self._allocator, self._pool = config, allocator, allocator.pool
        self._needs_snapshots = config.max_snapshots is not None
        # Snapshots are indexed and evicted as blocks are, under the key of their last block.
        self.snapshots = BlockPool(config.max_snapshots or 0, config.max_snapshots or 0)

    def forget(self, running: Collection[Sequence]) -> None:
        """Nothing that has been computed so far will be shared."""
        self._allocator.forget_prefixes()
        self.snapshots.forget_prefixes()
        for sequence in running:
            sequence.may_publish = False

    def match(self, sequence: Sequence) -> list[int]:
        """Returns the blocks that the sequence can share."""
        blocks = self._pool.index.match(sequence.usable_keys)
        while True:
            while blocks and not self._can_go_on(sequence, len(blocks)):
                blocks.pop()
            if (count := self._allocator.reusable(blocks)) == len(blocks):
                return blocks
            del blocks[count:]

    def should_wait(self, sequence: Sequence, shared: int, running: Collection[Sequence]) -> bool:
        """Whether a running prompt is about to publish more than the ``shared`` blocks of it."""
        keys, known = sequence.usable_keys, len(self._pool.index.match(sequence.usable_keys))

        def are_alike(other: Sequence, blocks: int) -> bool:
            if not shared < blocks <= min(len(keys), len(other.keys)):
                return False
            return other.may_publish and other.keys[blocks - 1] == keys[blocks - 1]

        # Known blocks that cannot be shared, as when they have lost pages, are published anew.
        return any(
            any(other.published < end and are_alike(other, end) for end in (known, known + 1))
            or any(are_alike(other, end // self._config.block_size) for end in other.snapshot_ends)
            for other in running
        )

    def share(self, sequence: Sequence, shared: list[int]) -> None:
        """Starts the sequence after the blocks that :meth:`match` has returned."""
        size = self._config.block_size
        self._pool.share(shared)
        sequence.blocks, sequence.published = list(shared), len(shared)
        sequence.prefilled = sequence.shared_tokens = len(shared) * size
        if not self._needs_snapshots:
            return
        if shared:
            [sequence.first_snapshot] = found = self._snapshot_after(sequence, len(shared))
            # This marks it as just used. A plan restores its snapshots before it overwrites any.
            self.snapshots.share(found)
            self.snapshots.release(found)
        # One lies where it parts from a known prompt, and one near its end, for a next turn.
        lasting = (
            sequence.prefill_length - self._config.snapshot_margin - self._config.lookahead_tokens
        )
        last = min(len(sequence.usable_keys), lasting // size)
        ends = {len(self._pool.index.match(sequence.usable_keys)), last}
        sequence.snapshot_ends = sorted(end * size for end in ends if end > len(shared))

    def cut_for_snapshot(self, chunk: Chunk) -> Chunk:
        """Ends the chunk early if a snapshot is due within it."""
        ends = chunk.sequence.snapshot_ends
        for end in [end for end in ends if chunk.start < end <= chunk.end]:
            if self.snapshots.has_room(1):
                return Chunk(chunk.sequence, chunk.start, end, *self.snapshots.allocate(1))
            ends.remove(end)
        return chunk

    def publish_chunk(self, chunk: Chunk, is_running: bool) -> None:
        """Takes a chunk that has run. If its sequence has left, its state may not be finite."""
        sequence, _, end, snapshot = chunk
        size = self._config.block_size
        if is_running:
            settled = max(end - self._config.lookahead_tokens, 0) // size
            self._publish(sequence, sequence.keys[:settled])
        if snapshot:
            sequence.snapshot_ends.remove(end)
            if is_running and sequence.may_publish:
                self.snapshots.index.add(sequence.keys[end // size - 1], snapshot)
            self.snapshots.release([snapshot])

    def publish_reply(self, sequence: Sequence) -> None:
        """A reply has no snapshot, so with recurrent layers its blocks would serve nobody."""
        is_prefilled = sequence.prefilled == sequence.prefill_length
        if is_prefilled and sequence.may_publish_reply and not self._needs_snapshots:
            request = sequence.request
            cached = max(len(request.tokens) - max(sequence.unread_tokens, 1), 0)
            self._publish(sequence, self._config.keys_of(request.key_ids(cached)))

    def _publish(self, sequence: Sequence, keys: list[bytes]) -> None:
        if sequence.may_publish:
            for place in range(sequence.published, len(keys)):
                self._allocator.publish(keys[place], sequence.blocks[place])
            sequence.published = max(sequence.published, len(keys))

    def _can_go_on(self, sequence: Sequence, blocks: int) -> bool:
        if sequence.request.uncut(place := blocks * self._config.block_size) < place:
            return False
        return not self._needs_snapshots or bool(self._snapshot_after(sequence, blocks))

    def _snapshot_after(self, sequence: Sequence, blocks: int) -> list[int]:
        return self.snapshots.index.match([sequence.keys[blocks - 1]])
