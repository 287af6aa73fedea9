"""A ``topk`` along wide rows becomes ``mtp.topk``."""

import operator

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import Builder, Miss, argument, aten, is_call, value
from compile_passes.patterns.topk import check_largest_of_rows
from compile_passes.reporting import findings
from mtp_ops.ops.topk.selection import MAX_ORDERED

NAME = "topk"
# Narrower rows, such as a router's scores for its experts, are left to torch.
MIN_WIDTH = 2048
_MOST_EXPERTS_CHOSEN = 32


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, (aten.topk.default,), _rewrite)


def _may_be_wide(width: object, k: object) -> bool:
    """A dynamic width may be a cache's, which grows without a new compilation, so k decides."""
    if isinstance(width, int):
        return width >= MIN_WIDTH
    return not isinstance(k, int) or k > _MOST_EXPERTS_CHOSEN


def _rewrite(node: Node) -> None:
    scores, k = argument(node, 0), argument(node, 1, "k")
    if not value(scores).dim() or not all(is_call(user, operator.getitem) for user in node.users):
        return
    if not _may_be_wide(value(scores).shape[argument(node, 2, "dim", -1)], k):
        return
    try:
        check_largest_of_rows(node, scores)
        if isinstance(k, int) and k > MAX_ORDERED:
            raise Miss(f"k is above {MAX_ORDERED}")
    except Miss as miss:
        findings.note_miss(NAME, node, str(miss))
        return

    builder = Builder(node)
    op = builder.call(torch.ops.mtp.topk.default, scores, k, argument(node, 4, "sorted", True))
    builder.replace({old: builder.call(operator.getitem, op, old.args[1]) for old in node.users})
    findings.note_fusion(NAME)
