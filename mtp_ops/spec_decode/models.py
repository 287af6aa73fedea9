"""What the engine needs of a model and of its drafter. An adapter fills these records in."""

import dataclasses
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import LayerSpec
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

    state_spec: LayerSpec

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
    expert_share: float = 1.0  # A token goes through this share of a layer's routed experts.
    why_not_captured: str | None = None
    pads_contexts: bool = False  # A step copies each request's cache, padded to the longest.
    cpu_group: CpuGroup = ALONE  # These ranks have collectives with each other.
    largest_state_ratio: Fraction = Fraction(1)  # This is the largest rank's state over ours.
    # Takes tokens and their embeddings, and gives a further input for each layer.
    per_layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None
    flags_shape: tuple[int, ...] = dataclasses.field(init=False)  # It fits every attention layer.

    def __post_init__(self) -> None:
        # Compiled code reads this, and should not have to look at every layer.
        shapes = [layer.state_spec.flags_shape for layer in self.layers]
        rank = max(map(len, shapes))
        sizes = zip(*(shape for shape in shapes if len(shape) == rank), strict=True)
        object.__setattr__(self, "flags_shape", tuple(map(max, sizes)))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class DraftParts:
    """What every drafter with weights has. Its embedding, rotary and head may be the target's."""

    embed: Callable[[Tensor], Tensor]
    rotary: Callable[[Tensor, Tensor], Any]
    layers: Sequence[Layer]
    norm: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    head_weights: Sequence[Tensor]
    aux_layers: tuple[int, ...] = ()  # It reads these layers' inputs, and not the final state.
    d2t: Tensor | None = None  # Added to a row of a reduced head, it gives the token.
    expert_share: float = 1.0

    def in_target_vocabulary(self, rows: Tensor) -> Tensor:
        return rows if self.d2t is None else rows + self.d2t[rows]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class DraftModule(DraftParts):
    """An MTP module or an EAGLE drafter, which drafts from a state and the token after it."""

    project: Callable[[Tensor, Tensor], Tensor]  # Joins embeddings and hidden states.
    feeds_normed: bool = True  # The next draft starts from the state after the norm.
    merge: Callable[[list[Tensor]], Tensor] | None = None  # Makes one state of the aux layers'.

    def read(self, hidden: Tensor) -> tuple[Tensor, Scores]:
        """From the last layer's output, returns the state to draft on from, and the scores."""
        normed = self.norm(hidden)
        return normed if self.feeds_normed else hidden, Scores(self.head, normed, self.d2t)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Assistant(DraftParts):
    """Drafts from a token and a state of the target's width. Its layers share the target's KV."""

    project_in: Callable[[Tensor], Tensor]  # Takes the embedding and the state side by side.
    project_out: Callable[[Tensor], Tensor]  # Makes the next state of the one after the norm.


class Selector(NamedTuple):
    """DFlash2 picks each draft among its row's ``top_k`` best tokens."""

    top_k: int
    project: Callable[[Tensor], Tensor]  # Takes the rows' states after the norm.
    # Takes the token before, a row's projection and its candidates. It adds to their logits.
    score: Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BlockDraftModule(DraftParts):
    """Makes all drafts in one pass, over the newest token (the anchor) and mask tokens."""

    merge: Callable[[list[Tensor]], Tensor]  # Makes the context of the aux layers' states.
    # Takes the context and its rotary embedding, and gives what each layer caches of it.
    keys_and_values: Callable[[Tensor, Any], Sequence[tuple[Tensor, Tensor]]]
    block_size: int
    mask_token_id: int
    is_shifted: bool  # The anchor's own row gives the first draft, and not the row after it.
    markov_head: Callable[[Tensor], Tensor] | None = None  # Takes the token before, adds to logits.
    selector: Selector | None = None

    def blocks(self, anchors: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From ``[B, A]`` anchors and positions, returns their blocks', one after another."""
        offsets = torch.arange(self.block_size, device=anchors.device)
        tokens = anchors[:, :, None].where(offsets == 0, self.mask_token_id)
        return tokens.flatten(1), (positions[:, :, None] + offsets).flatten(1)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class DraftModel(DraftParts):
    """A small model of its own. Either vocabulary may have padding rows that the other lacks."""

    shared_vocabulary: int
    why_not_captured: str | None = None  # These two bind the target too.
    pads_contexts: bool = False
    per_layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None


def layer_inputs(
    model: Target | DraftModel, tokens: Tensor, embeds: Tensor, positions: Tensor
) -> Any:
    """Returns what all layers get beside their hidden states. Each picks its own part."""
    rotary = model.rotary(embeds, positions)
    if model.per_layer_inputs is None:
        return rotary
    return rotary, model.per_layer_inputs(tokens, embeds)
