"""Stands for a quantised layer's ``weight``, which reads as floats and cannot be written."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from mtp_ops.runtime import torch_compat

_PROPERTIES = ("device", "dtype", "is_cpu", "is_cuda", "is_meta", "ndim", "requires_grad", "shape")
# These calls need none of a tensor's values.
_DESCRIPTIONS = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.__len__, Tensor.dim, Tensor.element_size, Tensor.is_floating_point),
    *(Tensor.numel, Tensor.size),
)


class ReadOnlyWeight(Tensor):
    """Has the shape, dtype and device of ``blank``, and the values that ``read`` makes anew.

    A write would change only that copy and so be lost. It raises instead, through a view too.
    """

    def __new__(cls, blank: Tensor, *_: object) -> "ReadOnlyWeight":
        return blank.as_subclass(cls)

    def __init__(self, blank: Tensor, read: Callable[[], Tensor], layer: object = None) -> None:
        self._blank, self._read, self.layer = blank, read, layer

    @functools.cached_property
    def _copy(self) -> Tensor:
        with torch.inference_mode(False):  # torch does not count an inference tensor's writes.
            return self._read()

    def _state(self) -> tuple[object, ...]:
        return torch_compat.version(self._copy), self._copy.data_ptr(), self._copy.requires_grad

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            return func(args[0]._blank, *args[1:], **kwargs)
        weights = [each for each in torch_compat.tensors_in((args, kwargs)) if type(each) is cls]
        states = [weight._state() for weight in weights]
        result = func(*_mapped(_plain, args), **_mapped(_plain, kwargs))
        for weight, state in zip(weights, states, strict=True):
            if weight._state() != state:
                del weight._copy
                refuse_write()
        addresses = {weight._copy.untyped_storage().data_ptr() for weight in weights}

        def guarded(tensor: Tensor) -> Tensor:
            is_view = tensor.untyped_storage().data_ptr() in addresses
            return cls(tensor, tensor.clone) if is_view else tensor

        return _mapped(guarded, result)

    # A few calls, such as torch.tensor(weight), come only this way, and must not read the blank.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def _plain(tensor: Tensor) -> Tensor:
    return tensor._copy if isinstance(tensor, ReadOnlyWeight) else tensor


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a quantised weight cannot be written or trained, so no adapter can be merged into it; "
        'leave the adapter unmerged, or load the model with quantization="none"'
    )
