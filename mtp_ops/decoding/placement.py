"""Where a pass's tokens lie in the KV cache, and how they attend to it.

The cache has an entry for each token, and a request's entries follow each other from its start.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from mtp_ops.ops.attention.cached_attention import TreeMask, cached_attention, visible_entries

# Not cuDNN, which would build a plan for every new prompt length.
_PREFILL_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The choice is the whole process's, and two threads would each restore the other's.
_CHOOSING_KERNELS = threading.Lock()


class Grid(NamedTuple):
    """A few tokens for each request, as ``[B, T]``. The host need not know their positions."""

    starts: Tensor  # [B]
    positions: Tensor  # [B, T]; -1 masks a token
    reach: Tensor  # [L, 0], where L is above every position; as a size it does not recompile
    tree: TreeMask | None = None  # with it, positions number the entries, and are not depths
    finite: Tensor | None = None  # see LayerCache.store

    def entries(self, spare: int) -> Tensor:
        return torch.where(self.positions >= 0, self.starts[:, None] + self.positions, spare)

    def visible_entries(self, entries: int) -> tuple[Tensor, Tensor]:
        """Those ``[B, L]`` that each row reads of a cache so long, and the mask ``[B, T, L]``."""
        return visible_entries(self.starts, self.positions, entries, len(self.reach), self.tree)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        bits, firsts = self.tree or (None, None)
        return cached_attention(
            query,
            keys,
            values,
            self.starts,
            self.positions,
            max_length=len(self.reach),
            scale=scale,
            tree_mask=bits,
            tree_starts=firsts,
        )

    def attend_latent(
        self, query: Tensor, latents: Tensor, rotated: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        """Applies ``up`` to the few queries and results, and not to every cached latent."""
        plain_size = query.shape[-1] - rotated.shape[-1]
        up = up.unflatten(0, (query.shape[2], -1))
        index, visible = self.visible_entries(len(latents))
        seen = torch.cat([latents[index, 0], rotated[index, 0]], -1)
        absorbed = torch.einsum("bthn,hnr->bthr", query[..., :plain_size], up[:, :plain_size])
        absorbed = torch.cat([absorbed, query[..., plain_size:]], -1)
        scores = torch.einsum("bthr,blr->bthl", absorbed, seen).float() * scale
        weights = scores.masked_fill(~visible[:, :, None], torch.finfo(scores.dtype).min).softmax(
            -1
        )
        mixed = torch.einsum("bthl,blr->bthr", weights.to(seen.dtype), seen[..., : up.shape[-1]])
        return torch.einsum("bthr,hvr->bthv", mixed, up[:, plain_size:])


class Piece(NamedTuple):
    """Part of a prompt."""

    request: int
    first: int
    size: int

    @property
    def end(self) -> int:
        return self.first + self.size


class Pack(NamedTuple):
    """Pieces of prompts one after another, as ``[1, N]``."""

    pieces: list[Piece]
    capacity: int  # entries from one request's start to the next
    positions: Tensor
    token_entries: Tensor
    finite: Tensor | None = None  # see LayerCache.store

    @classmethod
    def of(cls, pieces: list[Piece], capacity: int, device: torch.device) -> "Pack":
        positions = [torch.arange(piece.first, piece.end, device="cpu") for piece in pieces]
        entries = [each + p.request * capacity for each, p in zip(positions, pieces, strict=True)]
        positions_row, entries_row = (torch.cat(t)[None].to(device) for t in (positions, entries))
        return cls(pieces, capacity, positions_row, entries_row)

    def entries(self, spare: int) -> Tensor:
        return self.token_entries

    def visible_entries(self, entries: int) -> tuple[Tensor, Tensor]:
        """As a grid's: one row, with the entries of all of the pieces' requests."""
        device, own = self.positions.device, self.token_entries[..., None]
        spans = [
            p.request * self.capacity + torch.arange(p.end, device=device) for p in self.pieces
        ]
        index = torch.cat(spans)
        return index[None], (index <= own) & (index >= own - self.positions[..., None])

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return self._attend_each(query, lambda seen: (keys[seen], values[seen]), scale)

    def attend_latent(
        self, query: Tensor, latents: Tensor, rotated: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        heads, plain_size = query.shape[2], query.shape[-1] - rotated.shape[-1]

        def expand(seen: slice) -> tuple[Tensor, Tensor]:
            both = F.linear(latents[seen, 0], up).unflatten(-1, (heads, -1))
            keys = torch.cat([both[..., :plain_size], rotated[seen].expand(-1, heads, -1)], -1)
            return keys, both[..., plain_size:]

        return self._attend_each(query, expand, scale)

    def _attend_each(
        self, query: Tensor, read: Callable[[slice], tuple[Tensor, Tensor]], scale: float
    ) -> Tensor:
        results = []
        own_rows = query[0].split([piece.size for piece in self.pieces])
        with _CHOOSING_KERNELS, sdpa_kernel(_PREFILL_KERNELS):
            for piece, rows in zip(self.pieces, own_rows, strict=True):
                start = piece.request * self.capacity
                results.append(
                    _causal_attention(rows, *read(slice(start, start + piece.end)), scale)
                )
        return torch.cat(results)[None]


def _causal_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """On ``[tokens, heads, size]``, where the queries are the last of the keys' tokens."""
    group = query.shape[1] // keys.shape[1]
    if group > 1 and query.is_cuda and query.dtype == torch.float32:
        # Only the 16-bit kernel shares heads; the one left for fp32 would store every score.
        keys, values, group = (
            keys.repeat_interleave(group, 1),
            values.repeat_interleave(group, 1),
            1,
        )
    return F.scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        keys.transpose(0, 1)[None],
        values.transpose(0, 1)[None],
        causal_lower_right(len(query), len(keys)),
        scale=scale,
        enable_gqa=group > 1,
    )[0].transpose(0, 1)
