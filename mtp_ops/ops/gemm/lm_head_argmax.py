"""Fuses the final RMSNorm, the LM head and the argmax."""

import math
from dataclasses import KW_ONLY
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.gemm.rms_norm import DEFAULT_STYLE, Eps, Norm, NormStyle
from mtp_ops.ops.rows import flatten_rows
from mtp_ops.ops.sampling import add_gumbel_noise, argmax
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.runtime import bindings, checks, registry


class HeadOutputs(NamedTuple):
    """Holds :func:`lm_head_outputs`' results. A field that was not asked for is None."""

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
    """Returns ``linear(norm(hidden), weight, bias).argmax(-1)``, as int64 ``[...]``.

    ``hidden`` is ``[..., H]`` and ``weight`` ``[V, H]``; pass ``weight[:n]`` to leave out padding.
    Without ``norm_weight`` there is no norm. Logits are summed in fp32 and rounded to ``hidden``'s
    dtype before they are compared. The lowest id wins a tie, and the first NaN beats every number.
    """
    return _LmHeadArgmax.dispatch(hidden, weight, norm_weight, bias, eps=eps, norm_style=norm_style)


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
    """Returns :func:`lm_head_argmax`'s tokens and, from the same read, what else is asked for."""
    outputs = _LmHeadOutputs.dispatch(
        hidden, weight, norm_weight, bias,
        eps=eps, norm_style=norm_style, values=values, logits=logits, normed=normed,
    )  # fmt: skip
    return HeadOutputs(
        outputs[0],
        outputs[1] if values else None,
        outputs[2] if logits else None,
        outputs[3] if normed else None,
    )


class HeadCall(NamedTuple):
    """Describes a head and the results that are wanted beside its tokens. Screens use it too."""

    norm: Norm
    linear: Linear
    values: bool = False
    logits: bool = False
    normed: bool = False
    noise: Noise | None = None  # With it, the tokens are the argmax of the noisy logits.

    def checked(self) -> "HeadCall":
        hidden, weight = self.norm.input, self.linear.weight
        self.norm.check("hidden", "norm_weight")
        self.linear.check(hidden.dtype, hidden.shape[-1], "hidden")
        if weight.shape[0] == 0:
            raise ValueError(f"weight must have at least one row, got shape {list(weight.shape)}")
        if self.normed and self.norm.weight is None:
            raise ValueError("normed=True needs a norm_weight, got None")
        checks.within_limit(tokens=math.prod(hidden.shape[:-1]))
        if self.noise is not None:
            self.noise.checked(hidden, weight.shape[0])
            if self.values or self.logits:
                raise ValueError("a head with counters gives neither values nor logits")
        return self


def shaped(call: HeadCall, flat: HeadOutputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Restores the leading dimensions of ``[tokens, ...]`` results. Unwanted ones become empty."""
    hidden = call.norm.input
    wanted = (True, call.values, call.logits, call.normed)
    tokens, values, logits, normed = (
        result.contiguous().view((*hidden.shape[:-1], *result.shape[1:]))
        if want and result is not None
        else hidden.new_empty(0)
        for want, result in zip(wanted, flat, strict=True)
    )
    return tokens, values, logits, normed


def allocate(call: HeadCall, *, logits: bool) -> HeadOutputs:
    """Returns uninitialised ``[tokens, ...]`` results, with room for the normed states."""
    hidden = call.norm.input
    count = math.prod(hidden.shape[:-1])
    return HeadOutputs(
        hidden.new_empty(count, dtype=torch.int64),
        hidden.new_empty(count) if call.values else None,
        hidden.new_empty(count, call.linear.weight.shape[0]) if logits else None,
        hidden.new_empty(count, hidden.shape[-1]),
    )


def reference(call: HeadCall) -> HeadOutputs:
    normed = call.norm.reference()
    logits = call.linear.matmul(normed)
    scores = logits if call.noise is None else call.noise.flat().reference(logits)
    values, tokens = scores.max(dim=-1)
    return HeadOutputs(tokens, values, scores, normed)


def kernel(call: HeadCall) -> HeadOutputs:
    hidden = call.norm.input
    count = math.prod(hidden.shape[:-1])
    if count == 0:
        return allocate(call, logits=call.logits)
    linear, noise = call.linear.with_contiguous_bias(), call.noise and call.noise.flat()
    with bindings.launching(hidden) as stream:
        plan = planning.for_head(bindings.device_of(hidden), count, linear.weight)
        outputs = allocate(call, logits=call.logits and plan is not None)
        normed = outputs.normed
        assert normed is not None

        if plan is None:
            if call.norm.weight is None:
                normed = flatten_rows(hidden)
            else:
                rms_norm.launch(stream, [call.norm], normed)
            logits = linear.aligned_matmul(normed)
            if noise is not None:
                logits = add_gumbel_noise.launch(stream, logits, noise)
            argmax.launch(stream, logits, outputs.tokens, outputs.values)
            return outputs._replace(logits=logits)

        scratch = outputs.tokens.new_empty(count + 1)
        rms_norm.launch(
            stream, [call.norm], normed, planning.prefetch_rows(linear.weight), clear=scratch
        )
        addresses = map(bindings.address, (outputs.tokens, outputs.values, outputs.logits, scratch))
        head = stream, linear.product(normed), bindings.extension.StreamPlan(*plan)
        results = bindings.extension.HeadOutputs(*addresses)
        if noise is None:
            bindings.extension.lm_head_argmax(*head, results)
        else:
            bindings.extension.noisy_head_argmax(*head, add_gumbel_noise.native(noise), results)
        return outputs


class HeadOp(registry.Op):
    """Declares the arguments that all heads share. The last three tensors are a ``Noise``."""

    hidden: Tensor
    weight: Tensor
    norm_weight: Tensor | None = None
    bias: Tensor | None = None
    counters: Tensor | None = None
    temperatures: Tensor | None = None
    d2t: Tensor | None = None
    _: KW_ONLY
    eps: Eps = 1e-6
    norm_style: NormStyle = DEFAULT_STYLE
    round_before_bias: bool = False

    def _head(self, values: bool = False, logits: bool = False, normed: bool = False) -> HeadCall:
        norm = Norm(self.hidden, self.norm_weight, self.eps, self.norm_style)
        linear = Linear(self.weight, self.bias, self.round_before_bias)
        return HeadCall(norm, linear, values, logits, normed, self._noise()).checked()

    def _noise(self) -> Noise | None:
        if self.counters is not None and self.temperatures is not None:
            return Noise(self.counters, self.temperatures, self.d2t)
        if any(each is not None for each in (self.counters, self.temperatures, self.d2t)):
            raise ValueError("noise needs both counters and temperatures")
        return None


@registry.register("lm_head_argmax")
class _LmHeadArgmax(HeadOp):
    def check(self) -> None:
        self.head = self._head()

    def fake(self) -> Tensor:
        return self.hidden.new_empty(self.hidden.shape[:-1], dtype=torch.int64)

    def reference(self) -> Tensor:
        return reference(self.head).tokens.view(self.hidden.shape[:-1])

    def kernel(self) -> Tensor:
        return kernel(self.head).tokens.view(self.hidden.shape[:-1])


@registry.register("lm_head_outputs")
class _LmHeadOutputs(HeadOp):
    _: KW_ONLY
    values: bool = False
    logits: bool = False
    normed: bool = False

    def check(self) -> None:
        self.head = self._head(self.values, self.logits, self.normed)

    def fake(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return shaped(self.head, allocate(self.head, logits=self.logits))

    def reference(self) -> tuple[Tensor, ...]:
        return shaped(self.head, reference(self.head))

    def kernel(self) -> tuple[Tensor, ...]:
        return shaped(self.head, kernel(self.head))
