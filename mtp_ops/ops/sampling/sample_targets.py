"""Chooses the target's token at each node of a tree: its argmax, a sample, or a typical sample."""

import functools
import math
from dataclasses import KW_ONLY
from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.rows import flatten_rows
from mtp_ops.ops.sampling import packed_batch, sampling_settings
from mtp_ops.ops.sampling.sampling_settings import (
    Filters,
    FloatSetting,
    IntSetting,
)
from mtp_ops.runtime import bindings, checks, registry

COLDEST = 1e-6  # kColdest in csrc/sampling/sample_targets.cu

check_alpha = functools.partial(checks.not_negative, "alpha")
check_threshold = functools.partial(checks.not_negative, "threshold")


def sample_targets(
    logits: Tensor,
    temperature: FloatSetting = 1.0,
    alpha: FloatSetting = 1.0,
    threshold: FloatSetting = 0.0,
    uniforms: Tensor | None = None,
    *,
    top_k: IntSetting = 0,
    top_p: FloatSetting = 1.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Returns an int64 token ``[B, ...]`` for each row of ``logits`` ``[B, ..., V]``.

    Each setting is a number or has a value for each of the B. A temperature below 1e-6 gives the
    argmax, and so does a row whose top logit is NaN or infinite. After temperature, top-k and
    top-p, tokens less likely than ``min(threshold, alpha * exp(-entropy))`` are dropped, but never
    the best. The token is the first whose running sum of probabilities reaches the row's number in
    ``uniforms`` ``[B, ...]``. Without those they are drawn, from ``generator`` if there is one.
    """
    checks.tensors(logits=logits)
    checks.optional_tensors(uniforms=uniforms)
    filters = Filters.of(logits, temperature, top_k, top_p)
    alphas, alpha = sampling_settings.setting(alpha, check_alpha, 1.0, logits)
    thresholds, threshold = sampling_settings.setting(threshold, check_threshold, 0.0, logits)
    if filters.temperatures is None and filters.temperature < COLDEST:
        _check_draws(logits, uniforms, alphas, thresholds)
        filters.checked(logits, _requests(logits))
        return torch.ops.mtp.argmax(logits)  # The backend can fuse this with an LM head.
    uniforms = sampling_settings.given_or_drawn(
        uniforms, generator, logits.shape[:-1], logits.device
    )
    return _SampleTargets.dispatch(
        logits, uniforms, filters.temperatures, filters.top_ks, filters.top_ps, alphas, thresholds,
        temperature=filters.temperature, top_k=filters.top_k, top_p=filters.top_p,
        alpha=alpha, threshold=threshold,
    )  # fmt: skip


def _requests(logits: Tensor) -> int:
    return logits.shape[0] if logits.dim() > 1 else 1


def _check_draws(
    logits: Tensor, uniforms: Tensor | None, alphas: Tensor | None, thresholds: Tensor | None
) -> None:
    checks.logits(logits)
    if uniforms is not None:
        checks.dtype_in("uniforms", uniforms, checks.VALUE_DTYPES)
        checks.shape("uniforms", uniforms, logits.shape[:-1], "to match logits")
    checks.same_device("logits", logits, uniforms=uniforms)
    sampling_settings.check_settings(logits, _requests(logits), alpha=alphas, threshold=thresholds)


@registry.register("sample_targets")
class _SampleTargets(registry.Op):
    logits: Tensor
    uniforms: Tensor
    temperatures: Tensor | None = None
    top_ks: Tensor | None = None
    top_ps: Tensor | None = None
    alphas: Tensor | None = None
    thresholds: Tensor | None = None
    _: KW_ONLY
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    alpha: Annotated[float, checks.not_negative] = 1.0
    threshold: Annotated[float, checks.not_negative] = 0.0

    def check(self) -> None:
        _check_draws(self.logits, self.uniforms, self.alphas, self.thresholds)
        self.filters = Filters(
            self.temperatures, self.top_ks, self.top_ps, self.temperature, self.top_k, self.top_p
        ).checked(self.logits, _requests(self.logits))

    @property
    def request_rows(self) -> int:
        return math.prod(self.uniforms.shape[1:])

    def fake(self) -> Tensor:
        return self.logits.new_empty(self.logits.shape[:-1], dtype=torch.int64)

    def reference(self) -> Tensor:
        logits = flatten_rows(self.logits)
        owners = torch.arange(len(logits), device=logits.device) // max(self.request_rows, 1)
        weights = self.filters.probabilities(logits, owners, COLDEST)
        alphas = sampling_settings.column(self.alphas, self.alpha, owners)
        thresholds = sampling_settings.column(self.thresholds, self.threshold, owners)
        weights = sampling_settings.typical(weights, alphas, thresholds)
        running = weights.cumsum(1)
        shares = self.uniforms.reshape(-1, 1).double().nan_to_num(0.0).clamp(0, 1)
        reached = (weights > 0) & (running >= shares * running[:, -1:])
        return reached.byte().argmax(1).view(self.uniforms.shape)

    def kernel(self) -> Tensor:
        tokens = self.fake()
        if not tokens.numel():
            return tokens
        logits, uniforms = flatten_rows(self.logits), self.uniforms.reshape(-1)
        filters, scratch = self.filters.dense(), packed_batch.span_scratch(logits)
        alphas, thresholds = map(sampling_settings.dense_floats, (self.alphas, self.thresholds))
        typical = bindings.extension.Typical(
            bindings.address(alphas), self.alpha, bindings.address(thresholds), self.threshold
        )
        with bindings.launching(logits) as stream:
            bindings.extension.sample_targets(
                stream, bindings.values(logits), filters.native(uniforms), typical,
                self.request_rows, tokens.data_ptr(), scratch.data_ptr(),
            )  # fmt: skip
        return tokens
