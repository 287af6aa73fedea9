"""Runs routed experts of which each rank holds some, for ranks that hold different rows."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mtp_ops.parallel.collectives import all_gather, common_rows, own_sum, pad_rows

_WORD_BYTES = 4


def run_sharded_experts(
    experts: Any, first: int, hidden: Tensor, index: Tensor, weights: Tensor, group: ProcessGroup
) -> Tensor:
    """Returns what all ranks' experts make of this rank's rows ``[T, H]`` and routing ``[T, k]``.

    ``experts`` are those from number ``first`` on. They get their ``num_experts`` as the index of
    any other, with a weight of 0. Rows are never mixed, so a NaN stays in its own.
    """
    rows, count = hidden.shape[0], experts.num_experts
    sent = pack_routed(hidden, index, weights)
    sent = pad_rows(sent, common_rows(rows, group, "running the experts"))
    gathered = all_gather(sent, group).flatten(0, 1)
    everyones, index, scales = unpack_routed(gathered, index.shape[1])
    is_own = (index >= first) & (index < first + count)
    index, scales = (index - first).where(is_own, count), scales.where(is_own, 0)
    return own_sum(experts(everyones, index, scales.to(weights.dtype)), group)[:rows]


def pack_routed(hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Returns ``[T, H + 8k]``, so that one collective carries the rows and their routing.

    Each byte of the routing becomes a number, which every float dtype holds exactly. Raw bits could
    be a NaN's, and those need not survive a compiled copy.
    """
    words = torch.cat([index.int(), weights.float().view(torch.int32)], 1)
    octets = (words[:, :, None] >> _shifts(words)) & 255
    return torch.cat([hidden, octets.flatten(1).to(hidden.dtype)], 1)


def unpack_routed(packed: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rows, their int64 experts and their fp32 weights."""
    width = packed.shape[1] - 2 * k * _WORD_BYTES
    octets = packed[:, width:].long().unflatten(1, (2 * k, _WORD_BYTES))
    words = (octets << _shifts(octets)).sum(2)
    return packed[:, :width].contiguous(), words[:, :k], words[:, k:].int().view(torch.float32)


def _shifts(like: Tensor) -> Tensor:
    return 8 * torch.arange(_WORD_BYTES, dtype=like.dtype, device=like.device)
