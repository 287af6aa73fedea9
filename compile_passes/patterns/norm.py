"""Matches RMSNorm, in the spellings of Llama, Gemma and ``nn.RMSNorm``."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compile_passes.patterns.nodes import (
    ADDS,
    CONVERT,
    Miss,
    argument,
    aten,
    describe,
    is_call,
    is_last_dim,
    is_tensor,
    is_vector_for,
    nearby,
    operand_orders,
    strip_widening,
    value,
)
from mtp_ops.ops.gemm.rms_norm import STYLES, Style

_STYLE_NAMES = {style: name for name, style in STYLES.items()}


class Norm(NamedTuple):
    input: Node
    weight: Node
    eps: float
    style: str


def resembles_norm(node: Node) -> bool:
    return nearby(node, lambda other: _is_rsqrt(other) or is_call(other, aten.sqrt.default))


def _is_rsqrt(node: Any) -> bool:
    as_power = is_call(node, aten.pow.Tensor_Scalar) and node.args[1] == -0.5
    return as_power or is_call(node, aten.rsqrt.default)


def match_norm(output: Node) -> Norm:
    """Raises Miss unless ``output`` is an RMSNorm that the kernels round in the same way."""
    return match_product(_uncast(output), value(output).dtype)


def match_product(product: Node, dtype: torch.dtype) -> Norm:
    """Matches the norm of a tensor of ``dtype`` up to its last cast."""
    if not is_call(product, aten.mul.Tensor):
        raise Miss(f"it ends in {describe(product)}, not in a multiplication by a weight")
    scaled, scale, core = _split_product(product)
    source, eps = _match_unit(*core)
    if value(source).dtype != dtype:
        # In an fp32 model, `source` may itself have been widened from something narrower.
        source = core[0]
        if value(source).dtype != dtype:
            raise Miss(f"it takes {value(source).dtype} and returns {dtype}")
    if not is_vector_for(scale, source):
        raise Miss("its weight is not a vector with an element for each column")
    if not all(value(node).dtype in (dtype, torch.float32) for node in (scaled, scale, product)):
        raise Miss(f"it scales in a dtype that is neither {dtype} nor torch.float32")

    cast_first = value(scaled).dtype == dtype
    weight, unit_offset = _match_scale(scale, dtype, cast_first)
    return Norm(source, weight, eps, _STYLE_NAMES[Style(cast_first, unit_offset)])


def _uncast(node: Any) -> Any:
    return node.args[0] if is_call(node, CONVERT) else node


def _split_product(product: Node) -> tuple[Node, Any, tuple[Node, Node]]:
    """Returns the normalised factor, the other factor, and the first one's ``x`` and ``r``."""
    for scaled, scale in operand_orders(product):
        if (core := _unit_operands(_uncast(scaled))) is not None:
            return scaled, scale, core
    raise Miss("it is not of the form x * rsqrt(mean(x * x) + eps) * weight")


def _unit_operands(node: Any) -> tuple[Node, Node] | None:
    """Returns ``x`` and ``r``, if the node is ``x * rsqrt(r)``."""
    if is_call(node, aten.mul.Tensor):
        for rows, inverse in operand_orders(node):
            if is_tensor(rows) and _is_rsqrt(inverse):
                return rows, inverse.args[0]
    return None


def _match_unit(rows: Node, radicand: Node) -> tuple[Node, float]:
    """Returns the un-widened ``x`` and the eps of ``x * rsqrt(mean(x * x) + eps)``."""
    orders = operand_orders(radicand) if is_call(radicand, *ADDS) else []
    sums = [(mean, eps) for mean, eps in orders if is_call(mean, aten.mean.dim)]
    if not sums:
        raise Miss("the argument of rsqrt is not mean(x * x) + eps")
    mean, eps = sums[0]
    if not isinstance(eps, int | float) or not eps >= 0:
        raise Miss("its eps is not a constant, non-negative number")

    squares, dims = argument(mean, 0), argument(mean, 1, "dim")
    if not (dims and len(dims) == 1 and is_last_dim(dims[0], squares)):
        raise Miss(f"its mean is over dimensions {dims}, not the last one")
    if not argument(mean, 2, "keepdim", False):
        raise Miss("its mean does not keep the last dimension")

    source = strip_widening(rows)
    if is_call(squares, aten.pow.Tensor_Scalar) and squares.args[1] == 2:
        factors = squares.args[:1]
    else:
        factors = squares.args if is_call(squares, aten.mul.Tensor) else ()
    if not factors or any(strip_widening(factor) is not source for factor in factors):
        raise Miss("its mean is not of the squares of the tensor that it scales")
    dtypes = {value(node).dtype for node in (squares, mean)} - {torch.float32}
    if dtypes or value(rows).dtype == torch.float64:
        raise Miss(f"it is computed in {dtypes.pop() if dtypes else torch.float64}, not in fp32")
    return source, float(eps)


def _match_scale(scale: Node, dtype: torch.dtype, cast_first: bool) -> tuple[Node, bool]:
    """Returns the weight and whether 1 is added to it. What does not fit, Inductor computes."""
    weight, unit_offset = scale, False
    for term, one in operand_orders(scale) if is_call(scale, *ADDS) else []:
        # The kernels add in the weight's dtype when they cast first, and otherwise in fp32.
        rounds_alike = cast_first or value(scale).dtype == torch.float32
        same_dtype = is_tensor(term) and value(term).dtype == value(scale).dtype
        if isinstance(one, int | float) and one == 1 and same_dtype and rounds_alike:
            weight, unit_offset = term, True
    narrow = strip_widening(weight)
    if value(narrow).dtype == dtype and not (cast_first and unit_offset):
        weight = narrow
    return weight, unit_offset
