"""A head's layers across ranks, on torch.distributed. See docs/sharded-head.md."""

from mtp_ops.parallel.collectives import reduce_scatter
from mtp_ops.parallel.head import shard_head
from mtp_ops.parallel.layers import DataParallelHead, InputShardedLinear, OutputShardedLinear

__all__ = [
    "DataParallelHead",
    "InputShardedLinear",
    "OutputShardedLinear",
    "reduce_scatter",
    "shard_head",
]
