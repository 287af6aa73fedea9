"""``linear(cat([norm(a), norm(b)], -1))`` becomes ``mtp.eh_proj``, with the gather of a or b."""

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from compile_passes import _torch_compat as compat
from compile_passes import findings
from compile_passes.matching import row_views
from compile_passes.matching.linear import left_operand, match_linear
from compile_passes.matching.nodes import (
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
    value,
)
from compile_passes.matching.norm import Norm, match_norm, resembles_norm

NAME = "eh_proj"


class _Half(NamedTuple):
    norm: Norm
    views: list[Node]  # from the norm to the concat
    gathers: bool  # the norm alone reads an embedding, so the op can do the lookup


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, MATMULS, _try_rewrite)


def _try_rewrite(matmul: Node) -> None:
    joined, views = row_views.trace(left_operand(matmul))
    concat = row_views.trace(argument(joined, 0))[0] if is_call(joined, CONVERT) else joined
    if not is_call(concat, aten.cat.default) or not any(map(resembles_norm, argument(concat, 0))):
        return
    try:
        if joined is not concat:
            raise Miss(f"{describe(joined)}, as autocast adds, comes before the projection")
        _rewrite(matmul, concat, views)
    except Miss as miss:
        findings.note_miss(NAME, concat, str(miss))
    else:
        findings.note_fusion(NAME)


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


def _rewrite(matmul: Node, concat: Node, views: list[Node]) -> None:
    parts = argument(concat, 0)
    if len(parts) != 2:
        raise Miss(f"the concat has {len(parts)} parts, not two")
    if not is_last_dim(argument(concat, 1, "dim", 0), concat):
        raise Miss("the concat is not along the last dimension")
    if any(map(is_shared, [concat, *views])):
        raise Miss("the concat has other users")
    linear = match_linear(matmul)
    first = _match_half(parts[0], "first", value(matmul).dtype)
    second = _match_half(parts[1], "second", value(matmul).dtype)

    # Only the gather tells the halves apart; without one, either may be called the embedding.
    hidden_first = second.gathers and not first.gathers
    embedded, hidden = (second, first) if hidden_first else (first, second)
    # Views that only reshape are cheaper on the result, which is contiguous.
    only_reshaped = all(is_call(view, *row_views.RESHAPES, aten.expand.default) for view in views)
    early_views, late_views = ([], views) if only_reshaped else (views, [])

    builder = Builder(matmul)
    if embedded.gathers and not early_views:
        embeds, ids = argument(embedded.norm.input, 0), argument(embedded.norm.input, 1)
    else:
        embeds = row_views.replay(builder, embedded.views + early_views, embedded.norm.input)
        ids = None
    projected = builder.call(
        torch.ops.mtp.eh_proj.default,
        embeds,
        row_views.replay(builder, hidden.views + early_views, hidden.norm.input),
        embedded.norm.weight,
        hidden.norm.weight,
        linear.weight(builder),
        linear.bias,
        ids,
        enorm_eps=embedded.norm.eps,
        hnorm_eps=hidden.norm.eps,
        enorm_style=embedded.norm.style,
        hnorm_style=hidden.norm.style,
        hidden_first=hidden_first,
    )
    builder.replace({matmul: row_views.replay(builder, late_views, projected)})
