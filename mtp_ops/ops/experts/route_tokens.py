"""Chooses each token's experts, as Qwen's or DeepSeek's routers do."""

from dataclasses import KW_ONLY
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Integer, Values

SCORINGS = ("softmax", "sigmoid")
_MAX_KERNEL_EXPERTS = 1024  # This mirrors csrc/experts/route_tokens.cu.
# Past so many logits, cuBLAS is faster than our kernel, whose blocks share no reads.
_MAX_OWN_LOGITS = 1 << 14
_TINY = 1e-20

Count = Annotated[int, Integer(least=1, static=True)]


def route_tokens(
    input: Tensor,
    weight: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
    shared_gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns int32 ids and fp32 weights ``[tokens, top_k]``, for ``input`` ``[tokens, H]``.

    The scores are the softmax or the sigmoid of the products with ``weight`` ``[experts, H]``.
    ``bias`` is added only to choose. The ``top_groups`` whose two best add up highest are kept, and
    of those the best experts, best first. The lower id wins a tie, and NaN beats every number.

    A softmax's logits and weights are rounded to the input's dtype, and a sigmoid's are not.
    ``shared_gate`` ``[1, H]`` adds a last column of weights: its sigmoid, rounded likewise.
    """
    return _RouteTokens.dispatch(
        input, weight, bias, shared_gate, top_k=top_k, scoring=scoring, groups=groups,
        top_groups=top_groups, normalize=normalize, scale=scale,
    )  # fmt: skip


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


@registry.register("route_tokens")
class _RouteTokens(registry.Op):
    input: Annotated[Tensor, Values("tokens", "H")]
    weight: Annotated[Tensor, Values("experts", "H")]
    bias: Annotated[Tensor | None, Values("experts")] = None
    shared_gate: Annotated[Tensor | None, Values()] = None
    _: KW_ONLY
    top_k: Count
    scoring: Annotated[str, checks.one_of(SCORINGS)] = "softmax"
    groups: Count = 1
    top_groups: Count = 1
    normalize: bool = True
    scale: float = 1.0

    def check(self) -> None:
        (experts, width), groups = self.weight.shape, self.groups
        checks.within_limit(tokens=self.input.shape[0], experts=experts, columns=width)
        if self.shared_gate is not None:
            checks.shape("shared_gate", self.shared_gate, (1, width), "to match input")
        if groups > 1 and (experts % groups or experts < 2 * groups):
            raise ValueError(
                f"groups must cut the {experts} experts into equal parts of two or more, got "
                f"{groups}"
            )
        checks.integer("top_groups", self.top_groups, most=groups)
        checks.integer("top_k", self.top_k, most=experts)

    def fake(self) -> tuple[Tensor, Tensor]:
        tokens, columns = self.input.shape[0], self.top_k + (self.shared_gate is not None)
        return (
            self.input.new_empty(tokens, self.top_k, dtype=torch.int32),
            self.input.new_empty(tokens, columns, dtype=torch.float32),
        )

    def _matrices(self) -> list[Tensor]:
        return [self.weight] if self.shared_gate is None else [self.weight, self.shared_gate]

    def _fp32_logits(self) -> Tensor:
        with torch.autocast(self.input.device.type, enabled=False):
            return F.linear(self.input.float(), torch.cat(self._matrices()).float())

    def _rounded(self, values: Tensor) -> Tensor:
        return values.to(self.input.dtype).float()

    def reference(self) -> tuple[Tensor, ...]:
        logits, shared = self._fp32_logits().tensor_split([len(self.weight)], 1)
        is_softmax = self.scoring == "softmax"
        scores = self._rounded(logits).softmax(1) if is_softmax else logits.sigmoid()
        biased = scores if self.bias is None else scores + self.bias.float()
        if self.top_groups < self.groups:
            grouped = biased.unflatten(1, (self.groups, len(self.weight) // self.groups))
            totals = grouped.topk(2).values.sum(2)
            dropped = torch.ones_like(totals, dtype=torch.bool)
            dropped.scatter_(1, _best(totals, self.top_groups), False)
            biased = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        ids = _best(biased, self.top_k)
        weights = scores.gather(1, ids)
        if self.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + _TINY)
        weights = self._rounded(weights * self.scale) if is_softmax else weights * self.scale
        weights = torch.cat([weights, self._rounded(self._rounded(shared).sigmoid())], 1)
        return registry.filled(self.fake(), (ids, weights))

    def _logits(self) -> Tensor:
        input, matrices = self.input, self._matrices()
        if input.element_size() != 2 or any(each.dtype != input.dtype for each in matrices):
            return self._fp32_logits()
        shape = len(input), sum(map(len, matrices))
        is_whole = input.shape[1] * input.element_size() % bindings.VECTOR_BYTES == 0
        if shape[0] * shape[1] > _MAX_OWN_LOGITS or not is_whole:
            weight = self.weight if self.shared_gate is None else torch.cat(matrices)
            with torch.autocast("cuda", enabled=False):
                return torch.mm(input, weight.T, out_dtype=torch.float32)
        logits = input.new_empty(shape, dtype=torch.float32)
        input, weight, *gate = map(bindings.with_vector_rows, (input, *matrices))
        with bindings.launching(input) as stream:
            bindings.extension.router_logits(
                stream, bindings.dtype(input), bindings.matrix(input), bindings.matrix(weight),
                bindings.address(next(iter(gate), None)), logits.data_ptr(),
            )  # fmt: skip
        return logits

    def kernel(self) -> tuple[Tensor, ...]:
        if not self.input.numel() or len(self.weight) > _MAX_KERNEL_EXPERTS:
            return self.reference()
        bias = None if self.bias is None else self.bias.float().contiguous()
        logits, (ids, weights) = self._logits(), self.fake()
        routing = bindings.extension.Routing(
            len(self.weight), self.top_k, self.scoring == "softmax", bindings.address(bias),
            self.groups, self.top_groups, self.normalize, self.scale,
        )  # fmt: skip
        with bindings.launching(logits) as stream:
            bindings.extension.choose_experts(
                stream, bindings.dtype(self.input), bindings.matrix(logits), routing,
                ids.data_ptr(), weights.data_ptr(),
            )  # fmt: skip
        return ids, weights
