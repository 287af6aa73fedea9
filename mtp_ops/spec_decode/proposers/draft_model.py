"""Drafts a chain with a small model of its own, one token at a time."""

from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import DraftModel, Scores, Target, layer_inputs
from mtp_ops.spec_decode.proposers.base import Drafts, DraftWork, Prefilled, Proposer, Verified
from mtp_ops.spec_decode.proposers.module_calls import after_inputs, last_rows, later, run_layers


class DraftModelProposer(Proposer):
    """The small model reads the accepted tokens again, and its state then covers the newest too.

    Drafts are never committed. So a recurrent model reads all drafts so far in each pass.
    """

    def __init__(self, target: Target, model: DraftModel, depth: int) -> None:
        super().__init__(target, [model], depth)
        self.model = model
        # A sliding layer's pages are gone once the target has passed them.
        self.rests = not self.cache.page_bytes

    def prefill(
        self, run: CompileWrapper, prefilled: Prefilled, metadata: AttentionMetadata
    ) -> None:
        self.read(run, prefilled.tokens, metadata)

    def read(self, run: CompileWrapper, tokens: Tensor, metadata: AttentionMetadata) -> None:
        inputs = _embed(self.model, tokens, metadata.positions)
        run_layers(run, self.model, self.cache, *inputs, metadata)

    def propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata, depth: int
    ) -> Drafts:
        if self.rests and not depth:
            return Drafts([])
        hidden, accepted = self._forward(run, [verified.tokens], metadata._replace(finite=None))
        self.cache.commit(accepted, verified.counts, None)
        drafts: list[Tensor] = []
        latest, noise = accepted, verified.noise
        while len(drafts) < depth:
            token, last, noise = run.drafting(_pick, self.model, hidden, latest.positions, noise)
            drafts.append(token)
            if len(drafts) == 1:
                newest = last
            if len(drafts) < depth:
                tokens, before = (drafts, newest) if self.cache.slot_bytes else ([token], last)
                hidden, latest = self._forward(run, tokens, accepted._replace(positions=before))
        return Drafts(drafts)

    def work(self, depth: int) -> DraftWork:
        reading = [1 + depth] if self.rests and depth else []
        return DraftWork(reading + [1] * (depth - 1), [1] * depth)

    def _forward(
        self, run: CompileWrapper, tokens: list[Tensor], metadata: AttentionMetadata
    ) -> tuple[Tensor, AttentionMetadata]:
        """Runs the tokens that follow the first of the metadata's positions."""
        joined = tokens[0] if len(tokens) == 1 else torch.cat(tokens, 1)
        inputs, positions, entries = run(_prepare, self.model, joined, metadata)
        metadata = metadata._replace(positions=positions, entries=entries)
        return run_layers(run, self.model, self.cache, *inputs, metadata), metadata


def _embed(model: DraftModel, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
    tokens = tokens.clamp(0, model.shared_vocabulary - 1)
    embeds = model.embed(tokens)
    return embeds, layer_inputs(model, tokens, embeds, positions.clamp(min=0))


def _prepare(
    model: DraftModel, tokens: Tensor, metadata: AttentionMetadata
) -> tuple[tuple[Tensor, Any], Tensor, Tensor]:
    own = after_inputs(metadata, tokens)
    return _embed(model, tokens, own.positions), own.positions, own.entries


def _pick(
    model: DraftModel, hidden: Tensor, positions: Tensor, noise: Noise | None
) -> tuple[Tensor, Tensor, Noise | None]:
    """Returns each request's draft, the position before it, and the next noise."""
    hidden, last = last_rows(hidden, positions)
    draft = Scores(model.head, model.norm(hidden)).best(noise)
    return draft.clamp(max=model.shared_vocabulary - 1), last, later(noise)
