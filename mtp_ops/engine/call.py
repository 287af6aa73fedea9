"""What passes between the engine and one call of ``generate`` or ``stream``."""

import collections
import dataclasses
from typing import NamedTuple

from mtp_ops.engine.outputs import StepTree, TokenLogprobs
from mtp_ops.engine.request import Request


class Drafted(NamedTuple):
    """What became of one request's drafts in one step."""

    checked: int
    accepted: int
    # The target's tokens showed so many drafts to be right, of so many. One of them may have been
    # left unchecked.
    hits: int
    trials: int


class Update(NamedTuple):
    """What one step gave one request."""

    request: Request
    tokens: list[int]
    drafts: Drafted | None  # None for the first token, which comes from the prompt.
    finish_reason: str | None
    tree: StepTree | None
    logprobs: list[TokenLogprobs]


@dataclasses.dataclass(eq=False)
class Call:
    """Is shared by the engine and one caller, which may be in different threads."""

    requests: list[Request]
    record_trees: bool = False
    updates: collections.deque[Update] = dataclasses.field(default_factory=collections.deque)
    errors: list[Exception] = dataclasses.field(default_factory=list)
    dropped: bool = False  # The caller wants no more of it.

    def has_news(self) -> bool:
        return bool(self.updates or self.errors)

    def is_finished(self) -> bool:
        return all(request.finished for request in self.requests)
