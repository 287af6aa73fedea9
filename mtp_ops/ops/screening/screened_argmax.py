"""Finds a head's argmax from a low-bit copy and a few exact rows, for ``ScreenedHead``."""

import dataclasses
import math
from typing import Annotated, Any

import torch
from torch import Tensor

from mtp_ops.ops.gemm import lm_head_argmax as head
from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.ops.gemm.lm_head_argmax import HeadCall
from mtp_ops.ops.rows import flatten_rows
from mtp_ops.ops.sampling import add_gumbel_noise
from mtp_ops.ops.screening import screen_bound, screen_store
from mtp_ops.ops.screening.screen_copy import LowBitCopy
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Integer
from mtp_ops.runtime.sizes import ceil_div

BITS = {"int8": 8, "int4": 4}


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


def _sums_in_fp32(weight: Tensor) -> bool:
    """The bound does not cover an fp32 matmul that the user has let run in fewer bits."""
    mkldnn: Any = torch.backends.mkldnn
    return weight.dtype != torch.float32 or mkldnn.matmul.fp32_precision in ("none", "ieee")


def _scratch(copy: LowBitCopy, plan: planning.Plan, tokens: int) -> tuple[Tensor, ...]:
    """Allocates the scratch that ``Screen`` in csrc/kernels.h describes."""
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


class _Bits(registry.Op):
    """This is a base of its own so that the argument precedes the head's settings in the schema."""

    _: dataclasses.KW_ONLY
    bits: Annotated[int, Integer(static=True)] = 8


# A replay would neither see every write nor rebuild the copy. Our own graphs look first.
@registry.register("screened_argmax", tags=(torch.Tag.cudagraph_unsafe,))
class _ScreenedArgmax(head.HeadOp, _Bits):
    """Returns the tokens, the winning logits, the normed states and the counts of survivors.

    The counts are int64 ``[tokens + 1]``: one for each token, and then their union's. A result that
    was not asked for has no elements. Noise is added only to the rows that a 4-bit copy has chosen.
    """

    _: dataclasses.KW_ONLY
    values: bool = False
    normed: bool = False
    survivors: bool = False

    def check(self) -> None:
        self.head = self._head(values=self.values, normed=self.normed)
        self.tokens = math.prod(self.hidden.shape[:-1])
        check_bits(self.bits)
        if self.head.noise is not None and self.bits != 4:
            raise ValueError(
                f"a screen with counters only guesses, so needs bits=4, got {self.bits}"
            )

    def fake(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self._results(head.allocate(self.head, logits=False), None)

    def reference(self) -> tuple[Tensor, ...]:
        """Computes all logits, to match the unscreened head, but lets only a survivor win."""
        flat, linear = head.reference(self.head), self.head.linear
        screens = self._pays() and _sums_in_fp32(linear.weight)
        if not screens or (copy := copy_for(self.head, self.bits)) is None:
            return self._results(flat, None)
        assert flat.normed is not None and flat.logits is not None
        alive = screen_bound.survivors(copy, linear, flat.normed)
        values, tokens = flat.logits.masked_fill(~alive, -torch.inf).max(1)
        tokens = tokens.where(values != -torch.inf, alive.byte().argmax(1))
        counts = torch.cat([alive.sum(1), alive.any(0).sum()[None]])
        return self._results(flat._replace(tokens=tokens, values=values), counts)

    def kernel(self) -> tuple[Tensor, ...]:
        weight = self.weight
        if self._pays() and self.tokens > planning.tokens_per_screen_pass(self.bits):
            return self._in_two_passes()
        device = bindings.device_of(weight)
        plan = planning.for_screen(device, self.tokens, weight, self.bits) if self._pays() else None
        if plan is None or (copy := copy_for(self.head, self.bits)) is None:
            return self._results(head.kernel(self.head), None)

        linear = self.head.linear.with_contiguous_bias()
        noise = self.head.noise and self.head.noise.flat()
        flat = head.allocate(self.head, logits=False)
        assert flat.normed is not None
        counts = flat.tokens.new_empty(self.tokens + 1) if self.survivors else None
        keys = flat.tokens.new_empty(self.tokens + 1)
        planes, *scratch = _scratch(copy, plan, self.tokens)
        screen = bindings.extension.Screen(
            self.bits,
            self.tokens,
            bindings.matrix(copy.codes),
            *map(bindings.address, (copy.row_terms, copy.mean, copy.column_scales)),
            *map(bindings.address, (copy.hashes, copy.stale, copy.stale_on_host)),
            bindings.matrix(planes),
            *map(bindings.address, (*scratch, counts)),
        )
        outputs = bindings.extension.HeadOutputs(
            *map(bindings.address, (flat.tokens, flat.values, None, keys))
        )
        with bindings.launching(weight) as stream:
            prefetches = planning.prefetch_rows(copy.codes)
            rms_norm.launch(stream, [self.head.norm], flat.normed, prefetches, clear=keys)
            bindings.extension.screened_argmax(
                stream,
                linear.product(flat.normed),
                screen,
                bindings.extension.StreamPlan(*plan),
                screen_bound.GUESSES,
                add_gumbel_noise.native(noise),
                outputs,
            )
        return self._results(flat, counts)

    def _in_two_passes(self) -> tuple[Tensor, ...]:
        """The unions of the halves are added, since each rescores its own, up to all rows."""
        wholes, halves = {"hidden": flatten_rows(self.hidden)}, []
        if self.head.noise is not None:
            wholes["counters"], wholes["temperatures"], _ = self.head.noise.flat()
        for index in range(2):
            parts: dict[str, Any] = {name: whole.chunk(2)[index] for name, whole in wholes.items()}
            half = dataclasses.replace(self, **parts)
            half.check()
            halves.append(half.kernel())
        *pairs, (first, second) = zip(*halves, strict=True)
        tokens, values, normed = map(torch.cat, pairs)
        counts = None
        if self.survivors:
            union = (first[-1:] + second[-1:]).clamp(max=len(self.weight))
            counts = torch.cat([first[:-1], second[:-1], union])
        return self._results(head.HeadOutputs(tokens, values, None, normed), counts)

    def _pays(self) -> bool:
        weight = self.weight
        return (
            0
            < self.tokens
            <= planning.max_screened_tokens(self.bits, weight.is_cuda, weight.nbytes)
        )

    def _results(
        self, flat: head.HeadOutputs, counts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Without ``counts`` nothing was screened, so every row has survived."""
        tokens, values, _, normed = head.shaped(self.head, flat)
        if not self.survivors:
            counts = tokens.new_empty(0)
        elif counts is None:
            rows = self.weight.shape[0] * torch.sym_min(self.tokens, 1)
            counts = tokens.new_full((self.tokens + 1,), rows)
        return tokens, values, normed, counts
