"""Times a decoder, or transformers' own loop, on some batches."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from mtp_ops.bench.workload import Batch
from mtp_ops.engine.outputs import Statistics
from mtp_ops.hf.baseline import Baseline
from mtp_ops.hf.decoder import SpeculativeDecoder
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.runtime.bandwidth import time_when_idle


class Run(NamedTuple):
    """One batch's. A step serves the whole batch."""

    replies: list[list[int]]
    prefill_seconds: float
    step_seconds: float  # This is the time of all steps.
    steps: int
    stats: Statistics | None = None

    @property
    def seconds(self) -> float:
        return self.prefill_seconds + self.step_seconds


Contender = Callable[[Batch], Run]


def run_decoder(decoder: SpeculativeDecoder, batch: Batch) -> Run:
    device, prompts = decoder.model.device, with_full_mask(batch.prompts)
    start = time_when_idle(device)
    stream = decoder.stream(prompts, batch.lengths, [])
    next(stream)
    # The first step is already queued, so waiting for the device would count it as prefill.
    prefilled = perf_counter()
    steps = sum(1 for _ in stream)
    end, result = time_when_idle(device), stream.result
    return Run(result.tokens, prefilled - start, end - prefilled, steps, result.stats)


def run_baseline(baseline: Baseline, device: torch.device, batch: Batch) -> Run:
    """As when its replies stop by themselves, transformers runs all rows until the last ends."""
    longest, moments = max(batch.lengths), [time_when_idle(device)]
    rows = baseline.generate(batch.prompts, longest, lambda: moments.append(time_when_idle(device)))
    (start, prefilled), end = moments, time_when_idle(device)
    replies = [row[:length] for row, length in zip(rows, batch.lengths, strict=True)]
    return Run(replies, prefilled - start, end - prefilled, longest - 1)


def with_progress(batches: Sequence[Batch], task: str) -> tqdm:
    """The bar shows only on a terminal, and moves between the batches, off the clock."""
    return tqdm(batches, f"  {task}", unit="batch", leave=False, disable=None)


def warm_up(contender: Contender, batches: Sequence[Batch], compiles: bool) -> None:
    """The first pass compiles and grows the cache, which ends the graphs that it had captured."""
    for task in ["compiling, which can take minutes"] * compiles + ["warming up"]:
        for batch in with_progress(batches, task):
            contender(batch)


def fastest_runs(contender: Contender, batches: Sequence[Batch], repeats: int) -> list[Run]:
    """Returns one for each batch. Whatever else the machine does can only add time."""
    passes = [
        [contender(batch) for batch in with_progress(batches, f"timing {number} of {repeats}")]
        for number in range(1, repeats + 1)
    ]
    return [min(runs, key=lambda run: run.seconds) for runs in zip(*passes, strict=True)]
