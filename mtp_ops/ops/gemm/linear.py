"""Projects a few tokens through a decoder layer's weights, for the backend's ``linear`` rewrite."""

from typing import Any

from torch import Tensor

from mtp_ops.ops.gemm import planning, register_stream
from mtp_ops.ops.gemm.fused_linear import FusedLinear, Launch
from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.gemm.register_planning import Work
from mtp_ops.runtime import bindings, registry
from mtp_ops.runtime.bindings import Device


@registry.register("linear")
class _Linear(FusedLinear):
    def check_weights(self) -> list[int]:
        for linear in self._linears():
            linear.check(self.input.dtype, self.input.shape[-1], "input")
        return [weight.shape[0] for weight in self.weights]

    def matmul(self, index: int, activations: Tensor) -> Tensor:
        return self._linears()[index].aligned_matmul(activations)

    def plan(self, device: Device, tokens: int) -> Launch | None:
        if not device.hopper:
            if not planning.streams_portably(tokens, self.weights):
                return None
            work = Work.of(tokens, self.heights, self.input.shape[-1])
            return register_stream.launch(self, device, work, bindings.extension.portable_linear)
        if (plan := planning.for_projection(device, tokens, self.weights)) is None:
            return None

        def run(stream: Any, activations: Tensor, outputs: list[Tensor], alone: bool) -> None:
            bindings.extension.linear(
                stream,
                [linear.product(activations) for linear in self._linears()],
                bindings.extension.StreamPlan(
                    *(plan._replace(early_stages=plan.stages) if alone else plan)
                ),
                [output.data_ptr() for output in outputs],
                bindings.address(self.added_to_product),
                False,
            )

        return Launch(planning.prefetch_rows(self.weights[0]), run)

    def _linears(self) -> list[Linear]:
        return list(map(Linear, self.weights, self.each_bias))
