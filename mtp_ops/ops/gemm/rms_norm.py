"""Computes the RMSNorm in front of a projection, in the styles that models round it."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.gemm.planning import NO_PREFETCH, Prefetch
from mtp_ops.runtime import bindings, checks


class Style(NamedTuple):
    cast_first: bool  # round the normalised value before scaling it, rather than after
    unit_offset: bool  # scale by 1 + weight


DEFAULT_STYLE = "cast_then_scale"
STYLES = {
    "cast_then_scale": Style(cast_first=True, unit_offset=False),
    "scale_then_cast": Style(cast_first=False, unit_offset=False),
    "offset_cast_then_scale": Style(cast_first=True, unit_offset=True),
    "offset_scale_then_cast": Style(cast_first=False, unit_offset=True),
}


def flatten_rows(tensor: Tensor) -> Tensor:
    """Reshapes ``[..., H]`` to ``[rows, H]``, also when it is empty."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def check_style(name: str, style: object) -> str:
    if not isinstance(style, str) or style not in STYLES:
        raise ValueError(f"{name} must be one of {', '.join(STYLES)}, got {style!r}")
    return style


def check_eps(name: str, value: object) -> float:
    if not (eps := checks.number(name, value)) >= 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return eps


NormStyle = Annotated[str, check_style]
Eps = Annotated[float, check_eps]


class Norm(NamedTuple):
    """Describes the RMSNorm of ``input``, or of ``input[ids]``.

    With no weight the rows stay as they are, or with a ``gate`` become ``silu(gate) * input``.
    """

    input: Tensor
    weight: Tensor | None
    eps: float
    style: str
    ids: Tensor | None = None
    gate: Tensor | None = None

    def check(self, input_name: str, weight_name: str) -> None:
        checks.rows(input_name, self.input)
        if self.weight is not None:
            checks.dtype_in(weight_name, self.weight, (self.input.dtype, torch.float32))
            checks.shape(weight_name, self.weight, self.input.shape[-1:], f"to match {input_name}")

    def reference(self) -> Tensor:
        """Returns the result as ``[tokens, H]``."""
        rows = self.input
        if self.ids is not None:
            rows = torch.nn.functional.embedding(self.ids, rows)
        if self.gate is not None:
            rows = torch.nn.functional.silu(self.gate) * rows
        if self.weight is None:
            return flatten_rows(rows)
        style = STYLES[self.style]
        unit = rows.float()
        unit = unit * torch.rsqrt(unit.pow(2).mean(-1, keepdim=True) + self.eps)
        scale = self.weight
        if style.cast_first:
            unit = unit.to(rows.dtype)
        else:
            scale = scale.float()
        if style.unit_offset:
            scale = 1.0 + scale
        return flatten_rows((unit * scale).to(rows.dtype))


def launch(
    stream: Any,
    norms: Sequence[Norm],
    output: Tensor,
    prefetch: Prefetch = NO_PREFETCH,
    clear: Tensor | None = None,
) -> None:
    """Writes the norms side by side into ``output``, and zeroes the int64 tensor ``clear``."""
    # Any copies must stay alive until the launch is queued.
    norms = [
        norm
        if norm.gate is None
        else norm._replace(input=norm.input.contiguous(), gate=norm.gate.contiguous())
        for norm in norms
    ]
    operands = [
        (flatten_rows(norm.input), bindings.contiguous(norm.ids), bindings.contiguous(norm.weight))
        for norm in norms
    ]
    parts = [
        bindings.extension.NormPart(
            bindings.matrix(rows),
            bindings.address(ids),
            ids is not None and ids.dtype == torch.int64,
            bindings.address(weight),
            weight is not None and weight.dtype == torch.float32,
            norm.eps,
            *STYLES[norm.style],
            bindings.address(norm.gate),
        )
        for norm, (rows, ids, weight) in zip(norms, operands, strict=True)
    ]
    bindings.extension.rms_norm(
        stream,
        bindings.dtype(output),
        parts,
        bindings.matrix(output),
        bindings.address(clear),
        0 if clear is None else clear.numel(),
        bindings.extension.Prefetch(*prefetch),
    )
