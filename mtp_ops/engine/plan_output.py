"""Brings the results of a plan to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.engine import outputs
from mtp_ops.engine.outputs import StepTree
from mtp_ops.engine.plan import Chunk, Plan, Sequence
from mtp_ops.parallel.cpu_group import CpuGroup


class SequenceOutput(NamedTuple):
    sequence: Sequence
    tokens: list[int]  # All that were accepted, also past a stop id or the limit.
    finite_tokens: int  # So many of those came from finite keys and values.
    tree: StepTree | None = None


class PlanOutput:
    """Each ``add`` queues a copy, so that later work may overwrite the tensor."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._prefill: tuple[list[Chunk], Tensor] | None = None
        self._reports: list[tuple[list[Sequence], Tensor, Tensor | None]] = []
        self._copied: torch.cuda.Event | None = None

    def add_prefill(self, chunks: list[Chunk], finite: Tensor) -> None:
        self._prefill = chunks, self._copy(finite)

    def add_report(
        self, sequences: list[Sequence], report: Tensor, trees: Tensor | None = None
    ) -> None:
        """``trees`` is ``[2, B, N]``: the tokens that the step checked, and their parents."""
        own_trees = None if trees is None else self._copy(trees)
        self._reports.append((sequences, self._copy(report), own_trees))

    def wait(self, cpu_group: CpuGroup) -> None:
        if self._copied is not None:
            cpu_group.wait(self._copied)

    def overflowed_chunks(self) -> list[Chunk]:
        """Returns those in which a key or a value was not finite."""
        if self._prefill is None:
            return []
        (chunks, finite), first, overflowed = self._prefill, 0, []
        flags = finite.numpy()
        for chunk in chunks:
            if not flags[first : (first := first + chunk.end - chunk.start)].all():
                overflowed.append(chunk)
        return overflowed

    def sequence_outputs(self) -> list[SequenceOutput]:
        """Leaves out the start of a sequence that resumes, which gives no new token."""
        results = []
        resumed = {chunk.sequence for chunk in self.plan.chunks if chunk.sequence.resumes}
        for sequences, report, trees in self._reports:
            rows = enumerate(zip(sequences, report.tolist(), strict=False))
            for row, (sequence, (count, finite_tokens, *padded)) in rows:
                tokens, tree = padded[:count], None
                if trees is not None:
                    drafts, parents = trees[:, row].tolist()
                    tree = outputs.tree_along(drafts, parents, tokens[:-1])
                if sequence not in resumed:
                    results.append(SequenceOutput(sequence, tokens, finite_tokens, tree))
        return results

    def _copy(self, tensor: Tensor) -> Tensor:
        copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        if tensor.is_cuda:
            self._copied = torch.cuda.current_stream().record_event()
        return copy
