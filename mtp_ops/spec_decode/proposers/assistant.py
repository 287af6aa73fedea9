"""Drafts a chain with an assistant, which reads the target's cache and has none of its own."""

from typing import Any

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import ModelCache, SharedKVSpec
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import Assistant, Scores, Target
from mtp_ops.spec_decode.proposers.base import Drafts, DraftWork, Proposer, Verified
from mtp_ops.spec_decode.proposers.module_calls import later, newest_of, take_rows


class AssistantProposer(Proposer):
    """Every draft is made at the position of the last committed entry, and sees no other draft."""

    def __init__(self, target: Target, module: Assistant, depth: int) -> None:
        super().__init__(target, [module], depth)
        self.module, self.lookahead_entries = module, 0

    def read_from(self, target_cache: ModelCache) -> None:
        self._target_cache = target_cache

    def propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata, depth: int
    ) -> Drafts:
        if not depth:
            return Drafts([])
        module, noise = self.module, verified.noise
        token, state, positions, rotary = run(
            _start, module, verified.hidden.final, verified.tokens, verified.counts,
            metadata.positions,
        )  # fmt: skip
        # Nothing is stored, so the positions only stand in for the entries.
        metadata = metadata._replace(positions=positions, entries=positions, finite=None)
        drafts, cache = [], self._target_cache.for_pass(run)
        for _ in range(depth):
            hidden = run(_project, module, token, state)
            for layer in module.layers:
                spec = layer.state_spec
                assert isinstance(spec, SharedKVSpec)
                shared = cache.shared(spec.layer, metadata, spec.span)
                hidden = run.layer(layer, hidden, rotary, shared)
            token, state, noise = run.drafting(_pick, module, hidden, noise)
            drafts.append(token)
        return Drafts(drafts)

    def work(self, depth: int) -> DraftWork:
        return DraftWork([1] * depth, [1] * depth)


def _start(
    module: Assistant, states: Tensor, tokens: Tensor, counts: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Returns the newest token, and the state, position and rotary of the row that gave it."""
    rows = (counts[:, None].long() - 1).clamp(min=0)
    state, positions = take_rows(states, rows), positions.gather(1, rows)
    return newest_of(tokens, counts), state, positions, module.rotary(state, positions.clamp(min=0))


def _project(module: Assistant, token: Tensor, state: Tensor) -> Tensor:
    return module.project_in(torch.cat([module.embed(token), state], -1))


def _pick(
    module: Assistant, hidden: Tensor, noise: Noise | None
) -> tuple[Tensor, Tensor, Noise | None]:
    """Returns each request's draft, the state to draft on from, and the next noise."""
    normed = module.norm(hidden)
    return Scores(module.head, normed).best(noise).long(), module.project_out(normed), later(noise)
