"""Hashes each row of a weight, by csrc/screening/row_hash.cuh or the same in plain PyTorch."""

import torch
from torch import Tensor

from mtp_ops.ops.gemm import planning
from mtp_ops.runtime import bindings
from mtp_ops.runtime.sizes import ceil_div

_CHUNK_WORDS = 1 << 19
_WORD_BYTES = 4


def row_hashes(weight: Tensor) -> Tensor:
    """Returns int32 ``[rows]``. A changed row keeps its hash about once in 2^32 times."""
    if not (weight.is_cuda and planning.can_stream(weight)):
        rows = ceil_div(_CHUNK_WORDS, weight.shape[1])
        return torch.cat([_reference(chunk) for chunk in weight.detach().split(rows)])
    hashes = weight.new_empty(len(weight), dtype=torch.int32)
    with bindings.launching(weight) as stream:
        matrix = bindings.matrix(weight)
        bindings.extension.row_hashes(stream, matrix, weight.element_size(), hashes.data_ptr())
    return hashes


def _reference(rows: Tensor) -> Tensor:
    count = ceil_div(rows.shape[1] * rows.element_size(), _WORD_BYTES)
    words = rows.new_zeros(len(rows), count, dtype=torch.int32)
    words.view(rows.dtype)[:, : rows.shape[1]] = rows
    spread = torch.arange(1, count + 1, device=rows.device) * 0x2C1B3C6D & 0xFFFFFFFF
    factors = ((spread ^ spread >> 15) * 0x297A2D39).int()
    sums = words.long().mul_(factors).sum(1)
    return (sums ^ sums >> 32).int()
