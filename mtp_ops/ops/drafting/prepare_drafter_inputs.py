"""Pairs each hidden state with the token that follows it, for the drafter's first pass."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.drafting.history_rows import PackedStep, take
from mtp_ops.ops.sampling import packed_batch
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids

MASKED = -1


class DrafterInputs(NamedTuple):
    """The context requests' rows come first, and then W for each generation request."""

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
    """Builds the drafter's inputs. Call it after :func:`update_history`, with the same arguments.

    A context request gives its own rows, and a generation request its window; in both the ids move
    left by one, and the newest accepted token comes last. ``past_lens`` ``[B]`` counts the tokens
    in the target's cache before the step. Where ``next_chunk_tokens`` ``[C]`` is not -1, the prompt
    goes on with that token, which comes last instead. Window rows from before the sequence's start
    are masked. So is a request whose slot is out of range, or a context's rows, or a generation's
    count.
    """
    results = _PrepareDrafterInputs.dispatch(
        past_tokens, past_hidden, slots, input_ids, hidden, seq_lens, accepted_tokens, num_accepted,
        past_lens, next_chunk_tokens, num_contexts=num_contexts,
    )  # fmt: skip
    return DrafterInputs(*results)


@registry.register("prepare_drafter_inputs", anchor="hidden")
class _PrepareDrafterInputs(PackedStep):
    accepted_tokens: Annotated[Tensor, Ids("B", "K + 1")]
    num_accepted: Annotated[Tensor, Ids("B")]
    past_lens: Annotated[Tensor, Ids("B")]
    next_chunk_tokens: Tensor | None = None

    def check(self) -> None:
        super().check()
        requests, contexts, rows = self.requests, self.num_contexts, self.hidden.shape[0]
        width = max(self.accepted_tokens.shape[1], 1)
        checks.shape("accepted_tokens", self.accepted_tokens, (requests, width), "to match slots")
        packed_batch.check_next_chunk_tokens(self.next_chunk_tokens, contexts, requests)
        generations = requests - contexts
        self.context_rows = rows - generations * width
        if self.context_rows < 0 or (self.context_rows > 0 and contexts == 0):
            raise ValueError(
                f"hidden must have {width} rows for each of {generations} generation requests, "
                f"after those of {contexts} context requests, got {rows}"
            )
        checks.within_limit(window_rows=generations * self.window)

    def fake(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rows = self.context_rows + (self.requests - self.num_contexts) * self.window
        return (
            self.input_ids.new_empty(rows),
            self.hidden.new_empty(rows, self.hidden.shape[1]),
            self.past_lens.new_empty(rows),
            self.seq_lens.new_empty(self.requests),
        )

    def reference(self) -> tuple[Tensor, ...]:
        live_contexts, contexts = self._context_part()
        live_generations, generations = self._generation_part()
        live = torch.cat([live_contexts, live_generations])
        ids, hidden, positions, last_rows = map(torch.cat, zip(contexts, generations, strict=True))
        filled = (
            ids.clamp(min=0).where(live, 0),
            hidden.where(live[:, None], 0),
            positions.clamp(min=MASKED).where(live, MASKED),
            last_rows,
        )
        return registry.filled(self.fake(), filled)

    def _context_part(self) -> tuple[Tensor, DrafterInputs]:
        """Returns which context rows are live, and their results as if they all were."""
        contexts = slice(self.num_contexts)
        offsets = packed_batch.reference_offsets(self.seq_lens[contexts])
        starts, ends = offsets[:-1], offsets[1:]
        live = self.has_slot()[contexts] & (ends <= self.context_rows)
        final = self.accepted_tokens[contexts, 0]
        if self.next_chunk_tokens is not None:
            following = self.next_chunk_tokens[contexts]
            final = torch.where(following >= 0, following, final)

        rows = torch.arange(self.context_rows, device=offsets.device)
        owners = torch.searchsorted(ends, rows, right=True)
        ids = torch.where(
            rows + 1 < take(ends, owners), take(self.input_ids, rows + 1), take(final, owners)
        )
        positions = take(self.past_lens[contexts] - starts, owners) + rows
        last_rows = torch.where(live & (ends > starts), ends - 1, MASKED)
        inputs = DrafterInputs(ids, self.hidden[: self.context_rows], positions, last_rows)
        return take(live, owners) & (owners < self.num_contexts), inputs

    def _generation_part(self) -> tuple[Tensor, DrafterInputs]:
        """Returns which window rows are live, and their results as if they all were."""
        rest = slice(self.num_contexts, None)
        counts, slots = self.num_accepted[rest, None].long(), self.slots[rest]
        live = (
            self.has_slot()[rest]
            & ((counts >= 1) & (counts <= self.accepted_tokens.shape[1]))[:, 0]
        )
        newest = self.accepted_tokens[rest].gather(1, (counts - 1).where(live[:, None], 0))
        ids = torch.cat([take(self.past_tokens, slots), newest], 1)[:, 1:]
        positions = (
            self.past_lens[rest, None] + counts + torch.arange(-self.window, 0, device=ids.device)
        )
        ends = self.context_rows + self.window * torch.arange(1, len(slots) + 1, device=ids.device)
        last_rows = torch.where(live & (self.window > 0), ends - 1, MASKED)
        hidden = take(self.past_hidden, slots).flatten(0, 1)
        inputs = DrafterInputs(ids.flatten(), hidden, positions.flatten(), last_rows)
        return live[:, None].expand(-1, self.window).flatten(), inputs

    def kernel(self) -> tuple[Tensor, ...]:
        ids, hidden, positions, last_rows = results = self.fake()
        if not self.requests:
            return results
        drafter = bindings.extension.DrafterInputs(
            *map(bindings.ids, (self.accepted_tokens, self.past_lens, self.next_chunk_tokens, ids)),
            hidden.data_ptr(),
            bindings.ids(positions),
            bindings.ids(last_rows),
        )
        with bindings.launching(hidden) as stream:
            # Only context requests are found through the offsets.
            offsets = (
                packed_batch.row_offsets(stream, self.seq_lens[: self.num_contexts])
                if self.num_contexts
                else None
            )
            bindings.extension.prepare_drafter_inputs(
                stream, self.native(offsets, self.num_accepted), drafter
            )
        return results
