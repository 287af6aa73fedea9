"""Finds the best tokens of wide rows of logits, with their log-probabilities."""

from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.rows import flatten_rows
from mtp_ops.ops.sampling import packed_batch
from mtp_ops.ops.topk import selection
from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Integer


def topk_logprobs(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the fp32 log-softmax and int64 ids ``[..., k]`` of the best of ``logits[..., V]``.

    They come best first. The lower id wins a tie, and NaN beats every number. No log-probability is
    above 0. As in torch, they are all NaN in a row whose best logit is NaN or infinite.
    """
    return _TopkLogprobs.dispatch(logits, k)


@registry.register("topk_logprobs")
class _TopkLogprobs(registry.Op):
    logits: Tensor
    k: Annotated[int, Integer(most=tree_arguments.MAX_BRANCHING)]

    def check(self) -> None:
        checks.logits(self.logits)
        if isinstance(columns := self.logits.shape[-1], int) and self.k > columns:
            raise ValueError(f"k must be at most the {columns} columns of logits, got {self.k}")

    def fake(self) -> tuple[Tensor, Tensor]:
        shape, new = (*self.logits.shape[:-1], self.k), self.logits.new_empty
        return new(shape, dtype=torch.float32), new(shape, dtype=torch.int64)

    def reference(self) -> tuple[Tensor, ...]:
        logits = self.logits.float()
        ids = selection.best_columns(logits, self.k)
        # On the CPU, torch's fp32 sum over a long row of equal values drifts by 1e-4.
        logprobs = logits.log_softmax(-1, dtype=torch.float64).gather(-1, ids)
        return registry.filled(self.fake(), (logprobs.clamp(max=0).float(), ids))

    def kernel(self) -> tuple[Tensor, ...]:
        logprobs, ids = results = self.fake()
        if ids.numel():
            logits = flatten_rows(self.logits)
            scratch = packed_batch.span_scratch(logits)
            with bindings.launching(logits) as stream:
                bindings.extension.topk_logprobs(
                    stream,
                    bindings.values(logits),
                    self.k,
                    *map(bindings.address, (logprobs, ids, scratch)),
                )
        return results
