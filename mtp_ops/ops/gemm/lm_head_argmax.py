"""The final RMSNorm, the LM head and the argmax."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.gemm.rms_norm import DEFAULT_STYLE, Norm
from mtp_ops.ops.sampling import argmax
from mtp_ops.runtime import bindings, checks, registry


class HeadOutputs(NamedTuple):
    """What :func:`lm_head_outputs` returns; a field that was not asked for is None."""

    tokens: Tensor  # int64 [...]
    values: Tensor | None  # [...], the winning logit
    logits: Tensor | None  # [..., V]
    normed: Tensor | None  # [..., H], the hidden state after the norm


def lm_head_argmax(
    hidden: Tensor,
    weight: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    bias: Tensor | None = None,
    norm_style: str = DEFAULT_STYLE,
) -> Tensor:
    """``linear(norm(hidden), weight, bias).argmax(-1)``, as int64 ``[...]``.

    ``hidden`` is ``[..., H]`` and ``weight`` ``[V, H]``; pass ``weight[:n]`` to leave out padding.
    Without ``norm_weight`` there is no norm. Logits are summed in fp32 and rounded to ``hidden``'s
    dtype before they are compared. The lowest id wins a tie, and the first NaN beats every number.
    """
    _check_types(hidden, weight, norm_weight, eps, bias, norm_style)
    return torch.ops.mtp.lm_head_argmax(
        hidden, weight, norm_weight, bias, eps=eps, norm_style=norm_style
    )


def lm_head_outputs(
    hidden: Tensor,
    weight: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    bias: Tensor | None = None,
    norm_style: str = DEFAULT_STYLE,
    values: bool = False,
    logits: bool = False,
    normed: bool = False,
) -> HeadOutputs:
    """:func:`lm_head_argmax`'s tokens, and from the same pass the results that are asked for."""
    _check_types(hidden, weight, norm_weight, eps, bias, norm_style)
    outputs = torch.ops.mtp.lm_head_outputs(
        hidden,
        weight,
        norm_weight,
        bias,
        eps=eps,
        norm_style=norm_style,
        values=checks.flag("values", values),
        logits=checks.flag("logits", logits),
        normed=checks.flag("normed", normed),
    )
    return HeadOutputs(
        outputs[0],
        outputs[1] if values else None,
        outputs[2] if logits else None,
        outputs[3] if normed else None,
    )


def _check_types(
    hidden: object, weight: object, norm_weight: object, eps: object, bias: object, style: object
) -> None:
    checks.tensors(hidden=hidden, weight=weight)
    checks.optional_tensors(norm_weight=norm_weight, bias=bias)
    checks.number("eps", eps)
    rms_norm.check_style("norm_style", style)


class HeadCall(NamedTuple):
    norm: Norm
    linear: Linear
    values: bool
    logits: bool
    normed: bool


def checked_call(
    hidden: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    norm_style: str = DEFAULT_STYLE,
    round_before_bias: bool = False,
    values: bool = False,
    logits: bool = False,
    normed: bool = False,
) -> HeadCall:
    norm = Norm(hidden, norm_weight, eps, norm_style)
    linear = Linear(weight, bias, round_before_bias)
    norm.check("hidden", "norm", "eps")
    linear.check(hidden.dtype, hidden.shape[-1], "hidden")
    if weight.shape[0] == 0:
        raise ValueError(f"weight must have at least one row, got shape {list(weight.shape)}")
    if normed and norm_weight is None:
        raise ValueError("normed=True needs a norm_weight, got None")
    checks.within_limit(tokens=math.prod(hidden.shape[:-1]))
    checks.same_device("hidden", hidden, weight=weight, norm_weight=norm_weight, bias=bias)
    return HeadCall(norm, linear, values, logits, normed)


def shaped(call: HeadCall, flat: HeadOutputs) -> tuple[Tensor, ...]:
    """The op's results from ``[tokens, ...]`` ones. Those not asked for have no elements."""
    hidden = call.norm.input
    wanted = (True, call.values, call.logits, call.normed)
    return tuple(
        result.contiguous().view((*hidden.shape[:-1], *result.shape[1:]))
        if want and result is not None
        else hidden.new_empty(0)
        for want, result in zip(wanted, flat, strict=True)
    )


def _tokens(call: HeadCall, flat: HeadOutputs) -> Tensor:
    return flat.tokens.view(call.norm.input.shape[:-1])


def allocate(call: HeadCall, *, logits: bool) -> HeadOutputs:
    hidden = call.norm.input
    count = math.prod(hidden.shape[:-1])
    return HeadOutputs(
        hidden.new_empty(count, dtype=torch.int64),
        hidden.new_empty(count) if call.values else None,
        hidden.new_empty(count, call.linear.weight.shape[0]) if logits else None,
        hidden.new_empty(count, hidden.shape[-1]),
    )


def _fake(call: HeadCall) -> HeadOutputs:
    return allocate(call, logits=call.logits)


def reference(call: HeadCall) -> HeadOutputs:
    normed = call.norm.reference()
    logits = call.linear.matmul(normed)
    values, tokens = logits.max(dim=-1)
    return HeadOutputs(tokens, values, logits, normed)


def kernel(call: HeadCall) -> HeadOutputs:
    hidden = call.norm.input
    count = math.prod(hidden.shape[:-1])
    if count == 0:
        return _fake(call)
    linear = call.linear.with_contiguous_bias()
    with bindings.launching(hidden) as queue:
        plan = planning.for_head(bindings.device_of(hidden), count, linear.weight)
        outputs = allocate(call, logits=call.logits and plan is not None)
        normed = outputs.normed
        assert normed is not None

        if plan is None:
            if call.norm.weight is None:
                normed = rms_norm.flatten_rows(hidden)
            else:
                rms_norm.launch(queue, [call.norm], normed)
            logits = linear.aligned_matmul(normed)
            argmax.launch(queue, logits, outputs.tokens, outputs.values)
            return outputs._replace(logits=logits)

        scratch = outputs.tokens.new_empty(count + 1)
        rms_norm.launch(queue, [call.norm], normed, planning.prefetch(linear.weight), clear=scratch)
        addresses = map(bindings.address, (outputs.tokens, outputs.values, outputs.logits, scratch))
        bindings.extension.lm_head_argmax(
            queue,
            linear.product(normed),
            bindings.extension.StreamPlan(*plan),
            bindings.extension.HeadOutputs(*addresses),
        )
        return outputs


_ARGUMENTS = (
    "Tensor hidden, Tensor weight, Tensor? norm_weight=None, Tensor? bias=None, *,"
    f" float eps=1e-6, str norm_style='{DEFAULT_STYLE}', bool round_before_bias=False"
)
registry.register(
    f"lm_head_argmax({_ARGUMENTS}) -> Tensor",
    checked_call,
    fake=lambda call: _tokens(call, _fake(call)),
    reference=lambda call: _tokens(call, reference(call)),
    kernel=lambda call: _tokens(call, kernel(call)),
)
registry.register(
    f"lm_head_outputs({_ARGUMENTS}, bool values=False, bool logits=False, bool normed=False)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    checked_call,
    fake=lambda call: shaped(call, _fake(call)),
    reference=lambda call: shaped(call, reference(call)),
    kernel=lambda call: shaped(call, kernel(call)),
)
