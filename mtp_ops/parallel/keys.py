"""A shard's best logit and its column as one int64, so that the largest key is the argmax.

From the top: 32 bits that order the logits, with NaN highest and both zeros equal; 31 that put a
lower column first; and the logit's sign, which restores a negative zero.
"""

import torch
from torch import Tensor

_LOW_31_BITS = 2**31 - 1
_INFINITY = 0x7F800000
_ORDER_UNIT = 2**32
LOSING = -_LOW_31_BITS * _ORDER_UNIT  # below every key: that of a shard with no columns


def pack(values: Tensor, columns: Tensor, first_column: int) -> Tensor:
    """Of values in fp32 or narrower, and their int64 columns within the shard."""
    bits = values.float().view(torch.int32).long()
    magnitude, negative = bits & _LOW_31_BITS, bits < 0
    order = torch.where(negative, -magnitude, magnitude)
    order = torch.where(magnitude > _INFINITY, _LOW_31_BITS, order)
    return order * _ORDER_UNIT + (_LOW_31_BITS - first_column - columns) * 2 + negative.long()


def column_of(key: Tensor) -> Tensor:
    return _LOW_31_BITS - ((key >> 1) & _LOW_31_BITS)


def value_of(key: Tensor) -> Tensor:
    """In fp32."""
    bits = (key >> 32).abs() - (key & 1) * 2**31
    return bits.int().view(torch.float32)
