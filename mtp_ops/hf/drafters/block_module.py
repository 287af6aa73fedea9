"""Builds a block drafter (DFlash, DSpark or DFlash2) from Qwen3's layer classes."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.adapting.layers import adapt_head, adapt_layer, matrices_of, with_our_attention
from mtp_ops.hf.drafters.base import Drafter, d2t_identity
from mtp_ops.spec_decode.models import BlockDraftModule, Selector, Target


@dataclasses.dataclass(frozen=True)
class BlockLayout:
    config: PreTrainedConfig  # A Qwen3Config, which describes the drafter's own layers.
    aux_layers: tuple[int, ...]  # fc reads the inputs of these target layers, in this order.
    block_size: int  # with the anchor
    mask_token_id: int
    windows: tuple[int | None, ...]  # Each layer sees keys under so many positions away.
    causal: tuple[bool, ...]  # Otherwise a layer's rows see the whole block.
    is_shifted: bool = False  # Row i drafts the token after its own position, not the one at it.
    head_rows: int | None = None  # With None, the drafter shares the target's head.
    has_embedding: bool = False
    has_d2t: bool = False
    markov_rank: int = 0  # DSpark has this one, and DFlash2 the four below.
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0

    @property
    def max_drafts(self) -> int:
        return self.block_size - (not self.is_shifted)

    def check_fits(self, target: PreTrainedConfig, name: str) -> None:
        for what, setting in (("width", "hidden_size"), ("vocabulary", "vocab_size")):
            ours, theirs = getattr(self.config, setting), getattr(target, setting)
            if ours != theirs:
                raise ValueError(
                    f"{name} does not fit the model: its {what} ({setting}) is {ours}, but the "
                    f"model's is {theirs}"
                )
        if not all(0 <= layer <= target.num_hidden_layers for layer in self.aux_layers):
            raise ValueError(
                f"{name} does not fit the model: it reads the outputs of the layers "
                f"{[layer - 1 for layer in self.aux_layers]}, but the model has "
                f"{target.num_hidden_layers}"
            )

    def check_config(self, config: SpeculativeConfig, name: str) -> None:
        if config.has_draft_len and config.max_draft_len > self.max_drafts:
            raise ValueError(
                f"max_draft_len is {config.max_draft_len}, but a block of {name} has "
                f"{self.max_drafts} drafts"
            )


class _Convolution(nn.Module):
    """DFlash2 mixes each row with those before it, on the way into a sublayer and out of it."""

    def __init__(self, layout: BlockLayout) -> None:
        super().__init__()
        width, taps = layout.config.hidden_size, layout.conv_kernel_size
        self.block_size, self.groups = layout.block_size, width // layout.conv_group_size
        # A fresh one passes each row on. With zeros, its sublayer would never learn.
        self.base_kernel = nn.Parameter(F.pad(torch.ones(2, 1, width), (0, 0, 0, taps - 1)))
        self.kernel_projection = nn.Linear(width, 2 * taps * self.groups, bias=False)

    def enter(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sublayer's input, and the kernels for :meth:`mix` on its output."""
        changes = self.kernel_projection(normed).unflatten(-1, (2, -1, self.groups, 1))
        kernels = (self.base_kernel.unflatten(-1, (self.groups, -1)) + changes).flatten(-2)
        return self.mix(normed, kernels[:, :, 0]), kernels[:, :, 1]

    def mix(self, rows: Tensor, kernels: Tensor) -> Tensor:
        """``rows`` ``[B, T, H]`` are whole blocks, and ``kernels`` is ``[B, T, taps, H]``."""
        blocks, mixed = rows.unflatten(1, (-1, self.block_size)), kernels[:, :, 0] * rows
        for lag in range(1, kernels.shape[2]):
            earlier = F.pad(blocks, (0, 0, lag, 0))[:, :, : self.block_size].flatten(1, 2)
            mixed = mixed + kernels[:, :, lag] * earlier
        return mixed


class _ConvolvedLayer(nn.Module):
    def __init__(self, plain: Any, layout: BlockLayout) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = plain.input_layernorm, plain.self_attn
        self.post_attention_layernorm, self.mlp = plain.post_attention_layernorm, plain.mlp
        self.attention_conv, self.mlp_conv = _Convolution(layout), _Convolution(layout)

    def forward(self, hidden: Tensor, **attention: Any) -> Tensor:
        mixed, kernels = self.attention_conv.enter(self.input_layernorm(hidden))
        hidden = hidden + self.attention_conv.mix(self.self_attn(mixed, **attention)[0], kernels)
        mixed, kernels = self.mlp_conv.enter(self.post_attention_layernorm(hidden))
        return hidden + self.mlp_conv.mix(self.mlp(mixed), kernels)


class _MarkovHead(nn.Module):
    """DSpark adds to each row's logits a term that follows from the token before."""

    def __init__(self, vocabulary: int, head_rows: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocabulary, rank)
        self.markov_w2 = nn.Linear(rank, head_rows, bias=False)

    def forward(self, previous: Tensor) -> Tensor:
        return self.markov_w2(self.markov_w1(previous))


class _CandidateSelector(nn.Module):
    """DFlash2 scores how well each of a row's best tokens follows the token before."""

    def __init__(self, vocabulary: int, hidden_size: int, rank: int) -> None:
        super().__init__()
        # If both began as zeros, neither would get a gradient.
        self.predecessor_codebook = nn.Parameter(torch.randn(vocabulary, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(vocabulary, rank))
        self.hidden_projection = nn.Linear(hidden_size, rank, bias=False)

    def forward(self, previous: Tensor, projected: Tensor, candidates: Tensor) -> Tensor:
        query = self.predecessor_codebook[previous] * projected
        return (query[..., None, :] * self.successor_codebook[candidates]).sum(-1)


class BlockModule(Drafter):
    """A new drafter has fresh weights. An embedding or head that is None is the target's."""

    kind, decoding_types = "block drafter", ("DFlash",)
    d2t: Tensor | None  # A draft id plus its entry here is the target's id.

    def __init__(self, layout: BlockLayout) -> None:
        super().__init__()
        config, self.layout = layout.config, layout
        width, vocabulary = config.hidden_size, config.vocab_size
        self.fc = nn.Linear(len(layout.aux_layers) * width, width, bias=False)
        self.hidden_norm, self.norm = (
            qwen3.Qwen3RMSNorm(width, config.rms_norm_eps) for _ in range(2)
        )
        plain = [qwen3.Qwen3DecoderLayer(config, i) for i in range(config.num_hidden_layers)]
        self.layers: Any = nn.ModuleList(
            _ConvolvedLayer(layer, layout) if layout.conv_kernel_size else layer for layer in plain
        )
        self.embed_tokens = nn.Embedding(vocabulary, width) if layout.has_embedding else None
        self.lm_head = nn.Linear(width, layout.head_rows, False) if layout.head_rows else None
        d2t = torch.zeros(layout.head_rows or 0, dtype=torch.int64) if layout.has_d2t else None
        self.register_buffer("d2t", d2t)
        self.markov_head = self.candidate_selector = None
        if layout.markov_rank:
            rows = layout.head_rows or vocabulary
            self.markov_head = _MarkovHead(vocabulary, rows, layout.markov_rank)
        if layout.selector_rank:
            self.candidate_selector = _CandidateSelector(vocabulary, width, layout.selector_rank)

    def merge(self, aux_hidden_states: list[Tensor]) -> Tensor:
        return self.hidden_norm(self.fc(torch.cat(aux_hidden_states, -1)))

    def keys_and_values(self, context: Tensor, rotary: Any) -> list[tuple[Tensor, Tensor]]:
        """Returns each layer's ``[B, T, heads, D]``. No layer's ``input_layernorm`` applies."""
        pairs = []
        for attention in (layer.self_attn for layer in self.layers):
            keys, values = (
                projection(context).unflatten(-1, (-1, attention.head_dim))
                for projection in (attention.k_proj, attention.v_proj)
            )
            keys = attention.k_norm(keys)
            cos, sin = (each[:, :, None] for each in rotary)
            pairs.append((keys * cos + qwen3.rotate_half(keys) * sin, values))
        return pairs

    def default_draft_len(self) -> int:
        return self.layout.max_drafts

    def check(self, model_config: PreTrainedConfig, config: SpeculativeConfig) -> None:
        self.layout.check_fits(model_config, "the drafter")
        self.layout.check_config(config, "the drafter")

    def adapt(self, target: Target, model_config: PreTrainedConfig) -> BlockDraftModule:
        layout, config = self.layout, with_our_attention(self.layout.config)
        selector = None
        if (own := self.candidate_selector) is not None:
            selector = Selector(layout.selector_top_k, own.hidden_projection, own)
        head_weights = matrices_of(self.lm_head) if self.lm_head else target.head_weights
        # A screen finds only a row's best token, and DSpark and DFlash2 need more of its logits.
        is_plain = self.markov_head is None and selector is None
        return BlockDraftModule(
            embed=self.embed_tokens or target.embed,
            rotary=qwen3.Qwen3RotaryEmbedding(config).to(target.device),
            layers=[
                adapt_layer(layer, config, window, causal)
                for layer, window, causal in zip(
                    self.layers, layout.windows, layout.causal, strict=True
                )
            ],
            norm=self.norm,
            head=adapt_head(self.lm_head) if self.lm_head else target.head,
            head_weights=head_weights if is_plain else (),
            aux_layers=layout.aux_layers,
            d2t=self.d2t,
            merge=self.merge,
            keys_and_values=self.keys_and_values,
            block_size=layout.block_size,
            mask_token_id=layout.mask_token_id,
            is_shifted=layout.is_shifted,
            markov_head=self.markov_head,
            selector=selector,
        )

    def identity(self) -> Any:
        return vars(self.layout) | {"config": None, "d2t": d2t_identity(self.d2t)}
