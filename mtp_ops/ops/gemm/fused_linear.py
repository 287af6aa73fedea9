"""Holds what ``linear`` and ``quantized_linear`` share: the norms, the gate and the residual."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from mtp_ops.ops.activations import DEFAULT_ACTIVATION, Activation
from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.planning import Prefetch
from mtp_ops.ops.gemm.rms_norm import Eps, Norm, NormStyle
from mtp_ops.ops.rows import flatten_rows
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.bindings import Device
from mtp_ops.runtime.signature import SameDtype, Values

MAX_WEIGHTS = 4  # kMaxWeights in csrc/gemm/destination.cuh


class Launch(NamedTuple):
    """``run`` takes the stream, the activations, the outputs, and whether no norm came before."""

    prefetches: list[Prefetch]
    run: Callable[[Any, Tensor, list[Tensor], bool], None]


class FusedLinear(registry.Op):
    """Computes ``linear(x, weight, bias)`` as ``[..., out]`` for each of the weights.

    x is ``input`` ``[..., H]`` or its RMSNorm, times the ``activation`` of any ``gate``. A gated
    norm is of each head of ``len(norm_weight)`` columns. ``residual`` is added to the only product,
    after that is rounded. A NaN stays within its token's row.

    With ``post_norm_weight``, the residual is added to the product's RMSNorm instead, and the sum
    is multiplied by any ``factor`` ``[1]``. Both norms have the same ``eps`` and style.

    ``settled`` promises that the last kernel in the stream came after any write to the weights.
    They are then read while that kernel still runs.
    """

    input: Annotated[Tensor, Values()]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    norm_weight: Tensor | None = None
    gate: Annotated[Tensor | None, SameDtype()] = None
    residual: Annotated[Tensor | None, SameDtype()] = None
    post_norm_weight: Tensor | None = None
    factor: Annotated[Tensor | None, SameDtype()] = None
    _: KW_ONLY
    eps: Eps = 1e-6
    norm_style: NormStyle = rms_norm.DEFAULT_STYLE
    settled: bool = False
    activation: Activation = DEFAULT_ACTIVATION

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
        self._check_post_norm()

    def _check_post_norm(self) -> None:
        if self.factor is not None:
            checks.shape("factor", self.factor, (1,), "to scale the sum")
        if self.post_norm_weight is None:
            if self.factor is not None:
                raise ValueError("a factor needs a post_norm_weight")
        elif self.residual is None:
            raise ValueError("a post_norm_weight needs a residual")
        else:
            self._post_norm(self.residual).check("the product", "post_norm_weight")

    def _post_norm(self, product: Tensor) -> Norm:
        norm = Norm(product, self.post_norm_weight, self.eps, self.norm_style)
        return norm._replace(residual=self.residual, factor=self.factor)

    @property
    def added_to_product(self) -> Tensor | None:
        return self.residual if self.post_norm_weight is None else None

    def check_weights(self) -> list[int]:
        """Checks the weights and their biases, and returns the number of each one's outputs."""
        raise NotImplementedError

    def matmul(self, index: int, activations: Tensor) -> Tensor:
        """Returns a weight's product ``[tokens, out]``, with its bias, by torch's matmul."""
        raise NotImplementedError

    def plan(self, device: Device, tokens: int) -> Launch | None:
        """Returns None if torch's matmul should run instead of a weight stream."""
        raise NotImplementedError

    def fake(self) -> list[Tensor]:
        leading = self.input.shape[:-1]
        return [self.input.new_empty(*leading, height) for height in self.heights]

    def reference(self) -> list[Tensor]:
        products = self._by_matmul(self.norm.reference())
        if self.post_norm_weight is None:
            return products
        return [self._post_norm(products[0]).reference().view(products[0].shape)]

    def kernel(self) -> list[Tensor]:
        if not self.input.numel() or not self.norm.fits_the_kernel():
            return self.reference()
        # Nothing may run between the norm and the product, so any copies come first.
        self.each_bias = [bindings.contiguous(bias) for bias in self.each_bias]
        self.residual = bindings.contiguous(self.residual)
        products = self._products()
        if self.post_norm_weight is None or not products[0].numel():
            return products
        [output] = self.fake()
        with bindings.launching(output) as stream:
            # The product's launch has waited for all earlier work, so the next may start at once.
            rows = flatten_rows(output)
            rms_norm.launch(stream, [self._post_norm(products[0])], rows, releases_early=True)
        return [output]

    def _products(self) -> list[Tensor]:
        norm, input = self.norm, self.input
        device = bindings.device_of(input)
        launch = self.plan(device, math.prod(input.shape[:-1]))
        unchanged = norm.weight is None and norm.gate is None
        if launch is None and unchanged:
            return self._by_matmul(norm.reference())

        with bindings.launching(input) as stream:
            activations = flatten_rows(input)
            if launch is None:
                activations = activations.new_empty(activations.shape)
                rms_norm.launch(stream, [norm], activations)
                return self._by_matmul(activations)
            # Without overlapping launches, every kernel starts after all earlier writes.
            is_safe = self.settled or not device.overlaps_launches
            alone = unchanged and is_safe and planning.can_stream(activations)
            if not alone:
                activations = activations.new_empty(activations.shape)
                rms_norm.launch(
                    stream, [norm], activations, launch.prefetches, releases_early=self.settled
                )
            outputs = self.fake()
            launch.run(stream, activations, outputs, alone)
            return outputs

    def _by_matmul(self, activations: Tensor) -> list[Tensor]:
        leading = self.input.shape[:-1]
        products = [self.matmul(i, activations).contiguous() for i in range(len(self.weights))]
        products = [product.view(*leading, product.shape[1]) for product in products]
        added = self.added_to_product
        return products if added is None else [products[0].add_(added)]
