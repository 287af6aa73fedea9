"""Runs the gated experts that each token chose, and adds their results up."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.ops.activations import ACTIVATIONS, DEFAULT_ACTIVATION, Activation
from mtp_ops.ops.experts import stack as stacks
from mtp_ops.ops.experts.stack import Stack
from mtp_ops.ops.gemm import rms_norm
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.records import check_scheme
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, Integer, Values

Weight = Tensor | PackedWeight
_NAMES = "gate", "up", "down"
# With this many tokens in all and for each expert, torch's grouped matmul wins where it exists.
# The first keeps steps off it even where most ids name other ranks' experts.
_MATMUL_TOKENS = 1536, 48
# Packed weights are expanded for it first, one projection at a time.
_PACKED_MATMUL_TOKENS, _MAX_EXPANDED_VALUES = (4096, 144), 1 << 29
_MAX_MATMUL_GROUPS = 1023
# On other cards, torch's grouped matmul waits for the device.
GROUPED_MM_GENERATIONS = (9, 10)
# More tokens go in pieces, so that the results of their pairs have at most so many values.
_PIECE_VALUES = 1 << 28


def fused_experts(
    input: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    shared: Sequence[Weight] | None = None,
    activation: str = DEFAULT_ACTIVATION,
) -> Tensor:
    """Returns the sum of ``weight * down(activation(gate(x)) * up(x))`` over a token's ``ids``.

    ``input`` is ``[tokens, H]``, and ``ids`` and ``weights`` are ``[tokens, top_k]``. ``gate`` and
    ``up`` are ``[experts, inner, H]`` and ``down`` is ``[experts, H, inner]``, or each comes from
    ``PackedWeight.stack``. An id outside them adds nothing. A NaN stays within its token's row.

    ``shared`` has the three weights of one more such expert, which every token passes. A further
    column of ``weights`` scales it. The sum is taken in fp32, in the order of the columns.
    """
    if not isinstance(shared, list | tuple | None) or isinstance(shared, PackedWeight):
        raise TypeError(f"shared must be a list of three weights, got {type(shared).__name__}")
    routed, shared = (gate, up, down), shared or ()
    schemes = list(map(_scheme_of, _NAMES, routed))
    if schemes[0] != schemes[1]:
        raise ValueError(f"gate and up must be packed alike, got {schemes[0]} and {schemes[1]}")
    if shared and (own := [_scheme_of("shared", each) for each in shared]) != schemes:
        raise ValueError(f"shared must have three weights that are packed as {schemes}, got {own}")
    checks.dimensions("input", checks.tensor("input", input), "tokens", "H")
    for name, weight in zip(_NAMES, routed, strict=True):
        if isinstance(weight, PackedWeight) and not weight.is_stack:
            raise ValueError(f"{name} must hold all experts; join them with PackedWeight.stack")
    if isinstance(gate, PackedWeight):
        inner = gate.out_features
    else:
        checks.dimensions("gate", gate, "experts", "inner", "H")
        inner = gate.shape[1]
    # Records are padded, so their shapes alone would let other sizes pass.
    for name, weight in zip(_NAMES * 2, (*routed, *shared), strict=False):
        shape = (input.shape[-1], inner) if name == "down" else (inner, input.shape[-1])
        if isinstance(weight, PackedWeight) and weight[-2:] != shape:
            raise ValueError(f"{name} must have weights of {list(shape)}, got {list(weight[-2:])}")
    return _FusedExperts.dispatch(
        input, ids, weights, [*map(_data_of, routed)], [*map(_data_of, shared)], inner=inner,
        up_scheme=schemes[1], down_scheme=schemes[2], activation=activation,
    )  # fmt: skip


def _scheme_of(name: str, weight: Weight) -> str | None:
    if not isinstance(weight, PackedWeight):
        checks.tensor(name, weight)
        return None
    if weight.order is not None:
        raise ValueError(f"the groups of {name} must not be shuffled or of odd sizes")
    return weight.scheme


def _data_of(weight: Weight) -> Tensor:
    return weight.records if isinstance(weight, PackedWeight) else weight


@registry.register("fused_experts")
class _FusedExperts(registry.Op):
    input: Annotated[Tensor, Values("tokens", "H")]
    ids: Annotated[Tensor, Ids("tokens", "top_k")]
    weights: Annotated[Tensor, Values("tokens", "columns")]
    routed: Sequence[Tensor]
    shared: Sequence[Tensor]
    _: KW_ONLY
    inner: Annotated[int, Integer(least=1, static=True)]
    up_scheme: Annotated[str | None, check_scheme] = None
    down_scheme: Annotated[str | None, check_scheme] = None
    activation: Activation = DEFAULT_ACTIVATION

    def check(self) -> None:
        (tokens, width), top_k = self.input.shape, self.ids.shape[1]
        if len(self.routed) != 3 or len(self.shared) not in (0, 3):
            raise ValueError(
                f"routed must have 3 weights, and shared 3 or none, got {len(self.routed)} and "
                f"{len(self.shared)}"
            )
        upwards = self.up_scheme, self.inner, width
        layouts = upwards, upwards, (self.down_scheme, width, self.inner)
        shared: Sequence[Tensor | None] = self.shared or [None] * 3
        self.stacks = [Stack(self.routed[i], shared[i], *layouts[i]) for i in range(3)]
        for name, stack in zip(_NAMES, self.stacks, strict=True):
            stack.check(name, self.input.dtype)
        counts = [each.shape[0] for each in self.routed]
        if not 0 < counts[0] == counts[1] == counts[2]:
            raise ValueError(f"gate, up and down must have as many experts, from 1, got {counts}")
        if not self.shared or self.weights.shape[1] != top_k + 1:
            checks.shape("weights", self.weights, (tokens, top_k), "to match ids")
        checks.integer("the number of columns in ids", top_k, least=1, most=checks.MAX_SIZE)

    def fake(self) -> Tensor:
        return self.input.new_empty(self.input.shape)

    def _expert(self, input: Tensor, expert: int | None) -> Tensor:
        gate, up, down = self.stacks
        activated = ACTIVATIONS[self.activation](gate.product(input, expert))
        return down.product(activated * up.product(input, expert), expert)

    def reference(self) -> Tensor:
        input, top_k, weights = self.input, self.ids.shape[1], self.weights.float()
        terms = input.new_zeros(self.ids.numel(), input.shape[1], dtype=torch.float32)
        shares = weights[:, :top_k].reshape(-1, 1)
        for expert, pairs in stacks.rows_by_expert(self.ids, len(self.routed[0])):
            terms[pairs] = self._expert(input[pairs // top_k], expert) * shares[pairs]
        first, *others = terms.unflatten(0, (len(input), top_k)).unbind(1)
        if self.shared:
            share = weights[:, top_k:] if weights.shape[1] > top_k else 1
            others.append(self._expert(input, None).float() * share)
        return self.fake().copy_(sum(others, first))

    def kernel(self) -> Tensor:
        output, (tokens, top_k) = self.fake(), self.ids.shape
        if not output.numel():
            return output
        self.stacks = [each.for_kernels(output.dtype) for each in self.stacks]
        all_ids, weights = stacks.kernel_ids(self.ids, len(self.routed[0])), self.weights.float()
        size = max(_PIECE_VALUES // (top_k * max(output.shape[1], self.inner)), 1)
        for piece in (slice(first, first + size) for first in range(0, tokens, size)):
            input, ids = self.input[piece], all_ids[piece]
            run = self._by_matmuls if self._prefers_matmuls(ids) else self._by_stream
            results, places, shared = run(input, ids)
            with bindings.launching(input) as stream:
                bindings.extension.sum_experts(
                    stream, bindings.dtype(input), stacks.native_choices(ids, self.stacks[0]),
                    bindings.matrix(results), bindings.address(places), bindings.address(shared),
                    bindings.matrix(weights[piece]), output[piece].data_ptr(),
                )  # fmt: skip
        return output

    def _prefers_matmuls(self, ids: Tensor) -> bool:
        input, path, experts = self.input, bindings.requested_path(), len(self.routed[0])
        is_packed = bool(self.up_scheme or self.down_scheme)
        in_all, for_each = _PACKED_MATMUL_TOKENS if is_packed else _MATMUL_TOKENS
        is_large = len(ids) >= in_all and ids.numel() >= for_each * experts
        # In any other case, torch's grouped matmul waits for the device.
        return (
            (path == "matmul" or (path == "auto" and is_large))
            and input.dtype == torch.bfloat16
            and experts <= _MAX_MATMUL_GROUPS
            and torch.cuda.get_device_capability(input.device)[0] in GROUPED_MM_GENERATIONS
            and all(stacks.fits_the_stream(input.dtype, each.columns) for each in self.stacks)
            and all(each.scheme or each.routed.stride(1) >= each.columns for each in self.stacks)
            and not (is_packed and experts * self.inner * input.shape[1] > _MAX_EXPANDED_VALUES)
        )

    # These two return the pairs' results, each pair's row among them, and the shared expert's.

    def _by_stream(self, input: Tensor, ids: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        gate, up, down = self.stacks
        rows = ids.numel() + len(input) * bool(self.shared)
        inner, results = input.new_empty(rows, self.inner), input.new_empty(rows, input.shape[1])
        stacks.launch(input, ids, [gate, up], inner, self.activation)
        stacks.launch(inner, ids, [down], results, starts_early=True)
        return results, None, results[ids.numel() :]

    def _by_matmuls(
        self, input: Tensor, ids: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        gate, up, down = self.stacks
        experts = torch.arange(len(gate.routed), dtype=ids.dtype, device=ids.device)
        in_order, pairs = ids.where(ids >= 0, len(experts)).flatten().sort(stable=True)
        ends = torch.searchsorted(in_order, experts, right=True, out_int32=True)
        places = torch.empty_like(in_order)
        places[pairs] = torch.arange(len(pairs), dtype=ids.dtype, device=ids.device)

        def product(rows: Tensor, stack: Stack) -> Tensor:
            return F.grouped_mm(rows, stack.routed_values(rows.dtype).mT, offs=ends)

        rows = input.index_select(0, pairs // ids.shape[1])
        results = product(self._gated(product(rows, gate), product(rows, up)), down)
        if not self.shared:
            return results, places, None
        inner = self._gated(gate.product(input, None), up.product(input, None))
        return results, places, down.product(inner, None)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        """Returns ``activation(gate) * up``, from one launch."""
        output = torch.empty_like(up)
        with bindings.launching(up) as stream:
            norm = rms_norm.Norm(up, None, 0.0, rms_norm.DEFAULT_STYLE, None, gate, self.activation)
            rms_norm.launch(stream, [norm], output)
        return output
