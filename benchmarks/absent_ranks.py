"""Lets one process run as rank 0 of a group, with stand-ins for what the others would send.

Each collective becomes one small kernel that writes its result, and that a CUDA graph can hold.
"""

import contextlib
import datetime
import functools
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from mtp_ops.hf.adapting import adapter
from mtp_ops.parallel import collectives, cpu_group
from mtp_ops.parallel.experts import pack_routed

RANKS = 8
# The others' sums outweigh this rank's, so that rows differ and spread over the experts.
_SUM_STD = 4.0
_ROUTING_DRAWS = 9
# The kind of each collective that Python has run, and the bytes that this rank gave it.
calls: list[tuple[str, int]] = []
# The model's sizes, by which a gather of rows with their routing is known.
_sizes = types.SimpleNamespace(hidden=0, experts=0, top_k=0)


@functools.cache
def routing_of_others(rows: int) -> Tensor:
    """Returns ``[(RANKS - 1) * rows, k]``, drawn evenly from the experts.

    Every layer gets the same, so this is the median of several draws, by rank 0's experts in it.
    """
    generator, own = torch.Generator().manual_seed(rows), _sizes.experts // RANKS
    shape = _ROUTING_DRAWS, (RANKS - 1) * rows, _sizes.experts
    draws = torch.rand(shape, generator=generator).topk(_sizes.top_k).indices
    return sorted(draws, key=lambda ids: len(ids[ids < own].unique()))[_ROUTING_DRAWS // 2]


# These two are kept for good, since graphs read them. Work always runs once before its capture.


@functools.cache
def _rows_of_others(rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    ids = routing_of_others(rows).to(device)
    hidden = torch.randn(len(ids), _sizes.hidden, dtype=dtype, device=device)
    return pack_routed(hidden, ids, torch.full(ids.shape, 1 / _sizes.top_k, device=device))


@functools.cache
def _sums_of_others(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device) * _SUM_STD


@torch.library.custom_op("absent_ranks::collective", mutates_args=())
def _collective(kind: str, sent: Tensor) -> Tensor:
    calls.append((kind, sent.nbytes))
    sent = sent.contiguous()
    if kind == "all_reduce":
        return sent + _sums_of_others(sent.shape, sent.dtype, sent.device)
    if kind == "all_gather":
        has_routing = sent.dim() == 2 and sent.shape[1] == _sizes.hidden + 8 * _sizes.top_k
        if has_routing:
            return torch.cat([sent, _rows_of_others(len(sent), sent.dtype, sent.device)])
        return torch.cat([sent] * RANKS)
    return sent[: len(sent) // RANKS if kind == "reduce_scatter" else None].clone()


@_collective.register_fake
def _(kind: str, sent: Tensor) -> Tensor:
    rows = sent.shape[0]
    rows = {"all_gather": rows * RANKS, "reduce_scatter": rows // RANKS}.get(kind, rows)
    return sent.new_empty(rows, *sent.shape[1:])


class _Distributed:
    """Takes the place of ``torch.distributed`` in our collectives."""

    @staticmethod
    def get_world_size(group: Any) -> int:
        return RANKS

    @staticmethod
    def all_reduce(tensor: Tensor, group: Any) -> None:
        tensor.copy_(_collective("all_reduce", tensor))

    @staticmethod
    def all_gather_into_tensor(result: Tensor, sent: Tensor, group: Any) -> None:
        result.copy_(_collective("all_gather", sent))

    @staticmethod
    def reduce_scatter_tensor(result: Tensor, sent: Tensor, group: Any) -> None:
        result.copy_(_collective("reduce_scatter", sent))

    @staticmethod
    def all_to_all_single(result: Tensor, sent: Tensor, group: Any) -> None:
        result.copy_(_collective("all_to_all", sent))


class _Echo(cpu_group.CpuGroup):
    """Every other host says what this one does."""

    def __init__(self) -> None:
        super().__init__()
        self.size, self._timeout = RANKS, datetime.timedelta(minutes=1)

    def _round(self, message: bytes, size: int) -> list[bytes]:
        return [message[:size]] * RANKS


@contextlib.contextmanager
def as_first_rank(hidden_size: int, experts: int, top_k: int) -> Iterator[Any]:
    """Yields the group to pass as a ``device_mesh``, for a model of these sizes."""
    vars(_sizes).update(hidden=hidden_size, experts=experts, top_k=top_k)
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    group: Any = dist.group.WORLD
    cpu_group._OF_GROUP[group] = _Echo()
    try:
        with (
            mock.patch.object(collectives, "dist", _Distributed),
            mock.patch.object(adapter, "uses_nccl", lambda group: True),
        ):
            yield group
    finally:
        dist.destroy_process_group()
