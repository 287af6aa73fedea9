"""One generation: prefills the prompts, then queues steps and reads their reports.

Ranks with collectives between them must run the same passes on the same shapes. So whatever shapes
a pass is the largest that any of them needs, and all go on until the last has finished.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtp_ops.decoding import acceptors, results
from mtp_ops.decoding.engine import Engine, bucket, reach_bucket
from mtp_ops.decoding.job import Job, Sampling, Seed
from mtp_ops.decoding.results import GenerationResult, Statistics, StepTree
from mtp_ops.parallel.cpu_group import CpuGroup

# Room for this many new tokens is set aside at the start; past that the cache grows.
_FIRST_ROOM = 1024
# Fewer rows are no faster, and a single row would need its own compilation.
_SMALLEST_SHRUNK_BATCH = 4
_STEPS_PER_DRAW = 64


class _Uniforms:
    """Each request draws from its own stream, so its tokens do not depend on its neighbours."""

    def __init__(self, seeds: list[Seed], slots: int, width: int, device: torch.device) -> None:
        self._generators = [
            np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(branch,)))
            for seed, branch in seeds
        ]
        self._shape, self._device = (slots, _STEPS_PER_DRAW, width), device
        self._steps: list[Tensor] = []

    def fill(self, uniforms: Tensor, slots: Tensor) -> None:
        if not self._steps:
            table = torch.zeros(
                self._shape, dtype=torch.float32, device="cpu", pin_memory=uniforms.is_cuda
            )
            for own, generator in zip(table.numpy(), self._generators, strict=False):
                generator.random(dtype=np.float32, out=own)
            self._steps = list(table.to(self._device, non_blocking=True).unbind(1))
        torch.index_select(self._steps.pop(), 0, slots, out=uniforms)


class _Report:
    """A step's tokens, on their way to the host."""

    def __init__(self, report: Tensor, requests: list[int], trees: Tensor | None = None) -> None:
        self._requests = requests
        self._copy = report.to("cpu", non_blocking=report.is_cuda, copy=True)
        self._trees = None if trees is None else trees.to("cpu", non_blocking=trees.is_cuda)
        self._copied = torch.cuda.current_stream().record_event() if report.is_cuda else None

    def wait(self, cpu_group: CpuGroup) -> int:
        """Until the report has arrived. Returns a request that has overflowed, or else -1."""
        if self._copied is not None:
            cpu_group.wait(self._copied)
        self._rows: list[list[int]] = self._copy.tolist()
        return max(
            (self._requests[i] for i, row in enumerate(self._rows) if row[-1] > 0), default=-1
        )

    def read(self) -> Iterator[tuple[int, list[int], int, StepTree | None]]:
        """For each request that was live: its number, its new tokens, how many were accepted, and
        its tree if that was recorded.
        """
        for row, (*padded, accepted, _) in enumerate(self._rows):
            if tokens := [token for token in padded if token >= 0]:
                tree = None
                if self._trees is not None:
                    drafts, parents = self._trees[:, row].tolist()
                    tree = results.tree_along(drafts, parents, tokens[: accepted - 1])
                yield self._requests[row], tokens, accepted, tree


def _refuse_overflow(requests: list[int]) -> None:
    """Of each rank, a request that has overflowed, or -1. All ranks raise alike."""
    for rank, request in enumerate(requests):
        if request >= 0:
            where = f" on rank {rank}" if len(requests) > 1 else ""
            raise RuntimeError(
                f"the model's keys or values for prompts[{request}]{where} hold NaN or infinity, "
                f"so its text would be wrong. Check the weights; a model that overflows in fp16 "
                f"may run in bf16"
            )


class _Progress(NamedTuple):
    wanted: int  # whether any tokens are still awaited
    live: int  # requests
    most_left: int  # tokens that a request may still get
    reach: int  # of the next step
    later_reach: int  # of the one after it


class Generation:
    """Yields each prompt's new tokens, step by step. ``result`` has all of them so far."""

    result: GenerationResult

    def __init__(self, engine: Engine, job: Job, prefill_chunk: int, record_trees: bool) -> None:
        own = (len(job.prompts), bool(job.sampling), bool(job.sampling and job.sampling.filters))
        requests, samples, filters = engine.cpu_group.most("starting a generation", *own)
        if samples and not job.sampling:
            job = dataclasses.replace(job, sampling=Sampling.greedy(len(job.prompts)))
        self._engine, self._job, self._prefill_chunk = engine, job, prefill_chunk
        self._accept = acceptors.choose(engine.config, bool(samples), bool(filters))
        self._slots, self._wanted, self._ended = bucket(requests), True, False
        self._width = engine.config.max_draft_len + 1
        self._overhang, self._records_trees = engine.passes.drafter.overhang, record_trees
        self._stop_ids = set(job.stop_ids)
        self._live = {request for request, budget in enumerate(job.budgets) if budget}
        self._counts = [0] * len(job.prompts)  # apart from the result, which the caller may change
        self._reports: collections.deque[_Report] = collections.deque()
        # Kept by the engine in place of this object, which would make a cycle.
        self._claim: object = None
        stats = Statistics([0] * engine.config.max_draft_len)
        self.result = GenerationResult([[] for _ in job.prompts], stats, [[] for _ in job.prompts])

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> list[list[int]]:
        if self._ended:
            raise StopIteration
        engine, was_live = self._engine, bool(self._live)
        with engine.working():
            progress = self._progress()
            if not progress.wanted:
                self._ended = True
                raise StopIteration
            if self._claim is not None and engine.owner is not self._claim:
                raise RuntimeError(
                    "this stream cannot go on: it failed, or the decoder has since begun another "
                    "generation, which took over its caches"
                )
            engine.owner = None  # stays so if a step fails half-way
            with engine.cpu_group.in_collectives():
                if self._claim is None:
                    self._claim = object()
                    self._start()
                else:
                    self._queue_steps(progress)
                report = self._reports.popleft()
                overflowed = engine.cpu_group.exchange(
                    "reading a step", report.wait(engine.cpu_group)
                )
            _refuse_overflow(overflowed)
            new_tokens = self._read_report(report)
            engine.owner = self._claim
        if was_live and not self._live:
            results.warn_if_useless(self.result.stats)
        return new_tokens

    def close(self) -> None:
        """Ends the stream. If other ranks still need this one, it first steps until they end."""
        self._wanted, self._ended = False, self._ended or self._engine.closed
        for _ in self:
            pass

    def _progress(self) -> _Progress:
        """The most of any rank."""
        budgets, counts, live = self._job.budgets, self._counts, self._live
        own = _Progress(
            self._wanted and bool(live),
            len(live),
            max((budgets[request] - counts[request] for request in live), default=0),
            self._reach(0),
            self._reach(self._width),
        )
        return _Progress(*self._engine.cpu_group.most("taking a step", *own))

    def _reach(self, new_tokens: int) -> int:
        """Above every position in a step that starts after so many more tokens. The target
        needs room for every node, and the drafter goes on from the K + 1 that may be accepted.
        """
        job, counts = self._job, self._counts
        lengths = (
            len(job.prompts[r]) + min(counts[r] + new_tokens, job.budgets[r]) for r in self._live
        )
        longest = max(lengths, default=0)
        return reach_bucket(
            longest + max(self._engine.config.num_nodes, self._width + self._overhang)
        )

    def _start(self) -> None:
        engine, job = self._engine, self._job
        longest_prompt = max(map(len, job.prompts), default=0)
        needed = max(self._reach(_FIRST_ROOM), reach_bucket(longest_prompt + self._overhang))
        [capacity] = engine.cpu_group.most("setting memory aside", needed)
        engine.assign(self._slots, capacity)
        self._rows, self._requests = engine.rows(self._slots), list(range(self._slots))
        self._rows.reset(job)
        self._place_rows()
        engine.passes.is_stop.zero_()[job.stop_ids] = True
        self._uniforms = job.sampling and _Uniforms(
            job.sampling.seeds, self._slots, engine.config.num_nodes, engine.device
        )
        self._draw_uniforms()
        self._rows.report.fill_(-1)
        engine.prefill(self._rows, job.prompts, self._accept, self._prefill_chunk)
        self._reports.append(_Report(self._rows.report, self._requests))

    def _place_rows(self) -> None:
        torch.mul(self._rows.slots, self._engine.capacity, out=self._rows.starts)

    def _draw_uniforms(self) -> None:
        if self._uniforms:
            self._uniforms.fill(self._rows.uniforms, self._rows.slots)

    def _queue_steps(self, progress: _Progress) -> None:
        """A GPU is kept one step ahead of the host, unless that step is sure to be needless."""
        engine = self._engine
        self._drop_finished_rows(progress.live)
        while len(self._reports) < min(2 if engine.captures else 1, progress.most_left):
            reach = progress.later_reach if self._reports else progress.reach
            if reach > engine.capacity:
                engine.resize(self._slots, reach)
                self._place_rows()
            self._draw_uniforms()
            rows = self._rows
            trees = torch.stack([rows.tokens, rows.parents]) if self._records_trees else None
            engine.step(rows, self._accept, reach)
            self._reports.append(_Report(rows.report, self._requests, trees))

    def _drop_finished_rows(self, live: int) -> None:
        size = bucket(max(live, _SMALLEST_SHRUNK_BATCH))
        requests = self._requests
        if 2 * size <= len(requests):
            kept = sorted(range(len(requests)), key=lambda row: requests[row] not in self._live)[
                :size
            ]
            smaller = self._engine.rows(size)
            smaller.copy_from(self._rows, kept)
            self._rows, self._requests = smaller, [requests[row] for row in kept]

    def _read_report(self, report: _Report) -> list[list[int]]:
        new_tokens: list[list[int]] = [[] for _ in self._job.prompts]
        for request, tokens, accepted, tree in report.read():
            if tree is not None:
                self.result.trees[request].append(tree)
            if self._counts[request]:
                results.add_step(self.result.stats, accepted - 1, len(tokens))
            new_tokens[request] = tokens
            self.result.tokens[request] += tokens
            self._counts[request] += len(tokens)
            if tokens[-1] in self._stop_ids or self._counts[request] == self._job.budgets[request]:
                self._live.remove(request)
        return new_tokens
