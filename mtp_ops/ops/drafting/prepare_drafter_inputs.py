"""Pairs each hidden state with the token that follows it, for the drafter's first pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.drafting.history_rows import PackedStep, take
from mtp_ops.ops.sampling import packed_batch
from mtp_ops.runtime import bindings, checks, registry

MASKED = -1


class DrafterInputs(NamedTuple):
    """Packed: the context requests' rows, then W for each generation request."""

    ids: Tensor  # [rows], in input_ids' dtype and never negative
    hidden: Tensor  # [rows, H]
    positions: Tensor  # [rows], of the hidden state, in past_lens' dtype; -1 masks a row
    last_rows: Tensor  # [B], in seq_lens' dtype; -1 for a request with no rows to read


def prepare_drafter_inputs(
    past_tokens: Tensor,
    past_hidden: Tensor,
    slots: Tensor,
    input_ids: Tensor,
    hidden: Tensor,
    seq_lens: Tensor,
    accepted_tokens: Tensor,
    num_accepted: Tensor,
    *,
    past_lens: Tensor,
    next_chunk_tokens: Tensor | None = None,
    num_contexts: int = 0,
) -> DrafterInputs:
    """Call it after :func:`update_history`, with the same arguments.

    A context request gives its own rows, and a generation request its window; in both the ids move
    left by one, and the newest accepted token comes last. ``past_lens`` ``[B]`` counts the tokens
    in the target's cache before the step. Where ``next_chunk_tokens`` ``[C]`` is not -1, the prompt
    goes on with that token, which comes last instead. Window rows from before the sequence's start
    are masked. So is a request whose slot is out of range, or a context's rows, or a generation's
    count.
    """
    checks.tensors(
        past_tokens=past_tokens,
        past_hidden=past_hidden,
        slots=slots,
        input_ids=input_ids,
        hidden=hidden,
        seq_lens=seq_lens,
        accepted_tokens=accepted_tokens,
        num_accepted=num_accepted,
        past_lens=past_lens,
    )
    checks.optional_tensors(next_chunk_tokens=next_chunk_tokens)
    results = torch.ops.mtp.prepare_drafter_inputs(
        past_tokens, past_hidden, slots, input_ids, hidden, seq_lens, accepted_tokens, num_accepted,
        past_lens, next_chunk_tokens, num_contexts=checks.integer("num_contexts", num_contexts),
    )  # fmt: skip
    return DrafterInputs(*results)


class _Call(NamedTuple):
    step: PackedStep
    accepted: Tensor
    past_lens: Tensor
    next_chunk_tokens: Tensor | None
    context_rows: int


def _checked(
    past_tokens: Tensor,
    past_hidden: Tensor,
    slots: Tensor,
    input_ids: Tensor,
    hidden: Tensor,
    seq_lens: Tensor,
    accepted_tokens: Tensor,
    num_accepted: Tensor,
    past_lens: Tensor,
    next_chunk_tokens: Tensor | None = None,
    *,
    num_contexts: int = 0,
) -> _Call:
    step = PackedStep(
        past_tokens, past_hidden, slots, input_ids, hidden, seq_lens, num_accepted, num_contexts
    )
    step.check()
    checks.dimensions("accepted_tokens", accepted_tokens, "B", "K + 1")
    width = max(accepted_tokens.shape[1], 1)
    checks.ids("accepted_tokens", accepted_tokens, (step.requests, width), "to match slots")
    checks.ids("past_lens", past_lens, slots.shape, "to match slots")
    packed_batch.check_next_chunk_tokens(next_chunk_tokens, num_contexts, step.requests)
    checks.same_device(
        "hidden",
        hidden,
        accepted_tokens=accepted_tokens,
        past_lens=past_lens,
        next_chunk_tokens=next_chunk_tokens,
    )
    generations = step.requests - num_contexts
    context_rows = hidden.shape[0] - generations * width
    if context_rows < 0 or (context_rows > 0 and num_contexts == 0):
        raise ValueError(
            f"hidden must have {width} rows for each of {generations} generation requests, after "
            f"those of {num_contexts} context requests, got {hidden.shape[0]}"
        )
    checks.within_limit(window_rows=generations * step.window)
    return _Call(step, accepted_tokens, past_lens, next_chunk_tokens, context_rows)


def _fake(call: _Call) -> tuple[Tensor, ...]:
    step = call.step
    rows = call.context_rows + (step.requests - step.contexts) * step.window
    return (
        step.input_ids.new_empty(rows),
        step.hidden.new_empty(rows, step.hidden.shape[1]),
        call.past_lens.new_empty(rows),
        step.seq_lens.new_empty(step.requests),
    )


def _context_part(call: _Call) -> tuple[Tensor, DrafterInputs]:
    """Which rows are live, and the results as if they all were."""
    step, contexts = call.step, slice(call.step.contexts)
    offsets = packed_batch.reference_offsets(step.seq_lens[contexts])
    starts, ends = offsets[:-1], offsets[1:]
    live = step.has_slot()[contexts] & (ends <= call.context_rows)
    final = call.accepted[contexts, 0]
    if call.next_chunk_tokens is not None:
        following = call.next_chunk_tokens[contexts]
        final = torch.where(following >= 0, following, final)

    rows = torch.arange(call.context_rows, device=offsets.device)
    owners = torch.searchsorted(ends, rows, right=True)
    ids = torch.where(
        rows + 1 < take(ends, owners), take(step.input_ids, rows + 1), take(final, owners)
    )
    positions = take(call.past_lens[contexts] - starts, owners) + rows
    last_rows = torch.where(live & (ends > starts), ends - 1, MASKED)
    inputs = DrafterInputs(ids, step.hidden[: call.context_rows], positions, last_rows)
    return take(live, owners) & (owners < step.contexts), inputs


def _generation_part(call: _Call) -> tuple[Tensor, DrafterInputs]:
    step, rest = call.step, slice(call.step.contexts, None)
    counts, slots = step.num_accepted[rest, None].long(), step.slots[rest]
    live = step.has_slot()[rest] & ((counts >= 1) & (counts <= call.accepted.shape[1]))[:, 0]
    newest = call.accepted[rest].gather(1, (counts - 1).where(live[:, None], 0))
    ids = torch.cat([take(step.past_tokens, slots), newest], 1)[:, 1:]
    positions = (
        call.past_lens[rest, None] + counts + torch.arange(-step.window, 0, device=ids.device)
    )
    ends = call.context_rows + step.window * torch.arange(1, len(slots) + 1, device=ids.device)
    last_rows = torch.where(live & (step.window > 0), ends - 1, MASKED)
    hidden = take(step.past_hidden, slots).flatten(0, 1)
    inputs = DrafterInputs(ids.flatten(), hidden, positions.flatten(), last_rows)
    return live[:, None].expand(-1, step.window).flatten(), inputs


def _reference(call: _Call) -> tuple[Tensor, ...]:
    live_contexts, contexts = _context_part(call)
    live_generations, generations = _generation_part(call)
    live = torch.cat([live_contexts, live_generations])
    ids, hidden, positions, last_rows = map(torch.cat, zip(contexts, generations, strict=True))
    filled = (
        ids.clamp(min=0).where(live, 0),
        hidden.where(live[:, None], 0),
        positions.clamp(min=MASKED).where(live, MASKED),
        last_rows,
    )
    return registry.filled(_fake(call), filled)


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    step = call.step
    ids, hidden, positions, last_rows = results = _fake(call)
    if not step.requests:
        return results
    drafter = bindings.extension.DrafterInputs(
        *map(bindings.ids, (call.accepted, call.past_lens, call.next_chunk_tokens, ids)),
        hidden.data_ptr(),
        bindings.ids(positions),
        bindings.ids(last_rows),
    )
    with bindings.launching(hidden) as queue:
        # Only context requests are found through the offsets.
        offsets = (
            packed_batch.row_offsets(queue, step.seq_lens[: step.contexts])
            if step.contexts
            else None
        )
        bindings.extension.prepare_drafter_inputs(queue, step.native(offsets), drafter)
    return results


registry.register(
    "prepare_drafter_inputs(Tensor past_tokens, Tensor past_hidden, Tensor slots, Tensor input_ids,"
    " Tensor hidden, Tensor seq_lens, Tensor accepted_tokens, Tensor num_accepted,"
    " Tensor past_lens, Tensor? next_chunk_tokens=None, *, SymInt num_contexts=0)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
