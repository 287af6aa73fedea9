"""An argmax over wide rows becomes ``mtp.argmax``, which spreads each row over many blocks."""

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.argmax import ANY_WIDTH, TORCH_ARGMAXES, match_argmax
from compile_passes.patterns.linear import check_supported
from compile_passes.patterns.nodes import Builder, Miss, aten, strip_widening, value
from compile_passes.reporting import findings

NAME = "argmax"
# Narrower rows gain more from Inductor's fusion with the ops around them.
MIN_WIDTH = 4096


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, TORCH_ARGMAXES, _rewrite)


def _rewrite(node: Node) -> None:
    argmax = match_argmax(node)
    if argmax is None or not argmax.over_rows:
        return
    logits = strip_widening(argmax.logits)
    if compat.size_hint(value(logits).shape[-1]) < MIN_WIDTH and ANY_WIDTH not in node.meta:
        return
    try:
        check_supported(logits)
    except Miss as miss:
        findings.note_miss(NAME, node, str(miss))
        return

    builder = Builder(node)
    tokens = builder.call(torch.ops.mtp.argmax.default, logits)
    tokens = builder.call(aten.unsqueeze.default, tokens, -1)
    values = builder.call(aten.gather.default, logits, -1, tokens) if argmax.value_nodes else None
    builder.replace(argmax.replacements(builder, tokens, values))
    findings.note_fusion(NAME)
