"""A decoder layer's projections of a few tokens, as the backend's ``linear`` rewrite calls them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.gemm.rms_norm import DEFAULT_STYLE, Norm
from mtp_ops.runtime import bindings, checks, registry

MAX_WEIGHTS = 3  # kMaxWeights in csrc/gemm/weight_stream/tile.cuh


class _Call(NamedTuple):
    norm: Norm
    linears: list[Linear]
    residual: Tensor | None
    settled: bool


def _checked(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    norm_weight: Tensor | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    norm_style: str = DEFAULT_STYLE,
    settled: bool = False,
) -> _Call:
    """``[linear(x, weight, bias) for ...]``, where x is ``input`` ``[..., H]``, its RMSNorm, or
    ``silu(gate) * input``. ``residual`` is added to the only product, after that is rounded.

    ``settled`` promises that the last kernel in the stream came after any write to the weights.
    Without a norm or gate, they are then read while that kernel still runs.
    """
    norm = Norm(input, norm_weight, eps, norm_style, gate=gate)
    norm.check("input", "norm", "eps")
    if not 1 <= len(weights) <= MAX_WEIGHTS or len(biases) not in (0, len(weights)):
        raise ValueError(
            f"weights must hold 1 to {MAX_WEIGHTS} tensors, and biases as many or none, "
            f"got {len(weights)} and {len(biases)}"
        )
    linears = [Linear(weight, biases[i] if biases else None) for i, weight in enumerate(weights)]
    for linear in linears:
        linear.check(input.dtype, input.shape[-1], "input")
        checks.same_device("input", input, weight=linear.weight, bias=linear.bias)
    if gate is not None:
        if norm_weight is not None:
            raise ValueError("give either norm_weight or gate, got both")
        checks.dtype_in("gate", gate, (input.dtype,))
        checks.shape("gate", gate, input.shape, "to match input")
    if residual is not None:
        if len(weights) > 1:
            raise ValueError(f"a residual needs a single weight, got {len(weights)}")
        checks.dtype_in("residual", residual, (input.dtype,))
        shape = (*input.shape[:-1], weights[0].shape[0])
        checks.shape("residual", residual, shape, "to match the product")
    checks.within_limit(tokens=math.prod(input.shape[:-1]))
    checks.same_device("input", input, norm_weight=norm_weight, gate=gate, residual=residual)
    return _Call(norm, linears, residual, settled)


def _fake(call: _Call) -> list[Tensor]:
    input = call.norm.input
    return [input.new_empty(*input.shape[:-1], linear.weight.shape[0]) for linear in call.linears]


def _by_matmul(call: _Call, activations: Tensor) -> list[Tensor]:
    leading = call.norm.input.shape[:-1]
    products = [linear.aligned_matmul(activations).contiguous() for linear in call.linears]
    products = [product.view(*leading, product.shape[1]) for product in products]
    return products if call.residual is None else [products[0].add_(call.residual)]


def _reference(call: _Call) -> list[Tensor]:
    return _by_matmul(call, call.norm.reference())


def _kernel(call: _Call) -> list[Tensor]:
    norm, input = call.norm, call.norm.input
    if not input.numel():
        return _reference(call)
    tokens = math.prod(input.shape[:-1])
    linears = [linear.with_contiguous_bias() for linear in call.linears]
    residual = bindings.contiguous(call.residual)
    plan = planning.for_projection(
        bindings.device_of(input), tokens, [each.weight for each in linears]
    )
    unchanged = norm.weight is None and norm.gate is None
    if plan is None and unchanged:
        return _reference(call)

    with bindings.launching(input) as queue:
        activations = rms_norm.flatten_rows(input)
        if plan and unchanged and call.settled and planning.can_stream(activations):
            plan = plan._replace(early_stages=plan.stages)
        else:
            activations = activations.new_empty(activations.shape)
            prefetch = planning.prefetch(linears[0].weight) if plan else planning.NO_PREFETCH
            rms_norm.launch(queue, [norm], activations, prefetch)
        if plan is None:
            return _by_matmul(call, activations)
        outputs = _fake(call)
        bindings.extension.linear(
            queue,
            [linear.product(activations) for linear in linears],
            bindings.extension.StreamPlan(*plan),
            [output.data_ptr() for output in outputs],
            bindings.address(residual),
            False,
        )
        return outputs


registry.register(
    "linear(Tensor input, Tensor[] weights, Tensor[] biases, Tensor? norm_weight=None,"
    " Tensor? gate=None, Tensor? residual=None, *,"
    f" float eps=1e-6, str norm_style='{DEFAULT_STYLE}', bool settled=False) -> Tensor[]",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
