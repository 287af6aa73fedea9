"""Chooses how many drafts each step checks and makes, for the most tokens in a given time.

The choice follows from the requests in the batch alone, and from no clock.
"""

import abc
import functools
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from mtp_ops.engine.plan import DraftLengths, Plan, Sequence
from mtp_ops.engine.request import Acceptance
from mtp_ops.runtime.sizes import bucket

# A request has seen few drafts, so the batch's rate counts for it as so many more.
_BATCH_RATE_WEIGHT = 2.0
_GUESSED_RATE = 0.6
# Each step keeps this share of a record. Weights draft steadily, and n-grams come in bursts.
_FADING, _LOOKUP_FADING = 0.95, 0.8
# A new length may need a new graph, so it has to promise so many times the speed.
_MIN_GAIN = 1.02
# While drafts do not pay, trying one now and then takes this share of the time.
_TRIAL_SHARE, _MAX_TRIAL_GAP = 0.01, 64
_GAP_GROWTH = 3  # A gap is at most so many times the steps before it, for each request.
# If a rested drafter's reading takes more than this share of the time, its gaps grow to this.
_CATCH_UP_SHARE, _MAX_RESTING_GAP = 0.02, 512
# Where it can, a rested drafter wakes for only so many requests of a trial.
_TRIAL_REQUESTS = 4
# Choosing takes the host time for each request. After its first few steps, a large batch's rates
# move slowly, so it chooses only at every few.
_LARGE_BATCH, _LARGE_BATCH_STEPS = 64, 4


class Costs(Protocol):
    """Times for a batch of so many requests, in the bytes that could be read meanwhile."""

    def checking(self, requests: int, drafts: int) -> float: ...

    def sampling(self, sorts: bool) -> float: ...

    def catching_up(self, tokens: int) -> float: ...

    def drafting(self, requests: int, depth: int) -> float: ...


class LengthRule(abc.ABC):
    def __init__(self, max_drafts: int) -> None:
        self.max_drafts = max_drafts

    @abc.abstractmethod
    def choose(self, plan: Plan) -> DraftLengths:
        """It may also fill ``plan.resting``."""

    def note(self, record: Acceptance, hits: int, trials: int) -> None:  # noqa: B027
        """Takes what a step has shown of a request's drafts."""


class FixedLength(LengthRule):
    def choose(self, plan: Plan) -> DraftLengths:
        return DraftLengths(self.max_drafts, self.max_drafts)


class AdaptiveLength(LengthRule):
    """A step reads ``token_bytes`` for each cached token, and ``slot_bytes`` for each request.

    By window, ``sliding_bytes`` has the part of the first that it reads only within that window.

    A draft that is made need not be checked: the token that the target picks in its place shows
    whether it was right. So a trial costs only its drafting, and n-grams are tried at every step.
    With ``wakes_in_part``, the drafter can go on resting for some requests of a step.
    """

    def __init__(
        self,
        max_drafts: int,
        costs: Costs,
        token_bytes: float,
        slot_bytes: int,
        sliding_bytes: Mapping[int, float] | None = None,
        wakes_in_part: bool = False,
    ) -> None:
        super().__init__(max_drafts)
        self._trial_requests = _TRIAL_REQUESTS if wakes_in_part else None
        self._lengths = sorted({min(bucket(n + 1) - 1, max_drafts) for n in range(max_drafts + 1)})
        self._drafts_are_free = not costs.drafting(1, 1)
        self._fading = _LOOKUP_FADING if self._drafts_are_free else _FADING
        self._sampling, self._catching_up = costs.sampling, functools.cache(costs.catching_up)
        self._token_bytes, self._slot_bytes = token_bytes, slot_bytes
        self._sliding_bytes = sliding_bytes or {}
        self._checking, self._drafting = map(functools.cache, (costs.checking, costs.drafting))

    def choose(self, plan: Plan) -> DraftLengths:
        batch = plan.decodes + plan.starts
        if not batch:
            return DraftLengths(0, 0)
        size, oldest = len(batch), batch[0]
        rounds, offset = divmod(oldest.planned_steps, _LARGE_BATCH_STEPS)
        if size < _LARGE_BATCH or plan.starts or rounds < 2 or not offset:
            self._reconsider(batch, keeps_length=bool(plan.decodes))
        drafted = best = oldest.wanted_drafts
        if self._drafts_are_free:
            drafted = self.max_drafts
        elif not best and self._is_trial_due(batch):
            drafted, plan.resting = 1, set(plan.decodes[self._trial_requests or size :])
        in_hand = max((sequence.drafts for sequence in plan.decodes), default=0)
        return DraftLengths(min(best, in_hand), drafted)

    def note(self, record: Acceptance, hits: int, trials: int) -> None:
        record.hits = record.hits * self._fading + hits
        record.trials = record.trials * self._fading + trials
        record.guesses *= self._fading

    def _reconsider(self, batch: list[Sequence], keeps_length: bool) -> None:
        size, cached = len(batch), sum(len(s.request.tokens) for s in batch)
        reading = cached * self._token_bytes + size * self._slot_bytes
        for window, token_bytes in self._sliding_bytes.items():
            reading -= token_bytes * sum(max(len(s.request.tokens) - window, 0) for s in batch)
        tokens = self._expected_tokens(batch)
        drawing = size * self._drawing(batch)

        def checking(drafts: int) -> float:
            return reading + self._checking(size, drafts) + drawing * (1 + drafts)

        speeds = {n: tokens[n] / (checking(n) + self._drafting(size, n)) for n in self._lengths}
        best = max(speeds, key=speeds.__getitem__)
        if keeps_length and speeds[best] < speeds[batch[0].wanted_drafts] * _MIN_GAIN:
            best = batch[0].wanted_drafts
        gap = min(self._drafting(size, 1) / checking(0) / _TRIAL_SHARE, _MAX_TRIAL_GAP)
        growth = 0
        # A drafter that has rested must first read the tokens since, which stalls the steps.
        woken = min(size, self._trial_requests or size)
        if catching_up := self._catching_up(woken * _MAX_TRIAL_GAP):
            gap = _MAX_TRIAL_GAP
            # If the reading itself is dear, gaps keep growing, so much of a reply is never read.
            growth = _GAP_GROWTH * (catching_up > gap * checking(0) * _CATCH_UP_SHARE)
        for sequence in batch:
            sequence.wanted_drafts = best
            sequence.trial_gap = min(max(gap, growth * sequence.steps_before_gap), _MAX_RESTING_GAP)

    def _drawing(self, batch: list[Sequence]) -> float:
        """Returns the time of picking a token. One request's settings slow all rows down."""
        sampled = [params for s in batch if (params := s.request.sampling) is not None]
        if all(params.top_k for params in sampled):
            return 0
        return self._sampling(any(params.filters for params in sampled))

    def _expected_tokens(self, batch: list[Sequence]) -> list[float]:
        """Returns a request's mean tokens in a step, for each number of drafts from 0.

        The mean is harmonic, because the requests that gain least take the most steps.
        """
        records = [sequence.request.acceptance for sequence in batch]
        hits, trials = np.array([r.hits for r in records]), np.array([r.trials for r in records])
        guesses = np.array([r.guesses for r in records])
        # The guess counts once, so that a large batch's first step outweighs it.
        guess = guesses.mean()
        common = (hits.sum() + guess * _GUESSED_RATE) / (trials.sum() + guess)
        borrowed = _BATCH_RATE_WEIGHT + guesses
        rates = (hits + common * borrowed) / (trials + borrowed)
        tokens = np.vander(rates, self.max_drafts + 1, increasing=True).cumsum(1)
        return (1 / (1 / tokens).mean(0)).tolist()

    def _is_trial_due(self, batch: list[Sequence]) -> bool:
        """The gaps start short in a small batch, where the first few misses prove little."""
        growth = _GAP_GROWTH * len(batch)
        due = sum(s.undrafted_steps >= min(s.trial_gap, growth * s.steps_before_gap) for s in batch)
        return 2 * due > len(batch)
