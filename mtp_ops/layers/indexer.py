"""Scores the cached tokens for each query, and picks the k best that the query may see.

Picks are int32 ``[tokens, k]``: cache entries in the order of their positions, and then -1.
Among equal scores the earlier position wins, and NaN beats every number.
"""

import torch
from torch import Tensor

from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata
from mtp_ops.layers.packed_prompts import current_prompts, define_op
from mtp_ops.ops.attention.visibility import visible_paged_entries
from mtp_ops.ops.topk.indexer_topk import indexer_topk

# A prefill holds so many products of a head and a key at a time, or else those of one query.
_PIECE_PRODUCTS = 1 << 26


def pick(
    query: Tensor, weights: Tensor, keys: Tensor, metadata: AttentionMetadata, k: int
) -> Tensor:
    """Picks for ``query`` ``[B, T, heads, D]`` among the cached ``keys`` ``[entries, 1, D]``.

    ``weights`` are the heads', in fp32 ``[B, T, heads]``. A masked token picks nothing. In a
    prefill, the rows of padding and of chunks that see at most k entries are left uninitialised.
    """
    if metadata.block_table is None:
        return _PREFILL_OP(query.contiguous(), weights.contiguous(), keys, k)
    entries, visible = visible_paged_entries(
        metadata.block_table, BLOCK_SIZE, metadata.positions, len(keys), metadata.tree
    )
    scores = _scores(query, weights, keys[entries, 0].float())
    if metadata.tree is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    lengths = metadata.positions.flatten() + 1
    columns = indexer_topk(scores.flatten(0, 1), lengths, k, deterministic=True)
    columns = columns.view(*scores.shape[:2], k).long()
    is_picked, columns = columns >= 0, columns.clamp(min=0)
    picks = entries[:, None].expand_as(scores).gather(2, columns).int()
    if metadata.tree is None:
        return picks.where(is_picked, -1).flatten(0, 1)
    # A node that sees fewer than k entries has also been given some of other branches.
    return _keep_in_front(picks, is_picked & visible.gather(2, columns)).flatten(0, 1)


def _scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """Returns fp32 ``[B, T, L]``, for fp32 ``keys`` ``[B, L, D]``."""
    products = (query.flatten(1, 2).float() @ keys.mT).unflatten(1, query.shape[1:3])
    return products.relu_().mul_(weights[..., None]).sum(2)


def _keep_in_front(picks: Tensor, is_kept: Tensor) -> Tensor:
    """The other picks become -1. They fill a row from its end, so that no two places collide."""
    places = torch.where(is_kept, is_kept.cumsum(2) - 1, picks.shape[2] - (~is_kept).cumsum(2))
    return torch.empty_like(picks).scatter(2, places, picks.where(is_kept, -1))


def _empty_picks(query: Tensor, weights: Tensor, keys: Tensor, k: int) -> Tensor:
    return query.new_empty(query.shape[1], k, dtype=torch.int32)


def _pick_for_prompts(query: Tensor, weights: Tensor, keys: Tensor, k: int) -> Tensor:
    prompts, picks = current_prompts(), _empty_picks(query, weights, keys, k)
    for rows, seen in prompts.spans():
        entries = prompts.key_entries[seen]
        if len(entries) <= k:
            continue
        own_keys = keys[entries, 0].float()[None]
        # The chunk's queries are the last of its keys' tokens.
        earlier = len(entries) - rows.stop
        lengths = torch.arange(1, len(entries) + 1, device=keys.device)
        piece = max(_PIECE_PRODUCTS // (query.shape[2] * len(entries)), 1)
        for start in range(rows.start, rows.stop, piece):
            end = min(start + piece, rows.stop)
            scores = _scores(
                query[:, start:end], weights[:, start:end], own_keys[:, : earlier + end]
            )
            own_lengths = lengths[earlier + start : earlier + end]
            columns = indexer_topk(scores[0], own_lengths, k, deterministic=True)
            picks[start:end] = entries[columns].where(columns >= 0, -1)
    return picks


_PREFILL_OP = define_op(
    "prefill_picks(Tensor query, Tensor weights, Tensor keys, int k) -> Tensor",
    _empty_picks,
    _pick_for_prompts,
)
