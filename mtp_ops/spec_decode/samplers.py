"""The ways to pick the target's tokens and accept drafts.

A sampler is a value, which tells apart the graphs that use it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.ops.sampling.accept_drafts import accept_tokens
from mtp_ops.ops.sampling.accept_drafts_relaxed import accept_drafts_relaxed
from mtp_ops.ops.sampling.accept_drafts_sampled import accept_drafts_sampled
from mtp_ops.ops.sampling.sample_targets import sample_targets
from mtp_ops.ops.tree.tree_accept import tree_accept
from mtp_ops.spec_decode.models import Scores


class SamplingTensors(NamedTuple):
    """The settings of a batch's requests."""

    temperatures: Tensor  # [B]; 0 is greedy.
    top_ks: Tensor
    top_ps: Tensor
    uniforms: Tensor  # [B, N]


class SamplerInputs(NamedTuple):
    """In a step there are scores for all N tokens of a request, and after a prefill for one."""

    tokens: Tensor  # [B, N]: the newest token, then the drafts
    parents: Tensor | None  # [B, N], for a tree
    slots: Tensor  # [B]
    deltas: Tensor  # Each slot's tolerance in relaxed acceptance, which updates it.
    sampling: SamplingTensors | None  # None if all requests are greedy
    # After a prefill, [B]: the next token of a request that resumes, or else -1.
    known_tokens: Tensor | None = None

    def drafts(self) -> tuple[Tensor, int]:
        """Returns the drafts and the number of context requests, as the ops take them."""
        if self.known_tokens is None:
            return self.tokens[:, 1:], 0
        return self.tokens[:0, 1:], len(self.tokens)


class Sampler(Protocol):
    def __call__(self, scores: Scores, inputs: SamplerInputs) -> tuple[Tensor, ...]:
        """Returns the tokens ``[B, K + 1]``, padded with -1, their counts, and a tree's nodes."""
        ...

    def __hash__(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class Greedy:
    def __call__(self, scores: Scores, inputs: SamplerInputs) -> tuple[Tensor, ...]:
        drafts, contexts = inputs.drafts()
        return accept_tokens(scores.best().flatten(), drafts, num_contexts=contexts)


@dataclasses.dataclass(frozen=True)
class Rejection:
    """Samples so that the text follows the target's distribution."""

    filters: bool  # Some request has a top-k or a top-p.

    def __call__(self, scores: Scores, inputs: SamplerInputs) -> tuple[Tensor, ...]:
        assert inputs.sampling is not None
        drafts, contexts = inputs.drafts()
        return accept_drafts_sampled(
            scores.logits().flatten(0, -2),
            drafts,
            temperature=inputs.sampling.temperatures,
            num_contexts=contexts,
            uniforms=inputs.sampling.uniforms,
            **self.filters_of(inputs.sampling),
        )

    def filters_of(self, sampling: SamplingTensors) -> dict[str, Any]:
        return {"top_k": sampling.top_ks, "top_p": sampling.top_ps} if self.filters else {}


@dataclasses.dataclass(frozen=True)
class Relaxed:
    """Is greedy, but inside a think block also accepts near misses."""

    config: SpeculativeConfig

    def __call__(self, scores: Scores, inputs: SamplerInputs) -> tuple[Tensor, ...]:
        drafts, contexts = inputs.drafts()
        return accept_drafts_relaxed(
            scores.logits().flatten(0, -2),
            drafts,
            inputs.deltas,
            inputs.slots,
            top_k=self.config.relaxed_topk,
            relaxed_delta=self.config.relaxed_delta,
            begin_think=self.config.begin_thinking_phase_token,
            end_think=self.config.end_thinking_phase_token,
            num_contexts=contexts,
            next_chunk_tokens=inputs.known_tokens,
        )

    def delta_after(self, tokens: Sequence[int]) -> float:
        """Returns the tolerance that the last marker among the tokens has set."""
        deltas = {
            self.config.begin_thinking_phase_token: self.config.relaxed_delta,
            self.config.end_thinking_phase_token: 0.0,
        }
        return next((deltas[token] for token in reversed(tokens) if token in deltas), 0.0)


@dataclasses.dataclass(frozen=True)
class TreeWalk:
    """Picks the target's token at every node, and follows the drafts that equal theirs."""

    depth: int
    sampled: Rejection | None = None
    alpha: float = 1.0
    threshold: float = 0.0

    def __call__(self, scores: Scores, inputs: SamplerInputs) -> tuple[Tensor, ...]:
        assert inputs.parents is not None
        nodes, sampling = (
            inputs.tokens.shape[1] if inputs.known_tokens is None else 1,
            inputs.sampling,
        )
        if self.sampled is None or sampling is None:
            targets = scores.best().view(-1, nodes)
        else:
            targets = sample_targets(
                scores.logits().flatten(0, -2).unflatten(0, (-1, nodes)),
                sampling.temperatures,
                self.alpha,
                self.threshold,
                sampling.uniforms[:, :nodes],
                **self.sampled.filters_of(sampling),
            )
        tree = inputs.tokens[:, :nodes], inputs.parents[:, :nodes]
        paths = tree_accept(targets, *tree, max_depth=self.depth)
        return paths.tokens, paths.counts, paths.nodes


def choose_sampler(config: SpeculativeConfig, samples: bool, filters: bool) -> Sampler:
    """``samples`` and ``filters`` say whether any request of the batch does so."""
    sampled = Rejection(filters) if samples else None
    if config.has_trees:
        threshold, alpha = config.posterior_threshold, config.posterior_alpha
        return TreeWalk(
            config.max_draft_len, sampled, threshold**0.5 if alpha is None else alpha, threshold
        )
    return Relaxed(config) if config.use_relaxed_acceptance_for_thinking else sampled or Greedy()
