"""The functions that a gate goes through, before a linear or inside an expert."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.runtime import bindings, checks

DEFAULT_ACTIVATION = "silu"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh"),
}
Activation = Annotated[str, checks.one_of(ACTIVATIONS)]


def native_activation(name: str) -> Any:
    return getattr(bindings.extension.Activation, name)
