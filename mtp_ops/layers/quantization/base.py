"""The interface of a weight format.

A weight is what a model's ``state_dict`` names: a linear's matrix, one expert's, a stack of
experts, a norm's scale. A format stores it as one or more tensors, under any names.

Every format finds its weights and dequantises them, and that is enough to run a model. To stay
quantised in memory, it also overrides ``load_linear``, ``load_experts`` and ``shard_linear``. These
return modules, whose ``forward`` applies the weights. Such a module keeps its codes and scales in
buffers, since transformers takes a model's dtype from its parameters.
"""

import abc
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtp_ops.parallel.layers import copy_of

FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# A string names a whole tensor's weight. A list names the matrices that share a stack's rows
# equally, expert by expert: the gate and then the up projection of each, for example.
Names = str | list[str]


class Tensors(Protocol):
    """Gives the tensors of a checkpoint, by their stored names."""

    source: str

    def shape(self, name: str) -> list[int]:
        """Reads only a header."""

    def read(self, name: str) -> Tensor:
        """Returns the tensor on the CPU, as it is stored."""


class WeightFormat(abc.ABC):
    """Reads those weights of one checkpoint that are in this format.

    ``settings`` is the ``quantization_config`` if that declares this format, and is otherwise
    empty. The format may still hold weights then, since formats mix in a file and a drafter's
    folder may have no config.
    """

    description: ClassVar[str]  # Errors list the supported formats by this.
    linear_class: ClassVar[type[nn.Module]] = nn.Linear  # load_linear returns one of these.

    def __init__(self, tensors: Tensors, settings: Mapping[str, Any]) -> None:
        self.tensors, self.settings = tensors, settings

    @staticmethod
    @abc.abstractmethod
    def is_declared_by(settings: Mapping[str, Any]) -> bool:
        """Says whether a ``quantization_config`` names this format, in a variant that it reads."""

    @abc.abstractmethod
    def find(self, names: Collection[str]) -> dict[str, list[str]]:
        """Maps each weight that the stored names show in this format to the tensors it needs."""

    @abc.abstractmethod
    def shape(self, name: str) -> list[int]:
        """Returns the weight's shape, from headers. Raises ValueError if its tensors disagree.

        The loader calls this before it reads the weight, and only if all of its tensors are there.
        """

    @abc.abstractmethod
    def dequantize(self, name: str, device: torch.device) -> Tensor:
        """Returns the weight as floats. Any arithmetic runs on ``device``."""

    def load_linear(
        self, linear: nn.Linear, name: str, dtype: torch.dtype, device: torch.device
    ) -> nn.Module:
        """Returns the module to run for ``linear``, whose weight is blank and whose bias is loaded.

        Like a linear, the module has ``in_features``, ``out_features`` and ``bias``.
        """
        linear.weight = self._parameter(linear.weight.shape, name, dtype, device)
        return linear

    def load_experts(
        self,
        experts: nn.Module,
        names: Mapping[str, Names],
        dtype: torch.dtype,
        device: torch.device,
    ) -> nn.Module:
        """Returns the module to run for ``experts``, whose stacks ``[E, N, K]`` are blank.

        ``names`` gives the stored weights of each stack, such as ``gate_up_proj``.
        """
        for stack, stored in names.items():
            shape = experts.get_parameter(stack).shape
            setattr(experts, stack, self._parameter(shape, stored, dtype, device))
        return experts

    @staticmethod
    def shard_linear(linear: Any, outputs: slice, inputs: slice) -> nn.Module:
        """Returns a module for these features of a ``linear_class``, with those outputs' bias.

        It shares no memory with the whole. A cut that the format cannot make raises ValueError.
        """
        return _ShardedLinear(linear, outputs, inputs)

    def _parameter(
        self, shape: torch.Size, names: Names, dtype: torch.dtype, device: torch.device
    ) -> nn.Parameter:
        whole = torch.empty(shape, dtype=dtype, device=device)
        for name, part in parts_of(whole, names):
            part.copy_(self.dequantize(name, device))
        return nn.Parameter(whole)


class _ShardedLinear(nn.Module):
    """This is not an ``nn.Linear``, which peft would take for a whole layer."""

    def __init__(self, linear: nn.Linear, outputs: slice, inputs: slice) -> None:
        super().__init__()
        self.weight: Any = copy_of(linear.weight, outputs, inputs)
        self.bias = copy_of(linear.bias, outputs)
        self.out_features = len(range(linear.out_features)[outputs])
        self.in_features = len(range(linear.in_features)[inputs])

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


def parts_of(whole: Tensor, names: Names) -> list[tuple[str, Tensor]]:
    """Pairs each stored weight with its view of ``whole``."""
    if isinstance(names, str):
        return [(names, whole)]
    return list(zip(names, whole.flatten(0, 1).chunk(len(names)), strict=True))


def check_shape(name: str, shape: Sequence[int], expected: Sequence[int], reason: str) -> None:
    if list(shape) != list(expected):
        raise ValueError(f"{name} has shape {list(shape)}, but {reason} needs {list(expected)}")
