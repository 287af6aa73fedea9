"""Takes the place of transformers' attention with an indexer, which scores and masks densely.

What that module caches, and how it calls its indexer, also differ between transformers' releases.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mtp_ops.cache.sparse_kv import SparseKVSpec
from mtp_ops.hf.guards.alterations import check_uncalled, replaced_part
from mtp_ops.layers.sparse_attention import SparseState

# Layers with an indexer have the first type in transformers 5.17, and the second later on.
LAYER_TYPES = frozenset({"deepseek_sparse_attention", "indexed_attention"})
_KIND = "a sparse attention layer"


class Indexer(NamedTuple):
    """How a family's indexers differ from DeepSeek-V3.2's."""

    interleaved_rope: bool = False  # It turns neighbours together, and not a head's two halves.
    shares_picks: bool = False  # Its layers return their picks too, for layers with no indexer.

    def check(self, config: Any) -> None:
        """Raises ValueError for settings that transformers ignores, and other engines obey."""
        if others := set(config.layer_types) - LAYER_TYPES:
            raise ValueError(
                f"all layers of {config.model_type} have sparse attention, but layer_types has "
                f"{', '.join(sorted(others))}"
            )
        given = getattr(config, "indexer_rope_interleave", self.interleaved_rope)
        if given != self.interleaved_rope:
            raise ValueError(
                f"{config.model_type} runs only with indexer_rope_interleave="
                f"{self.interleaved_rope}, got {given!r}"
            )


def state_spec(layer: Any) -> SparseKVSpec:
    attention = replaced_part(layer, "self_attn", _KIND)
    own = attention.indexer
    size, k = (None, None) if own is None else (own.head_dim, own.index_topk)
    return SparseKVSpec(attention.kv_lora_rank, attention.qk_rope_head_dim, size, k)


def check_layer(layer: Any) -> None:
    """Raises ValueError for a change to the parts that are replaced or read, and not called."""
    attention = replaced_part(layer, "self_attn", _KIND)
    replaced = {"self_attn": attention}
    if attention.indexer is not None:
        replaced["self_attn.indexer"] = attention.indexer
    check_uncalled(replaced, {_KIND: layer, "self_attn.kv_b_proj": attention.kv_b_proj})


class SparseAttention(nn.Module):
    """Calls the original's projections and norms. Its layer passes the state on as the mask."""

    def __init__(self, attention: Any, kind: Indexer) -> None:
        super().__init__()
        self.attention, self.kind = attention, kind

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: SparseState,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        own, hidden, rotary = self.attention, hidden_states, position_embeddings
        state, sizes = attention_mask, [own.kv_lora_rank, own.qk_rope_head_dim]
        latents, rotated = own.kv_a_proj_with_mqa(hidden).split(sizes, -1)
        state.store(
            own.kv_a_layernorm(latents)[:, :, None],
            _rotate(rotated[:, :, None], rotary, interleaved=True),
            None if own.indexer is None else self._index_keys(hidden, rotary),
        )

        query_latents = own.q_a_layernorm(own.q_a_proj(hidden))
        # A tensor-parallel rank has only some of these heads, but all of the indexer's.
        query = own.q_b_proj(query_latents).unflatten(-1, (-1, own.qk_head_dim))
        plain, turning = query.split([own.qk_nope_head_dim, own.qk_rope_head_dim], -1)
        query = torch.cat([plain, _rotate(turning, rotary, interleaved=True)], -1)
        picks = state.shared_picks
        if own.indexer is not None:
            picks = self._pick(hidden, query_latents, rotary, state)
        assert picks is not None
        output = own.o_proj(
            state.attend(query, own.kv_b_proj.weight, picks, own.scaling).flatten(2)
        )
        return (output, None, picks) if self.kind.shares_picks else (output, None)

    def _index_keys(self, hidden: Tensor, rotary: Any) -> Tensor:
        indexer = self.attention.indexer
        return self._rotate_front(indexer.k_norm(indexer.wk(hidden))[:, :, None], rotary)

    def _pick(
        self, hidden: Tensor, query_latents: Tensor, rotary: Any, state: SparseState
    ) -> Tensor:
        """transformers also scales all scores by a positive number, which changes no pick."""
        indexer = self.attention.indexer
        query = indexer.wq_b(query_latents).unflatten(-1, (-1, indexer.head_dim))
        # transformers keeps this projection in fp32 in an fp16 model.
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        return state.pick(self._rotate_front(query, rotary), weights.float(), indexer.index_topk)

    def _rotate_front(self, heads: Tensor, rotary: Any) -> Tensor:
        size = self.attention.qk_rope_head_dim
        front = _rotate(heads[..., :size], rotary, self.kind.interleaved_rope)
        return torch.cat([front, heads[..., size:]], -1)


def _rotate(heads: Tensor, rotary: Any, interleaved: bool) -> Tensor:
    """Takes ``[B, T, heads, D]``. As in transformers, interleaved pairs come out as two halves."""
    cos, sin = (each[:, :, None, : heads.shape[-1] // 2] for each in rotary)
    first, second = (heads[..., 0::2], heads[..., 1::2]) if interleaved else heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
