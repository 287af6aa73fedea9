"""Projects tokens through weights that stay quantised."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import torch
from torch import Tensor

from mtp_ops.ops.gemm import register_stream
from mtp_ops.ops.gemm.fused_linear import FusedLinear, Launch
from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.gemm.register_planning import Work
from mtp_ops.ops.quantized import records
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.bindings import Device

# Past this many tokens, it is faster to expand the weight for torch's matmul.
MAX_TOKENS = 256
# The portable loop takes rows of whole vectors, and Hopper's of whole K-tiles.
_VECTOR_COLUMNS, _K_TILE_COLUMNS = 8, 64


def quantized_linear(input: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Returns ``F.linear(input, weight.dequantize(input.dtype), bias)``, as ``[..., out]``.

    Those very weights are multiplied, and only the order of the sums differs. A NaN stays within
    its token's row. Gradients reach ``input`` and ``bias``.
    """
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"weight must be a PackedWeight, got {type(weight).__name__}")
    checks.rows("input", checks.tensor("input", input))
    checks.optional_tensors(bias=bias)
    checks.shape("input", input, (*input.shape[:-1], weight.in_features), "to match weight")
    checks.same_device("input", input, weight=weight.records, bias=bias)
    tracked = input.requires_grad or (bias is not None and bias.requires_grad)
    if tracked and torch.is_grad_enabled():
        return _WithGradients.apply(input, bias, *weight)
    return _product(input, weight, bias)


def _product(input: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if weight.order is not None:
        input = input[..., weight.order].masked_fill(weight.order < 0, 0)
    return _QuantizedLinear.dispatch(
        input,
        [weight.records],
        [] if bias is None else [bias],
        scheme=weight.scheme,
        out_features=[weight.out_features],
    )[0]


class _WithGradients(torch.autograd.Function):
    """Keeps only the packed weight for the backward pass, so that an adapter can be trained."""

    @staticmethod
    def forward(context: Any, input: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
        context.weight = PackedWeight(*weight)
        return _product(input, context.weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_input, for_bias, *others = context.needs_input_grad
        return (
            gradient @ context.weight.dequantize(gradient.dtype) if for_input else None,
            gradient.sum_to_size(gradient.shape[-1:]) if for_bias else None,
            *[None] * len(others),
        )


@registry.register("quantized_linear")
class _QuantizedLinear(FusedLinear):
    """This is ``linear`` for the ``records`` of packed weights that share a ``scheme``."""

    _: KW_ONLY
    scheme: Annotated[str, records.check_scheme]
    out_features: Sequence[int]

    def check_weights(self) -> list[int]:
        self._scheme, width = records.scheme_named(self.scheme), self.input.shape[-1]
        self._has_kernels = False
        if len(self.out_features) != len(self.weights) or min(self.out_features) < 0:
            raise ValueError(
                f"out_features must have a size for each weight, got {self.out_features}"
            )
        for weight, rows, bias in zip(self.weights, self.out_features, self.each_bias, strict=True):
            checks.dtype_in("weight", weight, (torch.uint8,))
            reason = f"for {rows} by {width} weights in {self.scheme}"
            checks.shape("weight", weight, self._scheme.records_shape(rows, width), reason)
            checks.within_limit(weight_rows=rows, weight_columns=width)
            if bias is not None:
                checks.dtype_in("bias", bias, (self.input.dtype,))
                checks.shape("bias", bias, (rows,), "to match weight")
        return list(self.out_features)

    def matmul(self, index: int, activations: Tensor) -> Tensor:
        weight, rows = self.weights[index], self.heights[index]
        if self._has_kernels and weight.numel():
            padded = expanded(self._scheme, weight, activations.dtype)
        else:
            padded = records.expand(self._scheme, weight, activations.dtype)
        linear = Linear(padded[:rows, : activations.shape[1]], self.each_bias[index])
        return linear.aligned_matmul(activations)

    def kernel(self) -> list[Tensor]:
        self._has_kernels = self.input.element_size() == 2
        return super().kernel()

    def plan(self, device: Device, tokens: int) -> Launch | None:
        width = self.input.shape[-1]
        is_whole = width % _VECTOR_COLUMNS == 0 and 0 not in self.heights
        if not (self._has_kernels and is_whole and tokens <= MAX_TOKENS):
            return None
        if bindings.requested_path() == "matmul":
            return None
        self.settled &= all(map(_is_dense, self.weights))
        self.weights = [dense_records(weight) for weight in self.weights]
        if width % _K_TILE_COLUMNS:
            device = device._replace(hopper=False)
        extension = bindings.extension
        return register_stream.launch(
            self,
            device,
            Work.of(tokens, self.heights, width, self._scheme.record_bytes),
            extension.hopper_quantized_linear
            if device.hopper
            else extension.portable_quantized_linear,
            layout_of(self._scheme),
        )


def expanded(scheme: records.Scheme, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Does in one launch what ``records.expand`` does, for a 16-bit ``dtype``."""
    weight = dense_records(weight)
    tiles, steps, _ = weight.shape
    padded = weight.new_empty(tiles * records.ROWS, steps * records.COLUMNS, dtype=dtype)
    with bindings.launching(weight) as stream:
        described = register_stream.describe(weight, len(padded), None, padded)
        bindings.extension.expand_records(
            stream, bindings.dtype(padded), described, steps, layout_of(scheme)
        )
    return padded


def _is_dense(weight: Tensor) -> bool:
    """The kernels copy aligned vectors, which a packed weight has unless it is a view."""
    steps, size = weight.shape[-2:]
    return weight.stride()[-3:] == (steps * size, size, 1) and bindings.has_vector_rows(weight)


def dense_records(weight: Tensor) -> Tensor:
    return weight if _is_dense(weight) else weight.new_empty(weight.shape).copy_(weight)


@functools.cache
def layout_of(scheme: records.Scheme) -> Any:
    extension = bindings.extension
    _, zero_points_at, global_scale_at, record_bytes = itertools.accumulate(scheme.section_bytes)
    return extension.RecordLayout(
        getattr(extension.CodeType, scheme.code_type),
        getattr(extension.ScaleType, str(scheme.scale_dtype).removeprefix("torch.")),
        scheme.group_size.bit_length() - 1,
        scheme.section_bytes[1] * scheme.group_size // records.COLUMNS,
        scheme.scale_dtype.itemsize if scheme.group_rows == 1 else 0,
        zero_points_at * scheme.has_zero_points,
        global_scale_at * scheme.has_global_scale,
        record_bytes,
    )
