"""Picks the target's token at every node, and accepts the drafts that equal those tokens.

A sample is the argmax under noise that follows from the seed and the position. So it is accepted
as a greedy token is, and no draft can change the text.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.ops.sampling.accept_drafts import accept_tokens
from mtp_ops.ops.sampling.accept_drafts_relaxed import accept_drafts_relaxed
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.ops.sampling.argmax import argmax
from mtp_ops.ops.sampling.gumbel_sample import gumbel_sample
from mtp_ops.ops.tree.topk_logprobs import topk_logprobs
from mtp_ops.ops.tree.tree_accept import tree_accept
from mtp_ops.ops.tree.tree_mask import tree_mask
from mtp_ops.spec_decode.models import Scores
from mtp_ops.spec_decode.penalties import PenaltyTensors, apply_masks, drafts_above


class Needs(NamedTuple):
    """What any request of a batch asks for. Each combination has graphs of its own."""

    samples: int = 0
    filters: int = 0
    penalties: int = 0
    masks: int = 0
    processors: int = 0
    top_logprobs: int = 0  # With any log-probabilities, this is at least 1.


class SamplingTensors(NamedTuple):
    """Each has an entry for each request."""

    seeds: Tensor
    temperatures: Tensor  # 0 is greedy.
    top_ks: Tensor
    top_ps: Tensor
    min_ps: Tensor

    def noise_at(self, places: Tensor) -> Noise:
        """``places`` ``[B, N]`` are where the tokens to be picked will lie in their texts."""
        return Noise(self.seeds[:, None], self.temperatures[:, None]).after(places)


class Settings(NamedTuple):
    """Each is None unless a request of the batch needs it."""

    sampling: SamplingTensors | None
    penalties: PenaltyTensors | None
    masks: Tensor | None  # int32 [B, N, words], which the host fills while the layers run


class SamplerInputs(NamedTuple):
    """In a step there are scores for all N tokens of a request, and after a prefill for one."""

    tokens: Tensor  # [B, N]: the newest token, then the drafts
    parents: Tensor | None  # [B, N], for a tree
    positions: Tensor  # [B, N]. Only the newest token's is read.
    slots: Tensor  # [B]
    deltas: Tensor  # Each slot's tolerance in relaxed acceptance, which updates it.
    settings: Settings
    # After a prefill, [B]: the next token of a request that resumes, or else -1.
    known_tokens: Tensor | None = None
    # Takes the processed logits and the targets, and overwrites some of those.
    override: Callable[[Tensor, Tensor], None] | None = None

    def places(self) -> Tensor:
        """Returns where each row's token would lie in its text."""
        nodes = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        depths = nodes if self.parents is None else tree_mask(self.parents)[0]
        return self.positions[:, :1] + depths + 1


class Logprobs(NamedTuple):
    """They are those of the model's own logits, at each accepted token."""

    values: Tensor  # fp32 [B, T, 1 + k]: the token's, and then the k best
    top_ids: Tensor  # [B, T, k]


class Sampled(NamedTuple):
    tokens: Tensor  # [B, T]: the accepted drafts and one more token, padded with -1
    counts: Tensor  # [B]
    nodes: Tensor | None = None  # In a tree, the input that gave each token.
    logprobs: Logprobs | None = None


@dataclasses.dataclass(frozen=True)
class Sampler:
    config: SpeculativeConfig
    needs: Needs

    def __call__(self, scores: Scores, inputs: SamplerInputs) -> Sampled:
        sampling, penalties, masks = inputs.settings
        if not self._reads_logits():
            noise = None if sampling is None else sampling.noise_at(inputs.places())
            return self._follow(scores.best(noise), inputs)

        raw = logits = scores.logits()
        if penalties is not None:
            depth = min(self.config.max_draft_len, inputs.tokens.shape[1] - 1)
            drafts = drafts_above(inputs.tokens, inputs.parents, depth)
            logits = penalties.apply(logits, inputs.places(), drafts)
        if masks is not None:
            logits = apply_masks(logits, masks)
        if self.config.use_relaxed_acceptance_for_thinking:
            sampled = self._relax(logits, inputs)
        else:
            targets = self.pick(logits, sampling, inputs.places())
            if inputs.override is not None:
                inputs.override(logits, targets)
            sampled = self._follow(targets, inputs)
        k = self.needs.top_logprobs
        logprobs = _logprobs(raw, sampled, k) if k else None
        return Sampled(sampled.tokens, sampled.counts, sampled.nodes, logprobs)

    def pick(self, logits: Tensor, sampling: SamplingTensors | None, places: Tensor) -> Tensor:
        """Returns a token ``[B, N]`` for each row of ``logits`` ``[B, N, V]``."""
        if sampling is None:
            return argmax(logits)
        threshold, alpha = self._typical_threshold(), self.config.posterior_alpha
        return gumbel_sample(
            logits, sampling.noise_at(places).counters, sampling.temperatures, sampling.top_ks,
            sampling.top_ps, sampling.min_ps,
            alpha=threshold**0.5 if alpha is None else alpha, threshold=threshold,
        )  # fmt: skip

    def delta_after(self, tokens: Sequence[int]) -> float:
        """Returns relaxed acceptance's tolerance, which the last marker among the tokens sets."""
        config = self.config
        if not config.use_relaxed_acceptance_for_thinking:
            return 0.0
        deltas = {
            config.begin_thinking_phase_token: config.relaxed_delta,
            config.end_thinking_phase_token: 0.0,
        }
        return next((deltas[token] for token in reversed(tokens) if token in deltas), 0.0)

    def _typical_threshold(self) -> float:
        return self.config.posterior_threshold if self.config.has_trees else 0.0

    def _reads_logits(self) -> bool:
        """Otherwise the head's argmax, with or without noise, is all that it takes."""
        samples, *others = self.needs
        is_typical = samples and self._typical_threshold()
        return bool(any(others) or is_typical or self.config.use_relaxed_acceptance_for_thinking)

    def _follow(self, targets: Tensor, inputs: SamplerInputs) -> Sampled:
        if inputs.parents is None:
            return Sampled(*accept_tokens(targets.flatten(), inputs.tokens[:, 1:]))
        depth = self.config.max_draft_len
        paths = tree_accept(targets, inputs.tokens, inputs.parents, max_depth=depth)
        return Sampled(paths.tokens, paths.counts, paths.nodes)

    def _relax(self, logits: Tensor, inputs: SamplerInputs) -> Sampled:
        """Is greedy, but inside a think block also accepts near misses."""
        config, drafts = self.config, inputs.tokens[:, 1:]
        contexts = 0 if inputs.known_tokens is None else len(drafts)
        accepted = accept_drafts_relaxed(
            logits.flatten(0, 1),
            drafts[contexts:],
            inputs.deltas,
            inputs.slots,
            top_k=config.relaxed_topk,
            relaxed_delta=config.relaxed_delta,
            begin_think=config.begin_thinking_phase_token,
            end_think=config.end_thinking_phase_token,
            num_contexts=contexts,
            next_chunk_tokens=inputs.known_tokens,
        )
        return Sampled(*accepted)


def _logprobs(logits: Tensor, sampled: Sampled, k: int) -> Logprobs:
    requests, rows = (torch.arange(size, device=logits.device) for size in sampled.tokens.shape)
    at = requests[:, None], rows[None] if sampled.nodes is None else sampled.nodes.clamp(min=0)
    best, ids = topk_logprobs(logits, k)
    best, ids = best[at], ids[at]
    gaps = logits[(*at, sampled.tokens.clamp(min=0))].float() - logits[(*at, ids[:, :, 0])].float()
    return Logprobs(torch.cat([best[:, :, :1] + gaps[:, :, None], best], 2), ids)
