"""Projections of a few tokens become ``mtp.linear``, which streams their weights.

Up to four that share an input, such as q, k and v, become one call. It also takes the RMSNorm and
the gate before them, and the residual add after a single one, with any norm before that. Calls of
``mtp.quantized_linear`` are joined in the same way.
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
from compile_passes.patterns.calls import storages_of, written_storages
from compile_passes.patterns.gate import Gate, match_gate, match_gated_norm
from compile_passes.patterns.linear import check_stored, check_streamed, match_linear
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


def settle(graph: Graph, promised: bool) -> None:
    """Lets this rewrite's calls read their weights while the kernel before them still runs.

    Unless the option ``settled_weights`` has ``promised`` it, that takes one of our kernels earlier
    in the graph, which has waited for all before it, and weights that the graph does not write.
    """
    written = written_storages(graph)
    later: set[Node] = set()
    for node in graph.nodes:
        follows = not later.isdisjoint(node.all_input_nodes)
        if node.meta.get(_MARK):
            own = {storage for each in argument(node, 1) for storage in storages_of(each)}
            node.update_kwarg("settled", promised or (follows and written.isdisjoint(own)))
        if follows or node.meta.get(_MARK) or is_call(node, torch.ops.mtp.cached_attention.default):
            later.add(node)


def _streamed(call: Node) -> _Projection:
    """Raises Miss unless the weight and bias are graph inputs that the skinny GEMM takes."""
    projection = _quantized(call) if is_call(call, _QUANTIZED) else _of_floats(call)
    check_stored(*filter(None, [projection.weight, projection.bias]))
    if not projection.scheme:
        check_streamed(projection.weight)
    tokens = math.prod(value(projection.product).shape[:-1])
    limit = quantized_linear.MAX_TOKENS if projection.scheme else planning.MAX_TOKENS
    if not isinstance(tokens, int):
        limit = sys.maxsize if call.meta.get(_ANY_BATCH) else MAX_DYNAMIC_TOKENS
    if not 0 < compat.size_hint(tokens) <= limit:
        raise Miss(f"its number of tokens is not from 1 to {limit}")
    return projection


def _of_floats(matmul: Node) -> _Projection:
    input, transposed, bias = match_linear(matmul)
    if not is_call(transposed, aten.permute.default) or argument(transposed, 1) != [1, 0]:
        raise Miss("it is not of the form x @ weight.T")
    return _Projection(input, matmul, argument(transposed, 0), bias, None)


def _quantized(call: Node) -> _Projection:
    """Takes the op only as ``quantized_linear`` calls it, and so not this rewrite's own calls."""
    input, weights, biases = (argument(call, position) for position in range(3))
    is_plain = len(call.args) == 3 and set(call.kwargs) == {"scheme", "out_features"}
    if not is_plain or len(weights) != 1 or len(call.users) != 1:
        raise Miss("it is a call of the op with arguments of its own")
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
    try:
        first = _streamed(anchor)
    except Miss as miss:
        return findings.note_unfused(NAME, anchor, str(miss))
    source = _source(first)
    users = _through_reshapes(source)
    group = {anchor: first}
    for user in (user for user in users if is_call(user, *_CALLS)):
        with contextlib.suppress(Miss):
            other = _streamed(user)
            if _source(other) is source and other.kind == first.kind and len(group) < MAX_WEIGHTS:
                group[user] = other
    projections = [group[call] for call in sorted(group)]
    if first.scheme or sum(value(each.weight).nbytes for each in projections) >= MIN_WEIGHT_BYTES:
        _rewrite(anchor, projections, source, sole_reader=all(user in group for user in users))
        return findings.note_fusion(NAME)
    findings.note_unfused(NAME, anchor, f"its weights take under {MIN_WEIGHT_BYTES >> 10} KiB")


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
    settings: dict[str, Any] = {}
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
    if residual and (post_norm := residual.norm):
        own = {"eps": post_norm.eps, "norm_style": post_norm.style}
        if norm and not own.items() <= settings.items():
            residual = None
        else:
            after, settings = [post_norm.weight, residual.factor], settings | own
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
