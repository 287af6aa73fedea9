"""Kernels take matrices, while ops take any leading dimensions."""

import math

from torch import Tensor


def flatten_rows(tensor: Tensor) -> Tensor:
    """Reshapes ``[..., H]`` to ``[rows, H]``, also when it is empty."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
