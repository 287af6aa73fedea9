"""The best tokens of wide rows of logits, with their log-probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.gemm.rms_norm import flatten_rows
from mtp_ops.ops.sampling import packed_batch
from mtp_ops.ops.topk import selection
from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, checks, registry


def topk_logprobs(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The fp32 log-softmax and int64 ids ``[..., k]`` of the top of ``logits[..., V]``, best first.

    The lower id wins a tie, and NaN beats every number. No log-probability is above 0. As in torch,
    they are all NaN in a row whose best logit is NaN or infinite.
    """
    checks.tensors(logits=logits)
    return torch.ops.mtp.topk_logprobs(logits, checks.integer("k", k))


class _Call(NamedTuple):
    logits: Tensor
    k: int


def _checked(logits: Tensor, k: int) -> _Call:
    checks.logits(logits)
    checks.integer("k", k, most=tree_arguments.MAX_BRANCHING)
    if isinstance(logits.shape[-1], int) and k > logits.shape[-1]:
        raise ValueError(f"k must be at most the {logits.shape[-1]} columns of logits, got {k}")
    return _Call(logits, k)


def _fake(call: _Call) -> tuple[Tensor, ...]:
    shape = (*call.logits.shape[:-1], call.k)
    return tuple(call.logits.new_empty(shape, dtype=each) for each in (torch.float32, torch.int64))


def _reference(call: _Call) -> tuple[Tensor, ...]:
    logits = call.logits.float()
    ids = selection.best_columns(logits, call.k)
    # On the CPU, torch's fp32 sum over a long row of equal values drifts by 1e-4.
    logprobs = logits.log_softmax(-1, dtype=torch.float64).gather(-1, ids)
    return registry.filled(_fake(call), (logprobs.clamp(max=0).float(), ids))


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    logprobs, ids = results = _fake(call)
    if ids.numel():
        logits = flatten_rows(call.logits)
        scratch = packed_batch.span_scratch(logits)
        with bindings.launching(logits) as queue:
            bindings.extension.topk_logprobs(
                queue,
                bindings.values(logits),
                call.k,
                *map(bindings.address, (logprobs, ids, scratch)),
            )
    return results


registry.register(
    "topk_logprobs(Tensor logits, SymInt k) -> (Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
