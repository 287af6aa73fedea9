"""Holds the projection that ``eh_proj``, ``linear`` and the LM head share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime import bindings, checks

# In 16-bit types, cuBLAS is several times slower unless the weight's rows are a multiple of this.
_ROW_MULTIPLE = 8


def wide_product(activations: Tensor, weight: Tensor) -> Tensor:
    """Returns ``activations @ weight.T`` as fp32 ``[tokens, rows]``, not rounded to their dtype."""
    if activations.is_cuda and activations.dtype != torch.float32 and weight.numel():
        return torch.mm(activations, weight.t(), out_dtype=torch.float32)
    return torch.mm(activations.float(), weight.float().t())  # out_dtype has no CPU kernel


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    round_before_bias: bool = False  # as a matmul and then an add do; addmm rounds once

    def check(self, dtype: torch.dtype, in_features: int, source: str) -> None:
        checks.dtype_in("weight", self.weight, (dtype,))
        if self.weight.dim() != 2 or self.weight.shape[1] != in_features:
            raise ValueError(
                f"weight must have shape [rows, {in_features}] to match {source}, "
                f"got {list(self.weight.shape)}"
            )
        checks.within_limit(weight_rows=self.weight.shape[0], weight_columns=in_features)
        if self.bias is not None:
            checks.dtype_in("bias", self.bias, (dtype,))
            checks.shape("bias", self.bias, self.weight.shape[:1], "to match weight")

    def matmul(self, activations: Tensor) -> Tensor:
        """Returns the product ``[tokens, rows]``, by torch's matmul."""
        output = activations.new_empty(activations.shape[0], self.weight.shape[0])
        return self._matmul_into(output, activations)

    def aligned_matmul(self, activations: Tensor) -> Tensor:
        """Multiplies an odd vocabulary's last rows apart, for speed. The result may be strided."""
        rows = self.weight.shape[0]
        body = rows - rows % _ROW_MULTIPLE
        if body in (0, rows) or self.weight.element_size() != 2:
            return self.matmul(activations)
        output = activations.new_empty(activations.shape[0], body + _ROW_MULTIPLE)[:, :rows]
        for part in (slice(body), slice(body, rows)):
            bias = None if self.bias is None else self.bias[part]
            linear = self._replace(weight=self.weight[part], bias=bias)
            linear._matmul_into(output[:, part], activations)
        return output

    def _matmul_into(self, output: Tensor, activations: Tensor) -> Tensor:
        # Autocast leaves the out= forms alone.
        if self.bias is not None and not self.round_before_bias:
            return torch.addmm(self.bias, activations, self.weight.t(), out=output)
        torch.mm(activations, self.weight.t(), out=output)
        return output if self.bias is None else output.add_(self.bias)

    def with_contiguous_bias(self) -> "Linear":
        """Call this before the norm is launched: nothing may run between it and the product."""
        return self._replace(bias=bindings.contiguous(self.bias))

    def product(self, activations: Tensor) -> Any:
        return bindings.extension.Product(
            bindings.dtype(activations),
            bindings.matrix(activations),
            bindings.matrix(self.weight),
            bindings.address(self.bias),
            self.round_before_bias,
        )
