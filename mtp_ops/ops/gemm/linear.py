"""Projects a few tokens through a decoder layer's weights, for the backend's ``linear`` rewrite."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated

from torch import Tensor

from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.gemm.rms_norm import Activation, Eps, Norm, NormStyle
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import SameDtype, Values

MAX_WEIGHTS = 4  # kMaxWeights in csrc/gemm/weight_stream/tile.cuh


class Projections(registry.Op):
    """Computes ``linear(x, weight, bias)`` as ``[..., out]`` for each of the weights.

    x is ``input`` ``[..., H]`` or its RMSNorm, times the ``activation`` of any ``gate``. A gated
    norm is of each head of ``len(norm_weight)`` columns. ``residual`` is added to the only product,
    after that is rounded. A NaN stays within its token's row.

    ``settled`` promises that the last kernel in the stream came after any write to the weights.
    Without a norm or gate, they are then read while that kernel still runs.
    """

    input: Annotated[Tensor, Values()]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    norm_weight: Tensor | None = None
    gate: Annotated[Tensor | None, SameDtype()] = None
    residual: Annotated[Tensor | None, SameDtype()] = None
    _: KW_ONLY
    eps: Eps = 1e-6
    norm_style: NormStyle = rms_norm.DEFAULT_STYLE
    settled: bool = False
    activation: Activation = rms_norm.DEFAULT_ACTIVATION

    def check(self) -> None:
        input, weights, biases = self.input, self.weights, self.biases
        self.norm = Norm(
            input, self.norm_weight, self.eps, self.norm_style, None, self.gate, self.activation
        )
        self.norm.check("input", "norm_weight")
        if not 1 <= len(weights) <= MAX_WEIGHTS or len(biases) not in (0, len(weights)):
            raise ValueError(
                f"weights must hold 1 to {MAX_WEIGHTS} tensors, and biases as many or none, "
                f"got {len(weights)} and {len(biases)}"
            )
        self.each_bias: list[Tensor | None] = [*biases] or [None] * len(weights)
        self.heights = self.check_weights()
        if self.gate is not None:
            checks.shape("gate", self.gate, input.shape, "to match input")
        if self.residual is not None:
            if len(weights) > 1:
                raise ValueError(f"a residual needs a single weight, got {len(weights)}")
            shape = (*input.shape[:-1], self.heights[0])
            checks.shape("residual", self.residual, shape, "to match the product")
        checks.within_limit(tokens=math.prod(input.shape[:-1]))

    def check_weights(self) -> list[int]:
        """Checks the weights and their biases, and returns the number of each one's outputs."""
        raise NotImplementedError

    def matmul(self, index: int, activations: Tensor) -> Tensor:
        """Returns a weight's product ``[tokens, out]``, with its bias, by torch's matmul."""
        raise NotImplementedError

    def fake(self) -> list[Tensor]:
        leading = self.input.shape[:-1]
        return [self.input.new_empty(*leading, height) for height in self.heights]

    def reference(self) -> list[Tensor]:
        return self._by_matmul(self.norm.reference())

    def _by_matmul(self, activations: Tensor) -> list[Tensor]:
        leading = self.input.shape[:-1]
        products = [self.matmul(i, activations).contiguous() for i in range(len(self.weights))]
        products = [product.view(*leading, product.shape[1]) for product in products]
        return products if self.residual is None else [products[0].add_(self.residual)]


@registry.register("linear")
class _Linear(Projections):
    def check_weights(self) -> list[int]:
        self.linears = list(map(Linear, self.weights, self.each_bias))
        for linear in self.linears:
            linear.check(self.input.dtype, self.input.shape[-1], "input")
        return [weight.shape[0] for weight in self.weights]

    def matmul(self, index: int, activations: Tensor) -> Tensor:
        return self.linears[index].aligned_matmul(activations)

    def kernel(self) -> list[Tensor]:
        norm, input = self.norm, self.input
        if not input.numel() or not norm.fits_the_kernel():
            return self.reference()
        tokens = math.prod(input.shape[:-1])
        linears = [linear.with_contiguous_bias() for linear in self.linears]
        residual = bindings.contiguous(self.residual)
        plan = planning.for_projection(
            bindings.device_of(input), tokens, [each.weight for each in linears]
        )
        unchanged = norm.weight is None and norm.gate is None
        if plan is None and unchanged:
            return self.reference()

        with bindings.launching(input) as stream:
            activations = rms_norm.flatten_rows(input)
            if plan and unchanged and self.settled and planning.can_stream(activations):
                plan = plan._replace(early_stages=plan.stages)
            else:
                activations = activations.new_empty(activations.shape)
                prefetch = planning.prefetch(linears[0].weight) if plan else planning.NO_PREFETCH
                rms_norm.launch(stream, [norm], activations, prefetch)
            if plan is None:
                return self._by_matmul(activations)
            outputs = self.fake()
            bindings.extension.linear(
                stream,
                [linear.product(activations) for linear in linears],
                bindings.extension.StreamPlan(*plan),
                [output.data_ptr() for output in outputs],
                bindings.address(residual),
                False,
            )
            return outputs
