"""Masked attention of a few tokens, as over a static cache, becomes ``mtp.cached_attention``.

That reads each KV head once, with no copy for each query head, and stops at the last key in view.

By the time that Inductor sees it, ``scaled_dot_product_attention`` has become one of several
kernels. So :func:`mark` first puts an op of our own in its place.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.attention import match_attention, without_repeats
from compile_passes.patterns.nodes import Builder, Miss, is_call, value
from compile_passes.reporting import findings
from mtp_ops.ops.tree.tree_arguments import pack_bits

NAME = "attention"


@torch.library.custom_op("mtp_backend::attention", mutates_args=())
def _attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, by_head: bool
) -> Tensor:
    attended = F.scaled_dot_product_attention(
        query, keys, values, mask, scale=scale, enable_gqa=True
    )
    return _laid_out(attended, by_head)


@_attention.register_fake
def _(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, by_head: bool
) -> Tensor:
    return _laid_out(query.new_empty(query.shape), by_head)


_MARKED = torch.ops.mtp_backend.attention.default


def _laid_out(attended: Tensor, by_head: bool) -> Tensor:
    """Later views count on the strides that torch's kernel would have given."""
    return (
        attended.contiguous() if by_head else attended.transpose(1, 2).contiguous().transpose(1, 2)
    )


def mark(graph: Graph) -> bool:
    """Takes Dynamo's graph, and says whether it has such attention on a GPU."""
    on_gpu = False
    for node in graph.nodes:
        if is_call(node, F.scaled_dot_product_attention):
            try:
                node.args, node.kwargs, node.target = match_attention(node), {}, _MARKED
                on_gpu |= node.meta["example_value"].is_cuda
            except Miss as miss:
                findings.note_unfused(NAME, node, str(miss))
    return on_gpu


def apply(graph: Graph) -> None:
    # What is made of a mask serves all later layers, so they are taken in order.
    shared: dict[Any, list[Node]] = {}
    for node in graph.find_nodes(op="call_function", target=_MARKED):
        _rewrite(node, shared)


def _rewrite(node: Node, shared: dict[Any, list[Node]]) -> None:
    arguments: Any = node.args
    query, keys, values, mask, scale, by_head = arguments
    keys, values = without_repeats(keys, values)
    requests, kv_heads = value(keys).shape[:2]
    # The op wants a token's heads side by side. Where a head's tokens are, it counts as a request.
    parts = 1 if compat.is_contiguous(value(keys).transpose(1, 2)) else int(kv_heads)
    builder = Builder(node)

    def flat(cache: Tensor) -> Tensor:
        return cache.unflatten(1, (parts, -1)).transpose(2, 3).flatten(0, 2)

    def split(query: Tensor) -> Tensor:
        return query.unflatten(1, (parts, -1)).transpose(2, 3).flatten(0, 1)

    def joined(attended: Tensor) -> Tensor:
        heads = attended.unflatten(0, (-1, parts)).transpose(1, 2).flatten(2, 3)
        return _laid_out(heads.transpose(1, 2), by_head)

    if (key := (mask, parts, str(requests), value(query).shape[2])) not in shared:
        shared[key] = builder.inline_all(functools.partial(_places, parts), mask, query)
    starts, positions, bits, firsts = shared[key]
    attended = builder.call(
        torch.ops.mtp.cached_attention.default,
        builder.inline(split, query), builder.inline(flat, keys), builder.inline(flat, values),
        starts, positions, bits, firsts, max_length=builder.size(keys, 2), scale=scale,
    )  # fmt: skip
    builder.replace({node: builder.inline(joined, attended)})
    findings.note_fusion(NAME)


def _places(parts: int, mask: Tensor, query: Tensor) -> tuple[Tensor, ...]:
    """Returns the op's starts, positions, tree mask and tree starts."""
    (requests, _, tokens, _), length = query.shape, mask.shape[-1]
    shown = mask.expand(requests, parts, tokens, length).flatten(0, 1)
    columns = torch.arange(length, dtype=torch.int32, device=mask.device)
    starts = torch.arange(requests * parts, device=mask.device) * length
    return starts, columns.where(shown, -1).amax(2), pack_bits(shown), torch.zeros_like(starts)
