"""``linear(cat([norm(a), norm(b)], -1))`` becomes ``mtp.eh_proj``, with the gather of a or b.

A product of only some of the concat's columns, as a rank of a split by input has, or one in fp32,
becomes ``mtp.eh_proj_partial``.
"""

import operator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns import row_views
from compile_passes.patterns.linear import Linear, check_supported, left_operand, match_linear
from compile_passes.patterns.nodes import (
    CONVERT,
    MATMULS,
    Builder,
    Miss,
    any_depends_on,
    argument,
    aten,
    describe,
    is_call,
    is_last_dim,
    is_shared,
    is_widening,
    value,
)
from compile_passes.patterns.norm import Norm, match_norm, resembles_norm
from compile_passes.reporting import findings

NAME = "eh_proj"


class _Half(NamedTuple):
    norm: Norm
    views: list[Node]  # from the norm to the concat
    gathers: bool  # the norm alone reads an embedding, so the op can do the lookup


class _Operand(NamedTuple):
    """Records the way from the concat to the matmul."""

    concat: Node
    views: list[Node]
    cast: Node | None
    column_calls: list[Node]  # These take some of the concat's columns.
    first_column: int


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, (*MATMULS, aten.mm.dtype), _try_rewrite)


def _try_rewrite(matmul: Node) -> None:
    operand = _trace_operand(left_operand(matmul))
    concat = operand.concat
    if not is_call(concat, aten.cat.default) or not any(map(resembles_norm, argument(concat, 0))):
        return
    try:
        _rewrite(matmul, operand)
    except Miss as miss:
        findings.note_miss(NAME, concat, str(miss))
    else:
        findings.note_fusion(NAME)


def _trace_operand(node: Node) -> _Operand:
    source, views = row_views.trace(node)
    cast = source if is_call(source, CONVERT) else None
    if cast:
        source, earlier = row_views.trace(argument(cast, 0))
        views = earlier + views
    column_calls, first_column = _match_columns(source)
    if column_calls:
        source, earlier = row_views.trace(argument(column_calls[0], 0))
        views = earlier + views
    return _Operand(source, views, cast, column_calls, first_column)


def _match_columns(node: Node) -> tuple[list[Node], int]:
    """Returns the calls that make the node a run of a tensor's columns, and its first column."""
    if is_call(node, aten.slice.Tensor) and argument(node, 4, "step", 1) == 1:
        start, width = argument(node, 2, "start") or 0, value(argument(node, 0)).shape[-1]
        if isinstance(start, int) and isinstance(width, int):
            return [node], slice(start, None).indices(width)[0]
    elif is_call(node, operator.getitem):
        split = argument(node, 0)
        splits = is_call(split, aten.split.Tensor, aten.split_with_sizes.default)
        if splits and is_last_dim(argument(split, 2, "dim", 0), node):
            earlier = sum(part.shape[-1] for part in split.meta["val"][: argument(node, 1)])
            if isinstance(earlier, int):
                return [split, node], earlier
    return [], 0


def _match_projection(matmul: Node, cast: Node | None) -> Linear:
    """Matches the layer, with its weight from before any cast that only widens the product."""
    if is_call(matmul, aten.mm.dtype):
        linear = Linear(argument(matmul, 0), argument(matmul, 1), None)
        check_supported(linear.input)
    else:
        linear = match_linear(matmul)
    if cast is None:
        return linear
    transposed = linear.transposed_weight
    weight = argument(transposed, 0) if is_call(transposed, aten.permute.default) else transposed
    widened = is_widening(cast) and is_widening(weight)
    if not widened or value(argument(weight, 0)).dtype != value(argument(cast, 0)).dtype:
        raise Miss(f"{describe(cast)}, as autocast adds, comes before the projection")
    narrow = argument(weight, 0)
    if weight is not transposed:
        narrow = Builder(matmul).call(aten.permute.default, narrow, argument(transposed, 1))
    return linear._replace(transposed_weight=narrow)


def _match_half(part: Node, ordinal: str, dtype: torch.dtype) -> _Half:
    output, views = row_views.trace(part)
    if value(output).dtype != dtype:
        raise Miss(f"the {ordinal} part is {value(output).dtype}, and the projection {dtype}")
    try:
        norm = match_norm(output)
    except Miss as miss:
        raise Miss(f"the {ordinal} part of the concat is not a known RMSNorm: {miss}") from None
    if any(map(is_shared, [output, *views])):
        raise Miss(f"the {ordinal} norm's result has other users")
    gathers = (
        is_call(norm.input, aten.embedding.default)
        and not views
        and all(any_depends_on([output], user) for user in norm.input.users)
    )
    return _Half(norm, views, gathers)


def _rewrite(matmul: Node, operand: _Operand) -> None:
    concat, views = operand.concat, operand.views
    linear, dtype = _match_projection(matmul, operand.cast), value(concat).dtype
    parts = argument(concat, 0)
    if len(parts) != 2:
        raise Miss(f"the concat has {len(parts)} parts, not two")
    if not is_last_dim(argument(concat, 1, "dim", 0), concat):
        raise Miss("the concat is not along the last dimension")
    if any(map(is_shared, [concat, *views, *operand.column_calls, *filter(None, [operand.cast])])):
        raise Miss("the concat has other users")
    first, second = _match_half(parts[0], "first", dtype), _match_half(parts[1], "second", dtype)

    # Only the gather tells the halves apart; without one, either may be called the embedding.
    hidden_first = second.gathers and not first.gathers
    embedded, hidden = (second, first) if hidden_first else (first, second)
    # Views that only reshape are cheaper on the result, which is contiguous.
    early_views, late_views = ([], views) if row_views.only_reshape(views) else (views, [])

    builder = Builder(matmul)
    if embedded.gathers and not early_views:
        embeds, ids = argument(embedded.norm.input, 0), argument(embedded.norm.input, 1)
    else:
        embeds = row_views.replay(builder, embedded.views + early_views, embedded.norm.input)
        ids = None
    tensors = (
        embeds,
        row_views.replay(builder, hidden.views + early_views, hidden.norm.input),
        embedded.norm.weight,
        hidden.norm.weight,
        linear.weight(builder),
    )
    settings = {
        "enorm_eps": embedded.norm.eps,
        "hnorm_eps": hidden.norm.eps,
        "enorm_style": embedded.norm.style,
        "hnorm_style": hidden.norm.style,
        "hidden_first": hidden_first,
    }
    if operand.column_calls or value(matmul).dtype != dtype:
        partial = torch.ops.mtp.eh_proj_partial.default
        sums = builder.call(partial, *tensors, ids, first_column=operand.first_column, **settings)
        if linear.bias is not None:
            sums = builder.call(aten.add.Tensor, sums, linear.bias)
        projected = builder.cast_like(sums, matmul)
    else:
        whole = torch.ops.mtp.eh_proj.default
        projected = builder.call(whole, *tensors, linear.bias, ids, **settings)
    builder.replace({matmul: row_views.replay(builder, late_views, projected)})
