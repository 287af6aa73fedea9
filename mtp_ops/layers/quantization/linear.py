"""Takes the place of an ``nn.Linear`` whose weight stays quantised, or of a part of any linear."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantized_linear import quantized_linear
from mtp_ops.parallel.layers import copy_of
from mtp_ops.runtime import torch_compat

_PROPERTIES = ("device", "dtype", "is_cpu", "is_cuda", "is_meta", "ndim", "requires_grad", "shape")
# These calls need none of a tensor's values.
_DESCRIPTIONS = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.__len__, Tensor.dim, Tensor.element_size, Tensor.is_floating_point),
    *(Tensor.numel, Tensor.size),
)


class PackedModule(nn.Module):
    """Keeps packed weights in integer buffers, which a cast of the model leaves alone."""

    records: Tensor
    order: Tensor | None

    def __init__(self, packed: PackedWeight) -> None:
        nn.Module.__init__(self)  # nn.Linear, which may come next, would make a float weight.
        self.out_features, self.in_features = packed.out_features, packed.in_features
        self.scheme = packed.scheme
        self.register_buffer("records", packed.records)
        self.register_buffer("order", packed.order)
        # Records of one size may be in several schemes, so a state_dict has to say which.
        self.register_buffer("scheme_name", packed.records.new_tensor([*self.scheme.encode()]))

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(
            self.records, self.order, self.scheme, self.out_features, self.in_features
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, scheme={self.scheme!r}"

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}weight" in state:
            refuse_write()  # With strict=False, torch would pass over it.
        if f"{prefix}records" in state:
            name = state.get(f"{prefix}scheme_name")
            scheme = None if name is None else bytes(name.tolist()).decode()
            if scheme != self.scheme or (f"{prefix}order" in state) != (self.order is not None):
                raise ValueError(
                    f"{prefix}records in the state_dict is not packed as this layer is, in "
                    f"{self.scheme!r}; load that model with from_pretrained instead"
                )
        super()._load_from_state_dict(state, prefix, *rest)


class _PackedLinear(PackedModule):
    bias: Any
    no_floats: Tensor

    def __init__(self, packed: PackedWeight, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__(packed)
        self.register_parameter("bias", bias)
        # This empty tensor follows the model's casts, and so gives the weight its dtype.
        self.register_buffer("no_floats", packed.records.new_empty(0, dtype=dtype))

    @property
    def weight(self) -> Any:
        """Reads as the dequantised values, which are made only when they are used."""
        if torch.compiler.is_dynamo_compiling():
            return self.packed.dequantize(self.no_floats.dtype)
        blank = self.no_floats.new_empty(()).expand(self.out_features, self.in_features)
        read = functools.partial(self.packed.dequantize, blank.dtype)
        return _ReadOnlyWeight(blank, read, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # peft gives a layer its own weight again when it takes an adapter off.
        elif not (isinstance(value, _ReadOnlyWeight) and value.layer is self):
            refuse_write()

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return quantized_linear(input, self.packed, bias)


class QuantizedLinear(_PackedLinear, nn.Linear):  # type: ignore[override]
    """It is an ``nn.Linear`` so that peft puts adapters on it. ``dtype`` is the model's.

    Its ``weight`` can be read, and any write to that raises RuntimeError.
    """


class _ReadOnlyWeight(Tensor):
    """Has the shape, dtype and device of ``blank``, and the values that ``read`` makes anew.

    A write would change only that copy and so be lost. It raises instead, through a view too.
    """

    def __new__(cls, blank: Tensor, *_: object) -> "_ReadOnlyWeight":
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
    return tensor._copy if isinstance(tensor, _ReadOnlyWeight) else tensor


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


def is_quantized(module: nn.Module) -> bool:
    """Says whether any part of the module has packed weights."""
    return any(isinstance(part, PackedModule) for part in module.modules())


def shard_linear(linear: nn.Module, outputs: slice | Tensor, inputs: slice) -> nn.Module:
    """Returns a module for these features, with those outputs' bias, in memory of its own.

    It is not an ``nn.Linear``, which peft would take for a whole layer.
    """
    if type(linear) not in (nn.Linear, QuantizedLinear):
        raise TypeError(f"only a linear can be sharded, got a {type(linear).__name__}")
    whole: Any = linear
    bias = None if whole.bias is None else copy_of(whole.bias[outputs])
    if isinstance(linear, QuantizedLinear):
        packed = PackedWeight.pack(linear.packed.unpack().part(outputs, inputs))
        return _PackedLinear(packed, bias, linear.weight.dtype)
    return _ShardedLinear(copy_of(whole.weight[outputs, inputs]), bias)


class _ShardedLinear(nn.Module):
    def __init__(self, weight: Any, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)
