"""The ways to accept drafts. Each is a value, which tells apart the graphs that use it."""

import dataclasses
from typing import Any, Protocol

import torch
from torch import Tensor

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.decoding.model import Scores
from mtp_ops.decoding.rows import Prompts, Rows
from mtp_ops.ops.sampling.accept_drafts import accept_tokens
from mtp_ops.ops.sampling.accept_drafts_relaxed import accept_drafts_relaxed
from mtp_ops.ops.sampling.accept_drafts_sampled import accept_drafts_sampled
from mtp_ops.ops.sampling.packed_batch import Accepted
from mtp_ops.ops.sampling.sample_targets import sample_targets
from mtp_ops.ops.tree.tree_accept import tree_accept


class Acceptor(Protocol):
    def __call__(self, scores: Scores, rows: Rows, prompts: Prompts | None) -> tuple[Tensor, ...]:
        """The last fields of a ``Verdict``. With ``prompts``, every row is a context request."""
        ...

    def __hash__(self) -> int: ...


def _drafts(rows: Rows, prompts: Prompts | None) -> tuple[Tensor, int]:
    """And the number of context requests."""
    return (rows.tokens[:, 1:], 0) if prompts is None else (rows.tokens[:0, 1:], len(rows.tokens))


@dataclasses.dataclass(frozen=True)
class Greedy:
    def __call__(self, scores: Scores, rows: Rows, prompts: Prompts | None) -> Accepted:
        drafts, contexts = _drafts(rows, prompts)
        return accept_tokens(scores.best().flatten(), drafts, num_contexts=contexts)


@dataclasses.dataclass(frozen=True)
class Sampled:
    filters: bool  # whether any request has a top-k or a top-p

    def __call__(self, scores: Scores, rows: Rows, prompts: Prompts | None) -> Accepted:
        drafts, contexts = _drafts(rows, prompts)
        return accept_drafts_sampled(
            scores.logits().flatten(0, -2),
            drafts,
            temperature=rows.temperatures,
            num_contexts=contexts,
            uniforms=rows.uniforms,
            **self.cuts(rows),
        )

    def cuts(self, rows: Rows) -> dict[str, Any]:
        return {"top_k": rows.top_ks, "top_p": rows.top_ps} if self.filters else {}


@dataclasses.dataclass(frozen=True)
class Relaxed:
    config: SpeculativeConfig

    def __call__(self, scores: Scores, rows: Rows, prompts: Prompts | None) -> Accepted:
        drafts, contexts = _drafts(rows, prompts)
        ids, seq_lens, next_chunk_tokens = prompts or (None, None, None)
        return accept_drafts_relaxed(
            scores.logits().flatten(0, -2),
            drafts,
            rows.deltas,
            torch.arange(len(rows.deltas), device=drafts.device),
            top_k=self.config.relaxed_topk,
            relaxed_delta=self.config.relaxed_delta,
            begin_think=self.config.begin_thinking_phase_token,
            end_think=self.config.end_thinking_phase_token,
            num_contexts=contexts,
            input_ids=ids,
            seq_lens=seq_lens,
            next_chunk_tokens=next_chunk_tokens,
        )


@dataclasses.dataclass(frozen=True)
class TreeWalk:
    """Picks the target's token at every node, and follows the drafts that equal theirs."""

    depth: int
    sampled: Sampled | None = None
    alpha: float = 1.0
    threshold: float = 0.0

    def __call__(self, scores: Scores, rows: Rows, prompts: Prompts | None) -> tuple[Tensor, ...]:
        nodes = rows.tokens.shape[1] if prompts is None else 1
        if self.sampled is None:
            targets = scores.best().view(-1, nodes)
        else:
            logits = scores.logits().flatten(0, -2).unflatten(0, (-1, nodes))
            targets = sample_targets(
                logits, rows.temperatures, self.alpha, self.threshold, rows.uniforms[:, :nodes],
                **self.sampled.cuts(rows),
            )  # fmt: skip
        tree = rows.tokens[:, :nodes], rows.parents[:, :nodes]
        paths = tree_accept(targets, *tree, max_depth=self.depth)
        return paths.tokens, paths.counts, paths.nodes


def choose(config: SpeculativeConfig, samples: bool, filters: bool) -> Acceptor:
    sampled = Sampled(filters) if samples else None
    if config.has_trees:
        threshold, alpha = config.posterior_threshold, config.posterior_alpha
        return TreeWalk(
            config.max_draft_len, sampled, threshold**0.5 if alpha is None else alpha, threshold
        )
    if not config.use_relaxed_acceptance_for_thinking:
        return sampled or Greedy()
    if samples:
        raise ValueError(
            "do_sample=True cannot be combined with use_relaxed_acceptance_for_thinking, "
            "which is a form of greedy decoding"
        )
    return Relaxed(config)
