"""Projections of a few tokens become ``mtp.linear``, which streams their weights.

Up to four that share an input, such as q, k and v, become one call. It also takes the RMSNorm and
the gate before them, and the residual add after a single one, with any norm before that. Calls of
``mtp.quantized_linear`` are joined in the same way. This rewrite is only a choice of kernel, so
what it leaves to torch's matmul is not reported as a miss.
"""

import contextlib
import math
import operator
import sys
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns import row_views
from compile_passes.patterns.gate import Gate, match_gate, match_gated_norm
from compile_passes.patterns.linear import match_linear
from compile_passes.patterns.nodes import (
    Builder,
    Miss,
    argument,
    aten,
    is_call,
    readers,
    value,
)
from compile_passes.patterns.norm import Norm, match_norm
from compile_passes.patterns.residual import match_residual
from compile_passes.reporting import findings
from mtp_ops.ops.gemm import planning
from mtp_ops.ops.gemm.fused_linear import MAX_WEIGHTS
from mtp_ops.ops.quantized import quantized_linear

NAME = "linear"
MIN_WEIGHT_BYTES = 1 << 19
# A dynamic batch that is this small now is likely to be streamed in other calls. The op chooses
# again each time, which keeps a guard out of the graph.
MAX_DYNAMIC_TOKENS = 2 * planning.MAX_TOKENS
_MARK, _ANY_BATCH = "mtp_stored_weights", "mtp_any_batch"
_QUANTIZED = torch.ops.mtp.quantized_linear.default
_CALLS = (aten.mm.default, aten.addmm.default, _QUANTIZED)


class _Projection(NamedTuple):
    """A call that multiplies by one stored weight."""

    input: Node
    product: Node
    weight: Node
    bias: Node | None
    scheme: str | None  # of a quantised weight

    @property
    def kind(self) -> tuple[object, ...]:
        """Only projections of one kind can share a call."""
        return self.scheme, self.bias is None


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, _CALLS, _try_rewrite)


def allow_any_batch(graph: Graph) -> None:
    """Passes the option ``any_batch`` to this rewrite, and so must come before it."""
    for node in graph.nodes:
        if is_call(node, *_CALLS):
            node.meta[_ANY_BATCH] = True


def settle(graph: Graph) -> None:
    """Passes the option ``settled_weights`` to this rewrite's calls, whose weights are inputs."""
    for node in graph.nodes:
        if node.meta.get(_MARK):
            node.update_kwarg("settled", True)


def _streamed(call: Node) -> _Projection | None:
    """Returns the layer, if its weight and bias are graph inputs that the skinny GEMM takes."""
    if not is_call(call, *_CALLS):
        return None
    projection = _quantized(call) if is_call(call, _QUANTIZED) else _of_floats(call)
    if projection is None:
        return None
    weight, tokens = value(projection.weight), math.prod(value(projection.product).shape[:-1])
    limit = quantized_linear.MAX_TOKENS if projection.scheme else planning.MAX_TOKENS
    if not isinstance(tokens, int):
        limit = sys.maxsize if call.meta.get(_ANY_BATCH) else MAX_DYNAMIC_TOKENS
    stored = filter(None, [projection.weight, projection.bias])
    fits = (
        all(node.op in ("placeholder", "get_attr") for node in stored)
        and all(isinstance(size, int) for size in (*weight.shape, *weight.stride()))
        and 0 < compat.size_hint(tokens) <= limit
        and (projection.scheme or planning.streams_projections(weight))
    )
    return projection if fits else None


def _of_floats(matmul: Node) -> _Projection | None:
    try:
        input, transposed, bias = match_linear(matmul)
    except Miss:
        return None
    if not is_call(transposed, aten.permute.default) or argument(transposed, 1) != [1, 0]:
        return None
    return _Projection(input, matmul, argument(transposed, 0), bias, None)


def _quantized(call: Node) -> _Projection | None:
    """Takes the op only as ``quantized_linear`` calls it, and so not this rewrite's own calls."""
    if len(call.args) != 3 or set(call.kwargs) != {"scheme", "out_features"}:
        return None
    input, weights, biases = (argument(call, position) for position in range(3))
    if len(weights) != 1 or len(call.users) != 1:
        return None
    [product] = call.users
    return _Projection(
        input, product, weights[0], next(iter(biases), None), str(call.kwargs["scheme"])
    )


def _through_reshapes(node: Node) -> list[Node]:
    """Returns the nodes that read this one's values, looking through reshapes."""
    return [
        last
        for user in readers(node)
        for last in (_through_reshapes(user) if row_views.is_reshape(user) else [user])
    ]


def _source(projection: _Projection) -> Node:
    source = projection.input
    while row_views.is_reshape(source):
        source = argument(source, 0)
    return source


def _try_rewrite(anchor: Node) -> None:
    if (first := _streamed(anchor)) is None:
        return
    source = _source(first)
    users = _through_reshapes(source)
    group = {anchor: first}
    for user in users:
        other = _streamed(user)
        if (
            other
            and _source(other) is source
            and other.kind == first.kind
            and len(group) < MAX_WEIGHTS
        ):
            group[user] = other
    projections = [group[call] for call in sorted(group)]
    if first.scheme or sum(value(each.weight).nbytes for each in projections) >= MIN_WEIGHT_BYTES:
        _rewrite(anchor, projections, source, sole_reader=all(user in group for user in users))
        findings.note_fusion(NAME)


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


def _rewrite(anchor: Node, group: list[_Projection], source: Node, *, sole_reader: bool) -> None:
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

    first = group[0]
    residual = match_residual(first.product) if len(group) == 1 else None
    after = []
    if residual and residual.norm:
        own = {"eps": residual.norm.eps, "norm_style": residual.norm.style}
        if norm and not own.items() <= settings.items():
            residual = None
        else:
            after, settings = [residual.norm.weight, residual.factor], settings | own
    if first.scheme:
        heights = [int(value(each.product).shape[-1]) for each in group]
        settings |= {"scheme": first.scheme, "out_features": heights}
    op = builder.call(
        _QUANTIZED if first.scheme else torch.ops.mtp.linear.default,
        as_rows(input, source),
        [each.weight for each in group],
        [each.bias for each in group if each.bias is not None],
        norm.weight if norm else None,
        gate,
        as_rows(residual.added, first.product) if residual else None,
        *after,
        **settings,
    )
    op.meta[_MARK] = True
    products = {}
    for index, each in enumerate(group):
        product = builder.call(operator.getitem, op, index)
        if value(each.product).dim() != 2:
            shape = [*builder.sizes(each.input)[:-1], value(each.product).shape[-1]]
            product = builder.call(aten.reshape.default, product, shape)
        products[each.product] = product
    if residual:
        result = row_views.replay(builder, residual.reshapes, products[first.product])
        products = {residual.output: result}
    builder.replace(products)
