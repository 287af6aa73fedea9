"""A request is one prompt to continue. A call of ``generate`` or ``stream`` has several."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

MAX_LOGPROBS = 64
FILTERS = ("temperature", "top_k", "top_p", "min_p")  # These are fields of SamplingParams.


class SamplingParams(NamedTuple):
    """The filters act in this order, after the penalties."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: tuple[int, int]  # The caller's number, and which of its independent streams.

    @property
    def filters(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


GREEDY = SamplingParams(0.0, 0, 1.0, 0.0, (0, 0))


class Penalties(NamedTuple):
    """Changes to a row of logits that follow from the text before it. They act in this order."""

    bias: tuple[tuple[int, float], ...] = ()  # Each id comes once, and -inf suppresses it.
    repetition: float = 1.0  # for the tokens of the prompt and the reply
    frequency: float = 0.0  # for each time that a token is in the reply
    presence: float = 0.0  # for the tokens of the reply
    min_new_tokens: int = 0
    early_ids: tuple[int, ...] = ()  # These are suppressed until the reply has so many tokens.
    first_ids: tuple[int, ...] = ()  # These are suppressed as the reply's first token.
    padding_ids: tuple[int, ...] = ()  # These count as tokens of the prompt.


class Grammar(Protocol):
    """Follows one reply. A later call may bring any other reply, but mostly one that goes on."""

    def accepts(self, reply: list[int]) -> bool:
        """Whether each token is allowed after those before it."""
        ...

    def fill_masks(
        self, reply: list[int], tokens: list[int], parents: list[int], masks: Any
    ) -> None:
        """Writes what may follow each node of a tree of drafts, whose node 0 ends the reply.

        ``masks`` is an int32 array ``[nodes, words]``, with bit ``id % 32`` of word ``id // 32``
        for each allowed id. The row of a forbidden draft, and those below it, may hold anything.
        """
        ...


# Takes the text so far and the fp32 scores [1, V] for its next token, and returns new scores.
Processor = Callable[[list[int], Any], Any]


class PromptImages(NamedTuple):
    """Images change some tokens' embeddings, and all rotary positions from there on."""

    places: list[int]  # of those tokens, in rising order
    embeds: Any  # a tensor [places, H]
    positions: list[tuple[int, ...]]  # Each prompt token has one for each axis.
    key_ids: list[int]  # In the prefix index, these stand for the prompt's tokens.
    two_way: list[range]  # The tokens of each see one another, so they are prefilled together.

    @property
    def offset(self) -> int:
        """What a new token's place in the text lacks to its rotary position."""
        return self.positions[-1][0] + 1 - len(self.positions)


@dataclasses.dataclass
class Acceptance:
    """Counts the drafts that were right, among those that followed only right ones.

    It starts with a guess, which fades as old steps do, so that the rate follows the text.
    """

    hits: float = 0.0
    trials: float = 0.0
    guesses: float = 1.0  # The guess weighs as much as so many trials.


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
    penalties: Penalties | None = None
    grammar: Grammar | None = None
    # It runs after those two and before the filters, once for each token of the reply, in order.
    processor: Processor | None = None
    logprobs: int | None = None  # So many of the best tokens are reported with the chosen one.

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.max_new_tokens
        self.cached_prompt_tokens = 0
        self.acceptance = Acceptance()
        self.steps = 0  # Those that have given it tokens, with its prefill as the first.
        self.finish_reason = None if self.max_new_tokens else "length"
        self.stop_requested = False  # Its caller has found its end, so its next step is its last.
        self.processed_tokens: list[int] = []  # The reply, as far as its processor has seen it.

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def two_way_images(self) -> list[range]:
        return self.images.two_way if self.images else []

    def uncut(self, place: int) -> int:
        """Moves a place back to the start of any image that must not be cut there."""
        return next((run.start for run in self.two_way_images if place in run), place)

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

    def check_grammar(self, tokens: list[int]) -> None:
        """A row in which everything is forbidden still gives some token."""
        if self.grammar is not None and not self.grammar.accepts(self.reply + tokens):
            raise ValueError(
                f"the reply to prompts[{self.prompt_index}] cannot go on: every token that its "
                f"json_schema or regex allows is forbidden by another setting, such as "
                f"min_new_tokens, a logits processor or the model's forced_eos_token_id"
            )

    def reason_to_end(self, tokens: list[int]) -> str | None:
        """Returns the finish reason after these new tokens, of which only the last may stop it."""
        if not tokens:
            return None
        if tokens[-1] in self.stop_ids or (self.stop_rule and self.stop_rule(self.tokens, tokens)):
            return "stop"
        return "length" if len(self.tokens) + len(tokens) == self.max_length else None

    def append(self, tokens: list[int]) -> None:
        """Takes what :meth:`wanted_of` has returned."""
        self.finish_reason = "stop" if self.stop_requested else self.reason_to_end(tokens)
        self.tokens += tokens
        self.steps += 1
        if self.finished:  # The engine keeps it until the next call, and these may be large.
            self.grammar = self.processor = None
