"""One call's view of the engine: an iterator over its steps, and its result so far."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mtp_ops.engine import outputs
from mtp_ops.engine.call import Call, Update
from mtp_ops.engine.engine import Engine
from mtp_ops.engine.outputs import GenerationResult, Statistics
from mtp_ops.engine.request import Request
from mtp_ops.runtime import checks


class Generation:
    """Yields each reply's new tokens, step by step. ``result`` has all of them so far.

    Its requests join the batch at the first ``next``, and leave it if this object is dropped.
    ``lock`` is held around each ``next``. ``detokenizers`` turn each reply into text.
    """

    result: GenerationResult

    def __init__(
        self,
        engine: Engine,
        requests: list[Request],
        record_trees: bool,
        has_logprobs: bool,
        lock: contextlib.AbstractContextManager[Any],
        detokenizers: Sequence[outputs.Detokenizer],
    ) -> None:
        self._engine: Engine | None = engine  # It is None once this has ended.
        self._call, self._lock = Call(requests, record_trees), lock
        self._drop = weakref.finalize(self, setattr, self._call, "dropped", True)
        self.unfinished = self._without_token = sum(not r.finished for r in requests)
        self._wanted, self._submitted, self._has_stepped, self._failed = True, False, False, False
        self._paused = False  # The caller has had control since the last iteration.
        self._first_hits = self._first_trials = 0
        self._on_finished: Callable[[int], object] | None = None
        stats = Statistics([0] * engine.config.max_draft_len)
        stats.prompt_tokens = sum(request.prompt_length for request in requests)
        self.result = GenerationResult(
            [[] for _ in requests],
            stats,
            [[] for _ in requests],
            [request.finish_reason for request in requests],
            [[] for _ in requests] if has_logprobs else None,
            [[] for _ in requests] if has_logprobs else None,
        )
        outputs.give_texts(self.result, detokenizers)

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> list[list[int]]:
        news = self._next_news(pauses=True)
        if news is None:
            raise StopIteration
        return [news.get(index, []) for index in range(len(self._call.requests))]

    def finish(self, on_finished: Callable[[int], object] | None = None) -> GenerationResult:
        """Runs to the end, and calls ``on_finished`` with each reply's index when it ends."""
        self._on_finished = on_finished
        try:
            while self._next_news(pauses=False) is not None:
                pass
        finally:
            self._end()
        return self.result

    def stop(self, index: int) -> None:
        """Ends that reply at its next step, whose tokens it still gets."""
        requests = self._call.requests
        requests[checks.integer("index", index, most=len(requests) - 1)].stop_requested = True

    def close(self) -> None:
        """Ends the stream. If other ranks still need this one, it first steps until they end."""
        self._wanted = False
        if self._engine is not None and not self._engine.closed:
            self.finish()
        self._end()

    def _next_news(self, pauses: bool) -> dict[int, list[int]] | None:
        """Returns the new tokens by prompt, or None at the end."""
        if self._failed:
            raise RuntimeError("this stream cannot go on, because it has failed")
        if (engine := self._engine) is None:
            return None
        try:
            with self._lock:
                news = self._run(engine, pauses)
        except BaseException:
            self._failed = True
            self._end()
            raise
        if news is None:
            self._end()
        elif news and not self.unfinished and engine.config.needs_weights:
            outputs.warn_if_useless(self._first_hits, self._first_trials)
        return news

    def _run(self, engine: Engine, pauses: bool) -> dict[int, list[int]] | None:
        """Ranks run the same iterations, so all go on for as long as any of them needs to."""
        cpu_group, resumes = engine.cpu_group, self._paused
        goes_on, self._paused = self._wanted and self.unfinished > 0, pauses
        if goes_on and (pauses or resumes):
            with cpu_group.sharing_errors():
                engine.check_usable()
        any_goes_on, any_resumes = cpu_group.most("taking a step", goes_on, resumes)
        if not any_goes_on:
            engine.note_end()
            return None
        if any_resumes:
            engine.note_pause()
        news: dict[int, list[int]] = {}
        while True:
            self._exchange(engine, news, steps=True)
            if not any(cpu_group.exchange("ending a step", self._needs_more(news))):
                break
        return news

    def _exchange(self, engine: Engine, news: dict[int, list[int]], steps: bool) -> None:
        if not self._submitted:
            engine.submit(self._call)
            self._submitted = True
        if steps:
            engine.advance(self._call)
        while self._call.updates:
            self._take(self._call.updates.popleft(), news)
        if self._call.errors:
            raise self._call.errors.pop(0)

    def _needs_more(self, news: dict[int, list[int]]) -> bool:
        """The first item waits for all prompts that start together."""
        is_starting = self._without_token > 0 and not self._has_stepped
        return self._wanted and self.unfinished > 0 and (is_starting or not news)

    def _take(self, update: Update, news: dict[int, list[int]]) -> None:
        request, result = update.request, self.result
        news.setdefault(request.index, []).extend(update.tokens)
        result.tokens[request.index] += update.tokens
        if result.logprobs is not None and result.top_logprobs is not None:
            result.logprobs[request.index] += [each.chosen for each in update.logprobs]
            result.top_logprobs[request.index] += [each.best for each in update.logprobs]
        if update.tree is not None:
            result.trees[request.index].append(update.tree)
        if (drafts := update.drafts) is None:
            self._without_token -= 1
            result.stats.cached_prompt_tokens += request.cached_prompt_tokens
        else:
            self._has_stepped = True
            outputs.add_step(result.stats, drafts.checked, drafts.accepted, len(update.tokens))
            self._first_hits += drafts.hits > 0
            self._first_trials += drafts.trials > 0
        if update.finish_reason:
            result.finish_reasons[request.index] = update.finish_reason
            self.unfinished -= 1
            if self._on_finished is not None:
                self._on_finished(request.index)

    def _end(self) -> None:
        self._drop()
        self._engine = None


def poll(generation: Generation, steps: bool) -> None:
    """Has it join the batch, and adds to its result what has come, without waiting for a token.

    With ``steps``, an iteration runs first unless some have come. So one thread can drive many
    streams, on a single rank and a model that does not change meanwhile. Close one that raises.
    """
    if generation._engine is not None:
        generation._exchange(generation._engine, {}, steps)
