"""The host's part in the middle of a step: grammars' masks, and processors written in Python."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtp_ops.engine.plan import Sequence
from mtp_ops.engine.plan_output import PlanOutput, Trees
from mtp_ops.engine.request import Request
from mtp_ops.runtime.cuda_graphs import run_between_pieces
from mtp_ops.spec_decode.samplers import Sampler, SamplingTensors

# Reads the outputs of earlier plans, and returns the sequences that are still running.
CatchUp = Callable[[], Collection[Sequence]]


class HostBatch(NamedTuple):
    sequences: list[Sequence]
    sampler: Sampler
    sampling: SamplingTensors | None
    trees: Trees | None  # None after a prefill, when there are no drafts.
    catch_up: CatchUp
    output: PlanOutput


class HostWork:
    """A graph calls the same functions at each replay, so they find the batch here."""

    _batch: HostBatch

    @contextlib.contextmanager
    def serving(self, batch: HostBatch) -> Iterator[None]:
        self._batch = batch
        try:
            yield
        finally:
            del self._batch

    def fill_masks(self, masks: Tensor) -> None:
        """Writes ``[B, N, words]``. The layers are queued already, and hide the time."""
        run_between_pieces(self._fill_masks, masks)

    def override(self, logits: Tensor, targets: Tensor) -> None:
        """Replaces the targets along the path that a request's processor leads to."""
        run_between_pieces(self._override, logits, targets)

    def _fill_masks(self, masks: Tensor) -> None:
        staged = torch.empty(masks.shape, dtype=masks.dtype, device="cpu", pin_memory=masks.is_cuda)
        rows = staged.numpy()
        rows.fill(-1)
        for row, request, tokens, parents in self._rows():
            if request.grammar is not None:
                with self._batch.output.noting_errors(request):
                    request.grammar.fill_masks(request.reply, tokens, parents, rows[row])
        masks.copy_(staged, non_blocking=True)

    def _override(self, logits: Tensor, targets: Tensor) -> None:
        for row, request, tokens, parents in self._rows():
            if request.processor is None:
                continue
            nodes, new = [0], list[int]()
            with self._batch.output.noting_errors(request):
                # A node's row is processed only once the text has reached it.
                while nodes and not request.reason_to_end(new):
                    new.append(token := self._pick(request, new, row, logits[row, nodes[0]]))
                    targets[row, nodes] = token
                    is_next = np.isin(parents, nodes) & np.equal(tokens, token)
                    nodes = is_next.nonzero()[0].tolist()

    def _pick(self, request: Request, new: list[int], row: int, logits: Tensor) -> int:
        """A step runs again after another call's error, but a processor sees each place once."""
        assert request.processor is not None
        text, (_, sampler, sampling, *_) = request.tokens + new, self._batch
        index = len(text) - request.prompt_length
        if index == len(request.processed_tokens):
            scores = request.processor(text, logits[None].to(torch.float32, copy=True))
            if sampling is not None:
                sampling = SamplingTensors._make(each[row : row + 1] for each in sampling)
            place = torch.full((1, 1), len(text), device=logits.device)
            request.processed_tokens.append(int(sampler.pick(scores[None], sampling, place)))
        return request.processed_tokens[index]

    def _rows(self) -> Iterator[tuple[int, Request, list[int], list[int]]]:
        """Yields the rows that will get new tokens, each with its tree's tokens and parents."""
        sequences, _, _, trees, catch_up, _ = self._batch
        if trees is None:
            starting = (pair for pair in enumerate(sequences) if not pair[1].resumes)
            yield from ((row, s.request, s.request.tokens[-1:], [-1]) for row, s in starting)
            return
        running = set(catch_up())
        tokens, parents = trees.read()
        for row, sequence in enumerate(sequences):
            if sequence in running:
                yield row, sequence.request, tokens[row], parents[row]
