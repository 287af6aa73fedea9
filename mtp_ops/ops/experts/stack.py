"""Holds one projection of all experts, and starts the kernels that multiply by it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.ops.activations import DEFAULT_ACTIVATION, native_activation
from mtp_ops.ops.experts import grouped_planning
from mtp_ops.ops.quantized import records
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantized_linear import (
    dense_records,
    expanded,
    layout_of,
    quantized_linear,
)
from mtp_ops.runtime import bindings, checks


class Stack(NamedTuple):
    """``routed`` has a matrix ``[rows, columns]`` for each expert, or with a scheme its records."""

    routed: Tensor
    shared: Tensor | None
    scheme: str | None
    rows: int
    columns: int

    def check(self, name: str, dtype: torch.dtype) -> None:
        shape: tuple[int, ...] = self.rows, self.columns
        reason = f"for {self.rows} by {self.columns} weights"
        if self.scheme is not None:
            shape, dtype = records.scheme_named(self.scheme).records_shape(*shape), torch.uint8
            reason += f" in {self.scheme}"
        checks.dtype_in(name, self.routed, (dtype,))
        checks.shape(name, self.routed, (*self.routed.shape[:1], *shape), reason)
        checks.within_limit(weight_rows=self.rows, weight_columns=self.columns)
        if self.shared is not None:
            checks.dtype_in(f"the shared {name}", self.shared, (dtype,))
            checks.shape(f"the shared {name}", self.shared, shape, reason)

    def product(self, input: Tensor, expert: int | None) -> Tensor:
        """Multiplies by one expert, or with None by the shared one."""
        weight = self.shared if expert is None else self.routed[expert]
        assert weight is not None
        if self.scheme is not None:
            packed = PackedWeight(weight, None, self.scheme, self.rows, self.columns)
            return quantized_linear(input, packed)
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input, weight)

    def for_kernels(self, dtype: torch.dtype) -> "Stack":
        """Copies what the kernels cannot read in place. Only the stream reads records."""
        scheme, is_streamed = self.scheme, fits_the_stream(dtype, self.columns)

        def readable(weight: Tensor) -> Tensor:
            if scheme is None and is_streamed:
                return bindings.with_vector_rows(weight)
            if scheme is None:
                return weight if weight.stride(-1) == 1 else weight.contiguous()
            if is_streamed:
                return dense_records(weight)
            values = records.expand(records.scheme_named(scheme), weight.flatten(0, -3), dtype)
            return values.view(*weight.shape[:-3], -1, values.shape[1])

        return self._replace(
            routed=readable(self.routed),
            shared=None if self.shared is None else readable(self.shared),
            scheme=scheme if is_streamed else None,
        )

    def routed_values(self, dtype: torch.dtype) -> Tensor:
        """Returns ``[experts, rows, columns]``, of a stack that ``for_kernels`` has given."""
        if self.scheme is None:
            return self.routed
        values = expanded(records.scheme_named(self.scheme), self.routed.flatten(0, 1), dtype)
        return values.unflatten(0, (len(self.routed), -1))[:, : self.rows, : self.columns]

    def native(self) -> Any:
        size, shared = self.routed.element_size(), self.shared
        return bindings.extension.ExpertWeights(
            self.routed.data_ptr(), self.routed.stride(0) * size, self.routed.stride(1) * size,
            bindings.address(shared), 0 if shared is None else shared.stride(0) * size,
        )  # fmt: skip


def fits_the_stream(dtype: torch.dtype, columns: int) -> bool:
    return dtype.itemsize == 2 and columns * dtype.itemsize % bindings.VECTOR_BYTES == 0


def rows_by_expert(ids: Tensor, experts: int) -> list[tuple[int, Tensor]]:
    """Returns each chosen expert, and its places in the flat ``ids``. It waits for the device."""
    in_order, rows = ids.flatten().sort(stable=True)
    chosen, counts = in_order.unique_consecutive(return_counts=True)
    groups = zip(chosen.tolist(), rows.split(counts.tolist()), strict=False)
    return [(expert, own) for expert, own in groups if 0 <= expert < experts]


def kernel_ids(ids: Tensor, experts: int) -> Tensor:
    """Returns them as contiguous int32. An id out of range must not wrap into it."""
    return (ids if ids.dtype == torch.int32 else ids.clamp(-1, experts).int()).contiguous()


def native_choices(ids: Tensor, stack: Stack) -> Any:
    experts, has_shared = len(stack.routed), stack.shared is not None
    return bindings.extension.Choices(ids.data_ptr(), *ids.shape, experts, has_shared)


def launch(
    input: Tensor,
    ids: Tensor,
    stacks: Sequence[Stack],
    output: Tensor,
    activation: str = DEFAULT_ACTIVATION,
    starts_early: bool = False,
) -> None:
    """``GroupedProducts`` in csrc/experts/experts.h gives the shapes.

    The stacks come from ``for_kernels``, and ``ids`` ``[tokens, top_k]`` from ``kernel_ids``.
    """
    stack, extension = stacks[0], bindings.extension
    is_streamed = fits_the_stream(input.dtype, stack.columns)
    input = bindings.with_vector_rows(input) if is_streamed else input.contiguous()
    products = extension.GroupedProducts(
        bindings.dtype(input), bindings.matrix(input), native_choices(ids, stack),
        [each.native() for each in stacks], native_activation(activation), stack.rows,
        output.data_ptr(),
    )  # fmt: skip
    with bindings.launching(input) as stream:
        if not is_streamed:
            return extension.scalar_grouped_linear(stream, products)
        scheme = None if stack.scheme is None else records.scheme_named(stack.scheme)
        step_bytes = scheme.record_bytes if scheme else grouped_planning.PLAIN_STEP_BYTES
        (tokens, top_k), rows = ids.shape, stack.rows * len(stacks)
        work = grouped_planning.GroupedWork(
            tokens, top_k, len(stack.routed), rows, stack.columns, step_bytes
        )
        chosen = grouped_planning.choose(bindings.device_of(input), work)
        plan = extension.GroupedPlan(*chosen, starts_early)
        if scheme is None:
            return extension.grouped_linear(stream, products, plan)
        extension.quantized_grouped_linear(stream, products, plan, layout_of(scheme))
