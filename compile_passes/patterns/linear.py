"""Matches a linear layer, as ``mm``, ``addmm`` or a ``bmm`` with one weight for the whole batch."""

from typing import NamedTuple

from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns import row_views
from compile_passes.patterns.nodes import (
    Builder,
    Miss,
    argument,
    aten,
    is_call,
    is_vector_for,
    value,
)
from mtp_ops.ops.gemm import planning
from mtp_ops.runtime.checks import VALUE_DTYPES

_BATCH_VIEWS = (aten.expand.default, aten.unsqueeze.default, *row_views.RESHAPES)


class Linear(NamedTuple):
    input: Node
    transposed_weight: Node  # [in_features, out_features]
    bias: Node | None

    def weight(self, builder: Builder) -> Node:
        """Returns the weight as ``[out_features, in_features]``."""
        transposed = self.transposed_weight
        if is_call(transposed, aten.permute.default) and argument(transposed, 1) == [1, 0]:
            return argument(transposed, 0)
        return builder.call(aten.permute.default, transposed, [1, 0])


def left_operand(matmul: Node) -> Node:
    return argument(matmul, 1 if is_call(matmul, aten.addmm.default) else 0)


def check_supported(tensor: Node) -> None:
    fake = value(tensor)
    if fake.dtype not in VALUE_DTYPES:
        raise Miss(f"the kernels do not take {fake.dtype}")
    if fake.device.type not in ("cpu", "cuda"):
        raise Miss(f"the kernels do not run on {fake.device.type}")
    if compat.depends_on_data(fake.shape[-1]):
        raise Miss("the width depends on data")


def check_stored(*tensors: Node) -> None:
    if not all(node.op in ("placeholder", "get_attr") for node in tensors):
        raise Miss("its weight or bias is computed in the graph")
    weight = value(tensors[0])
    if not all(isinstance(size, int) for size in (*weight.shape, *weight.stride())):
        raise Miss("its weight's shape is dynamic")


def check_streamed(weight: Node) -> None:
    """Raises Miss unless our kernels take this float weight, or stack of weights, as it is."""
    check_stored(weight)
    if reason := planning.why_not_streamed(value(weight)):
        raise Miss(reason)


def match_linear(matmul: Node) -> Linear:
    check_supported(matmul)
    bias = None
    if is_call(matmul, aten.addmm.default):
        bias = argument(matmul, 0)
        if any(factor != 1 for factor in matmul.kwargs.values()):
            raise Miss("the addmm has an alpha or a beta")
        if not is_vector_for(bias, matmul):
            raise Miss("what the addmm adds is not a bias vector")
    weight = argument(matmul, len(matmul.args) - 1)
    shape = value(weight).shape[-2:]
    while value(weight).dim() > 2 and is_call(weight, *_BATCH_VIEWS):
        if not compat.known_equal(value(argument(weight, 0)).shape[-2:], shape):
            break
        weight = argument(weight, 0)
    if value(weight).dim() != 2:
        raise Miss("the batched matmul has a weight for each batch")
    return Linear(left_operand(matmul), weight, bias)
