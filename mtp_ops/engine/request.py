"""A request is one prompt to continue. A call of ``generate`` or ``stream`` has several."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple


class SamplingParams(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    seed: tuple[int, int]  # The caller's number, and which of its independent streams.

    @property
    def filters(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


GREEDY = SamplingParams(0.0, 0, 1.0, (0, 0))


class PromptImages(NamedTuple):
    """Images change some tokens' embeddings, and all rotary positions from there on."""

    places: list[int]  # of those tokens, in rising order
    embeds: Any  # a tensor [places, H]
    positions: list[tuple[int, ...]]  # Each prompt token has one for each axis.
    key_ids: list[int]  # In the prefix index, these stand for the prompt's tokens.

    @property
    def offset(self) -> int:
        """What a new token's place in the text lacks to its rotary position."""
        return self.positions[-1][0] + 1 - len(self.positions)


@dataclasses.dataclass(eq=False)
class Request:
    """Holds all that is needed to go on with the text, so it outlasts a preemption."""

    tokens: list[int]  # The prompt, and then the new tokens.
    max_new_tokens: int
    stop_ids: frozenset[int] = frozenset()
    sampling: SamplingParams | None = None
    call_id: int = 0
    index: int = 0  # Its place among the call's replies.
    prompt_index: int = 0
    call_size: int = 1
    images: PromptImages | None = None
    # Takes the tokens so far and new ones. It returns how many of those end the text, or None.
    stop_rule: Callable[[list[int], list[int]], int | None] | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.max_new_tokens
        self.cached_prompt_tokens = 0
        self.steps = 0  # Those that have given it tokens, with its prefill as the first.
        self.finish_reason = None if self.max_new_tokens else "length"
        self.stop_requested = False  # Its caller has found its end, so its next step is its last.

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def has_stepped(self) -> bool:
        """Whether it has any token beyond the one that its prefill gave."""
        return self.steps > 1

    def key_ids(self, count: int) -> list[int]:
        """Returns ids that tell its first tokens from those of any other text or image."""
        known = [] if self.images is None else self.images.key_ids
        return known[:count] + self.tokens[len(known) : count]

    def wanted_of(self, tokens: list[int]) -> list[int]:
        """Cuts a step's tokens after the first stop, and at the request's limit."""
        tokens = tokens[: self.max_length - len(self.tokens)]
        stops = (place for place, token in enumerate(tokens, 1) if token in self.stop_ids)
        tokens = tokens[: next(stops, None)]
        return tokens[: self.stop_rule(self.tokens, tokens)] if self.stop_rule else tokens

    def append(self, tokens: list[int]) -> None:
        """Takes what :meth:`wanted_of` has returned."""
        stops = self.stop_requested or tokens[-1] in self.stop_ids
        if stops or (self.stop_rule and self.stop_rule(self.tokens, tokens)):
            self.finish_reason = "stop"
        elif len(self.tokens) + len(tokens) == self.max_length:
            self.finish_reason = "length"
        self.tokens += tokens
        self.steps += 1
