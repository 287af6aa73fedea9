"""One thread that runs the engine for all of a server's requests."""

import asyncio
import dataclasses
import queue
import threading
from collections.abc import AsyncGenerator

from mtp_ops.engine.generation import Generation, poll

_News = list[int] | Exception | None  # None comes after a reply's last token.


@dataclasses.dataclass(eq=False)
class _Job:
    generation: Generation
    news: asyncio.Queue[_News] = dataclasses.field(default_factory=asyncio.Queue)
    sent_tokens: int = 0
    is_wanted: bool = True


class StepLoop:
    """Make it on the event loop that reads the tokens."""

    def __init__(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._arrivals: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="mtp-ops steps", daemon=True)
        self._thread.start()

    async def tokens(self, generation: Generation) -> AsyncGenerator[int, None]:
        """Yields the tokens of its one reply, which leaves the batch when this is closed."""
        self._arrivals.put(job := _Job(generation))
        try:
            while (news := await job.news.get()) is not None:
                if isinstance(news, Exception):
                    raise news
                for token in news:
                    yield token
        finally:
            job.is_wanted = False

    def close(self) -> None:
        """Waits for the running step. Replies that have not ended never will."""
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        jobs: list[_Job] = []
        while True:
            while not jobs or not self._arrivals.empty():
                if (arrival := self._arrivals.get()) is None:
                    return
                jobs.append(arrival)
            # Arrivals join and unwanted replies leave before the step, which serves them all.
            jobs = self._poll(jobs, steps=False)
            jobs = self._poll(jobs, steps=True)

    def _poll(self, jobs: list[_Job], steps: bool) -> list[_Job]:
        """Returns the jobs that go on."""
        mail: list[tuple[_Job, _News]] = []
        going = []
        for job in jobs:
            generation = job.generation
            if job.is_wanted:
                try:
                    runs, steps = steps, False
                    poll(generation, runs)
                except Exception as error:
                    generation.close()
                    mail.append((job, error))
                    continue
                if new := generation.result.tokens[0][job.sent_tokens :]:
                    job.sent_tokens += len(new)
                    mail.append((job, new))
            if job.is_wanted and generation.unfinished:
                going.append(job)
            else:
                generation.close()
                mail.append((job, None))
        if mail:  # All of it goes at once, since waking the event loop gives up the GIL.
            self._event_loop.call_soon_threadsafe(_deliver, mail)
        return going


def _deliver(mail: list[tuple[_Job, _News]]) -> None:
    for job, news in mail:
        job.news.put_nowait(news)
