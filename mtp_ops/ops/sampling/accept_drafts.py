"""Accepts drafts greedily, by an argmax that the backend can fuse with an LM head and a match."""

from dataclasses import KW_ONLY
from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.sampling.packed_batch import Accepted, DraftBatch
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, Values


def accept_drafts(logits: Tensor, draft_tokens: Tensor, *, num_contexts: int = 0) -> Accepted:
    """Keeps each request's drafts up to the first that misses the argmax, and then that argmax.

    ``draft_tokens`` is ``[G, K]``. ``logits`` has a row for each of the ``num_contexts`` context
    requests, then K + 1 for each generation request. Returns the tokens ``[B, K + 1]``, padded with
    -1 and in ``draft_tokens``' dtype, and their number, int32 ``[B]``. The lowest id wins a tie,
    and the first NaN beats every number.
    """
    return _AcceptDrafts.dispatch(logits, draft_tokens, num_contexts=num_contexts)


def accept_tokens(targets: Tensor, draft_tokens: Tensor, *, num_contexts: int = 0) -> Accepted:
    """Does the same as :func:`accept_drafts`, given the target's tokens ``targets`` ``[rows]``."""
    return _AcceptTokens.dispatch(targets, draft_tokens, num_contexts=num_contexts)


@registry.register_composite("accept_drafts")
class _AcceptDrafts(registry.Op):
    logits: Annotated[Tensor, Values("rows", "V")]
    draft_tokens: Annotated[Tensor, Ids("G", "K")]
    _: KW_ONLY
    num_contexts: int = 0

    def check(self) -> None:
        checks.logits(self.logits)
        DraftBatch.checked("logits", self.logits, self.draft_tokens, self.num_contexts)

    def reference(self) -> Accepted:
        targets, contexts = torch.ops.mtp.argmax(self.logits), self.num_contexts
        return torch.ops.mtp.accept_tokens(targets, self.draft_tokens, num_contexts=contexts)


@registry.register("accept_tokens")
class _AcceptTokens(registry.Op):
    targets: Annotated[Tensor, Ids("rows")]
    draft_tokens: Annotated[Tensor, Ids("G", "K")]
    _: KW_ONLY
    num_contexts: int = 0

    def check(self) -> None:
        checks.within_limit(rows=self.targets.shape[0])
        self.batch = DraftBatch.checked(
            "targets", self.targets, self.draft_tokens, self.num_contexts
        )

    def fake(self) -> Accepted:
        return self.batch.allocate()

    def reference(self) -> Accepted:
        targets = self.batch.grid(self.targets)
        passed = self.batch.leading(targets == self.batch.draft_grid())
        return self.batch.results(passed, targets.gather(1, passed[:, None])[:, 0])

    def kernel(self) -> Accepted:
        results = self.batch.allocate()
        if self.batch.requests:
            with bindings.launching(self.targets) as stream:
                bindings.extension.accept_tokens(
                    stream, bindings.ids(self.targets), self.batch.native(results)
                )
        return results
