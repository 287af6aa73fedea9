"""The inputs of an EAGLE drafter's first pass, for a batch of prompts and accepted paths."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.drafting.history_rows import take
from mtp_ops.ops.sampling import packed_batch
from mtp_ops.ops.tree import tree_arguments
from mtp_ops.ops.tree.tree_arguments import ABSENT
from mtp_ops.runtime import bindings, checks, registry

# Each request's block sums the lengths before it.
MAX_REQUESTS = 1 << 15


class DraftInputs(NamedTuple):
    """Packed in the requests' order, and padded with -1 to as many rows as the target had."""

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
    checks.tensors(
        input_ids=input_ids,
        seq_lens=seq_lens,
        past_lens=past_lens,
        accepted_tokens=accepted_tokens,
        accepted_nodes=accepted_nodes,
        num_accepted=num_accepted,
    )
    checks.optional_tensors(next_chunk_tokens=next_chunk_tokens)
    results = torch.ops.mtp.draft_inputs(
        input_ids, seq_lens, past_lens, accepted_tokens, accepted_nodes, num_accepted,
        next_chunk_tokens, num_contexts=checks.integer("num_contexts", num_contexts),
    )  # fmt: skip
    return DraftInputs(*results)


class _Call(NamedTuple):
    input_ids: Tensor
    seq_lens: Tensor
    past_lens: Tensor
    accepted_tokens: Tensor
    accepted_nodes: Tensor
    num_accepted: Tensor
    next_chunk_tokens: Tensor | None
    contexts: int


def _checked(
    input_ids: Tensor,
    seq_lens: Tensor,
    past_lens: Tensor,
    accepted_tokens: Tensor,
    accepted_nodes: Tensor,
    num_accepted: Tensor,
    next_chunk_tokens: Tensor | None = None,
    *,
    num_contexts: int = 0,
) -> _Call:
    for name, tensor, size in (("input_ids", input_ids, "rows"), ("seq_lens", seq_lens, "B")):
        checks.dtype_in(name, tensor, checks.ID_DTYPES)
        checks.dimensions(name, tensor, size)
    requests = seq_lens.shape[0]
    checks.dimensions("accepted_tokens", accepted_tokens, "B", "D")
    paths = (requests, max(accepted_tokens.shape[1], 1))
    checks.ids("accepted_tokens", accepted_tokens, paths, "to match seq_lens")
    checks.ids("accepted_nodes", accepted_nodes, paths, "to match accepted_tokens")
    checks.ids("num_accepted", num_accepted, seq_lens.shape, "to match seq_lens")
    checks.ids("past_lens", past_lens, seq_lens.shape, "to match seq_lens")
    packed_batch.check_contexts(num_contexts, requests)
    packed_batch.check_next_chunk_tokens(next_chunk_tokens, num_contexts, requests)
    tree_arguments.check_size("requests", requests, 0, MAX_REQUESTS)
    checks.within_limit(rows=input_ids.shape[0])
    call = _Call(
        input_ids, seq_lens, past_lens, accepted_tokens, accepted_nodes, num_accepted,
        next_chunk_tokens, num_contexts,
    )  # fmt: skip
    checks.same_device("input_ids", input_ids, **dict(zip(call._fields, call[:-1], strict=False)))
    return call


def _fake(call: _Call) -> tuple[Tensor, ...]:
    rows = call.input_ids.shape[0]
    by_row = (each.new_empty(rows) for each in (call.input_ids, call.seq_lens, call.past_lens))
    return *by_row, call.seq_lens.new_empty(call.seq_lens.shape)


def _reference(call: _Call) -> tuple[Tensor, ...]:
    size, (requests, width) = len(call.input_ids), call.accepted_tokens.shape
    sources = packed_batch.reference_offsets(call.seq_lens)
    lengths, accepted = sources.diff(), call.num_accepted
    is_context = torch.arange(requests, device=sources.device) < call.contexts
    fits = (accepted >= 1) & (accepted <= lengths.clamp(max=width))
    counts = torch.where(is_context, lengths, accepted * fits) * (sources[1:] <= size)
    firsts = packed_batch.reference_offsets(counts)
    final = call.accepted_tokens[:, 0].long().clone()
    if call.next_chunk_tokens is not None:
        following = call.next_chunk_tokens[: call.contexts]
        final[: call.contexts] = following.where(following >= 0, final[: call.contexts])

    rows = torch.arange(size, device=sources.device)
    owners = torch.searchsorted(firsts[1:], rows, right=True)
    places, of_context = rows - firsts[owners], owners < call.contexts
    on_path = owners * width + places
    nodes = places.where(of_context, take(call.accepted_nodes.flatten(), on_path))
    hidden_rows = sources[owners] + nodes
    shifted = take(call.input_ids, hidden_rows + 1).where(
        places + 1 < take(counts, owners), take(final, owners)
    )
    by_row = (
        shifted.where(of_context, take(call.accepted_tokens.flatten(), on_path)),
        hidden_rows.where((nodes >= 0) & (nodes < take(lengths, owners)), ABSENT),
        take(call.past_lens, owners) + places,
    )
    padded = (each.where(owners < requests, ABSENT) for each in by_row)
    return registry.filled(_fake(call), (*padded, (firsts[1:] - 1).where(counts > 0, ABSENT)))


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    results = _fake(call)
    inputs = bindings.extension.DraftInputs(
        *map(bindings.ids, call[:3]),
        bindings.extension.Paths(*map(bindings.ids, call[3:6])),
        bindings.ids(call.next_chunk_tokens),
        call.contexts,
        *map(bindings.ids, results),
    )
    with bindings.launching(call.input_ids) as queue:
        bindings.extension.draft_inputs(queue, inputs)
    return results


registry.register(
    "draft_inputs(Tensor input_ids, Tensor seq_lens, Tensor past_lens, Tensor accepted_tokens,"
    " Tensor accepted_nodes, Tensor num_accepted, Tensor? next_chunk_tokens=None, *,"
    " SymInt num_contexts=0) -> (Tensor, Tensor, Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
