"""The ways to accept drafts. Each is a value, which tells apart the graphs that use it."""

import dataclasses
from typing import Protocol

import torch
from torch import Tensor

from mtp_ops.decoding.config import SpeculativeConfig
from mtp_ops.decoding.job import Job
from mtp_ops.decoding.rows import Prompts, Rows
from mtp_ops.ops._batch import Accepted
from mtp_ops.ops.accept_drafts import accept_drafts
from mtp_ops.ops.accept_drafts_relaxed import accept_drafts_relaxed
from mtp_ops.ops.accept_drafts_sampled import accept_drafts_sampled


class Acceptor(Protocol):
    def __call__(self, logits: Tensor, rows: Rows, prompts: Prompts | None) -> Accepted:
        """With ``prompts``, every row is a context request."""
        ...

    def __hash__(self) -> int: ...


def _drafts(rows: Rows, prompts: Prompts | None) -> tuple[Tensor, int]:
    """And the number of context requests."""
    return (rows.tokens[:, 1:], 0) if prompts is None else (rows.tokens[:0, 1:], len(rows.tokens))


@dataclasses.dataclass(frozen=True)
class Greedy:
    def __call__(self, logits: Tensor, rows: Rows, prompts: Prompts | None) -> Accepted:
        drafts, contexts = _drafts(rows, prompts)
        return accept_drafts(logits, drafts, num_contexts=contexts)


@dataclasses.dataclass(frozen=True)
class Sampled:
    filters: bool  # whether any request has a top-k or a top-p

    def __call__(self, logits: Tensor, rows: Rows, prompts: Prompts | None) -> Accepted:
        drafts, contexts = _drafts(rows, prompts)
        return accept_drafts_sampled(
            logits,
            drafts,
            temperature=rows.temperatures,
            top_k=rows.top_ks if self.filters else 0,
            top_p=rows.top_ps if self.filters else 1.0,
            num_contexts=contexts,
            uniforms=rows.uniforms,
        )


@dataclasses.dataclass(frozen=True)
class Relaxed:
    config: SpeculativeConfig

    def __call__(self, logits: Tensor, rows: Rows, prompts: Prompts | None) -> Accepted:
        drafts, contexts = _drafts(rows, prompts)
        ids, seq_lens, next_chunk_tokens = prompts or (None, None, None)
        return accept_drafts_relaxed(
            logits,
            drafts,
            rows.deltas,
            torch.arange(len(rows.deltas), device=logits.device),
            top_k=self.config.relaxed_topk,
            relaxed_delta=self.config.relaxed_delta,
            begin_think=self.config.begin_thinking_phase_token,
            end_think=self.config.end_thinking_phase_token,
            num_contexts=contexts,
            input_ids=ids,
            seq_lens=seq_lens,
            next_chunk_tokens=next_chunk_tokens,
        )


def choose(config: SpeculativeConfig, job: Job) -> Acceptor:
    if not config.use_relaxed_acceptance_for_thinking:
        return Sampled(job.sampling.filters) if job.sampling else Greedy()
    if job.sampling:
        raise ValueError(
            "do_sample=True cannot be combined with use_relaxed_acceptance_for_thinking, "
            "which is a form of greedy decoding"
        )
    return Relaxed(config)
