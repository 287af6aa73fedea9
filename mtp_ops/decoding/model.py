"""What the loop needs of a model."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from mtp_ops.decoding.kv_cache import EntryShapes, LayerCache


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


@dataclasses.dataclass(frozen=True, eq=False)
class DraftModule:
    """It shares the target's embedding, rotary embedding and head."""

    stem: Callable[[Tensor, Tensor], Tensor]  # of embeddings and hidden states
    layer: Layer
    norm: Callable[[Tensor], Tensor]
