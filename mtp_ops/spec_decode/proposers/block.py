"""Drafts a whole chain in one pass of a block drafter: DFlash, DSpark or DFlash2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.attention import AttentionState
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.sampling.add_gumbel_noise import Noise, add_gumbel_noise
from mtp_ops.ops.tree.topk_logprobs import topk_logprobs
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import BlockDraftModule, Scores, Selector, Target
from mtp_ops.spec_decode.proposers.base import Drafts, DraftWork, Prefilled, Proposer, Verified
from mtp_ops.spec_decode.proposers.module_calls import later, newest_of, run_layers


class BlockProposer(Proposer):
    """An entry comes from the target's states at its own position.

    A block's entries follow those, and the next step overwrites them. The whole block runs however
    few drafts are wanted, since its rows were trained to see each other.
    """

    def __init__(self, target: Target, module: BlockDraftModule, depth: int) -> None:
        super().__init__(target, [module], depth)
        self.module, self.lookahead_entries = module, module.block_size

    def prefill(
        self, run: CompileWrapper, prefilled: Prefilled, metadata: AttentionMetadata
    ) -> None:
        _store_context(self.module, prefilled.hidden.aux, self._states(metadata))

    def propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata, depth: int
    ) -> Drafts:
        module, metadata = self.module, metadata._replace(finite=None)
        run(_store_context, module, verified.hidden.aux, self._states(metadata))
        if not depth:
            return Drafts([])
        anchors, inputs, positions, entries = run(
            _prepare, module, verified.tokens, verified.counts, metadata
        )
        block = metadata._replace(positions=positions, entries=entries)
        hidden = run_layers(run, module, self.cache, *inputs, block)
        return Drafts(run.drafting(pick, module, hidden, anchors, verified.noise, depth))

    def work(self, depth: int) -> DraftWork:
        return DraftWork([self.module.block_size], [depth]) if depth else DraftWork()

    def _states(self, metadata: AttentionMetadata) -> list[AttentionState]:
        metadata = metadata._replace(finite=None)
        return [self.cache.layer(index, metadata) for index in range(len(self.module.layers))]


def _store_context(
    module: BlockDraftModule, aux: Sequence[Tensor], states: list[AttentionState]
) -> None:
    """Rejected drafts are stored too, where the block will overwrite them or see nothing."""
    context = module.merge(list(aux))
    rotary = module.rotary(context, states[0].metadata.positions.clamp(min=0))
    for state, pair in zip(states, module.keys_and_values(context, rotary), strict=True):
        state.store(*pair)


def _prepare(
    module: BlockDraftModule, accepted: Tensor, counts: Tensor, metadata: AttentionMetadata
) -> tuple[Tensor, tuple[Tensor, Any], Tensor, Tensor]:
    anchors, firsts = newest_of(accepted, counts), metadata.positions[:, :1]
    tokens, positions = module.blocks(anchors, firsts + counts[:, None])
    embeds = module.embed(tokens)
    inputs = embeds, module.rotary(embeds, positions.clamp(min=0))
    positions = positions.where(firsts >= 0, -1)
    return anchors, inputs, positions, metadata.entries_at(positions)


def pick(
    module: BlockDraftModule, hidden: Tensor, anchors: Tensor, noise: Noise | None, depth: int
) -> list[Tensor]:
    """Returns ``depth`` drafts in blocks of columns, from the last layer's output for a block."""
    first = int(not module.is_shifted)
    normed = module.norm(hidden[:, first : first + depth])
    if module.markov_head is None and module.selector is None:
        noise = later(noise, torch.arange(depth, device=hidden.device))
        return [module.in_target_vocabulary(Scores(module.head, normed, module.d2t).best(noise))]
    logits = module.head(normed)
    if module.selector is not None:
        return _select(module, module.selector, logits, normed, anchors, noise)
    assert module.markov_head is not None
    drafts = [anchors]
    for place, row in enumerate(logits.split(1, 1)):
        scores = Scores(_as_they_are, row + module.markov_head(drafts[-1]), module.d2t)
        drafts.append(module.in_target_vocabulary(scores.best(later(noise, place))))
    return drafts[1:]


def _as_they_are(logits: Tensor) -> Tensor:
    return logits


def _select(
    module: BlockDraftModule,
    selector: Selector,
    logits: Tensor,
    normed: Tensor,
    anchors: Tensor,
    noise: Noise | None,
) -> list[Tensor]:
    """Walks from the anchor, and takes each row's best candidate after the draft before it."""
    logprobs, rows = topk_logprobs(logits, selector.top_k)
    candidates, projected = module.in_target_vocabulary(rows), selector.project(normed)
    if noise is not None:
        noise = noise.after(torch.arange(logits.shape[1], device=logits.device))
        # A row of one column has the noise of token 0, so this gives each candidate its own.
        counters = noise.counters[:, :, None] + candidates
        own = Noise(counters, noise.temperatures[:, :, None].expand_as(counters))
        logprobs = add_gumbel_noise(logprobs[..., None], own)[..., 0]
    drafts = [anchors]
    for place in range(logits.shape[1]):
        fits = selector.score(drafts[-1][:, 0], projected[:, place], candidates[:, place])
        best = (logprobs[:, place] + fits).argmax(1, keepdim=True)
        drafts.append(candidates[:, place].gather(1, best))
    return drafts[1:]
