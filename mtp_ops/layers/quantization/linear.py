"""Takes the place of an ``nn.Linear`` whose weight stays quantised."""

from torch import Tensor, nn

from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantized_linear import quantized_linear


class QuantizedLinear(nn.Linear):
    """It is an ``nn.Linear`` so that peft puts adapters on it.

    The packed weight lies in integer buffers, which a cast of the model leaves alone.
    """

    def __init__(self, packed: PackedWeight, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = packed.out_features, packed.in_features
        self.scheme = packed.scheme
        self.records = nn.Buffer(packed.records)
        self.register_buffer("order", packed.order)
        self.register_parameter("bias", bias)

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(
            self.records, self.order, self.scheme, self.out_features, self.in_features
        )

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return quantized_linear(input, self.packed, bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme!r}"
