"""Matches ``scaled_dot_product_attention``, and the repeats of shared KV heads before it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.nodes import Miss, argument, aten, value
from mtp_ops.ops.attention.cached_attention import HEAD_SIZES, has_kernel

# Each 16 rows of queries read the cache again.
MAX_TOKENS = 16
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"

_Call = compat.CallFunction
_EXPANDED = _Call(
    aten.expand.default,
    _Call(aten.unsqueeze.default, compat.KeywordArg("heads"), 2),
    compat.Ignored(),
)
_COPIED = _Call(aten.clone.default, _EXPANDED, memory_format=torch.contiguous_format)
_REPEATS = [
    _Call(aten.reshape.default, source, compat.Ignored(), _users=compat.MULTIPLE)
    for source in (_COPIED, _EXPANDED)
]


def match_attention(call: Node) -> tuple[Any, ...]:
    """Takes a call in Dynamo's graph, and raises Miss unless ``cached_attention`` suits it.

    Returns the query, keys, values, mask and scale, and whether the result is laid out by head.
    """
    *tensors, dropout, is_causal, scale = (
        argument(call, place, name) for place, name in enumerate(_PARAMETERS)
    )
    if tensors[-1] is None or is_causal:
        raise Miss("it has no mask, or is causal, so torch's own kernel suits it")
    query, keys, values, mask, result = (node.meta["example_value"] for node in (*tensors, call))
    if not all(map(compat.is_plain_tensor, (query, keys, values, mask))):
        raise Miss("it takes something other than plain tensors")
    if dropout or not isinstance(scale, float | int | None):
        raise Miss("it has dropout, or a scale that is not a constant")
    _check_shapes(query, keys, values, mask)
    size = compat.size_hint(query.shape[3])
    if query.device.type not in ("cpu", "cuda"):
        raise Miss(f"the kernels do not run on {query.device.type}")
    if len({each.dtype for each in (query, keys, values, result)}) > 1:
        raise Miss("autocast changes its dtype")
    if not has_kernel(query.dtype, size) or not compat.guarded_equal(query.shape[3], size):
        raise Miss(f"the kernel takes 16-bit heads of {HEAD_SIZES}, not {query.dtype} of {size}")
    if not all(_is_dense(each) or each.stride(1) == 0 for each in (keys, values)):
        raise Miss("its keys or values have gaps, and would have to be copied")
    if not _is_dense(result):
        raise Miss("its result has an unusual layout")
    return *tensors, float(size**-0.5 if scale is None else scale), compat.is_contiguous(result)


def _check_shapes(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> None:
    if any(map(compat.depends_on_data, (query, keys, values, mask))):
        raise Miss("a size depends on data")
    if not query.dim() == keys.dim() == 4 or not compat.known_equal(keys.shape, values.shape):
        raise Miss("its keys and values do not share one shape [batch, heads, length, size]")
    if not isinstance(tokens := query.shape[2], int) or not 0 < tokens <= MAX_TOKENS:
        raise Miss(f"its number of tokens is not a constant from 1 to {MAX_TOKENS}")
    if not compat.known_equal(query.shape[0], keys.shape[0]) or not compat.size_hint(keys.numel()):
        raise Miss("its keys are empty, or broadcast over the batch")
    if compat.size_hint(query.shape[1]) < compat.size_hint(keys.shape[1]):
        raise Miss("its query is broadcast over the heads")
    if mask.dtype != torch.bool:
        raise Miss(f"its mask is {mask.dtype}, not torch.bool")
    for_all_heads = mask.dim() < 3 or compat.known_equal(mask.shape[-3], 1)
    if not for_all_heads or not compat.known_equal(mask.shape[-1:], keys.shape[2:3]):
        raise Miss("its mask differs between heads, or lacks a column for each key")


def _is_dense(heads: Tensor) -> bool:
    return compat.is_contiguous(heads) or compat.is_contiguous(heads.transpose(1, 2))


def without_repeats(keys: Node, values: Node) -> tuple[Node, Node]:
    """Returns the heads that were repeated for each query head, or else the nodes themselves."""
    own = _unrepeated(keys), _unrepeated(values)
    return own if compat.known_equal(value(own[0]).shape, value(own[1]).shape) else (keys, values)


def _unrepeated(repeated: Node) -> Node:
    for pattern in _REPEATS:
        if found := compat.match(pattern, repeated):
            before, after = value(found["heads"]).shape, value(repeated).shape
            # If any but the new dimension grows, the heads are tiled and not repeated.
            sizes = value(repeated.all_input_nodes[0]).shape
            is_repeat = compat.known_equal((*sizes[:2], *sizes[3:]), before)
            if is_repeat and compat.known_equal((before[0], *before[2:]), (after[0], *after[2:])):
                return found["heads"]
    return repeated
