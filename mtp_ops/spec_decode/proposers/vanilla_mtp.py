"""Drafts a chain with an MTP module, and a cache, for each draft."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import DraftModule, Target
from mtp_ops.spec_decode.proposers.base import Drafts, DraftWork, Prefilled, Proposer, Verified
from mtp_ops.spec_decode.proposers.module_calls import (
    fill_cache,
    last_rows,
    later,
    project,
    run_layers,
)


class VanillaMtpProposer(Proposer):
    """All modules read the same pairs: the target's state at position p, and the token after it.

    Module j keeps that pair at position p - j. Its newest j pairs are guesses, made of the earlier
    modules' states and drafts, which the next step overwrites.
    """

    modules: Sequence[DraftModule]

    def __init__(self, target: Target, modules: Sequence[DraftModule], depth: int) -> None:
        in_turn = [modules[j % len(modules)] for j in range(depth)]
        super().__init__(target, in_turn, depth)
        self.lookahead_tokens = depth

    def prefill(
        self, run: CompileWrapper, prefilled: Prefilled, metadata: AttentionMetadata
    ) -> None:
        hidden, _, next_tokens, earlier_entries = prefilled
        # A module has one layer, so no attention runs here, and the bounds need no shift.
        for j, (module, entries) in enumerate(zip(self.modules, earlier_entries, strict=True)):
            inputs = project(module, next_tokens, hidden.final, metadata.positions - j)
            fill_cache(run, module, self.cache, *inputs, metadata._replace(entries=entries), j)

    def propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata, depth: int
    ) -> Drafts:
        tokens, states, firsts, ends = run(_pairs, verified, metadata.positions, self.depth - 1)
        drafts, noise = [], verified.noise
        for j, module in enumerate(self.modules):
            inputs, positions, entries = run(_prepare, module, tokens, states, firsts, metadata)
            own = metadata._replace(positions=positions, entries=entries, finite=None)
            if j >= depth:
                fill_cache(run, module, self.cache, *inputs, own, j)
                firsts = firsts - 1
                continue
            hidden = run_layers(run, module, self.cache, *inputs, own, j)
            draft, tokens, states, firsts, ends, noise = run.drafting(
                _pick_and_append, module, hidden, positions, tokens, states, firsts, ends, noise
            )
            drafts.append(draft)
        return Drafts(drafts)

    def work(self, depth: int) -> DraftWork:
        return DraftWork([depth + self.depth] * depth, [1] * depth)


def _pairs(verified: Verified, positions: Tensor, guesses: int) -> tuple[Tensor, ...]:
    """Returns the pairs with room for the guesses, the first pair's position, and their number."""
    tokens = F.pad(verified.tokens, (0, guesses), value=-1)
    states = F.pad(verified.hidden.final, (0, 0, 0, guesses))
    return tokens, states, positions[:, :1].clone(), verified.counts[:, None].long()


def _prepare(
    module: DraftModule, tokens: Tensor, states: Tensor, firsts: Tensor, metadata: AttentionMetadata
) -> tuple[tuple[Tensor, Any], Tensor, Tensor]:
    positions = firsts + torch.arange(tokens.shape[1], device=tokens.device)
    is_real = (tokens >= 0) & (metadata.positions[:, :1] >= 0)
    positions = positions.clamp(min=-1).where(is_real, -1)
    return project(module, tokens, states, positions), positions, metadata.entries_at(positions)


def _pick_and_append(
    module: DraftModule,
    hidden: Tensor,
    positions: Tensor,
    tokens: Tensor,
    states: Tensor,
    firsts: Tensor,
    ends: Tensor,
    noise: Noise | None,
) -> tuple[Any, ...]:
    """Returns the module's draft, and the next module's pairs and noise."""
    state, scores = module.read(last_rows(hidden, positions)[0])
    draft = scores.best(noise)
    is_new = torch.arange(tokens.shape[1], device=tokens.device) == ends
    tokens, states = draft.where(is_new, tokens), state.where(is_new[..., None], states)
    return draft, tokens, states, firsts - 1, ends + 1, later(noise)
