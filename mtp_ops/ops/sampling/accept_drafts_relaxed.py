"""Accepts drafts lossily during a reasoning model's thinking phase."""

from dataclasses import KW_ONLY
from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.sampling import packed_batch
from mtp_ops.ops.sampling.packed_batch import Accepted, DraftBatch
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, Integer, Values


def accept_drafts_relaxed(
    logits: Tensor,
    draft_tokens: Tensor,
    delta: Tensor,
    slots: Tensor,
    *,
    top_k: int,
    relaxed_delta: float,
    begin_think: int,
    end_think: int,
    num_contexts: int = 0,
    input_ids: Tensor | None = None,
    seq_lens: Tensor | None = None,
    next_chunk_tokens: Tensor | None = None,
) -> Accepted:
    """Accepts as :func:`accept_drafts` does, but more freely while a request thinks.

    A draft then also passes if it is among the ``top_k`` and its probability is within
    ``delta[slots[b]]`` of the best one.

    ``delta`` ``[S]`` is updated: ``begin_think`` sets it to ``relaxed_delta`` and ``end_think`` to
    0, from the very next token. Zero it when a slot is assigned. The packed ``input_ids``, with
    ``seq_lens`` ``[B]``, are scanned for the last marker of each context request. Where
    ``next_chunk_tokens`` ``[C]`` is not -1 the prompt goes on, so the output is no marker.

    Lower ids rank first in a tie. A logit of -inf never passes as a runner-up, and a row with NaN
    or +inf passes only its argmax. A slot outside the pool accepts nothing: its count is 0.
    """
    return _AcceptDraftsRelaxed.dispatch(
        logits, draft_tokens, delta, slots, input_ids, seq_lens, next_chunk_tokens,
        top_k=top_k, relaxed_delta=relaxed_delta, begin_think=begin_think, end_think=end_think,
        num_contexts=num_contexts,
    )  # fmt: skip


@registry.register("accept_drafts_relaxed")
class _AcceptDraftsRelaxed(registry.Op):
    logits: Annotated[Tensor, Values("rows", "V")]
    draft_tokens: Annotated[Tensor, Ids("G", "K")]
    delta: Annotated[Tensor, Values("S", written=True)]
    slots: Tensor
    input_ids: Annotated[Tensor | None, Ids("tokens")] = None
    seq_lens: Tensor | None = None
    next_chunk_tokens: Tensor | None = None
    _: KW_ONLY
    top_k: Annotated[int, Integer(least=1)]
    relaxed_delta: Annotated[float, checks.not_negative]
    begin_think: int
    end_think: int
    num_contexts: int = 0

    def check(self) -> None:
        checks.logits(self.logits)
        self.batch = DraftBatch.checked("logits", self.logits, self.draft_tokens, self.num_contexts)
        requests = self.batch.requests
        checks.ids("slots", self.slots, (requests,), "to match the requests")
        if (self.input_ids is None) != (self.seq_lens is None):
            given = "seq_lens" if self.input_ids is None else "input_ids"
            raise ValueError(f"input_ids and seq_lens must be given together, got only {given}")
        if self.input_ids is not None and self.seq_lens is not None:
            checks.within_limit(input_ids=self.input_ids.shape[0])
            checks.ids("seq_lens", self.seq_lens, (requests,), "to match the requests")
        packed_batch.check_next_chunk_tokens(self.next_chunk_tokens, self.num_contexts, requests)
        if (marker := self.begin_think) == self.end_think:
            raise ValueError(f"begin_think and end_think must differ, got {marker} for both")

    def fake(self) -> Accepted:
        return self.batch.allocate()

    def reference(self) -> Accepted:
        batch, logits = self.batch, self.logits.float()
        drafts = batch.draft_grid()
        draft = batch.per_row(drafts)[:, None]
        column = draft.clamp(0, logits.shape[1] - 1)
        drafted = logits.gather(1, column)
        earlier = torch.arange(logits.shape[1], device=logits.device) < draft
        ahead = torch.where(earlier, logits >= drafted, logits > drafted).sum(1, keepdim=True)
        in_top = (ahead < self.top_k) & (column == draft) & drafted.isfinite()
        probabilities = logits.softmax(1, dtype=torch.float64).float()  # an fp32 sum would drift
        draft_probability = batch.grid(
            probabilities.gather(1, column).where(in_top, torch.nan)[:, 0]
        )
        best_probability, best = batch.grid(probabilities.amax(1)), batch.grid(logits.argmax(1))

        live = (self.slots >= 0) & (self.slots < self.delta.shape[0])
        pool = torch.nn.functional.pad(self.delta.float(), (0, 1))
        delta = self._after(self._last_markers(), pool[self.slots.where(live, -1)])
        going = torch.arange(batch.requests, device=logits.device) >= batch.contexts
        passed = torch.zeros_like(going, dtype=torch.int64)
        for depth in range(batch.width - 1):
            near = (delta > 0) & (draft_probability[:, depth] >= best_probability[:, depth] - delta)
            going = going & (near | (drafts[:, depth] == best[:, depth]))
            delta = self._after(drafts[:, depth], delta).where(going, delta)
            passed += going
        last = best.gather(1, passed[:, None])[:, 0]

        final = self._after(last, delta)
        if self.next_chunk_tokens is not None:
            contexts = slice(batch.contexts)
            final[contexts] = final[contexts].where(
                self.next_chunk_tokens[contexts] < 0, delta[contexts]
            )
        if batch.requests:
            packed_batch.write_slots(self.delta, self.slots, live, final)
        return batch.results(passed.where(live, -1), last)

    def _after(self, tokens: Tensor, delta: Tensor) -> Tensor:
        """Returns each request's delta once it has produced its entry of ``tokens``."""
        delta = torch.where(tokens == self.begin_think, self.relaxed_delta, delta)
        return torch.where(tokens == self.end_think, 0.0, delta)

    def _last_markers(self) -> Tensor:
        """Returns the last marker in each context request's rows, or NO_TOKEN, as ``[B]``."""
        batch, ids = self.batch, self.input_ids
        if ids is None or self.seq_lens is None:
            return self.slots.new_full((batch.requests,), packed_batch.NO_TOKEN)
        # The rows are numbered from 1, so that row 0 can stand for no marker.
        ids = torch.nn.functional.pad(ids.long(), (1, 0), value=packed_batch.NO_TOKEN)
        is_marker = (ids == self.begin_think) | (ids == self.end_think)
        latest = (torch.arange(len(ids), device=ids.device) * is_marker).cummax(0).values
        offsets = packed_batch.reference_offsets(self.seq_lens)[: batch.contexts + 1]
        found = latest[offsets[1:].clamp(max=len(ids) - 1)]
        markers = ids[found * (found > offsets[:-1])]
        return torch.nn.functional.pad(
            markers, (0, batch.drafts.shape[0]), value=packed_batch.NO_TOKEN
        )

    def kernel(self) -> Accepted:
        batch, logits = self.batch, self.logits
        results = batch.allocate()
        if not batch.requests:
            return results
        with bindings.launching(logits) as stream:
            offsets = None
            if batch.contexts and self.seq_lens is not None:
                offsets = packed_batch.row_offsets(stream, self.seq_lens[: batch.contexts])
            relaxation = bindings.extension.Relaxation(
                bindings.values(self.delta),
                bindings.ids(self.slots),
                min(self.top_k, logits.shape[1]),
                self.relaxed_delta,
                self.begin_think,
                self.end_think,
                bindings.ids(self.input_ids),
                bindings.address(offsets),
                bindings.ids(self.next_chunk_tokens),
            )
            scratch = packed_batch.span_scratch(logits)
            bindings.extension.accept_drafts_relaxed(
                stream,
                bindings.values(logits),
                batch.native(results),
                relaxation,
                scratch.data_ptr(),
            )
        torch.autograd.graph.increment_version(self.delta)
        return results
