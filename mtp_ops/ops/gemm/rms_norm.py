"""Computes the RMSNorm and the gate in front of a projection, as models round them."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.ops.activations import ACTIVATIONS, DEFAULT_ACTIVATION, native_activation
from mtp_ops.ops.gemm.planning import Prefetch
from mtp_ops.ops.rows import flatten_rows
from mtp_ops.runtime import bindings, checks
from mtp_ops.runtime.bindings import VECTOR_BYTES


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
# A gated norm's kernel has a lane of one warp for each vector of a head.
_HEAD_BYTES = [VECTOR_BYTES * lanes for lanes in (1, 2, 4, 8, 16, 32)]


check_style = checks.one_of(STYLES)
NormStyle = Annotated[str, check_style]
Eps = Annotated[float, checks.not_negative]


class Norm(NamedTuple):
    """Describes the RMSNorm of ``input``, or of ``input[ids]``.

    With no weight the rows stay as they are. A ``gate``'s activation multiplies the result. With
    both, each head of ``len(weight)`` columns is normalised alone, and gated in fp32. A norm with
    no gate may get a ``residual`` added, and the sum multiplied by a ``factor`` of one element.
    """

    input: Tensor
    weight: Tensor | None
    eps: float
    style: str
    ids: Tensor | None = None
    gate: Tensor | None = None
    activation: str = DEFAULT_ACTIVATION
    residual: Tensor | None = None
    factor: Tensor | None = None

    def check(self, input_name: str, weight_name: str) -> None:
        checks.rows(input_name, self.input)
        if self.weight is None:
            return
        checks.dtype_in(weight_name, self.weight, (self.input.dtype, torch.float32))
        width, shape = self.input.shape[-1], list(self.weight.shape)
        if self.gate is None:
            checks.shape(weight_name, self.weight, (width,), f"to match {input_name}")
        elif len(shape) != 1 or not shape[0] or width % shape[0]:
            raise ValueError(
                f"with a gate, {weight_name} must be a vector whose length divides the {width} "
                f"columns of {input_name}, got shape {shape}"
            )

    def fits_the_kernel(self) -> bool:
        if self.gate is None or self.weight is None:
            return True
        aligned = (t.data_ptr() % VECTOR_BYTES == 0 for t in (self.input, self.gate, self.weight))
        return len(self.weight) * self.input.element_size() in _HEAD_BYTES and all(aligned)

    def reference(self) -> Tensor:
        """Returns the result as ``[tokens, H]``."""
        rows = self.input if self.ids is None else F.embedding(self.ids, self.input)
        gate, scale, activate = self.gate, self.weight, ACTIVATIONS[self.activation]
        if scale is None:
            return flatten_rows(rows if gate is None else activate(gate) * rows)
        if gate is None:
            normed = self._scaled(rows, scale).to(rows.dtype)
            added = normed if self.residual is None else normed + self.residual
            return flatten_rows(added if self.factor is None else added * self.factor)
        heads = self._scaled(rows.unflatten(-1, (rows.shape[-1] // len(scale), len(scale))), scale)
        return flatten_rows((heads.flatten(-2) * activate(gate.float())).to(rows.dtype))

    def _scaled(self, rows: Tensor, scale: Tensor) -> Tensor:
        """Returns the norm's product, before its last cast."""
        style = STYLES[self.style]
        unit = rows.float()
        unit = unit * torch.rsqrt(unit.pow(2).mean(-1, keepdim=True) + self.eps)
        if style.cast_first:
            unit = unit.to(rows.dtype)
        else:
            scale = scale.float()
        if style.unit_offset:
            scale = 1.0 + scale
        return unit * scale


def _dense(tensor: Tensor) -> Tensor:
    """A contiguous tensor may still have any stride along a size of 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def launch(
    stream: Any,
    norms: Sequence[Norm],
    output: Tensor,
    prefetches: Sequence[Prefetch] = (),
    clear: Tensor | None = None,
    releases_early: bool = False,
) -> None:
    """Writes the norms side by side into ``output``, and zeroes the int64 tensor ``clear``.

    With ``releases_early`` the next kernel may start even before the last one has ended. A
    residual must be contiguous.
    """
    # Any copies must stay alive until the launch is queued.
    norms = [
        norm
        if norm.gate is None
        else norm._replace(input=_dense(norm.input), gate=_dense(norm.gate))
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
            native_activation(norm.activation),
            0 if weight is None else len(weight),
            bindings.address(norm.residual),
            bindings.address(norm.factor),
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
        [bindings.extension.Prefetch(*each) for each in prefetches],
        releases_early,
    )
