"""Matches a gate's product with a tensor or its norm."""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import (
    CONVERT,
    Miss,
    aten,
    is_call,
    is_like,
    is_tensor,
    operand_orders,
    strip_widening,
    value,
)
from compile_passes.patterns.norm import Norm, match_product
from mtp_ops.ops.activations import ACTIVATIONS
from mtp_ops.ops.gemm.rms_norm import STYLES


class Gate(NamedTuple):
    gate: Node
    input: Node
    activation: str
    norm: Norm | None = None


def match_gate(product: Node) -> Gate | None:
    """Matches ``activation(gate) * input``, all in one dtype."""
    for (activated, other), activation in itertools.product(_factors(product), ACTIVATIONS):
        gate = input_of(activation, activated)
        if all(is_like(node, product) for node in (gate, activated, other)):
            return Gate(gate, other, activation)
    return None


def match_gated_norm(output: Node) -> Gate | None:
    """Matches ``(norm(input) * silu(gate.float())).to(input.dtype)``."""
    for activated, normed in _factors(output.args[0]) if is_call(output, CONVERT) else []:
        gate = strip_widening(input_of("silu", activated))
        if is_like(gate, output) and value(activated).dtype == torch.float32:
            with contextlib.suppress(Miss):
                norm = match_product(normed, value(output).dtype)
                # After an early cast, the kernel rounds the product to the weight's dtype.
                rounds_alike = (
                    not STYLES[norm.style].cast_first
                    or value(normed).dtype == value(norm.weight).dtype
                )
                if is_like(norm.input, output) and rounds_alike:
                    return Gate(gate, norm.input, "silu", norm)
    return None


def _factors(node: Any) -> list[tuple[Any, Any]]:
    return operand_orders(node) if is_call(node, aten.mul.Tensor) else []


def input_of(activation: str, node: Any) -> Any:
    """Returns x, if the node is ``activation(x)``."""
    if not is_tensor(node) or not value(node).is_floating_point():
        return None
    found = compat.match(_pattern(activation, value(node).dtype, value(node).device), node)
    return found and found["gate"]


@functools.cache
def _pattern(activation: str, dtype: torch.dtype, device: torch.device) -> compat.PatternExpr:
    with compat.fake_mode():
        gate = torch.empty(2, dtype=dtype, device=device)
    return compat.traced_pattern(ACTIVATIONS[activation], gate=gate)
