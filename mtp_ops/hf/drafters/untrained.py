"""Makes drafters to train. Their layers start as the identity, and their weights are fp32."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Qwen3Config

from mtp_ops.hf.drafters.block_module import BlockLayout, BlockModule
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.families import text_config

_AUX_LAYERS = 5
_WIDTH_TO_MARKOV_RANK = 16  # DSpark has a rank of 256 for a width of 4096.
_MARKOV_STD = 1.0


@torch.no_grad()
def new_mtp_module(model: PreTrainedModel) -> MtpModule:
    module = MtpModule(model).to(model.device)
    _start_as_identity(module.layer)
    module.norm.weight.copy_(model.get_decoder().norm.weight)
    return module


@torch.no_grad()
def new_block_module(
    model: PreTrainedModel, layers: int, block_size: int, has_markov_head: bool
) -> BlockModule:
    """Returns DSpark with a Markov head, and DFlash without. Its layers have the model's sizes."""
    own = text_config(model)
    heads, width = own.num_attention_heads, own.hidden_size
    config = Qwen3Config(
        vocab_size=own.vocab_size,
        hidden_size=width,
        intermediate_size=getattr(own, "intermediate_size", None) or 3 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=own.num_key_value_heads,
        head_dim=getattr(own, "head_dim", None) or width // heads,
        max_position_embeddings=own.max_position_embeddings,
        rope_parameters={"rope_type": "default", "rope_theta": own.rope_parameters["rope_theta"]},
        num_target_layers=own.num_hidden_layers,
    )
    layout = BlockLayout(
        config,
        _spread(own.num_hidden_layers),
        block_size,
        # Any fixed embedding can mark a place, and the last id is seldom text.
        mask_token_id=own.vocab_size - 1,
        windows=(None,) * layers,
        causal=(False,) * layers,
        is_shifted=has_markov_head,
        markov_rank=max(width // _WIDTH_TO_MARKOV_RANK, 1) if has_markov_head else 0,
    )
    module = BlockModule(layout).to(model.device)
    for layer in module.layers:
        _start_as_identity(layer)
    if module.markov_head is not None:
        module.markov_head.markov_w1.weight.normal_(std=_MARKOV_STD)
        module.markov_head.markov_w2.weight.zero_()
    return module


def _start_as_identity(layer: Any) -> None:
    nn.init.zeros_(layer.self_attn.o_proj.weight)
    nn.init.zeros_(layer.mlp.down_proj.weight)


def _spread(layers: int) -> tuple[int, ...]:
    """Returns up to five layers' inputs, from the second layer's output to the last's but two."""
    last = max(layers - 2, min(layers, 2))
    first = min(2, last)
    steps = (index * (last - first) / (_AUX_LAYERS - 1) for index in range(_AUX_LAYERS))
    return tuple(sorted({first + round(step) for step in steps}))
