"""Builds the inputs of an EAGLE drafter's first pass, for a batch of prompts and accepted paths."""

from dataclasses import KW_ONLY
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.drafting.history_rows import take
from mtp_ops.ops.sampling import packed_batch
from mtp_ops.ops.tree import tree_arguments
from mtp_ops.ops.tree.tree_arguments import ABSENT
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids

# Each request's block sums the lengths before it.
MAX_REQUESTS = 1 << 15


class DraftInputs(NamedTuple):
    """The rows are packed in the requests' order, and padded with -1 to the target's count."""

    ids: Tensor  # [rows], in input_ids' dtype
    hidden_rows: Tensor  # [rows], of the target's states, in seq_lens' dtype
    positions: Tensor  # [rows], of those states, in past_lens' dtype
    last_rows: Tensor  # [B], in seq_lens' dtype; -1 for a request with no rows


def draft_inputs(
    input_ids: Tensor,
    seq_lens: Tensor,
    past_lens: Tensor,
    accepted_tokens: Tensor,
    accepted_nodes: Tensor,
    num_accepted: Tensor,
    *,
    num_contexts: int = 0,
    next_chunk_tokens: Tensor | None = None,
) -> DraftInputs:
    """Pairs each state that the target keeps with the token that follows it.

    Request b fed the target ``seq_lens[b]`` of the packed ``input_ids``, after ``past_lens[b]``
    cached tokens. The three accepted tensors are :func:`tree_accept`'s. A generation request gives
    its accepted path. A context request gives all its rows, with the ids moved left; its last id is
    its ``next_chunk_tokens`` entry, or its accepted token if that is -1.

    A request has no rows if its inputs lie outside the batch, or its count is out of range.
    """
    results = _DraftInputs.dispatch(
        input_ids, seq_lens, past_lens, accepted_tokens, accepted_nodes, num_accepted,
        next_chunk_tokens, num_contexts=num_contexts,
    )  # fmt: skip
    return DraftInputs(*results)


@registry.register("draft_inputs")
class _DraftInputs(registry.Op):
    input_ids: Annotated[Tensor, Ids("rows")]
    seq_lens: Annotated[Tensor, Ids("B")]
    past_lens: Annotated[Tensor, Ids("B")]
    accepted_tokens: Annotated[Tensor, Ids("B", "D")]
    accepted_nodes: Annotated[Tensor, Ids("B", "D")]
    num_accepted: Annotated[Tensor, Ids("B")]
    next_chunk_tokens: Tensor | None = None
    _: KW_ONLY
    num_contexts: int = 0

    def check(self) -> None:
        requests, width = self.accepted_tokens.shape
        paths = (requests, max(width, 1))
        checks.shape("accepted_tokens", self.accepted_tokens, paths, "to match seq_lens")
        packed_batch.check_contexts(self.num_contexts, requests)
        packed_batch.check_next_chunk_tokens(self.next_chunk_tokens, self.num_contexts, requests)
        tree_arguments.check_size("requests", requests, 0, MAX_REQUESTS)
        checks.within_limit(rows=self.input_ids.shape[0])

    def fake(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rows = self.input_ids.shape[0]
        return (
            self.input_ids.new_empty(rows),
            self.seq_lens.new_empty(rows),
            self.past_lens.new_empty(rows),
            self.seq_lens.new_empty(self.seq_lens.shape),
        )

    def reference(self) -> tuple[Tensor, ...]:
        size, (requests, width) = len(self.input_ids), self.accepted_tokens.shape
        sources = packed_batch.reference_offsets(self.seq_lens)
        lengths, accepted = sources.diff(), self.num_accepted
        is_context = torch.arange(requests, device=sources.device) < self.num_contexts
        fits = (accepted >= 1) & (accepted <= lengths.clamp(max=width))
        counts = torch.where(is_context, lengths, accepted * fits) * (sources[1:] <= size)
        firsts = packed_batch.reference_offsets(counts)
        final = self.accepted_tokens[:, 0].long().clone()
        if self.next_chunk_tokens is not None:
            following = self.next_chunk_tokens[: self.num_contexts]
            final[: self.num_contexts] = following.where(following >= 0, final[: self.num_contexts])

        rows = torch.arange(size, device=sources.device)
        owners = torch.searchsorted(firsts[1:], rows, right=True)
        places, of_context = rows - firsts[owners], owners < self.num_contexts
        on_path = owners * width + places
        nodes = places.where(of_context, take(self.accepted_nodes.flatten(), on_path))
        hidden_rows = sources[owners] + nodes
        shifted = take(self.input_ids, hidden_rows + 1).where(
            places + 1 < take(counts, owners), take(final, owners)
        )
        by_row = (
            shifted.where(of_context, take(self.accepted_tokens.flatten(), on_path)),
            hidden_rows.where((nodes >= 0) & (nodes < take(lengths, owners)), ABSENT),
            take(self.past_lens, owners) + places,
        )
        padded = (each.where(owners < requests, ABSENT) for each in by_row)
        return registry.filled(self.fake(), (*padded, (firsts[1:] - 1).where(counts > 0, ABSENT)))

    def kernel(self) -> tuple[Tensor, ...]:
        results = self.fake()
        paths = (self.accepted_tokens, self.accepted_nodes, self.num_accepted)
        inputs = bindings.extension.DraftInputs(
            *map(bindings.ids, (self.input_ids, self.seq_lens, self.past_lens)),
            bindings.extension.Paths(*map(bindings.ids, paths)),
            bindings.ids(self.next_chunk_tokens),
            self.num_contexts,
            *map(bindings.ids, results),
        )
        with bindings.launching(self.input_ids) as stream:
            bindings.extension.draft_inputs(stream, inputs)
        return results
