"""Multiplies each row by the weight of the expert that it names."""

from dataclasses import KW_ONLY
from typing import Annotated

from torch import Tensor

from mtp_ops.ops.experts import stack as stacks
from mtp_ops.ops.experts.stack import Stack
from mtp_ops.ops.quantized.records import check_scheme
from mtp_ops.runtime import checks, registry
from mtp_ops.runtime.signature import Ids, Integer, Values


def products(input: Tensor, ids: Tensor, stack: Stack) -> Tensor:
    """Does the op's work one expert at a time. It passes gradients, and waits for the device."""
    output = input.new_zeros(len(input), stack.rows)
    for expert, rows in stacks.rows_by_expert(ids, len(stack.routed)):
        # Under autocast, the product may have another dtype.
        output[rows] = stack.product(input[rows], expert).to(input.dtype)
    return output


@registry.register("grouped_linear")
class _GroupedLinear(registry.Op):
    """``weight`` is ``[experts, out_features, K]``, or with a ``scheme`` stacked records.

    An id outside it gives zeros.
    """

    input: Annotated[Tensor, Values("rows", "K")]
    ids: Annotated[Tensor, Ids("rows")]
    weight: Tensor
    _: KW_ONLY
    out_features: Annotated[int, Integer(static=True)]
    scheme: Annotated[str | None, check_scheme] = None

    def check(self) -> None:
        self.stack = Stack(self.weight, None, self.scheme, self.out_features, self.input.shape[1])
        self.stack.check("weight", self.input.dtype)
        checks.within_limit(rows=self.input.shape[0])

    def fake(self) -> Tensor:
        return self.input.new_empty(self.input.shape[0], self.out_features)

    def reference(self) -> Tensor:
        return products(self.input, self.ids, self.stack)

    def kernel(self) -> Tensor:
        output = self.fake().zero_()
        if self.input.numel() and self.weight.numel():
            ids = stacks.kernel_ids(self.ids[:, None], len(self.weight))
            stacks.launch(self.input, ids, [self.stack.for_kernels(output.dtype)], output)
        return output
