"""Accepts drafts by rejection sampling, so the tokens follow the target's distribution."""

from dataclasses import KW_ONLY
from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.sampling import packed_batch, sampling_settings
from mtp_ops.ops.sampling.packed_batch import Accepted, DraftBatch
from mtp_ops.ops.sampling.sampling_settings import Filters, FloatSetting, IntSetting
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, Values


def accept_drafts_sampled(
    logits: Tensor,
    draft_tokens: Tensor,
    *,
    draft_probs: Tensor | None = None,
    temperature: FloatSetting = 1.0,
    top_k: IntSetting = 0,
    top_p: FloatSetting = 1.0,
    num_contexts: int = 0,
    generator: torch.Generator | None = None,
    uniforms: Tensor | None = None,
) -> Accepted:
    """Accepts drafts by rejection sampling, with the shapes and results of :func:`accept_drafts`.

    ``draft_probs`` ``[G, K, V]`` is what the drafts were drawn from; leave it out for drafts that
    were chosen, as by an argmax. Temperature, top-k and top-p apply to the target in that order,
    and each is a number or has a value for each request. Logits that tie at a cutoff are all kept.
    Temperature 0 gives the argmax, and so does a row whose top logit is NaN or infinite.

    ``uniforms`` ``[B, K + 1]`` are the random numbers in [0, 1): column j tests draft j, and column
    K draws the last token. Without them they are drawn from ``generator``, which does not compile.
    """
    checks.tensors(logits=logits, draft_tokens=draft_tokens)
    checks.dimensions("draft_tokens", draft_tokens, "G", "K")
    contexts = checks.integer("num_contexts", num_contexts)
    filters = Filters.of(logits, temperature, top_k, top_p)
    shape = (contexts + draft_tokens.shape[0], draft_tokens.shape[1] + 1)
    uniforms = sampling_settings.given_or_drawn(uniforms, generator, shape, logits.device)
    return _AcceptDraftsSampled.dispatch(
        logits, draft_tokens, uniforms, draft_probs,
        filters.temperatures, filters.top_ks, filters.top_ps,
        temperature=filters.temperature, top_k=filters.top_k, top_p=filters.top_p,
        num_contexts=contexts,
    )  # fmt: skip


@registry.register("accept_drafts_sampled")
class _AcceptDraftsSampled(registry.Op):
    logits: Annotated[Tensor, Values("rows", "V")]
    draft_tokens: Annotated[Tensor, Ids("G", "K")]
    uniforms: Annotated[Tensor, Values()]
    draft_probs: Annotated[Tensor | None, Values("G", "K", "V")] = None
    temperatures: Tensor | None = None
    top_ks: Tensor | None = None
    top_ps: Tensor | None = None
    _: KW_ONLY
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    num_contexts: int = 0

    def check(self) -> None:
        checks.logits(self.logits)
        self.batch = DraftBatch.checked("logits", self.logits, self.draft_tokens, self.num_contexts)
        shape = (self.batch.requests, self.batch.width)
        checks.shape("uniforms", self.uniforms, shape, "to be [B, K + 1]")
        self.filters = Filters(
            self.temperatures, self.top_ks, self.top_ps, self.temperature, self.top_k, self.top_p
        ).checked(self.logits, self.batch.requests)

    def fake(self) -> Accepted:
        return self.batch.allocate()

    def _draft_rows(self) -> Tensor | None:
        """Returns ``draft_probs`` as fp32 ``[G * K, V]``."""
        if self.draft_probs is None:
            return None
        rows = self.draft_probs.flatten(0, 1)
        if rows.dtype == torch.float32:
            return rows
        # Rounded to 16 bits, a row no longer sums to 1 as it did when the draft was drawn.
        return rows / rows.sum(1, keepdim=True, dtype=torch.float32)

    def reference(self) -> Accepted:
        batch = self.batch
        requests = torch.arange(batch.requests, device=self.logits.device)
        owners = batch.per_row(requests[:, None].expand(-1, batch.width))
        target = self.filters.probabilities(self.logits, owners)
        uniforms = self.uniforms.double().nan_to_num(0.0).clamp(0, 1)
        draft = batch.per_row(batch.draft_grid())[:, None]
        column = draft.clamp(0, target.shape[1] - 1)
        is_token = column == draft
        proposal = torch.zeros_like(target)
        if (draft_rows := self._draft_rows()) is None:
            proposal.scatter_(1, column, 1.0)
        else:
            judging = proposal[batch.contexts :].unflatten(0, (batch.drafts.shape[0], batch.width))
            judging[:, :-1] = draft_rows.where(draft_rows > 0, 0.0).view(judging[:, :-1].shape)
        bar = batch.per_row(uniforms)[:, None] * proposal.gather(1, column)
        passed = batch.leading(batch.grid((is_token & (bar < target.gather(1, column)))[:, 0]))

        rows = batch.grid(torch.arange(len(target), device=target.device))
        row = rows.gather(1, passed[:, None])[:, 0]
        residual = (target[row] - proposal[row].where(is_token[row], 0.0)).clamp(min=0)
        # Rounding can reject a draft where nothing is left over.
        weights = residual.where(residual.sum(1, keepdim=True) > 0, target[row])
        running = torch.nn.functional.pad(weights.cumsum(1), (1, 0))
        reached = (weights > 0) & (running[:, :-1] <= uniforms[:, -1:] * running[:, -1:])
        columns = torch.arange(target.shape[1], device=target.device)
        return batch.results(passed, (columns * reached).amax(1))

    def kernel(self) -> Accepted:
        batch, logits = self.batch, self.logits
        results = batch.allocate()
        if not batch.requests:
            return results
        draft_rows, filters = self._draft_rows(), self.filters.dense()
        sampling, scratch = (
            filters.native(self.uniforms, draft_rows),
            packed_batch.span_scratch(logits),
        )
        with bindings.launching(logits) as stream:
            bindings.extension.accept_drafts_sampled(
                stream, bindings.values(logits), batch.native(results), sampling, scratch.data_ptr()
            )
        return results
