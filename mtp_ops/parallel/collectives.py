"""torch's collectives as functions. All of them compile without a graph break."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mtp_ops.parallel.cpu_group import cpu_group_of
from mtp_ops.parallel.groups import Ranks, Shard, group_of
from mtp_ops.runtime import checks

_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


def all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """``[ranks, rows, ...]`` from each rank's ``[rows, ...]``."""
    ranks = dist.get_world_size(group)
    gathered = tensor.new_empty(ranks * tensor.shape[0], *tensor.shape[1:])
    if tensor.numel():
        dist.all_gather_into_tensor(gathered, tensor.contiguous(), group=group)
    return gathered.view(ranks, *tensor.shape)


def all_to_all(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Sends ``tensor[r]`` to rank r. Item r of the result came from rank r."""
    sent = tensor.contiguous().view(-1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.view(tensor.shape)


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the ranks. It may overwrite ``tensor``."""
    tensor = tensor.contiguous()
    dist.all_reduce(tensor, group=group)
    return tensor


def own_sum(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """This rank's ``[rows, ...]`` of the sum over the ranks of ``[ranks * rows, ...]``."""
    own = tensor.new_empty(tensor.shape[0] // dist.get_world_size(group), *tensor.shape[1:])
    dist.reduce_scatter_tensor(own, tensor.contiguous(), group=group)
    return own


def common_rows(rows: int, group: ProcessGroup, stage: str) -> int:
    """The most rows that any rank has. In compiled code, all must have as many."""
    return rows if torch.compiler.is_compiling() else cpu_group_of(group).most_rows(stage, rows)


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """With zeros, along the first dimension."""
    return F.pad(tensor, [0, 0] * (tensor.dim() - 1) + [0, rows - tensor.shape[0]])


def reduce_scatter(
    input: Tensor,
    group: Ranks | None = None,
    *,
    op: "str | dist.ReduceOp.RedOpType" = "sum",
    sizes: Sequence[int] | None = None,
    dim: int = 0,
) -> Tensor:
    """Reduces ``input`` over the ranks, and returns this rank's part of it along ``dim``.

    Rank r gets ``sizes[r]`` entries, which may be none; by default, its part by ``torch.chunk``.
    ``op`` is "sum", "product", "min" or "max", or that ``ReduceOp``. Whether a NaN wins a min or a
    max is up to the transport. Every rank must pass the same shape and settings.
    """
    checks.tensors(input=input)
    reduction = _reduction(op)
    group = group_of(dist.group.WORLD if group is None else group, "group")
    if not input.dim():
        raise ValueError("input must have at least one dimension, got a scalar")
    rows = input.movedim(checks.integer("dim", dim, -input.dim(), input.dim() - 1), 0)
    sizes = _checked_sizes(sizes, rows.shape[0], dist.get_world_size(group))
    own = rows.new_empty(max(sizes), *rows.shape[1:])
    if own.numel():
        if min(sizes) < max(sizes):
            rows = torch.cat([pad_rows(part, max(sizes)) for part in rows.split(sizes)])
        dist.reduce_scatter_tensor(own, rows.contiguous(), op=reduction, group=group)
    return own[: sizes[dist.get_rank(group)]].movedim(0, dim).contiguous()


def _reduction(op: object) -> "dist.ReduceOp.RedOpType":
    for name, reduction in _REDUCTIONS.items():
        if op.lower() == name if isinstance(op, str) else op == reduction:
            return reduction
    raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, got {getattr(op, 'op', op)!r}")


def _checked_sizes(sizes: Sequence[int] | None, total: int, ranks: int) -> list[int]:
    if sizes is None:
        return [Shard.of(total, rank, ranks).size for rank in range(ranks)]
    if not isinstance(sizes, list | tuple):
        raise TypeError(f"sizes must be a list of integers, got {sizes!r}")
    checked = [checks.integer("each of sizes", size) for size in sizes]
    if len(checked) != ranks or sum(checked) != total:
        raise ValueError(
            f"sizes must have an entry for each of the {ranks} ranks and add up to {total}, "
            f"got {checked}"
        )
    return checked
