"""An argmax of all-gathered logits becomes a local one, an all-gather of keys, and their maximum.

Ranks with uneven shards have different graphs before the gather. So whether this fires depends
only on what follows it, and all ranks decide alike. Later rewrites fuse the local argmax.
"""

import operator

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns import row_views
from compile_passes.patterns.argmax import (
    ANY_WIDTH,
    ARGMAXES,
    Argmax,
    is_vocabulary_slice,
    match_argmax,
    path_to,
)
from compile_passes.patterns.gather import Gather, is_gathered, match_gather
from compile_passes.patterns.linear import check_supported
from compile_passes.patterns.nodes import (
    Builder,
    Miss,
    argument,
    aten,
    describe,
    is_call,
    nearby,
    readers,
    value,
)
from compile_passes.reporting import findings
from mtp_ops.parallel import keys
from mtp_ops.runtime.checks import MAX_SIZE

NAME = "sharded_argmax"


def apply(graph: Graph) -> None:
    if graph.find_nodes(op="call_function", target=compat.ALL_GATHER):
        compat.for_each_call(graph, ARGMAXES, _try_rewrite)


def _try_rewrite(node: Node) -> None:
    if (argmax := match_argmax(node)) is None:
        return
    joined, *after = path_to(argmax.logits)
    try:
        if (gather := match_gather(joined)) is None:
            if not nearby(joined, is_gathered):
                return
            raise Miss(f"{describe(joined)} comes between the all-gather and the argmax")
        _check(node, argmax, gather, after)
    except Miss as miss:
        findings.note_miss(NAME, node, str(miss))
        return
    _rewrite(node, argmax, gather, joined, after)
    findings.note_fusion(NAME)


def _check(node: Node, argmax: Argmax, gather: Gather, after: list[Node]) -> None:
    if not argmax.over_rows:
        raise Miss("the argmax is not over the last dimension alone")
    check_supported(gather.wait)
    if not isinstance(gather.group, str):
        raise Miss("the process group is not a constant")
    if sum(gather.widths) > MAX_SIZE:
        raise Miss(f"the vocabulary is larger than {MAX_SIZE}")
    steps = {*gather.steps, *after}
    if any(user not in steps and user is not node for step in steps for user in readers(step)):
        raise Miss("the gathered logits have other users")
    for trim in filter(is_vocabulary_slice, after):
        if argument(trim, 2, "start") not in (0, None) or argument(trim, 4, "step", 1) != 1:
            raise Miss("a slice of the gathered logits drops more than their last columns")


def _own_logits(builder: Builder, local: Node, count: int) -> Node:
    """Returns the first ``count`` columns, from before any padding that cannot win."""
    source, views = row_views.trace(local)
    if is_call(source, aten.constant_pad_nd.default):
        unpadded, (left, _, *others) = argument(source, 0), argument(source, 1)
        width = int(value(unpadded).shape[-1])
        loses = count <= width or (width > 0 and argument(source, 2, "value", 0) == -torch.inf)
        if loses and left == 0 and not any(others):
            local, count = row_views.replay(builder, views, unpadded), min(count, width)
    if compat.known_equal(value(local).shape[-1], count):
        return local
    return builder.call(aten.slice.Tensor, local, value(local).dim() - 1, 0, count)


def _own_keys(builder: Builder, gather: Gather, vocabulary: int) -> Node:
    """Returns this rank's int64 keys ``[1, ...]``, one for each row."""
    rank = compat.rank_in(gather.group)
    first = sum(gather.widths[:rank])
    count = min(gather.widths[rank], vocabulary - first)
    if count <= 0:
        shape, device = [1, *builder.sizes(gather.local)[:-1]], value(gather.local).device
        return builder.call(aten.full.default, shape, keys.LOSING, dtype=torch.int64, device=device)
    best = builder.call(aten.max.dim, _own_logits(builder, gather.local, count), -1)
    best.meta[ANY_WIDTH] = True
    values, columns = (builder.call(operator.getitem, best, index) for index in (0, 1))
    packed = builder.inline(lambda *pair: keys.pack(pair[0], pair[1], first), values, columns)
    return builder.call(aten.unsqueeze.default, packed, 0)


def _rewrite(anchor: Node, argmax: Argmax, gather: Gather, joined: Node, after: list[Node]) -> None:
    builder, collective, ranks = Builder(anchor), gather.collective, len(gather.widths)
    own = _own_keys(builder, gather, int(value(argmax.logits).shape[-1]))
    own = builder.call(aten.clone.default, own, memory_format=torch.contiguous_format)
    gathered = builder.call(compat.WAIT, builder.call(compat.ALL_GATHER, own, ranks, gather.group))
    best = builder.call(aten.amax.default, gathered, [0])
    best = builder.call(aten.reshape.default, best, [*builder.sizes(joined)[:-1], 1])
    # The views come after the gather, because each rank may take other rows.
    best = row_views.replay(builder, list(filter(row_views.is_row_view, after)), best)
    values = builder.inline(keys.value_of, best) if argmax.value_nodes else None
    builder.replace(argmax.replacements(builder, builder.inline(keys.column_of, best), values))
    _drop(gather.wait, collective, ranks)


def _drop(wait: Node, collective: Node, ranks: int) -> None:
    """torch keeps a collective though nothing reads it. Sizes may still be read off its result."""
    builder, local = Builder(collective), argument(collective, 0)
    first, *rest = builder.sizes(local)
    rows = first * ranks if isinstance(first, int) else builder.call(operator.mul, first, ranks)
    example = value(local)
    blank = builder.call(
        aten.empty.memory_format, [rows, *rest], dtype=example.dtype, device=example.device
    )
    wait.replace_all_uses_with(blank)
    for node in (wait, collective):
        node.graph.erase_node(node)
    builder.erase_unused([blank, local])
