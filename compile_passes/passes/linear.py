"""Projections of a few tokens become ``mtp.linear``, which streams their weights.

Up to four that share an input, such as q, k and v, become one call. It also takes the RMSNorm and
the gate before them, and the residual add after a single one. This rewrite is only a choice
of kernel, so what it leaves to torch's matmul is not reported as a miss.
"""

import contextlib
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns import row_views
from compile_passes.patterns.gate import Gate, match_gate, match_gated_norm
from compile_passes.patterns.linear import Linear, left_operand, match_linear
from compile_passes.patterns.nodes import (
    Builder,
    Miss,
    argument,
    aten,
    is_call,
    is_tensor,
    operand_orders,
    readers,
    value,
)
from compile_passes.patterns.norm import Norm, match_norm
from compile_passes.reporting import findings
from mtp_ops.ops.gemm import planning
from mtp_ops.ops.gemm.linear import MAX_WEIGHTS

NAME = "linear"
MIN_WEIGHT_BYTES = 1 << 19
# A dynamic batch that is this small now is likely to be streamed in other calls. The op chooses
# again each time, which keeps a guard out of the graph.
MAX_DYNAMIC_TOKENS = 2 * planning.MAX_TOKENS
_MATMULS = (aten.mm.default, aten.addmm.default)


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, _MATMULS, _try_rewrite)


def _streamed(matmul: Node) -> Linear | None:
    """Returns the layer, if its weight and bias are graph inputs that the skinny GEMM takes."""
    try:
        linear = match_linear(matmul)
    except Miss:
        return None
    transposed = linear.transposed_weight
    if not is_call(transposed, aten.permute.default) or argument(transposed, 1) != [1, 0]:
        return None
    stored = [argument(transposed, 0), *filter(None, [linear.bias])]
    weight, tokens = value(stored[0]), value(matmul).shape[0]
    limit = planning.MAX_TOKENS if isinstance(tokens, int) else MAX_DYNAMIC_TOKENS
    fits = (
        all(node.op in ("placeholder", "get_attr") for node in stored)
        and all(isinstance(size, int) for size in (*weight.shape, *weight.stride()))
        and 0 < compat.size_hint(tokens) <= limit
        and planning.streams_projections(weight)
    )
    return linear if fits else None


def _through_reshapes(node: Node) -> list[Node]:
    """Returns the nodes that read this one's values, looking through reshapes."""
    return [
        last
        for user in readers(node)
        for last in (_through_reshapes(user) if _is_reshape(user) else [user])
    ]


def _is_reshape(node: Node) -> bool:
    return is_call(node, *row_views.RESHAPES) and row_views.is_row_view(node)


def _source(matmul: Node) -> Node:
    source = left_operand(matmul)
    while _is_reshape(source):
        source = argument(source, 0)
    return source


def _try_rewrite(anchor: Node) -> None:
    if (first := _streamed(anchor)) is None:
        return
    source = _source(anchor)
    users = _through_reshapes(source)
    group = {anchor: first}
    for user in users:
        linear = _streamed(user) if is_call(user, *_MATMULS) and _source(user) is source else None
        if linear and (linear.bias is None) == (first.bias is None) and len(group) < MAX_WEIGHTS:
            group[user] = linear
    group = dict(sorted(group.items()))
    if sum(value(each.transposed_weight).nbytes for each in group.values()) >= MIN_WEIGHT_BYTES:
        _rewrite(anchor, group, source, sole_reader=all(user in group for user in users))
        findings.note_fusion(NAME)


def _match_residual(matmul: Node) -> tuple[Node, Node, list[Node]] | None:
    """Returns the add that alone reads the product, its other operand, and the reshapes between."""
    product, reshapes = matmul, []
    while len(readers(product)) == 1 and _is_reshape(readers(product)[0]):
        product = readers(product)[0]
        reshapes.append(product)
    if len(readers(product)) != 1 or not is_call(add := readers(product)[0], aten.add.Tensor):
        return None
    for first, other in operand_orders(add):
        if first is product and other is not product and is_tensor(other):
            ours, theirs = value(product), value(other)
            alike = ours.dtype == theirs.dtype and compat.known_equal(ours.shape, theirs.shape)
            if alike and compat.is_contiguous(value(add)):
                return add, other, reshapes
    return None


def _follows_attention(rows: Node) -> bool:
    """Says whether our attention kernel lies between the projection and any write to its weight."""
    while is_call(rows, *row_views.RESHAPES) or row_views.is_row_view(rows):
        rows = argument(rows, 0)
    return is_call(rows, torch.ops.mtp.cached_attention.default)


def _match_gate(source: Node) -> Gate | None:
    """A gated norm works on heads, which a reshape then joins into the source's rows."""
    heads = source
    while is_call(heads, *row_views.RESHAPES):
        heads = argument(heads, 0)
    gated = match_gated_norm(heads)
    if gated and compat.known_equal([value(source).shape[-1] % value(heads).shape[-1]], [0]):
        return gated
    return match_gate(source)


def _rewrite(anchor: Node, group: dict[Node, Linear], source: Node, *, sole_reader: bool) -> None:
    builder = Builder(anchor)

    def as_rows(node: Node, like: Node) -> Node:
        return builder.call(aten.reshape.default, node, [-1, builder.width(like)])

    input, gate = source, None
    norm: Norm | None = None
    settings: dict[str, Any] = {"settled": _follows_attention(source)}
    if sole_reader and (gated := _match_gate(source)):
        input, gate, norm = gated.input, as_rows(gated.gate, source), gated.norm
        settings["activation"] = gated.activation
    elif sole_reader:
        with contextlib.suppress(Miss):
            norm = match_norm(source)
    if norm:
        input = norm.input
        settings |= {"eps": norm.eps, "norm_style": norm.style}

    added = _match_residual(anchor) if len(group) == 1 else None
    op = builder.call(
        torch.ops.mtp.linear.default,
        as_rows(input, source),
        [linear.weight(builder) for linear in group.values()],
        [linear.bias for linear in group.values() if linear.bias is not None],
        norm.weight if norm else None,
        gate,
        as_rows(added[1], anchor) if added else None,
        **settings,
    )
    products = {matmul: builder.call(operator.getitem, op, i) for i, matmul in enumerate(group)}
    if added:
        add, _, reshapes = added
        products = {add: row_views.replay(builder, reshapes, products[anchor])}
    builder.replace(products)
