"""A ``log_softmax`` and then a ``topk`` become ``mtp.topk_logprobs``."""

import functools
import operator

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

_Call = functools.partial(compat.CallFunction, _users=compat.MULTIPLE)
_ROWS, _DIMS = compat.KeywordArg("rows"), [compat.KeywordArg("dim")]
_SUM = _Call(aten.sum.dim_IntList, _Call(aten.exp.default, _ROWS), _DIMS, True)
_LESS_LOG_SUM = _Call(aten.sub.Tensor, _ROWS, _Call(aten.log.default, _SUM))
_LESS_MAXIMUM = _Call(aten.sub.Tensor, _ROWS, _Call(aten.amax.default, _ROWS, _DIMS, True))


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, (aten.topk.default,), _rewrite)


def _match_log_softmax(node: Node) -> Node | None:
    """Returns x if the node is ``x - log(sum(exp(x)))``, with or without a shift by the maximum."""
    while is_call(node, CONVERT) and value(node).dtype.is_floating_point:
        node = argument(node, 0)  # rounding keeps the order, and torch leaves ties open
    shifted = _rows_of(_LESS_LOG_SUM, node)
    return shifted and (_rows_of(_LESS_MAXIMUM, shifted) or shifted)


def _rows_of(pattern: compat.PatternExpr, node: Node) -> Node | None:
    found = compat.match(pattern, node)
    return found["rows"] if found and is_last_dim(found["dim"], node) else None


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
