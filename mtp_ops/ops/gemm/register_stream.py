"""Starts the register stream, on 16-bit weights or on records."""

from typing import Any

import torch
from torch import Tensor

from mtp_ops.ops.gemm import planning, register_planning
from mtp_ops.ops.gemm.fused_linear import FusedLinear, Launch
from mtp_ops.ops.gemm.register_planning import TILE_ROWS, Work
from mtp_ops.runtime import bindings
from mtp_ops.runtime.bindings import Device

# A block asks for about this much while the norm runs. More would hold up the activations.
_EARLY_BYTES = 80 << 10
# The norm asks so many steps of tiles into L2. More would wait there for the arithmetic.
_PREFETCHED_STEPS = 7000


def launch(call: FusedLinear, device: Device, work: Work, kernel: Any, *layout: Any) -> Launch:
    """``kernel`` is the extension's loop for the call's weights."""
    plan = register_planning.choose(device, work)
    stage_bytes = plan.team_warps * plan.teams * plan.team_steps * work.step_bytes
    early_stages = min(round(_EARLY_BYTES / stage_bytes), plan.stages)

    def run(stream: Any, activations: Tensor, outputs: list[Tensor], alone: bool) -> None:
        shape = plan.splits, work.tokens, work.tiles * TILE_ROWS
        scratch = activations.new_empty(shape, dtype=torch.float32) if plan.splits > 1 else None
        products = bindings.extension.StreamedProducts(
            bindings.dtype(activations),
            bindings.matrix(activations),
            list(map(describe, call.weights, call.heights, call.each_bias, outputs)),
            bindings.address(call.added_to_product),
            bindings.address(scratch),
        )
        early = (plan.stages if alone else early_stages) if device.overlaps_launches else 0
        kernel(stream, products, bindings.extension.RegisterPlan(*plan, early), *layout)

    prefetched = _PREFETCHED_STEPS * work.step_bytes if device.hopper else 0
    return Launch(planning.prefetch_columns(call.weights, prefetched), run)


def describe(weight: Tensor, rows: int, bias: Tensor | None, output: Tensor) -> Any:
    pitch_bytes = weight.stride(0) * weight.element_size()
    return bindings.extension.StreamedWeight(
        weight.data_ptr(), pitch_bytes, rows, bindings.address(bias), output.data_ptr()
    )
