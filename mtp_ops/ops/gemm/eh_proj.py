"""The MTP stem: embedding gather, two RMSNorms, concat and projection."""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.projection import Linear, wide_product
from mtp_ops.ops.gemm.rms_norm import DEFAULT_STYLE, Norm
from mtp_ops.runtime import bindings, checks, registry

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
    IndexError on the CPU and fails a device-side assertion on the GPU. A NaN stays within its
    token's row. ``eps`` and ``norm_style`` take one value, or a pair for (embeds, hidden).
    """
    checks.tensors(
        embeds=embeds,
        hidden=hidden,
        enorm_weight=enorm_weight,
        hnorm_weight=hnorm_weight,
        weight=weight,
    )
    checks.optional_tensors(bias=bias, ids=ids)
    enorm_eps, hnorm_eps = _pair("eps", eps)
    enorm_style, hnorm_style = _pair("norm_style", norm_style)
    rms_norm.check_style("norm_style", enorm_style)
    rms_norm.check_style("norm_style", hnorm_style)
    return torch.ops.mtp.eh_proj(
        embeds,
        hidden,
        enorm_weight,
        hnorm_weight,
        weight,
        bias,
        ids,
        enorm_eps=checks.number("eps", enorm_eps),
        hnorm_eps=checks.number("eps", hnorm_eps),
        enorm_style=enorm_style,
        hnorm_style=hnorm_style,
        hidden_first=checks.flag("hidden_first", hidden_first),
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
    first_column: int | None  # of the concat, if the weight has only some of its columns

    @property
    def is_partial(self) -> bool:
        return self.first_column is not None

    def columns(self, joined: Tensor) -> Tensor:
        return joined.narrow(1, self.first_column or 0, self.linear.weight.shape[1])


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
    first_column: int | None = None,
) -> _Call:
    enorm = Norm(embeds, enorm_weight, enorm_eps, enorm_style, ids)
    hnorm = Norm(hidden, hnorm_weight, hnorm_eps, hnorm_style)
    linear = Linear(weight, bias)
    hnorm.check("hidden", "hnorm", "hnorm_eps")
    checks.dtype_in("embeds", embeds, (hidden.dtype,))
    enorm.check("embeds", "enorm", "enorm_eps")
    leading = tuple(hidden.shape[:-1])
    if ids is None:
        checks.shape("embeds", embeds, (*leading, embeds.shape[-1]), "to match hidden")
    else:
        checks.dtype_in("ids", ids, checks.ID_DTYPES)
        checks.shape("ids", ids, leading, "to match hidden")
        if embeds.dim() != 2:
            raise ValueError(f"with ids, embeds must be a 2-D table, got {list(embeds.shape)}")
    depth = embeds.shape[-1] + hidden.shape[-1]
    if first_column is not None:
        checks.dimensions("weight", weight, "rows", "columns")
        if not 0 <= first_column <= depth - weight.shape[1]:
            raise ValueError(
                f"the weight's {weight.shape[1]} columns from first_column={first_column} must lie "
                f"within the {depth} of embeds and hidden together"
            )
        depth = weight.shape[1]
    linear.check(hidden.dtype, depth, "embeds and hidden together")
    checks.within_limit(tokens=math.prod(leading))
    checks.same_device(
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
    return _Call(norms, linear, (*leading, weight.shape[0]), first_column)


def _checked_partial(
    embeds: Tensor,
    hidden: Tensor,
    enorm_weight: Tensor,
    hnorm_weight: Tensor,
    weight: Tensor,
    ids: Tensor | None = None,
    *,
    first_column: int = 0,
    **settings: Any,
) -> _Call:
    """One rank's share of ``eh_proj`` split by input: the fp32 sums ``[..., out]`` over the columns
    of the concat that ``weight`` ``[out, columns]`` covers, from ``first_column`` on.
    """
    tensors = (embeds, hidden, enorm_weight, hnorm_weight, weight, None, ids)
    return _checked(*tensors, first_column=first_column, **settings)


def _fake(call: _Call) -> Tensor:
    weight = call.linear.weight
    return weight.new_empty(call.shape, dtype=torch.float32 if call.is_partial else weight.dtype)


def _partial_sums(call: _Call, joined: Tensor) -> Tensor:
    with torch.autocast(joined.device.type, enabled=False):
        return wide_product(call.columns(joined), call.linear.weight).view(call.shape)


def _reference(call: _Call) -> Tensor:
    joined = torch.cat([norm.reference() for norm in call.norms], dim=-1)
    if call.is_partial:
        return _partial_sums(call, joined)
    return call.linear.matmul(joined).view(call.shape)


def _kernel(call: _Call) -> Tensor:
    if 0 in call.shape:
        return _fake(call)
    linear = call.linear.with_contiguous_bias()
    weight = linear.weight
    tokens = math.prod(call.shape[:-1])
    with bindings.launching(weight) as queue:
        plan = planning.for_projection(bindings.device_of(weight), tokens, [weight])
        joined = weight.new_empty(tokens, sum(norm.input.shape[-1] for norm in call.norms))
        activations = call.columns(joined) if call.is_partial else joined
        if plan is None or (call.is_partial and not planning.can_stream(activations)):
            rms_norm.launch(queue, call.norms, joined)
            if call.is_partial:
                return _partial_sums(call, joined)
            return linear.aligned_matmul(joined).contiguous().view(call.shape)
        output = _fake(call)
        rms_norm.launch(queue, call.norms, joined, planning.prefetch(weight))
        bindings.extension.linear(
            queue,
            [linear.product(activations)],
            bindings.extension.StreamPlan(*plan),
            [output.data_ptr()],
            0,
            call.is_partial,
        )
        return output


_TENSORS = "Tensor embeds, Tensor hidden, Tensor enorm_weight, Tensor hnorm_weight, Tensor weight"
_SETTINGS = (
    "float enorm_eps=1e-6, float hnorm_eps=1e-6,"
    f" str enorm_style='{DEFAULT_STYLE}', str hnorm_style='{DEFAULT_STYLE}',"
    " bool hidden_first=False"
)
registry.register(
    f"eh_proj({_TENSORS}, Tensor? bias=None, Tensor? ids=None, *, {_SETTINGS}) -> Tensor",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
registry.register(
    f"eh_proj_partial({_TENSORS}, Tensor? ids=None, *, int first_column=0, {_SETTINGS}) -> Tensor",
    _checked_partial,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
