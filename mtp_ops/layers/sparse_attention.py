"""Latent attention over only those entries of the paged cache that an indexer has picked."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.layers import indexer, prefill_attention
from mtp_ops.layers.attention import attend_absorbed
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.layers.packed_prompts import current_prompts, define_op
from mtp_ops.ops.attention.latent_attention import has_kernel
from mtp_ops.runtime import bindings

# A prefill attends for as many queries at a time as take up this much.
_PIECE_BYTES = 1 << 28


class SparseState(NamedTuple):
    """One layer's cache in one forward pass. Each buffer is ``[entries, 1, D]``."""

    latents: Tensor
    rotated: Tensor
    index_keys: Tensor | None  # A layer with no indexer has none.
    metadata: AttentionMetadata
    shared_picks: Tensor | None = None  # A layer leaves its picks here for those with no indexer.

    def store(self, latents: Tensor, rotated: Tensor, index_keys: Tensor | None) -> None:
        """Takes ``[B, T, 1, D]``. NaN and infinity are stored as 0, and clear their flags."""
        self.metadata.store(self.latents, latents)
        self.metadata.store(self.rotated, rotated)
        if self.index_keys is not None and index_keys is not None:
            self.metadata.store(self.index_keys, index_keys)

    def pick(self, query: Tensor, weights: Tensor, k: int) -> Tensor:
        """Returns :func:`indexer.pick`'s entries ``[B * T, k]``."""
        assert self.index_keys is not None
        picks = indexer.pick(query, weights, self.index_keys, self.metadata, k)
        if self.shared_picks is not None:
            self.shared_picks.copy_(picks)
        return picks

    def attend(self, query: Tensor, up: Tensor, picks: Tensor, scale: float) -> Tensor:
        """``query`` and ``up`` are as for :func:`attend_absorbed`.

        A step's masked token gives zeros, and a prefill's rows past the last chunk are left
        uninitialised.
        """
        if self.metadata.block_table is None:
            return _PREFILL_OP(query.contiguous(), self.latents, self.rotated, up, picks, scale)
        result = _attend_picked(query.flatten(0, 1), self.latents, self.rotated, up, picks, scale)
        return result.unflatten(0, query.shape[:2])


def _attend_picked(
    query: Tensor, latents: Tensor, rotated: Tensor, up: Tensor, picks: Tensor, scale: float
) -> Tensor:
    """Each token of ``[N, heads, D]`` is a request of its own, whose block table is its picks."""
    lasts = (picks >= 0).sum(1, keepdim=True) - 1
    return attend_absorbed(
        query[:, None], up, latents, rotated, lasts, picks, block_size=1, scale=scale
    )[:, 0]


def _attend_in_prompts(
    query: Tensor, latents: Tensor, rotated: Tensor, up: Tensor, picks: Tensor, scale: float
) -> Tensor:
    """A chunk that sees at most k entries would pick them all, so it takes dense attention."""
    prompts, k = current_prompts(), picks.shape[1]
    if all(seen.stop - seen.start <= k for _, seen in prompts.spans()):
        return prefill_attention.attend(query, latents, rotated, up, scale)
    result = prefill_attention.empty_result(query, latents, rotated, up)
    piece = _piece_tokens(query, latents, rotated, k)
    for rows, group in prompts.groups(k):
        if group.key_bounds[-1] <= k:
            with group.as_current():
                dense = prefill_attention.attend(query[:, rows], latents, rotated, up, scale)
            result[:, rows] = dense
            continue
        for start in range(rows.start, rows.stop, piece):
            own = slice(start, min(start + piece, rows.stop))
            result[0, own] = _attend_picked(query[0, own], latents, rotated, up, picks[own], scale)
    return result


def _piece_tokens(query: Tensor, latents: Tensor, rotated: Tensor, k: int) -> int:
    """The kernel reads the picks in place. Without it, each query gets a copy of them in fp32."""
    heads, sizes = query.shape[2], (latents.shape[-1], rotated.shape[-1])
    has_kernels = query.is_cuda and not bindings.why_unusable(query.device.index)
    copied = 0 if has_kernels and has_kernel(query.dtype, *sizes) else k
    values = heads * sum(sizes) + copied * (heads + sum(sizes))
    return max(_PIECE_BYTES // (values * torch.float32.itemsize), 1)


_PREFILL_OP = define_op(
    "prefill_sparse_attention(Tensor query, Tensor latents, Tensor rotated, Tensor up,"
    " Tensor picks, float scale) -> Tensor",
    prefill_attention.empty_result,
    _attend_in_prompts,
)
