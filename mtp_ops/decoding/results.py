"""What a generation returns."""

import dataclasses
import warnings

# A working head is not this unlucky over this many steps.
_WARNING_STEPS = 16
_WARNING_RATE = 0.05


@dataclasses.dataclass
class Statistics:
    """Summed over the requests. A request's first token comes from its prompt and is left out."""

    accepted_by_position: list[int]  # steps in which each draft was accepted
    steps: int = 0
    tokens: int = 0  # that were returned: those past a stop token or the limit do not count

    @property
    def tokens_per_step(self) -> float:
        """From 1 to K + 1, and 1 if there was no step."""
        return self.tokens / self.steps if self.steps else 1.0

    @property
    def acceptance_by_position(self) -> list[float]:
        """The share of steps in which each draft was accepted, and so all drafts before it."""
        return [count / max(self.steps, 1) for count in self.accepted_by_position]

    def add_step(self, accepted_drafts: int, returned_tokens: int) -> None:
        self.steps += 1
        self.tokens += returned_tokens
        for position in range(accepted_drafts):
            self.accepted_by_position[position] += 1

    def warn_if_useless(self) -> None:
        rates = self.acceptance_by_position
        if rates and self.steps >= _WARNING_STEPS and rates[0] < _WARNING_RATE:
            warnings.warn(
                f"Draft acceptance is near zero: {rates[0]:.1%} of first drafts in {self.steps} "
                f"steps. The text is right, but slower than with no drafts. Check that the MTP "
                f"weights were trained for this model.",
                RuntimeWarning,
                stacklevel=2,
            )


@dataclasses.dataclass(frozen=True)
class GenerationResult:
    tokens: list[list[int]]  # the new ids of each prompt, with the stop token if there was one
    stats: Statistics
