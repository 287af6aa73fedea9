"""Fuses the MTP input projection: an embedding gather, two RMSNorms, a concat and a matmul."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any

import torch
from torch import Tensor

from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.projection import Linear, wide_product
from mtp_ops.ops.gemm.rms_norm import DEFAULT_STYLE, Eps, Norm, NormStyle
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Check, Integer


def eh_proj(
    embeds: Tensor,
    hidden: Tensor,
    enorm_weight: Tensor,
    hnorm_weight: Tensor,
    weight: Tensor,
    *,
    eps: float | tuple[float, float] = 1e-6,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    hidden_first: bool = False,
    norm_style: str | tuple[str, str] = DEFAULT_STYLE,
) -> Tensor:
    """Returns ``linear(cat([enorm(embeds), hnorm(hidden)], -1), weight, bias)`` as ``[..., out]``.

    ``embeds`` is ``[..., E]``, ``hidden`` ``[..., H]`` and ``weight`` ``[out, E + H]``. With
    ``ids`` ``[...]``, ``embeds`` is the ``[vocabulary, E]`` table; an id outside it raises
    IndexError on the CPU and fails a device-side assertion on the GPU. A NaN stays within its
    token's row. ``eps`` and ``norm_style`` take one value, or a pair for (embeds, hidden).
    """
    enorm_eps, hnorm_eps = _pair("eps", eps, checks.number)
    enorm_style, hnorm_style = _pair("norm_style", norm_style, rms_norm.check_style)
    return _EhProj.dispatch(
        embeds, hidden, enorm_weight, hnorm_weight, weight, bias, ids,
        enorm_eps=enorm_eps, hnorm_eps=hnorm_eps, enorm_style=enorm_style, hnorm_style=hnorm_style,
        hidden_first=hidden_first,
    )  # fmt: skip


def _pair(name: str, value: object, check: Check) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        value = value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value or a pair for (embeds, hidden), got {value!r}")
    return check(name, value[0]), check(name, value[1])


class _NormsAndProjection(registry.Op):
    """Holds what ``eh_proj`` and ``eh_proj_partial`` share. Each has its own ``check``."""

    embeds: Tensor
    hidden: Tensor
    enorm_weight: Tensor
    hnorm_weight: Tensor
    weight: Tensor
    _: KW_ONLY
    enorm_eps: Eps = 1e-6
    hnorm_eps: Eps = 1e-6
    enorm_style: NormStyle = DEFAULT_STYLE
    hnorm_style: NormStyle = DEFAULT_STYLE
    hidden_first: bool = False

    def _check(self, bias: Tensor | None, ids: Tensor | None, first_column: int | None) -> None:
        """``first_column`` is None if the weight covers the whole concat."""
        embeds, hidden, weight = self.embeds, self.hidden, self.weight
        enorm = Norm(embeds, self.enorm_weight, self.enorm_eps, self.enorm_style, ids)
        hnorm = Norm(hidden, self.hnorm_weight, self.hnorm_eps, self.hnorm_style)
        hnorm.check("hidden", "hnorm_weight")
        checks.dtype_in("embeds", embeds, (hidden.dtype,))
        enorm.check("embeds", "enorm_weight")
        leading = tuple(hidden.shape[:-1])
        if ids is None:
            checks.shape("embeds", embeds, (*leading, embeds.shape[-1]), "to match hidden")
        else:
            checks.ids("ids", ids, leading, "to match hidden")
            if embeds.dim() != 2:
                raise ValueError(f"with ids, embeds must be a 2-D table, got {list(embeds.shape)}")
        in_features = embeds.shape[-1] + hidden.shape[-1]
        if first_column is not None:
            checks.dimensions("weight", weight, "rows", "columns")
            if not 0 <= first_column <= in_features - weight.shape[1]:
                raise ValueError(
                    f"the weight's {weight.shape[1]} columns from first_column={first_column} must "
                    f"lie within the {in_features} of embeds and hidden together"
                )
            in_features = weight.shape[1]
        self.linear = Linear(weight, bias)
        self.linear.check(hidden.dtype, in_features, "embeds and hidden together")
        checks.within_limit(tokens=math.prod(leading))
        self.norms = (hnorm, enorm) if self.hidden_first else (enorm, hnorm)
        self.shape = (*leading, weight.shape[0])
        self.is_partial, self._offset = first_column is not None, first_column or 0

    def _columns(self, joined: Tensor) -> Tensor:
        return joined.narrow(1, self._offset, self.weight.shape[1])

    def fake(self) -> Tensor:
        weight = self.weight
        return weight.new_empty(
            self.shape, dtype=torch.float32 if self.is_partial else weight.dtype
        )

    def reference(self) -> Tensor:
        joined = torch.cat([norm.reference() for norm in self.norms], dim=-1)
        if self.is_partial:
            return self._partial_sums(joined)
        return self.linear.matmul(joined).view(self.shape)

    def _partial_sums(self, joined: Tensor) -> Tensor:
        with torch.autocast(joined.device.type, enabled=False):
            return wide_product(self._columns(joined), self.weight).view(self.shape)

    def kernel(self) -> Tensor:
        if 0 in self.shape:
            return self.fake()
        linear = self.linear.with_contiguous_bias()
        weight = linear.weight
        tokens = math.prod(self.shape[:-1])
        with bindings.launching(weight) as stream:
            plan = planning.for_projection(bindings.device_of(weight), tokens, [weight])
            joined = weight.new_empty(tokens, sum(norm.input.shape[-1] for norm in self.norms))
            activations = self._columns(joined) if self.is_partial else joined
            if plan is None or (self.is_partial and not planning.can_stream(activations)):
                rms_norm.launch(stream, self.norms, joined)
                if self.is_partial:
                    return self._partial_sums(joined)
                return linear.aligned_matmul(joined).contiguous().view(self.shape)
            output = self.fake()
            rms_norm.launch(stream, self.norms, joined, planning.prefetch_rows(weight))
            bindings.extension.linear(
                stream,
                [linear.product(activations)],
                bindings.extension.StreamPlan(*plan),
                [output.data_ptr()],
                0,
                self.is_partial,
            )
            return output


@registry.register("eh_proj", anchor="hidden")
class _EhProj(_NormsAndProjection):
    bias: Tensor | None = None
    ids: Tensor | None = None

    def check(self) -> None:
        self._check(self.bias, self.ids, None)


class _FirstColumn(registry.Op):
    """This is a base of its own so that the argument precedes the norms' settings in the schema."""

    _: KW_ONLY
    first_column: Annotated[int, Integer(least=-checks.MAX_INTEGER, static=True)] = 0


@registry.register("eh_proj_partial", anchor="hidden")
class _EhProjPartial(_NormsAndProjection, _FirstColumn):
    """Computes one rank's share of an ``eh_proj`` that is split by input, as fp32 ``[..., out]``.

    ``weight`` ``[out, columns]`` covers the concat's columns from ``first_column`` on.
    """

    ids: Tensor | None = None

    def check(self) -> None:
        self._check(None, self.ids, self.first_column)
