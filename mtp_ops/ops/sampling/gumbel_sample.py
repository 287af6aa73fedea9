"""Samples from filtered rows of logits, with the noise of ``add_gumbel_noise``."""

from dataclasses import KW_ONLY
from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.rows import flatten_rows
from mtp_ops.ops.sampling import sampling_settings
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.ops.sampling.sampling_settings import Filters
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, Values


def gumbel_sample(
    logits: Tensor,
    counters: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    *,
    alpha: float = 1.0,
    threshold: float = 0.0,
) -> Tensor:
    """Returns the int64 ``[B, N]`` argmax of the noisy ``logits`` ``[B, N, V]`` that are kept.

    ``counters`` is ``[B, N]``, and each setting ``[B]``. Temperature, top-k, top-p, min-p and
    ``sample_targets``' typical filter act in that order, and equal logits stay or go together. A
    temperature of 0 gives the plain argmax, and so does a row whose top logit is NaN or infinite.
    """
    return _GumbelSample.dispatch(
        logits, counters, temperatures, top_ks, top_ps, min_ps, alpha=alpha, threshold=threshold
    )


@registry.register("gumbel_sample")
class _GumbelSample(registry.Op):
    logits: Annotated[Tensor, Values("B", "N", "V")]
    counters: Annotated[Tensor, Ids("B", "N")]
    temperatures: Annotated[Tensor, Values("B")]
    top_ks: Annotated[Tensor, Ids("B")]
    top_ps: Annotated[Tensor, Values("B")]
    min_ps: Annotated[Tensor, Values("B")]
    _: KW_ONLY
    alpha: Annotated[float, checks.not_negative] = 1.0
    threshold: Annotated[float, checks.not_negative] = 0.0

    def check(self) -> None:
        checks.logits(self.logits)
        self.filters = Filters(self.temperatures, self.top_ks, self.top_ps, 1.0, 0, 1.0)

    def fake(self) -> Tensor:
        return self.logits.new_empty(self.counters.shape, dtype=torch.int64)

    def reference(self) -> Tensor:
        logits, rows = flatten_rows(self.logits), self.counters.shape[1]
        owners = torch.arange(len(logits), device=logits.device) // max(rows, 1)
        ids = self._within_top_k(logits, owners)
        if ids is not None:
            logits = logits.gather(1, ids)
        weights = self.filters.probabilities(logits, owners)
        least = self.min_ps[owners, None].clamp(max=1) * weights.amax(1, keepdim=True)
        weights = weights.where(~(weights < least), 0.0)
        weights = weights / weights.sum(1, keepdim=True)
        weights = sampling_settings.typical(weights, self.alpha, self.threshold)
        offsets = None if ids is None else ids - torch.arange(ids.shape[1], device=ids.device)
        noise = Noise(self.counters.flatten().long(), self.temperatures[owners].float(), offsets)
        best = noise.reference(logits).where(weights > 0, -torch.inf).argmax(1, keepdim=True)
        return (best if ids is None else ids.gather(1, best)).view(self.counters.shape)

    def _within_top_k(self, logits: Tensor, owners: Tensor) -> Tensor | None:
        """Returns a few rising ids for each row, which include all that top-k keeps, or None.

        Sorting whole rows would take a CPU longer than a small model's layers.
        """
        if logits.device.type != "cpu" or not len(logits):
            return None
        kept = self.top_ks.long().where(self.temperatures > 0, 1)[owners, None]
        if kept.min() < 1 or kept.max() >= logits.shape[1] // 2:
            return None
        values, ids = logits.topk(2 * int(kept.max()))
        # Equal logits stay together, so a tie must end among these.
        return ids.sort(1).values if (values.gather(1, kept - 1) > values[:, -1:]).all() else None

    def kernel(self) -> Tensor:
        tokens = self.fake()
        if not tokens.numel():
            return tokens
        logits, filters = flatten_rows(self.logits), self.filters.dense()
        counters, min_ps = self.counters.long().contiguous(), self.min_ps.float().contiguous()
        later = bindings.extension.GumbelFilters(min_ps.data_ptr(), self.alpha, self.threshold)
        with bindings.launching(logits) as stream:
            bindings.extension.gumbel_sample(
                stream, bindings.values(logits), filters.native(None), later,
                counters.data_ptr(), counters.shape[1], tokens.data_ptr(),
            )  # fmt: skip
        return tokens
