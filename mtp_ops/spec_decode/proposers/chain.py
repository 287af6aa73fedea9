"""Drafts a chain by calling one MTP module or EAGLE drafter again and again."""

from typing import Any

from torch import Tensor

from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import DraftModule, Target
from mtp_ops.spec_decode.proposers.base import (
    Drafts,
    DraftWork,
    HiddenStates,
    Prefilled,
    Proposer,
    Verified,
)
from mtp_ops.spec_decode.proposers.module_calls import (
    fill_cache,
    last_rows,
    later,
    project,
    run_layers,
    take_rows,
)


class ChainProposer(Proposer):
    """The module's entry at a position comes from the target's state there and the next token.

    Entries that came from drafts are written again in the next step.
    """

    lookahead_tokens = 1

    def __init__(self, target: Target, module: DraftModule, depth: int) -> None:
        super().__init__(target, [module], depth)
        self.module = module

    def prefill(
        self, run: CompileWrapper, prefilled: Prefilled, metadata: AttentionMetadata
    ) -> None:
        states = _read_states(self.module, prefilled.hidden, None)
        inputs = project(self.module, prefilled.next_tokens, states, metadata.positions)
        fill_cache(run, self.module, self.cache, *inputs, metadata)

    def propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata, depth: int
    ) -> Drafts:
        states = verified.hidden.final
        if verified.hidden.aux or verified.nodes is not None:
            states = run(_read_states, self.module, verified.hidden, verified.nodes)
        if verified.nodes is not None:
            positions = metadata.positions[:, : verified.tokens.shape[1]]
            metadata = metadata._replace(positions=positions, tree=None)
        inputs, path = self._inputs(run, verified.tokens, states, metadata)
        if not depth:
            fill_cache(run, self.module, self.cache, *inputs, path)
            return Drafts([])
        hidden = run_layers(run, self.module, self.cache, *inputs, path)
        return self._draft(run, hidden, path._replace(finite=None), verified.noise, depth)

    def work(self, depth: int) -> DraftWork:
        return DraftWork([depth + 1, *[1] * (depth - 1)], [1] * depth) if depth else DraftWork()

    def _draft(
        self,
        run: CompileWrapper,
        hidden: Tensor,
        metadata: AttentionMetadata,
        noise: Noise | None,
        depth: int,
    ) -> Drafts:
        """Goes on from the module's output at each request's last position."""
        drafts = []
        while True:
            token, state, positions, noise = run.drafting(
                _pick, self.module, hidden, metadata.positions, noise
            )
            drafts.append(token)
            if len(drafts) == depth:
                return Drafts(drafts)
            inputs, metadata = self._inputs(
                run, token, state, metadata._replace(positions=positions)
            )
            hidden = run_layers(run, self.module, self.cache, *inputs, metadata)

    def _inputs(
        self, run: CompileWrapper, tokens: Tensor, states: Tensor, metadata: AttentionMetadata
    ) -> tuple[tuple[Tensor, Any], AttentionMetadata]:
        """Returns the layers' inputs, and the metadata, in which a token of -1 is masked."""
        inputs, positions, entries = run(_prepare, self.module, tokens, states, metadata)
        return inputs, metadata._replace(positions=positions, entries=entries)


def _read_states(module: DraftModule, hidden: HiddenStates, nodes: Tensor | None) -> Tensor:
    """Returns what the module reads of the target, along a tree's accepted path."""
    states = list(hidden.aux or [hidden.final])
    if nodes is not None:
        states = [take_rows(each, nodes.clamp(min=0)) for each in states]
    return states[0] if module.merge is None else module.merge(states)


def _prepare(
    module: DraftModule, tokens: Tensor, states: Tensor, metadata: AttentionMetadata
) -> tuple[tuple[Tensor, Any], Tensor, Tensor]:
    positions = metadata.positions.where(tokens >= 0, -1)
    return project(module, tokens, states, positions), positions, metadata.entries_at(positions)


def _pick(
    module: DraftModule, hidden: Tensor, positions: Tensor, noise: Noise | None
) -> tuple[Tensor, Tensor, Tensor, Noise | None]:
    """Returns each request's draft, the state to draft on from, its position and the next noise."""
    hidden, positions = last_rows(hidden, positions)
    state, scores = module.read(hidden)
    draft = module.in_target_vocabulary(scores.best(noise))
    return draft, state, positions + (positions >= 0), later(noise)
