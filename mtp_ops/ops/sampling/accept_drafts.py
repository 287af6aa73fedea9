"""Greedy acceptance: an argmax, which the backend can fuse with an LM head, and then a match."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.sampling import packed_batch
from mtp_ops.ops.sampling.packed_batch import Accepted, DraftBatch
from mtp_ops.runtime import bindings, checks, registry


def accept_drafts(logits: Tensor, draft_tokens: Tensor, *, num_contexts: int = 0) -> Accepted:
    """Keep each request's drafts up to the first that is not the target's argmax, then that argmax.

    ``draft_tokens`` is ``[G, K]``. ``logits`` has a row for each of the ``num_contexts`` context
    requests, then K + 1 for each generation request. Returns the tokens ``[B, K + 1]``, padded with
    -1 and in ``draft_tokens``' dtype, and their number, int32 ``[B]``. The lowest id wins a tie,
    and the first NaN beats every number.
    """
    checks.tensors(logits=logits, draft_tokens=draft_tokens)
    contexts = checks.integer("num_contexts", num_contexts)
    return torch.ops.mtp.accept_drafts(logits, draft_tokens, num_contexts=contexts)


def accept_tokens(targets: Tensor, draft_tokens: Tensor, *, num_contexts: int = 0) -> Accepted:
    """:func:`accept_drafts`, given the target's token for each row: ``targets`` is ``[rows]``."""
    checks.tensors(targets=targets, draft_tokens=draft_tokens)
    contexts = checks.integer("num_contexts", num_contexts)
    return torch.ops.mtp.accept_tokens(targets, draft_tokens, num_contexts=contexts)


def _from_logits(logits: Tensor, draft_tokens: Tensor, *, num_contexts: int = 0) -> Accepted:
    packed_batch.check_logits(logits)
    DraftBatch.checked("logits", logits, draft_tokens, num_contexts)
    targets = torch.ops.mtp.argmax(logits)
    return torch.ops.mtp.accept_tokens(targets, draft_tokens, num_contexts=num_contexts)


class _Call(NamedTuple):
    targets: Tensor
    batch: DraftBatch


def _checked(targets: Tensor, draft_tokens: Tensor, *, num_contexts: int = 0) -> _Call:
    checks.dtype_in("targets", targets, checks.ID_DTYPES)
    checks.dimensions("targets", targets, "rows")
    checks.within_limit(rows=targets.shape[0])
    return _Call(targets, DraftBatch.checked("targets", targets, draft_tokens, num_contexts))


def _reference(call: _Call) -> Accepted:
    targets = call.batch.grid(call.targets)
    passed = call.batch.leading(targets == call.batch.draft_grid())
    return call.batch.results(passed, targets.gather(1, passed[:, None])[:, 0])


def _kernel(call: _Call) -> Accepted:
    results = call.batch.allocate()
    if call.batch.requests:
        with bindings.launching(call.targets) as queue:
            bindings.extension.accept_tokens(
                queue, bindings.ids(call.targets), call.batch.native(results)
            )
    return results


_REST = "Tensor draft_tokens, *, SymInt num_contexts=0) -> (Tensor, Tensor)"
registry.register(
    f"accept_tokens(Tensor targets, {_REST}",
    _checked,
    fake=lambda call: call.batch.allocate(),
    reference=_reference,
    kernel=_kernel,
)
registry.register_composite(f"accept_drafts(Tensor logits, {_REST}", _from_logits)
