"""Checks arguments. Each error names the argument and what was passed."""

import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

VALUE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ID_DTYPES = (torch.int32, torch.int64)
# The kernels count rows and columns in 32 bits, with room to round up. Offsets are 64-bit.
MAX_SIZE = 2**30
MAX_INTEGER = 2**63 - 1


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def tensor_list(name: str, values: Sequence[object]) -> list[Tensor]:
    return [tensor(f"{name}[{index}]", value) for index, value in enumerate(values)]


def tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        tensor(name, value)


def optional_tensors(**arguments: object) -> None:
    tensors(**{name: value for name, value in arguments.items() if value is not None})


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def not_negative(name: str, value: object) -> float:
    if not (checked := number(name, value)) >= 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return checked


def one_of(choices: Collection[str]) -> Callable[[str, object], str]:
    """Returns the check for a string with these choices."""

    def check(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        return value

    return check


def integer(name: str, value: object, least: int = 0, most: int = MAX_INTEGER) -> Any:
    """Returns an int or a SymInt. A SymInt's upper limit is left for when the op runs."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    checked: Any = value if isinstance(value, int | torch.SymInt) else int(value)
    if checked < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if isinstance(checked, int) and checked > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return checked


def integer_list(name: str, values: Sequence[object]) -> list[int]:
    return [integer(f"{name}[{index}]", value) for index, value in enumerate(values)]


def dimensions(name: str, tensor: Tensor, *sizes: str) -> None:
    if tensor.dim() != len(sizes):
        raise ValueError(f"{name} must have shape [{', '.join(sizes)}], got {list(tensor.shape)}")


def ids(name: str, tensor: Tensor, expected: tuple[int, ...], reason: str) -> None:
    dtype_in(name, tensor, ID_DTYPES)
    shape(name, tensor, expected, reason)


def writable(name: str, tensor: Tensor) -> None:
    if 0 not in tensor.shape and any(
        size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(
            f"{name} is written, so it must not be expanded; strides {tensor.stride()}"
        )


def dtype_in(name: str, tensor: Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in allowed:
        choices = " or ".join(str(dtype) for dtype in dict.fromkeys(allowed))
        raise TypeError(f"{name} must have dtype {choices}, got {tensor.dtype}")


def rows(name: str, tensor: Tensor) -> None:
    """Checks that ``tensor`` is a floating-point ``[..., H]``."""
    dtype_in(name, tensor, VALUE_DTYPES)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def logits(tensor: Tensor) -> None:
    """Checks that ``tensor`` is a floating-point ``[..., V]`` with at least one column."""
    rows("logits", tensor)
    if tensor.shape[-1] == 0:
        raise ValueError(f"logits must have at least one column, got shape {list(tensor.shape)}")
    within_limit(rows=math.prod(tensor.shape[:-1]), columns=tensor.shape[-1])


def shape(name: str, tensor: Tensor, expected: tuple[int, ...], reason: str) -> None:
    if tensor.shape != expected:
        raise ValueError(
            f"{name} must have shape {list(expected)} {reason}, got {list(tensor.shape)}"
        )


def same_device(anchor_name: str, anchor: Tensor, **others: Tensor | None) -> None:
    device = anchor.device
    for name, tensor in others.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {anchor_name} is on {device}")


def within_limit(**sizes: int) -> None:
    for name, size in sizes.items():
        # A symbolic size is checked when the op runs, which keeps a guard out of the graph.
        if isinstance(size, int) and size > MAX_SIZE:
            raise ValueError(f"the number of {name} must be at most {MAX_SIZE}, got {size}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value
