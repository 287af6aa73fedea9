"""Attention over one layer's paged KV cache, for prefill, chains and trees."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.layers import prefill_attention
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata, in_pages
from mtp_ops.layers.packed_prompts import current_prompts
from mtp_ops.layers.spans import Seen, Span
from mtp_ops.ops.attention.cached_attention import cached_attention
from mtp_ops.ops.attention.latent_attention import latent_attention
from mtp_ops.ops.attention.visibility import visible_paged_entries


class AttentionState(NamedTuple):
    """One layer's cache in one forward pass. Queries, keys and values are ``[B, T, heads, D]``.

    With latent attention, ``keys`` holds the latents and ``values`` the rotated keys.
    """

    keys: Tensor  # [entries, heads, D]
    values: Tensor
    metadata: AttentionMetadata
    span: Span = Span()
    page_table: Tensor | None = None  # [blocks]: a sliding layer's page for each
    seen: Seen | None = None  # What the span makes of the metadata, if layers share it.

    def store(self, keys: Tensor, values: Tensor) -> None:
        """NaN and infinity are stored as 0, and clear their flags."""
        metadata = self.metadata
        if self.page_table is not None:
            metadata = metadata._replace(entries=in_pages(metadata.entries, self.page_table))
        metadata.store(self.keys, keys)
        metadata.store(self.values, values)

    def attend(self, query: Tensor, scale: float) -> Tensor:
        if self.metadata.block_table is None:
            return self._attend_in_prompts(query, None, scale)
        seen = self._seen()
        table, (tree_mask, tree_starts) = seen.block_table, seen.tree or (None, None)
        return cached_attention(
            query,
            self.keys,
            self.values,
            None,
            seen.positions,
            max_length=table.shape[1] * BLOCK_SIZE,
            scale=scale,
            tree_mask=tree_mask,
            tree_starts=tree_starts,
            block_table=table,
            block_size=BLOCK_SIZE,
        )

    def attend_latent(self, query: Tensor, up: Tensor, scale: float) -> Tensor:
        """``query`` and ``up`` are as for :func:`attend_absorbed`."""
        if self.metadata.block_table is None:
            return self._attend_in_prompts(query, up, scale)
        seen = self._seen()
        tree_mask, tree_starts = seen.tree or (None, None)
        return attend_absorbed(
            query, up, self.keys, self.values, seen.positions, seen.block_table,
            block_size=BLOCK_SIZE, scale=scale, tree_mask=tree_mask, tree_starts=tree_starts,
        )  # fmt: skip

    def visible_entries(self) -> tuple[Tensor, Tensor]:
        """Returns the entries ``[B, L]`` that each row reads, and the mask ``[B, T, L]``."""
        if self.metadata.block_table is None:
            tokens, window = self.metadata.positions.shape[1], self.span.window
            prompts = current_prompts().within(window, self.page_table)
            return prompts.visible_entries(tokens, window, self.span.in_images)
        seen = self._seen()
        return visible_paged_entries(
            seen.block_table, BLOCK_SIZE, seen.positions, len(self.keys), seen.tree
        )

    def _seen(self) -> Seen:
        return self.span.apply(self.metadata, self.page_table) if self.seen is None else self.seen

    def _attend_in_prompts(self, query: Tensor, up: Tensor | None, scale: float) -> Tensor:
        span = self.span
        return prefill_attention.attend(
            query, self.keys, self.values, up, scale, span.window, self.page_table, span.in_images
        )


def attend_absorbed(
    query: Tensor, up: Tensor, latents: Tensor, rotated: Tensor, *places: Any, **options: Any
) -> Tensor:
    """Applies ``up`` to the few queries and results, and not to every cached latent.

    ``query`` ``[B, T, heads, D]`` has its plain part and then its rotated part. ``up`` maps a
    latent to each head's plain key and value. The rest is for :func:`latent_attention`.
    """
    plain_size = query.shape[-1] - rotated.shape[-1]
    up = up.unflatten(0, (query.shape[2], -1))
    absorbed = torch.einsum("bthn,hnr->bthr", query[..., :plain_size], up[:, :plain_size])
    mixed = latent_attention(
        absorbed, query[..., plain_size:], latents, rotated, *places, **options
    )
    return torch.einsum("bthr,hvr->bthv", mixed, up[:, plain_size:])
