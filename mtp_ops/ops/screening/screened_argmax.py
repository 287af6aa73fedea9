"""The op behind ``ScreenedHead``: a head's argmax from a low-bit copy and a few exact rows."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.gemm import lm_head_argmax as head
from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.lm_head_argmax import HeadCall
from mtp_ops.ops.screening import screen_bound, screen_store
from mtp_ops.ops.screening.screen_copy import LowBitCopy
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.sizes import ceil_div

BITS = {"int8": 8, "int4": 4}


class _Call(NamedTuple):
    head: HeadCall
    bits: int
    survivors: bool

    @property
    def tokens(self) -> int:
        return math.prod(self.head.norm.input.shape[:-1])


def check_bits(bits: object) -> None:
    if checks.integer("bits", bits) not in BITS.values():
        raise ValueError(f"bits must be 8 or 4, got {bits}")


def copy_for(call: HeadCall, bits: int) -> LowBitCopy | None:
    """Returns the weight's low-bit copy, or None if it cannot be screened."""

    def hint() -> Tensor | None:
        if call.norm.weight is None:
            return None
        return (call.norm.weight.float() + rms_norm.STYLES[call.norm.style].unit_offset).abs()

    weight = call.linear.weight
    return None if planning.why_not_screened(weight) else screen_store.copy_of(weight, bits, hint)


def _checked(
    hidden: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    bits: int = 8,
    survivors: bool = False,
    **settings: Any,
) -> _Call:
    call = head.checked_call(hidden, weight, norm_weight, bias, **settings)
    check_bits(bits)
    return _Call(call, bits, survivors)


def _results(call: _Call, flat: head.HeadOutputs, counts: Tensor | None) -> tuple[Tensor, ...]:
    """Without ``counts`` nothing was screened, so every row has survived."""
    tokens, values, _, normed = head.shaped(call.head, flat)
    if not call.survivors:
        counts = tokens.new_empty(0)
    elif counts is None:
        rows = call.head.linear.weight.shape[0] * torch.sym_min(call.tokens, 1)
        counts = tokens.new_full((call.tokens + 1,), rows)
    return tokens, values, normed, counts


def _fake(call: _Call) -> tuple[Tensor, ...]:
    return _results(call, head.allocate(call.head, logits=False), None)


def _pays(call: _Call) -> bool:
    weight = call.head.linear.weight
    return 0 < call.tokens <= planning.max_screened_tokens(call.bits, weight.is_cuda, weight.nbytes)


def _sums_in_fp32(weight: Tensor) -> bool:
    """The bound does not cover an fp32 matmul that the user has let run in fewer bits."""
    mkldnn: Any = torch.backends.mkldnn
    return weight.dtype != torch.float32 or mkldnn.matmul.fp32_precision in ("none", "ieee")


def _reference(call: _Call) -> tuple[Tensor, ...]:
    """All logits are computed, for the unscreened head's bits, but only a survivor's can win."""
    flat, linear = head.reference(call.head), call.head.linear
    screens = _pays(call) and _sums_in_fp32(linear.weight)
    if not screens or (copy := copy_for(call.head, call.bits)) is None:
        return _results(call, flat, None)
    assert flat.normed is not None and flat.logits is not None
    alive = screen_bound.survivors(copy, linear, flat.normed)
    values, tokens = flat.logits.masked_fill(~alive, -torch.inf).max(1)
    tokens = tokens.where(values != -torch.inf, alive.byte().argmax(1))
    counts = torch.cat([alive.sum(1), alive.any(0).sum()[None]])
    return _results(call, flat._replace(tokens=tokens, values=values), counts)


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    weight = call.head.linear.weight
    device = bindings.device_of(weight)
    plan = planning.for_screen(device, call.tokens, weight, call.bits) if _pays(call) else None
    if plan is None or (copy := copy_for(call.head, call.bits)) is None:
        return _results(call, head.kernel(call.head), None)

    linear = call.head.linear.with_contiguous_bias()
    flat = head.allocate(call.head, logits=False)
    assert flat.normed is not None
    counts = flat.tokens.new_empty(call.tokens + 1) if call.survivors else None
    keys = flat.tokens.new_empty(call.tokens + 1)
    planes, *scratch = _scratch(copy, plan, call.tokens)
    screen = bindings.extension.Screen(
        call.bits,
        call.tokens,
        bindings.matrix(copy.codes),
        *map(bindings.address, (copy.row_terms, copy.mean, copy.column_scales)),
        *map(bindings.address, (copy.hashes, copy.stale, copy.stale_on_host)),
        bindings.matrix(planes),
        *map(bindings.address, (*scratch, counts)),
    )
    outputs = bindings.extension.HeadOutputs(
        *map(bindings.address, (flat.tokens, flat.values, None, keys))
    )
    with bindings.launching(weight) as queue:
        prefetch = planning.prefetch(copy.codes)
        rms_norm.launch(queue, [call.head.norm], flat.normed, prefetch, clear=keys)
        bindings.extension.screened_argmax(
            queue,
            linear.product(flat.normed),
            screen,
            bindings.extension.StreamPlan(*plan),
            screen_bound.GUESSES,
            outputs,
        )
    return _results(call, flat, counts)


def _scratch(copy: LowBitCopy, plan: planning.Plan, tokens: int) -> tuple[Tensor, ...]:
    """As ``Screen`` in csrc/kernels.h describes it."""
    (rows, row_bytes), new = copy.codes.shape, copy.codes.new_empty
    low_nibbles_row = plan.token_tile // 2 if copy.bits == 4 else 0
    # The rows between the two nibbles' planes are not cleared, since nobody uses their sums.
    planes = new(low_nibbles_row + planning.SCREEN_PLANES * tokens, row_bytes)
    return (
        planes,
        new(tokens, 4, dtype=torch.float32),
        new(ceil_div(rows, planning.RUN_ROWS), tokens, planning.RUN_ROWS, dtype=torch.int16),
        new(tokens, plan.row_blocks, dtype=torch.int64),
        new(tokens, dtype=torch.int64),
    )


registry.register(
    "screened_argmax(Tensor hidden, Tensor weight, Tensor? norm_weight=None, Tensor? bias=None,"
    f" *, int bits=8, float eps=1e-6, str norm_style='{rms_norm.DEFAULT_STYLE}',"
    " bool round_before_bias=False, bool values=False, bool normed=False, bool survivors=False)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
    # A replay would neither see every write nor rebuild the copy. Our own graphs look first.
    tags=(torch.Tag.cudagraph_unsafe,),
)
