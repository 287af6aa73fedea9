"""Matches a gate's product with a tensor or its norm, as torch's versions decompose them."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import (
    ADDS,
    CONVERT,
    Miss,
    aten,
    is_call,
    is_tensor,
    operand_orders,
    strip_widening,
    value,
)
from compile_passes.patterns.norm import Norm, match_product
from mtp_ops.ops.gemm.rms_norm import STYLES


class Gate(NamedTuple):
    gate: Node
    input: Node
    activation: str
    norm: Norm | None = None


def match_gate(product: Node) -> Gate | None:
    """Matches ``silu(gate) * input`` or ``sigmoid(gate) * input``, all in one dtype."""
    for activated, other in _factors(product):
        if is_call(activated, CONVERT):
            gate, activation = strip_widening(_silu_input(activated.args[0])), "silu"
        elif is_call(activated, aten.sigmoid.default):
            gate, activation = activated.args[0], "sigmoid"
        else:
            continue
        if all(_is_like(node, product) for node in (gate, activated, other)):
            return Gate(gate, other, activation)
    return None


def match_gated_norm(output: Node) -> Gate | None:
    """Matches ``(norm(input) * silu(gate.float())).to(input.dtype)``."""
    for activated, normed in _factors(output.args[0]) if is_call(output, CONVERT) else []:
        gate = strip_widening(_silu_input(activated))
        if _is_like(gate, output) and value(activated).dtype == torch.float32:
            with contextlib.suppress(Miss):
                norm = match_product(normed, value(output).dtype)
                # After an early cast, the kernel rounds the product to the weight's dtype.
                rounds_alike = (
                    not STYLES[norm.style].cast_first
                    or value(normed).dtype == value(norm.weight).dtype
                )
                if _is_like(norm.input, output) and rounds_alike:
                    return Gate(gate, norm.input, "silu", norm)
    return None


def _factors(node: Any) -> list[tuple[Any, Any]]:
    return operand_orders(node) if is_call(node, aten.mul.Tensor) else []


def _is_like(node: Any, model: Node) -> bool:
    return (
        is_tensor(node)
        and value(node).dtype == value(model).dtype
        and compat.known_equal(value(node).shape, value(model).shape)
    )


def _silu_input(node: Any) -> Any:
    """Returns x, if the node is ``x * sigmoid(x)`` or ``x / (1 + exp(-x))``."""
    for rows, factor in _factors(node):
        if is_call(factor, aten.sigmoid.default) and factor.args[0] is rows:
            return rows
    if is_call(node, aten.div.Tensor) and is_call(node.args[1], *ADDS):
        for power, one in operand_orders(node.args[1]):
            if isinstance(one, int | float) and one == 1 and is_call(power, aten.exp.default):
                negated = power.args[0]
                if is_call(negated, aten.neg.default) and negated.args[0] is node.args[0]:
                    return node.args[0]
    return None
