"""Takes the place of an ``nn.Linear`` whose weight stays quantised."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mtp_ops.layers.quantization.read_only_weight import ReadOnlyWeight, refuse_write
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantized_linear import quantized_linear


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


class PackedLinear(PackedModule):
    """Multiplies by a packed weight, which may be one rank's part of a layer."""

    bias: Any
    dtype_marker: Tensor

    def __init__(self, packed: PackedWeight, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__(packed)
        self.register_parameter("bias", bias)
        # This empty tensor follows the model's casts, and so gives the weight its dtype.
        self.register_buffer("dtype_marker", packed.records.new_empty(0, dtype=dtype))

    @property
    def weight(self) -> Any:
        """Reads as the dequantised values, which are made only when they are used."""
        if torch.compiler.is_dynamo_compiling():
            return self.packed.dequantize(self.dtype_marker.dtype)
        blank = self.dtype_marker.new_empty(()).expand(self.out_features, self.in_features)
        read = functools.partial(self.packed.dequantize, blank.dtype)
        return ReadOnlyWeight(blank, read, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # peft gives a layer its own weight again when it takes an adapter off.
        elif not (isinstance(value, ReadOnlyWeight) and value.layer is self):
            refuse_write()

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return quantized_linear(input, self.packed, bias)


class QuantizedLinear(PackedLinear, nn.Linear):  # type: ignore[override]
    """It is an ``nn.Linear`` so that peft puts adapters on it. ``dtype`` is the model's.

    Its ``weight`` can be read, and any write to that raises RuntimeError.
    """


def is_quantized(module: nn.Module) -> bool:
    """Says whether any part of the module has packed weights."""
    return any(isinstance(part, PackedModule) for part in module.modules())
