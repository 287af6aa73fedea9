"""Lossy acceptance for a reasoning model's thinking phase."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.sampling import packed_batch
from mtp_ops.ops.sampling.packed_batch import Accepted, DraftBatch
from mtp_ops.runtime import bindings, checks, registry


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
    """:func:`accept_drafts`, but while a request thinks, a draft also passes if it is among the
    ``top_k`` and its probability is within ``delta[slots[b]]`` of the best one.

    ``delta`` ``[S]`` is updated: ``begin_think`` sets it to ``relaxed_delta`` and ``end_think`` to
    0, from the very next token. Zero it when a slot is assigned. The packed ``input_ids``, with
    ``seq_lens`` ``[B]``, are scanned for the last marker of each context request. Where
    ``next_chunk_tokens`` ``[C]`` is not -1 the prompt goes on, so the output is no marker.

    Lower ids rank first in a tie. A logit of -inf never passes as a runner-up, and a row with NaN
    or +inf passes only its argmax. A slot outside the pool accepts nothing: its count is 0.
    """
    checks.tensors(logits=logits, draft_tokens=draft_tokens, delta=delta, slots=slots)
    checks.optional_tensors(
        input_ids=input_ids, seq_lens=seq_lens, next_chunk_tokens=next_chunk_tokens
    )
    return torch.ops.mtp.accept_drafts_relaxed(
        logits,
        draft_tokens,
        delta,
        slots,
        input_ids,
        seq_lens,
        next_chunk_tokens,
        top_k=checks.integer("top_k", top_k, least=1),
        relaxed_delta=checks.number("relaxed_delta", relaxed_delta),
        begin_think=checks.integer("begin_think", begin_think),
        end_think=checks.integer("end_think", end_think),
        num_contexts=checks.integer("num_contexts", num_contexts),
    )


class _Call(NamedTuple):
    logits: Tensor
    batch: DraftBatch
    delta: Tensor
    slots: Tensor
    input_ids: Tensor | None
    seq_lens: Tensor | None
    next_chunk_tokens: Tensor | None
    top_k: int
    relaxed_delta: float
    begin_think: int
    end_think: int


def _checked(
    logits: Tensor,
    draft_tokens: Tensor,
    delta: Tensor,
    slots: Tensor,
    input_ids: Tensor | None = None,
    seq_lens: Tensor | None = None,
    next_chunk_tokens: Tensor | None = None,
    *,
    top_k: int,
    relaxed_delta: float,
    begin_think: int,
    end_think: int,
    num_contexts: int = 0,
) -> _Call:
    packed_batch.check_logits(logits)
    batch = DraftBatch.checked("logits", logits, draft_tokens, num_contexts)
    checks.dtype_in("delta", delta, checks.VALUE_DTYPES)
    checks.dimensions("delta", delta, "S")
    checks.writable("delta", delta)
    checks.ids("slots", slots, (batch.requests,), "to match the requests")
    if (input_ids is None) != (seq_lens is None):
        given = "seq_lens" if input_ids is None else "input_ids"
        raise ValueError(f"input_ids and seq_lens must be given together, got only {given}")
    if input_ids is not None and seq_lens is not None:
        checks.dtype_in("input_ids", input_ids, checks.ID_DTYPES)
        checks.dimensions("input_ids", input_ids, "tokens")
        checks.within_limit(input_ids=input_ids.shape[0])
        checks.ids("seq_lens", seq_lens, (batch.requests,), "to match the requests")
    packed_batch.check_next_chunk_tokens(next_chunk_tokens, num_contexts, batch.requests)
    checks.integer("top_k", top_k, least=1)
    if not relaxed_delta >= 0:
        raise ValueError(f"relaxed_delta must not be negative, got {relaxed_delta}")
    if begin_think == end_think:
        raise ValueError(f"begin_think and end_think must differ, got {begin_think} for both")
    prompts = {"input_ids": input_ids, "seq_lens": seq_lens, "next_chunk_tokens": next_chunk_tokens}
    checks.same_device("logits", logits, delta=delta, slots=slots, **prompts)
    return _Call(
        logits, batch, delta, slots, input_ids, seq_lens, next_chunk_tokens,
        top_k, relaxed_delta, begin_think, end_think,
    )  # fmt: skip


def _after(call: _Call, tokens: Tensor, delta: Tensor) -> Tensor:
    delta = torch.where(tokens == call.begin_think, call.relaxed_delta, delta)
    return torch.where(tokens == call.end_think, 0.0, delta)


def _last_markers(call: _Call) -> Tensor:
    """``[B]``: the last marker in each context request's rows, or NO_TOKEN."""
    batch, ids = call.batch, call.input_ids
    if ids is None or call.seq_lens is None:
        return call.slots.new_full((batch.requests,), packed_batch.NO_TOKEN)
    # Numbered from 1, after a row that stands for none.
    ids = torch.nn.functional.pad(ids.long(), (1, 0), value=packed_batch.NO_TOKEN)
    is_marker = (ids == call.begin_think) | (ids == call.end_think)
    latest = (torch.arange(len(ids), device=ids.device) * is_marker).cummax(0).values
    offsets = packed_batch.reference_offsets(call.seq_lens)[: batch.contexts + 1]
    found = latest[offsets[1:].clamp(max=len(ids) - 1)]
    markers = ids[found * (found > offsets[:-1])]
    return torch.nn.functional.pad(markers, (0, batch.drafts.shape[0]), value=packed_batch.NO_TOKEN)


def _reference(call: _Call) -> Accepted:
    batch, logits = call.batch, call.logits.float()
    drafts = batch.draft_grid()
    draft = batch.per_row(drafts)[:, None]
    column = draft.clamp(0, logits.shape[1] - 1)
    drafted = logits.gather(1, column)
    earlier = torch.arange(logits.shape[1], device=logits.device) < draft
    ahead = torch.where(earlier, logits >= drafted, logits > drafted).sum(1, keepdim=True)
    in_top = (ahead < call.top_k) & (column == draft) & drafted.isfinite()
    probabilities = logits.softmax(1, dtype=torch.float64).float()  # an fp32 sum would drift
    draft_probability = batch.grid(probabilities.gather(1, column).where(in_top, torch.nan)[:, 0])
    best_probability, best = batch.grid(probabilities.amax(1)), batch.grid(logits.argmax(1))

    live = (call.slots >= 0) & (call.slots < call.delta.shape[0])
    pool = torch.nn.functional.pad(call.delta.float(), (0, 1))
    delta = _after(call, _last_markers(call), pool[call.slots.where(live, -1)])
    going = torch.arange(batch.requests, device=logits.device) >= batch.contexts
    passed = torch.zeros_like(going, dtype=torch.int64)
    for depth in range(batch.width - 1):
        near = (delta > 0) & (draft_probability[:, depth] >= best_probability[:, depth] - delta)
        going = going & (near | (drafts[:, depth] == best[:, depth]))
        delta = _after(call, drafts[:, depth], delta).where(going, delta)
        passed += going
    last = best.gather(1, passed[:, None])[:, 0]

    final = _after(call, last, delta)
    if call.next_chunk_tokens is not None:
        contexts = slice(batch.contexts)
        final[contexts] = final[contexts].where(
            call.next_chunk_tokens[contexts] < 0, delta[contexts]
        )
    if batch.requests:
        packed_batch.write_slots(call.delta, call.slots, live, final)
    return batch.results(passed.where(live, -1), last)


def _kernel(call: _Call) -> Accepted:
    batch, logits = call.batch, call.logits
    results = batch.allocate()
    if not batch.requests:
        return results
    with bindings.launching(logits) as queue:
        offsets = None
        if batch.contexts and call.seq_lens is not None:
            offsets = packed_batch.row_offsets(queue, call.seq_lens[: batch.contexts])
        relaxation = bindings.extension.Relaxation(
            bindings.values(call.delta),
            bindings.ids(call.slots),
            min(call.top_k, logits.shape[1]),
            call.relaxed_delta,
            call.begin_think,
            call.end_think,
            bindings.ids(call.input_ids),
            bindings.address(offsets),
            bindings.ids(call.next_chunk_tokens),
        )
        scratch = packed_batch.span_scratch(logits)
        bindings.extension.accept_drafts_relaxed(
            queue, bindings.values(logits), batch.native(results), relaxation, scratch.data_ptr()
        )
    torch.autograd.graph.increment_version(call.delta)
    return results


registry.register(
    "accept_drafts_relaxed(Tensor logits, Tensor draft_tokens, Tensor(a!) delta, Tensor slots,"
    " Tensor? input_ids=None, Tensor? seq_lens=None, Tensor? next_chunk_tokens=None, *,"
    " SymInt top_k, float relaxed_delta, SymInt begin_think, SymInt end_think,"
    " SymInt num_contexts=0) -> (Tensor, Tensor)",
    _checked,
    fake=lambda call: call.batch.allocate(),
    reference=_reference,
    kernel=_kernel,
)
