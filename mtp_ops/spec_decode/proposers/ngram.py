"""Drafts by n-gram lookup: what followed the text's ending the last time that it came."""

import torch
from torch import Tensor

from mtp_ops.cache.paged_tokens import TokenSpec
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import Target
from mtp_ops.spec_decode.proposers.base import Drafts, Prefilled, Proposer, Verified
from mtp_ops.spec_decode.proposers.module_calls import after_inputs


class NGramProposer(Proposer):
    """It has no weights. Its cache holds the tokens themselves."""

    def __init__(self, target: Target, depth: int, shortest: int, longest: int) -> None:
        super().__init__(target, (), depth, [TokenSpec()])
        self.shortest, self.longest, self.lookahead_entries = shortest, longest, 1

    def prefill(
        self, run: CompileWrapper, prefilled: Prefilled, metadata: AttentionMetadata
    ) -> None:
        self.cache.layer(0, metadata)[metadata.entries] = prefilled.tokens.int()

    def propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata, depth: int
    ) -> Drafts:
        cache, sizes = self.cache.layer(0, metadata), (depth, self.shortest, self.longest)
        return Drafts([run(_store_and_look_up, cache, verified.tokens, metadata, *sizes)])


def _store_and_look_up(
    cache: Tensor, tokens: Tensor, metadata: AttentionMetadata, *sizes: int
) -> Tensor:
    new = after_inputs(metadata, tokens)
    cache[new.entries] = tokens.clamp(min=0).int()
    assert metadata.block_table is not None
    offsets = torch.arange(BLOCK_SIZE, device=cache.device)
    texts = cache[metadata.block_table[:, :, None] * BLOCK_SIZE + offsets].flatten(1)
    return look_up(texts, new.positions.amax(1, keepdim=True).clamp(min=0), *sizes).long()


def look_up(texts: Tensor, ends: Tensor, depth: int, shortest: int, longest: int) -> Tensor:
    """Returns ``[B, depth]`` drafts for ``texts`` ``[B, L]``, whose last tokens are at ``ends``.

    The longest match of up to ``longest`` tokens wins, and then the latest. A copy that reaches the
    end goes on with itself. With no match of ``shortest`` tokens, the last token is repeated.
    """
    length, device = texts.shape[1], texts.device
    places, back = torch.arange(length, device=device), torch.arange(longest, 0, -1, device=device)
    # No token is -1, so a match stops at the start of the text. For F.pad of a gathered tensor,
    # torch 2.11 can write C++ that does not compile.
    sources = torch.arange(1 - longest, length, device=device)
    padded = texts.index_select(1, sources.clamp(min=0)).where(sources >= 0, -1)
    ending = padded.gather(1, ends + longest - back)
    differs = padded.unfold(1, longest, 1) != ending[:, None]
    matched = (back - 1).where(differs, longest).amin(2)
    ranks = (matched * length + places).where((places < ends) & (matched >= shortest), -1)
    best = ranks.amax(1, keepdim=True)
    period = (ends - best % length).where(best >= 0, 1)
    return texts.gather(1, ends + 1 - period + torch.arange(depth, device=device) % period)
