"""Takes the place of transformers' Gated DeltaNet module, whose own cache cannot be rewound."""

from typing import Any

import torch
from torch import Tensor, nn

from mtp_ops.cache.recurrent import RecurrentSpec
from mtp_ops.hf.guards.alterations import check_uncalled, replaced_part
from mtp_ops.layers.gated_delta import RecurrentState

_KIND = "a recurrent layer"


def state_spec(layer: Any) -> RecurrentSpec:
    mixer = replaced_part(layer, "linear_attn", _KIND)
    return RecurrentSpec(
        mixer.num_v_heads,
        mixer.head_k_dim,
        mixer.head_v_dim,
        mixer.conv_dim,
        mixer.conv_kernel_size,
    )


def check_layer(layer: Any) -> None:
    """Raises ValueError for a change to the parts that are replaced or read, and not called."""
    mixer = replaced_part(layer, "linear_attn", _KIND)
    check_uncalled({"linear_attn": mixer}, {_KIND: layer, "linear_attn.conv1d": mixer.conv1d})
    if type(mixer.conv1d) is not nn.Conv1d or mixer.conv1d.bias is not None:
        raise ValueError("linear_attn.conv1d must be a plain Conv1d; merge any adapter on it first")
    if mixer.activation not in ("silu", "swish"):
        raise ValueError(f"a recurrent layer needs hidden_act='silu', got {mixer.activation!r}")


class GatedDelta(nn.Module):
    """Calls the original's projections and norm. Its layer passes the state on as the mask."""

    def __init__(self, mixer: Any) -> None:
        super().__init__()
        self.mixer = mixer

    def forward(self, hidden_states: Tensor, attention_mask: RecurrentState, **_: Any) -> Tensor:
        mixer = self.mixer
        qkv, gates, a, b = self._project(hidden_states)
        mixed = attention_mask.mix(qkv, a, b, mixer.conv1d.weight[:, 0], mixer.A_log, mixer.dt_bias)
        normed = mixer.norm(mixed.flatten(0, 2), gates.reshape(-1, mixer.head_v_dim))
        return mixer.out_proj(normed.view(*hidden_states.shape[:2], -1))

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        mixer = self.mixer
        if not hasattr(mixer, "in_proj_qkvz"):
            projections = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_a, mixer.in_proj_b
            return tuple(projection(hidden) for projection in projections)
        # Qwen3-Next has two projections, whose rows are grouped by key head.
        *qkv, gates, b, a = mixer.fix_query_key_value_ordering(
            mixer.in_proj_qkvz(hidden), mixer.in_proj_ba(hidden)
        )
        return torch.cat([part.flatten(2) for part in qkv], -1), gates, a, b
