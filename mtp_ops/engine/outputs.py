"""What a generation returns."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mtp_ops.runtime import caller
from mtp_ops.runtime.printable import printable

# A working head is not this unlucky over this many steps.
_WARNING_STEPS = 16
_WARNING_RATE = 0.05
BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
Detokenizer = Callable[[list[int]], str]


class TokenLogprobs(NamedTuple):
    chosen: float
    best: dict[int, float]


@dataclasses.dataclass
class Statistics:
    """Summed over the requests. A request's first token comes from its prompt and is left out."""

    accepted_counts: list[int]  # steps in which each draft was accepted
    steps: int = 0
    tokens: int = 0  # Those past a stop token or the limit do not count.
    # These are left out of comparisons, since they depend on other calls.
    prompt_tokens: int = dataclasses.field(default=0, compare=False)
    cached_prompt_tokens: int = dataclasses.field(default=0, compare=False)
    checked_drafts: int = dataclasses.field(default=0, compare=False)  # A tree counts its depth.

    @property
    def drafts_per_step(self) -> float:
        """The mean number that was checked. It is K unless the draft length adapts."""
        return self.checked_drafts / max(self.steps, 1)

    @property
    def tokens_per_step(self) -> float:
        """From 1 to K + 1, and 1 if there was no step."""
        return self.tokens / self.steps if self.steps else 1.0

    @property
    def acceptance_by_position(self) -> list[float]:
        """The share of steps in which each draft was accepted, and so all drafts before it."""
        return [count / max(self.steps, 1) for count in self.accepted_counts]


@dataclasses.dataclass(frozen=True)
class StepTree:
    """What one step checked for one request. Node 0 is the newest token before that step."""

    tokens: list[int]
    parents: list[int]
    accepted_nodes: list[int]  # from the root down

    def format(self, decode: Callable[[int], object] = str) -> str:
        """A line for each node, with ``decode`` of its token. A star marks the accepted path."""

        def lines(node: int, stem: str, indent: str) -> Iterator[str]:
            text = printable(str(decode(self.tokens[node])))
            yield f"{'*' if node in self.accepted_nodes else ' '} {stem}{text}"
            children = [child for child, parent in enumerate(self.parents) if parent == node]
            for child in children:
                branch, below = ("`-- ", "    ") if child == children[-1] else ("|-- ", "|   ")
                yield from lines(child, indent + branch, indent + below)

        return "\n".join(lines(0, "", ""))


@dataclasses.dataclass(frozen=True)
class GenerationResult:
    """Its lists have an entry for each reply, with a prompt's ``n`` replies in a row."""

    tokens: list[list[int]]  # the new ids, with the stop token if there was one
    stats: Statistics
    trees: list[list[StepTree]]  # the steps, with record_trees=True
    # "stop" or "length", and None for a reply that has come to neither
    finish_reasons: list[str | None] = dataclasses.field(default_factory=list)
    # With logprobs=k: for each token, its log-probability, and those of the k best ids there
    logprobs: list[list[float]] | None = None
    top_logprobs: list[list[dict[int, float]]] | None = None

    @property
    def texts(self) -> list[str]:
        """The tokens as text, without the special ones. Each read decodes them again."""
        return [text_of(self, index) for index in range(len(self.tokens))]


def text_of(result: GenerationResult, index: int) -> str:
    """Returns one of ``result.texts``, and decodes no other."""
    detokenizers = vars(result).get("_detokenizers", ())
    if len(detokenizers) != len(result.tokens):
        raise ValueError("a pickled or rebuilt result has no tokenizer; keep its texts instead")
    text = detokenizers[index](result.tokens[index])
    # A stream's next token may complete a character, and its text should only grow.
    return text if result.finish_reasons[index] else text.rstrip(BROKEN_CHARACTER)


class _Detokenizers(list[Detokenizer]):
    """Copies share it. A pickle must not take the tokenizer along, nor the hub's token."""

    def __deepcopy__(self, memo: object) -> "_Detokenizers":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()


def give_texts(result: GenerationResult, detokenizers: Sequence[Detokenizer]) -> None:
    """They are no field, so that comparing or printing a result needs no tokenizer."""
    vars(result)["_detokenizers"] = _Detokenizers(detokenizers)


def add_step(
    stats: Statistics, checked_drafts: int, accepted_drafts: int, returned_tokens: int
) -> None:
    stats.steps += 1
    stats.checked_drafts += checked_drafts
    stats.tokens += returned_tokens
    for position in range(accepted_drafts):
        stats.accepted_counts[position] += 1


def warn_if_useless(hits: int, trials: int) -> None:
    """Takes the steps whose first draft was right, and those that had one."""
    if trials >= _WARNING_STEPS and hits < trials * _WARNING_RATE:
        caller.warn(
            f"Draft acceptance is near zero: {hits / trials:.1%} of first drafts in {trials} "
            f"steps. The text is right, but no faster than with no drafts. Check that the drafter "
            f"was trained for this model."
        )


def tree_along(tokens: list[int], parents: list[int], passed: list[int]) -> StepTree:
    """``passed`` holds the tokens of the accepted drafts."""
    paths = {0: [0]}
    for node, parent in enumerate(parents):
        if parent in paths and passed[len(paths[parent]) - 1 :][:1] == [tokens[node]]:
            paths[node] = [*paths[parent], node]
    return StepTree(tokens, parents, max(paths.values(), key=len))
