"""What the loop needs of a model."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mtp_ops.decoding.kv_cache import EntryShapes, LayerCache
from mtp_ops.parallel.cpu_group import ALONE, CpuGroup


class Scores(NamedTuple):
    """A head and its input. A sharded head finds the best tokens without gathering the logits."""

    head: Callable[[Tensor], Tensor]
    hidden: Tensor

    def logits(self) -> Tensor:
        return self.head(self.hidden)

    def best(self) -> Tensor:
        if hasattr(self.head, "argmax"):
            return self.head.argmax(self.hidden)
        return torch.ops.mtp.argmax(self.logits())


class Layer(Protocol):
    """A decoder layer whose only state is the cache that it is given."""

    entry_shapes: EntryShapes

    def __call__(self, hidden: Tensor, rotary: Any, cache: LayerCache) -> Tensor: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    embed: Callable[[Tensor], Tensor]
    rotary: Callable[[Tensor, Tensor], Any]  # of hidden states and positions; the layers take it
    layers: Sequence[Layer]
    norm: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    head_weights: Sequence[Tensor]  # any that a screen may copy
    vocabulary: int
    width: int
    dtype: torch.dtype
    device: torch.device
    why_not_captured: str | None = None
    longest_pack: int = sys.maxsize  # the most prompt tokens that it has memory for in one pass
    cpu_group: CpuGroup = ALONE  # the ranks whose passes have collectives with this one's
    own_requests: bool = True  # or else every rank has the same


@dataclasses.dataclass(frozen=True, eq=False)
class DraftModule:
    """An MTP module or an EAGLE drafter. Its embedding, rotary and head may be the target's."""

    embed: Callable[[Tensor], Tensor]
    stem: Callable[[Tensor, Tensor], Tensor]  # of embeddings and states
    rotary: Callable[[Tensor, Tensor], Any]
    layers: Sequence[Layer]
    norm: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    head_weights: Sequence[Tensor]
    feeds_normed: bool = True  # whether the next draft starts from the state after the norm
    taps: tuple[int, ...] = ()  # layers of the target whose inputs it reads, and not the last state
    merge: Callable[[list[Tensor]], Tensor] | None = None  # of those into one state
    d2t: Tensor | None = None  # for a reduced head: what to add to a row to get its token

    def read(self, hidden: Tensor) -> tuple[Tensor, Scores]:
        """Of the last layer's output: the state to draft on from, and the scores."""
        normed = self.norm(hidden)
        return normed if self.feeds_normed else hidden, Scores(self.head, normed)

    def in_target_vocabulary(self, rows: Tensor) -> Tensor:
        return rows if self.d2t is None else rows + self.d2t[rows]
