"""Matches ``silu(gate) * input``, in the forms that torch's versions decompose it to."""

from typing import Any, NamedTuple

from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import (
    ADDS,
    CONVERT,
    aten,
    is_call,
    is_tensor,
    operand_orders,
    strip_widening,
    value,
)


class Gate(NamedTuple):
    gate: Node
    input: Node


def match_gate(product: Node) -> Gate | None:
    for activated, other in operand_orders(product) if is_call(product, aten.mul.Tensor) else []:
        gate = (
            strip_widening(_silu_input(activated.args[0])) if is_call(activated, CONVERT) else None
        )
        if gate is not None and all(_is_like(node, product) for node in (gate, activated, other)):
            return Gate(gate, other)
    return None


def _is_like(node: Any, model: Node) -> bool:
    return (
        is_tensor(node)
        and value(node).dtype == value(model).dtype
        and compat.known_equal(value(node).shape, value(model).shape)
    )


def _silu_input(node: Any) -> Any:
    """Returns x, if the node is ``x * sigmoid(x)`` or ``x / (1 + exp(-x))``."""
    for rows, factor in operand_orders(node) if is_call(node, aten.mul.Tensor) else []:
        if is_call(factor, aten.sigmoid.default) and factor.args[0] is rows:
            return rows
    if is_call(node, aten.div.Tensor) and is_call(node.args[1], *ADDS):
        for power, one in operand_orders(node.args[1]):
            if isinstance(one, int | float) and one == 1 and is_call(power, aten.exp.default):
                negated = power.args[0]
                if is_call(negated, aten.neg.default) and negated.args[0] is node.args[0]:
                    return node.args[0]
    return None
