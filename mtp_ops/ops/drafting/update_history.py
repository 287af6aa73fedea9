"""Keeps each request's newest tokens and hidden states, for vanilla MTP's window."""

from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.drafting.history_rows import PackedStep, take
from mtp_ops.ops.sampling import packed_batch
from mtp_ops.runtime import bindings, registry
from mtp_ops.runtime.signature import Ids, SameDtype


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
    """Appends each request's rows to its slot's window and keeps the last W, in place.

    The pools are ``[S, W]`` and ``[S, W, H]``, oldest first. ``input_ids`` and ``hidden`` are the
    step's packed inputs and outputs, of which request b owns ``seq_lens[b]`` rows. A context
    request appends all its rows, and a generation request the first ``num_accepted[b]``. A request
    whose slot, rows or count lie out of range is skipped. No two requests may share a slot.
    """
    _UpdateHistory.dispatch(
        past_tokens, past_hidden, slots, input_ids, hidden, seq_lens, num_accepted,
        num_contexts=num_contexts,
    )  # fmt: skip


@registry.register("update_history", anchor="hidden")
class _UpdateHistory(PackedStep):
    # The pools are declared again because this op writes to them.
    past_tokens: Annotated[Tensor, Ids("S", "W", written=True)]
    past_hidden: Annotated[Tensor, SameDtype("S", "W", "H", written=True)]
    num_accepted: Annotated[Tensor, Ids("B")]

    def fake(self) -> None:
        return None

    def reference(self) -> None:
        if not self.requests or not self.past_tokens.numel():
            return
        offsets = packed_batch.reference_offsets(self.seq_lens)
        lengths = offsets.diff()
        counts = torch.cat([lengths[: self.num_contexts], self.num_accepted[self.num_contexts :]])
        live = (
            self.has_slot()
            & (counts >= 1)
            & (counts <= lengths)
            & (offsets[1:] <= len(self.hidden))
        )
        # Entry i of the new window is entry i + count of the old one followed by the new rows.
        sources = torch.arange(self.window, device=counts.device) + counts.where(live, 0)[:, None]
        slots = self.slots.long().where(live, 0)[:, None]
        for pool, rows in ((self.past_tokens, self.input_ids), (self.past_hidden, self.hidden)):
            old = pool[slots, sources.clamp(max=self.window - 1)]
            new = take(rows, offsets[:-1, None] + sources - self.window)
            is_old = (sources < self.window).view(*sources.shape, *[1] * (rows.dim() - 1))
            packed_batch.write_slots(pool, self.slots, live, torch.where(is_old, old, new))

    def kernel(self) -> None:
        if not self.requests or not self.past_tokens.numel():
            return
        with bindings.launching(self.hidden) as stream:
            offsets = packed_batch.row_offsets(stream, self.seq_lens)
            bindings.extension.update_history(stream, self.native(offsets, self.num_accepted))
        torch.autograd.graph.increment_version([self.past_tokens, self.past_hidden])
