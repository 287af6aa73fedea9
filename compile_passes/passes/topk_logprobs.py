"""A ``log_softmax`` and then a ``topk`` become ``mtp.topk_logprobs``."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import (
    CONVERT,
    Builder,
    Miss,
    argument,
    aten,
    is_call,
    is_last_dim,
    strip_widening,
    value,
)
from compile_passes.patterns.topk import check_largest_of_rows
from compile_passes.reporting import findings
from mtp_ops.ops.tree.tree_arguments import MAX_BRANCHING

NAME = "topk_logprobs"


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, (aten.topk.default,), _rewrite)


def _is_difference(node: Any) -> bool:
    return is_call(node, aten.sub.Tensor) and node.kwargs.get("alpha", 1) == 1


def _row_reduced(node: Any, reduction: Any) -> Node | None:
    """Returns what the node reduces, if it does so along the last dimension and keeps that."""
    if not is_call(node, reduction) or not argument(node, 2, "keepdim", False):
        return None
    dims = argument(node, 1, "dim") or []
    return argument(node, 0) if len(dims) == 1 and is_last_dim(dims[0], node) else None


def _match_log_softmax(node: Node) -> Node | None:
    """Returns x if the node is ``x - log(sum(exp(x)))``, with or without a shift by the maximum."""
    while is_call(node, CONVERT) and value(node).dtype.is_floating_point:
        node = argument(node, 0)  # rounding keeps the order, and torch leaves ties open
    if not _is_difference(node) or not is_call(logarithm := argument(node, 1), aten.log.default):
        return None
    shifted, powers = argument(node, 0), _row_reduced(argument(logarithm, 0), aten.sum.dim_IntList)
    if (
        powers is None
        or not is_call(powers, aten.exp.default)
        or argument(powers, 0) is not shifted
    ):
        return None
    if _is_difference(shifted):
        logits, top = argument(shifted, 0), argument(shifted, 1)
        if _row_reduced(top, aten.amax.default) is logits:
            return logits
    return shifted


def _rewrite(node: Node) -> None:
    logits, k = _match_log_softmax(argument(node, 0)), argument(node, 1, "k")
    if logits is None or not all(is_call(user, operator.getitem) for user in node.users):
        return
    try:
        check_largest_of_rows(node, logits)
        if not isinstance(k, int) or k > MAX_BRANCHING:
            raise Miss(f"k is not a constant of at most {MAX_BRANCHING}")
    except Miss as miss:
        findings.note_miss(NAME, node, str(miss))
        return

    builder = Builder(node)
    op = builder.call(torch.ops.mtp.topk_logprobs.default, strip_widening(logits), k)
    results = {old: builder.call(operator.getitem, op, old.args[1]) for old in node.users}
    builder.replace({old: builder.cast_like(new, old) for old, new in results.items()})
    findings.note_fusion(NAME)
