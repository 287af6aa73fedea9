"""What the engine needs of a model and of its drafter. An adapter fills these records in."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import StateSpec
from mtp_ops.ops.sampling.add_gumbel_noise import Noise, add_gumbel_noise
from mtp_ops.parallel.cpu_group import ALONE, CpuGroup


class Scores(NamedTuple):
    """An LM head and its input. A sharded head finds the best tokens without gathering logits."""

    head: Callable[[Tensor], Tensor]
    hidden: Tensor
    d2t: Tensor | None = None  # A reduced head's rows get the noise of their tokens.

    def logits(self, noise: Noise | None = None) -> Tensor:
        logits = self.head(self.hidden)
        if noise is None:
            return logits
        return add_gumbel_noise(logits, Noise(noise.counters, noise.temperatures, self.d2t))

    def best(self, noise: Noise | None = None) -> Tensor:
        if noise is None and hasattr(self.head, "argmax"):
            return self.head.argmax(self.hidden)
        return torch.ops.mtp.argmax(self.logits(noise))


class Layer(Protocol):
    """A decoder layer. Its only state is what the cache of its ``state_spec`` gives it."""

    state_spec: StateSpec

    def __call__(self, hidden: Tensor, rotary: Any, state: Any) -> Tensor: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """The model whose text is wanted."""

    embed: Callable[[Tensor], Tensor]
    rotary: Callable[[Tensor, Tensor], Any]  # Takes hidden states and positions, for the layers.
    layers: Sequence[Layer]
    norm: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    head_weights: Sequence[Tensor]  # A screen may copy these.
    hidden_size: int
    vocabulary: int  # The head gives so many logits.
    dtype: torch.dtype
    device: torch.device
    why_not_captured: str | None = None
    max_prefill_tokens: int = sys.maxsize  # It has no memory for more in one forward pass.
    pads_contexts: bool = False  # A step copies each request's cache, padded to the longest.
    cpu_group: CpuGroup = ALONE  # These ranks have collectives with each other.
    largest_state_ratio: Fraction = Fraction(1)  # This is the largest rank's state over ours.
    flags_shape: tuple[int, ...] = dataclasses.field(init=False)  # That of its attention layers.

    def __post_init__(self) -> None:
        # Compiled code reads this, and should not have to look at every layer.
        shapes = [layer.state_spec.flags_shape for layer in self.layers]
        object.__setattr__(self, "flags_shape", max(shapes, key=len))


@dataclasses.dataclass(frozen=True, eq=False)
class DraftModule:
    """An MTP module or an EAGLE drafter. Its embedding, rotary and head may be the target's."""

    embed: Callable[[Tensor], Tensor]
    project: Callable[[Tensor, Tensor], Tensor]  # Joins embeddings and hidden states.
    rotary: Callable[[Tensor, Tensor], Any]
    layers: Sequence[Layer]
    norm: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    head_weights: Sequence[Tensor]
    feeds_normed: bool = True  # The next draft starts from the state after the norm.
    aux_layers: tuple[int, ...] = ()  # It reads these layers' inputs, and not the final state.
    merge: Callable[[list[Tensor]], Tensor] | None = None  # Makes one state of those.
    d2t: Tensor | None = None  # Added to a row of a reduced head, it gives the token.

    def read(self, hidden: Tensor) -> tuple[Tensor, Scores]:
        """From the last layer's output, returns the state to draft on from, and the scores."""
        normed = self.norm(hidden)
        return normed if self.feeds_normed else hidden, Scores(self.head, normed, self.d2t)

    def in_target_vocabulary(self, rows: Tensor) -> Tensor:
        return rows if self.d2t is None else rows + self.d2t[rows]
