"""Keeps each request's newest tokens and hidden states, for vanilla MTP's window."""

import torch
from torch import Tensor

from mtp_ops.ops.drafting.history_rows import PackedStep, take
from mtp_ops.ops.sampling import packed_batch
from mtp_ops.runtime import bindings, checks, registry


def update_history(
    past_tokens: Tensor,
    past_hidden: Tensor,
    slots: Tensor,
    input_ids: Tensor,
    hidden: Tensor,
    seq_lens: Tensor,
    num_accepted: Tensor,
    *,
    num_contexts: int = 0,
) -> None:
    """Append each request's rows to its slot's window and keep the last W, in place.

    The pools are ``[S, W]`` and ``[S, W, H]``, oldest first. ``input_ids`` and ``hidden`` are the
    step's packed inputs and outputs, of which request b owns ``seq_lens[b]`` rows. A context
    request appends all its rows, and a generation request the first ``num_accepted[b]``. A request
    whose slot, rows or count lie out of range is skipped. No two requests may share a slot.
    """
    checks.tensors(
        past_tokens=past_tokens,
        past_hidden=past_hidden,
        slots=slots,
        input_ids=input_ids,
        hidden=hidden,
        seq_lens=seq_lens,
        num_accepted=num_accepted,
    )
    torch.ops.mtp.update_history(
        past_tokens, past_hidden, slots, input_ids, hidden, seq_lens, num_accepted,
        num_contexts=checks.integer("num_contexts", num_contexts),
    )  # fmt: skip


def _checked(*tensors: Tensor, num_contexts: int = 0) -> PackedStep:
    step = PackedStep._make([*tensors, num_contexts])
    step.check()
    checks.writable("past_tokens", step.past_tokens)
    checks.writable("past_hidden", step.past_hidden)
    return step


def _reference(step: PackedStep) -> None:
    if not step.requests or not step.past_tokens.numel():
        return
    offsets = packed_batch.reference_offsets(step.seq_lens)
    lengths = offsets.diff()
    counts = torch.cat([lengths[: step.contexts], step.num_accepted[step.contexts :]])
    live = step.has_slot() & (counts >= 1) & (counts <= lengths) & (offsets[1:] <= len(step.hidden))
    # Entry i of the new window is entry i + count of the old one followed by the new rows.
    sources = torch.arange(step.window, device=counts.device) + counts.where(live, 0)[:, None]
    slots = step.slots.long().where(live, 0)[:, None]
    for pool, rows in ((step.past_tokens, step.input_ids), (step.past_hidden, step.hidden)):
        old = pool[slots, sources.clamp(max=step.window - 1)]
        new = take(rows, offsets[:-1, None] + sources - step.window)
        is_old = (sources < step.window).view(*sources.shape, *[1] * (rows.dim() - 1))
        packed_batch.write_slots(pool, step.slots, live, torch.where(is_old, old, new))


def _kernel(step: PackedStep) -> None:
    if not step.requests or not step.past_tokens.numel():
        return
    with bindings.launching(step.hidden) as queue:
        offsets = packed_batch.row_offsets(queue, step.seq_lens)
        bindings.extension.update_history(queue, step.native(offsets))
    torch.autograd.graph.increment_version([step.past_tokens, step.past_hidden])


registry.register(
    "update_history(Tensor(a!) past_tokens, Tensor(b!) past_hidden, Tensor slots, Tensor input_ids,"
    " Tensor hidden, Tensor seq_lens, Tensor num_accepted, *, SymInt num_contexts=0) -> ()",
    _checked,
    fake=lambda step: None,
    reference=_reference,
    kernel=_kernel,
)
