"""Brings the results of a plan to the host."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.engine import outputs
from mtp_ops.engine.call import Drafted
from mtp_ops.engine.outputs import StepTree, TokenLogprobs
from mtp_ops.engine.plan import Chunk, Plan, Sequence
from mtp_ops.engine.request import Request
from mtp_ops.parallel.cpu_group import CpuGroup
from mtp_ops.spec_decode.samplers import Logprobs


class SequenceOutput(NamedTuple):
    sequence: Sequence
    tokens: list[int]  # All that were accepted, also past a stop id or the limit.
    finite_tokens: int  # So many of those came from finite keys and values.
    drafts: Drafted | None  # None for the first token, which comes from the prompt.
    tree: StepTree | None
    logprobs: list[TokenLogprobs]  # It is empty unless the request asks for them.


class Trees:
    """The tokens ``[B, N]`` that a step will check, and their parents, on their way to the host."""

    def __init__(self, tokens: Tensor, parents: Tensor, cpu_group: CpuGroup) -> None:
        self._both, self._copied = _copy(torch.stack([tokens, parents]))
        self._cpu_group = cpu_group

    def read(self) -> list[list[list[int]]]:
        if self._copied is not None:
            self._cpu_group.wait(self._copied)
        return self._both.tolist()


class _Report(NamedTuple):
    sequences: list[Sequence]
    rows: Tensor
    logprobs: Logprobs | None
    trees: Trees | None


class PlanOutput:
    """Each ``add`` queues a copy, so that later work may overwrite the tensor."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.errors: dict[int, Exception] = {}  # by call
        self._prefill: tuple[list[Chunk], Tensor] | None = None
        self._reports: list[_Report] = []
        self._copied: torch.cuda.Event | None = None

    def add_prefill(self, chunks: list[Chunk], finite: Tensor) -> None:
        self._prefill = chunks, self._copy(finite)

    def add_report(
        self,
        sequences: list[Sequence],
        report: Tensor,
        logprobs: Logprobs | None,
        trees: Trees | None = None,
    ) -> None:
        logprobs = logprobs and Logprobs._make(map(self._copy, logprobs))
        self._reports.append(_Report(sequences, self._copy(report), logprobs, trees))

    @contextlib.contextmanager
    def noting_errors(self, request: Request) -> Iterator[None]:
        """Wraps the request's own code, whose failure should end its call and no other."""
        try:
            yield
        except StopIteration as error:  # A stream's caller would take this for its end.
            wrapped = RuntimeError("a logits processor raised StopIteration")
            wrapped.__cause__ = error
            self.errors.setdefault(request.call_id, wrapped)
        except Exception as error:
            self.errors.setdefault(request.call_id, error)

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
        for sequences, report, logprobs, trees in self._reports:
            rows = enumerate(zip(sequences, report.tolist(), strict=False))
            drafts, parents = (None, None) if trees is None else trees.read()
            for row, (sequence, (count, finite_tokens, foreseen, *padded)) in rows:
                tokens, tree, scored = padded[:count], None, []
                if drafts and parents:
                    tree = outputs.tree_along(drafts[row], parents[row], tokens[:-1])
                if logprobs is not None and (k := sequence.request.logprobs) is not None:
                    scored = _token_logprobs(logprobs, row, count, k)
                if sequence not in resumed:
                    fate = self._drafted(sequence, count - 1, foreseen)
                    results.append(
                        SequenceOutput(sequence, tokens, finite_tokens, fate, tree, scored)
                    )
        return results

    def _drafted(self, sequence: Sequence, accepted: int, foreseen: int) -> Drafted | None:
        if (in_hand := self.plan.drafts_in_hand.get(sequence)) is None:
            return None
        trials = min(accepted + 1, in_hand)
        return Drafted(
            self.plan.lengths.checked, accepted, min(accepted + foreseen, trials), trials
        )

    def _copy(self, tensor: Tensor) -> Tensor:
        copy, self._copied = _copy(tensor)
        return copy


def _copy(tensor: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
    """Returns a copy on the host, which is complete once the event has passed."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
    return copy, torch.cuda.current_stream().record_event() if tensor.is_cuda else None


def _token_logprobs(logprobs: Logprobs, row: int, count: int, k: int) -> list[TokenLogprobs]:
    values = logprobs.values.numpy()[row, :count, : 1 + k].tolist()
    ids = logprobs.top_ids.numpy()[row, :count, :k].tolist()
    return [
        TokenLogprobs(chosen, dict(zip(top_ids, best, strict=True)))
        for (chosen, *best), top_ids in zip(values, ids, strict=True)
    ]
