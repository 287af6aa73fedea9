"""The MTP stem: embedding gather, two RMSNorms, concat and projection."""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mtp_ops.ops import _checks, _cuda, _library, _norm, _plan
from mtp_ops.ops._linear import Linear
from mtp_ops.ops._norm import DEFAULT_STYLE, Norm

Setting = TypeVar("Setting")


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
    """``linear(cat([enorm(embeds), hnorm(hidden)], -1), weight, bias)``, as ``[..., out]``.

    ``embeds`` is ``[..., E]``, ``hidden`` ``[..., H]`` and ``weight`` ``[out, E + H]``. With
    ``ids`` ``[...]``, ``embeds`` is the ``[vocabulary, E]`` table; an id outside it raises
    IndexError on the CPU and gives a row of NaN on the GPU. A NaN stays within its token's row.
    ``eps`` and ``norm_style`` take one value, or a pair for (embeds, hidden).
    """
    _checks.tensors(
        embeds=embeds,
        hidden=hidden,
        enorm_weight=enorm_weight,
        hnorm_weight=hnorm_weight,
        weight=weight,
    )
    _checks.optional_tensors(bias=bias, ids=ids)
    enorm_eps, hnorm_eps = _pair("eps", eps)
    enorm_style, hnorm_style = _pair("norm_style", norm_style)
    _norm.check_style("norm_style", enorm_style)
    _norm.check_style("norm_style", hnorm_style)
    return torch.ops.mtp.eh_proj(
        embeds,
        hidden,
        enorm_weight,
        hnorm_weight,
        weight,
        bias,
        ids,
        enorm_eps=_checks.number("eps", enorm_eps),
        hnorm_eps=_checks.number("eps", hnorm_eps),
        enorm_style=enorm_style,
        hnorm_style=hnorm_style,
        hidden_first=_checks.flag("hidden_first", hidden_first),
    )


def _pair(name: str, value: Setting | tuple[Setting, Setting]) -> tuple[Setting, Setting]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value or a pair for (embeds, hidden), got {value!r}")
    return value[0], value[1]


class _Call(NamedTuple):
    norms: tuple[Norm, Norm]  # in the order of the concat
    linear: Linear
    shape: tuple[int, ...]  # of the result


def _checked(
    embeds: Tensor,
    hidden: Tensor,
    enorm_weight: Tensor,
    hnorm_weight: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    *,
    enorm_eps: float = 1e-6,
    hnorm_eps: float = 1e-6,
    enorm_style: str = DEFAULT_STYLE,
    hnorm_style: str = DEFAULT_STYLE,
    hidden_first: bool = False,
) -> _Call:
    enorm = Norm(embeds, enorm_weight, enorm_eps, enorm_style, ids)
    hnorm = Norm(hidden, hnorm_weight, hnorm_eps, hnorm_style)
    linear = Linear(weight, bias)
    hnorm.check("hidden", "hnorm", "hnorm_eps")
    _checks.dtype_in("embeds", embeds, (hidden.dtype,))
    enorm.check("embeds", "enorm", "enorm_eps")
    leading = tuple(hidden.shape[:-1])
    if ids is None:
        _checks.shape("embeds", embeds, (*leading, embeds.shape[-1]), "to match hidden")
    else:
        _checks.dtype_in("ids", ids, _checks.ID_DTYPES)
        _checks.shape("ids", ids, leading, "to match hidden")
        if embeds.dim() != 2:
            raise ValueError(f"with ids, embeds must be a 2-D table, got {list(embeds.shape)}")
    linear.check(hidden.dtype, embeds.shape[-1] + hidden.shape[-1], "embeds and hidden together")
    _checks.within_limit(tokens=math.prod(leading))
    _checks.same_device(
        "hidden",
        hidden,
        embeds=embeds,
        enorm_weight=enorm_weight,
        hnorm_weight=hnorm_weight,
        weight=weight,
        bias=bias,
        ids=ids,
    )
    norms = (hnorm, enorm) if hidden_first else (enorm, hnorm)
    return _Call(norms, linear, (*leading, weight.shape[0]))


def _fake(call: _Call) -> Tensor:
    return call.linear.weight.new_empty(call.shape)


def _reference(call: _Call) -> Tensor:
    joined = torch.cat([norm.reference() for norm in call.norms], dim=-1)
    return call.linear.matmul(joined).view(call.shape)


def _kernel(call: _Call) -> Tensor:
    if 0 in call.shape:
        return _fake(call)
    linear = call.linear.with_contiguous_bias()
    weight = linear.weight
    tokens = math.prod(call.shape[:-1])
    with _cuda.launching(weight) as queue:
        plan = _plan.for_projection(_cuda.device_of(weight), tokens, [weight])
        joined = weight.new_empty(tokens, weight.shape[1])
        if plan is None:
            _norm.launch(queue, call.norms, joined)
            return linear.aligned_matmul(joined).contiguous().view(call.shape)
        output = _fake(call)
        _norm.launch(queue, call.norms, joined, _plan.prefetch(plan, weight))
        stream_plan = _cuda.extension.StreamPlan(*plan)
        _cuda.extension.linear(queue, [linear.product(joined)], stream_plan, [output.data_ptr()], 0)
        return output


_library.register(
    "eh_proj(Tensor embeds, Tensor hidden, Tensor enorm_weight, Tensor hnorm_weight,"
    " Tensor weight, Tensor? bias=None, Tensor? ids=None, *,"
    " float enorm_eps=1e-6, float hnorm_eps=1e-6,"
    f" str enorm_style='{DEFAULT_STYLE}', str hnorm_style='{DEFAULT_STYLE}',"
    " bool hidden_first=False) -> Tensor",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
