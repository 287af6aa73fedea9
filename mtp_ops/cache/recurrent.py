"""The state of Gated DeltaNet layers: one for each request, whatever its length."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import CacheSize, StateCache, resize_rows
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.layers.gated_delta import RecurrentState
from mtp_ops.ops.recurrent.gated_delta_commit import gated_delta_commit

# Dynamo would compile a size of 1 apart.
_MIN_SLOTS = 2


class RecurrentSpec(NamedTuple):
    value_heads: int
    key_size: int
    value_size: int
    conv_channels: int
    conv_taps: int

    @property
    def kind(self) -> type["RecurrentCache"]:
        return RecurrentCache

    @property
    def flags_shape(self) -> tuple[int, ...]:
        """It clears no flag. A state that is not finite spoils the next attention layer's keys."""
        return (1,)


class RecurrentCache(StateCache):
    """A step only records what each token would do. The commit applies the accepted ones."""

    def __init__(
        self,
        specs: Sequence[RecurrentSpec],
        step_tokens: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def each_layer(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
            return [torch.zeros(_MIN_SLOTS, *shape, dtype=dtype, device=device) for shape in shapes]

        records = [(step_tokens, s.value_heads, s.key_size + s.value_size + 1) for s in specs]
        # These are in the order of RecurrentState's fields.
        self._tensors = (
            each_layer([(s.value_heads, s.key_size, s.value_size) for s in specs], torch.float32),
            each_layer([(s.conv_taps - 1, s.conv_channels) for s in specs], dtype),
            each_layer(records, torch.float32),
            each_layer([(step_tokens, s.conv_channels) for s in specs], dtype),
        )
        self.slot_bytes = sum(tensor[0].nbytes for kind in self._tensors for tensor in kind)
        self._snapshots: dict[int, list[Tensor]] = {}

    def resize(self, size: CacheSize) -> None:
        for tensors in self._tensors:
            resize_rows(tensors, max(size.slots, _MIN_SLOTS))
        if not size.slots:
            self._snapshots.clear()

    def layer(self, index: int, metadata: AttentionMetadata) -> RecurrentState:
        return RecurrentState._make([*(tensors[index] for tensors in self._tensors), metadata])

    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        assert metadata.slots is not None
        gated_delta_commit(*self._tensors, metadata.slots, counts, nodes)

    def restore(self, snapshots: Mapping[int, int]) -> None:
        for slot, snapshot in snapshots.items():
            for kind, rows in enumerate(self._of_slot(slot)):
                if snapshot:
                    saved = self._snapshots[snapshot][kind].split([len(row) for row in rows])
                    torch._foreach_copy_(rows, saved)
                else:
                    torch._foreach_zero_(rows)

    def save(self, snapshots: Mapping[int, int]) -> None:
        for slot, snapshot in snapshots.items():
            self._snapshots[snapshot] = [torch.cat(rows) for rows in self._of_slot(slot)]

    def _of_slot(self, slot: int) -> list[list[Tensor]]:
        """Returns all layers' states, and their convolutions'. One launch can move each list."""
        return [[tensor[slot].view(-1) for tensor in kind] for kind in self._tensors[:2]]
