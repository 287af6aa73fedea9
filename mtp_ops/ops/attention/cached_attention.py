"""Grouped-query attention of a few new tokens over a KV cache, split along the cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.sizes import ceil_div

# These mirror csrc/attention/cached_attention.cu.
_HEAD_SIZES = (64, 128)
_TILE_ROWS = 16
_BLOCK_KEYS = 64
_MAX_SPLITS = 32
_RESIDENT_BLOCKS = 2
_VECTOR_BYTES = 16


class TreeMask(NamedTuple):
    bits: Tensor  # int32 [B, T, words]
    firsts: Tensor  # [B]: the position that bit 0 stands for


def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    positions: Tensor,
    *,
    max_length: int,
    scale: float | None = None,
    tree_mask: Tensor | None = None,
    tree_starts: Tensor | None = None,
) -> Tensor:
    """Attention of ``query`` ``[B, T, heads, D]`` over a cache ``[entries, KV heads, D]``.

    Request b's entries begin at ``starts[b]``, and its token t attends to those up to and including
    number ``positions[b, t]``. Entries past a request's last position may hold NaN. A token gives
    zeros if its position is -1, is not below ``max_length``, or lies outside the cache. The result
    has the query's shape, and ``scale`` defaults to ``D ** -0.5``.

    ``tree_mask``, packed as ``[B, T, words]``, narrows that: from ``tree_starts`` ``[B]`` on, a
    token sees entry ``tree_starts[b] + j`` only if its bit j is set. Hidden entries must be finite.
    """
    checks.tensors(query=query, keys=keys, values=values, starts=starts, positions=positions)
    checks.optional_tensors(tree_mask=tree_mask, tree_starts=tree_starts)
    return torch.ops.mtp.cached_attention(
        query,
        keys,
        values,
        starts,
        positions,
        tree_mask,
        tree_starts,
        max_length=checks.integer("max_length", max_length, most=checks.MAX_SIZE),
        scale=None if scale is None else checks.number("scale", scale),
    )


def visible_entries(
    starts: Tensor, positions: Tensor, entries: int, max_length: int, tree: TreeMask | None = None
) -> tuple[Tensor, Tensor]:
    """Each request's entries ``[B, L]``, where its last one repeats, and the mask ``[B, T, L]``."""
    starts, positions = starts.long()[:, None], positions.long()
    valid = (starts >= 0) & (positions < max_length) & (positions < entries - starts)
    positions = positions.where(valid, -1)
    offsets = torch.arange(max_length, device=starts.device)
    index = starts + torch.minimum(offsets, positions.amax(1, keepdim=True))
    visible = offsets <= positions[:, :, None]
    if tree is not None:
        visible = visible & tree_arguments.shown_entries(tree.bits, tree.firsts, max_length)
    return index.clamp(0, entries - 1), visible


class _Call(NamedTuple):
    query: Tensor
    keys: Tensor
    values: Tensor
    starts: Tensor
    positions: Tensor
    max_length: int
    scale: float | None
    tree: TreeMask | None


def _checked(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    positions: Tensor,
    tree_mask: Tensor | None = None,
    tree_starts: Tensor | None = None,
    *,
    max_length: int,
    scale: float | None = None,
) -> _Call:
    checks.dtype_in("query", query, checks.VALUE_DTYPES)
    checks.dimensions("query", query, "B", "T", "heads", "D")
    checks.dimensions("keys", keys, "entries", "KV heads", "D")
    for name, cache in (("keys", keys), ("values", values)):
        checks.dtype_in(name, cache, (query.dtype,))
        checks.shape(name, cache, (*keys.shape[:2], query.shape[3]), "to match query and keys")
    if keys.shape[1] == 0 or query.shape[2] % keys.shape[1]:
        raise ValueError(
            f"the {query.shape[2]} heads of query must be a multiple of the {keys.shape[1]} of keys"
        )
    checks.ids("starts", starts, query.shape[:1], "to match query")
    checks.ids("positions", positions, query.shape[:2], "to match query")
    checks.integer("max_length", max_length, most=checks.MAX_SIZE)
    checks.within_limit(query_rows=query.shape[0] * query.shape[1] * query.shape[2])
    checks.same_device("query", query, keys=keys, values=values, starts=starts, positions=positions)
    tree = _checked_tree(query, tree_mask, tree_starts)
    return _Call(query, keys, values, starts, positions, max_length, scale, tree)


def _checked_tree(query: Tensor, bits: Tensor | None, firsts: Tensor | None) -> TreeMask | None:
    if bits is None and firsts is None:
        return None
    if bits is None or firsts is None:
        raise ValueError("give both tree_mask and tree_starts, or neither")
    checks.dtype_in("tree_mask", bits, (torch.int32,))
    checks.dimensions("tree_mask", bits, "B", "T", "words")
    checks.shape("tree_mask", bits, (*query.shape[:2], max(bits.shape[2], 1)), "to match query")
    checks.ids("tree_starts", firsts, query.shape[:1], "to match query")
    checks.same_device("query", query, tree_mask=bits, tree_starts=firsts)
    return TreeMask(bits, firsts)


def _fake(call: _Call) -> Tensor:
    return call.query.new_empty(call.query.shape)


def _reference(call: _Call) -> Tensor:
    entries, kv_heads, _ = call.keys.shape
    length = min(call.max_length, entries)
    if not call.query.numel() or not length:
        return _fake(call).zero_()
    index, visible = visible_entries(call.starts, call.positions, entries, length, call.tree)
    # The heads that share K and V become more rows of one head, so that neither is copied out.
    folded = call.query.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    mask = visible[:, None, :, None].expand(-1, -1, -1, folded.shape[3], -1).flatten(2, 3)
    keys, values = (cache[index].transpose(1, 2) for cache in (call.keys, call.values))
    with torch.autocast(call.query.device.type, enabled=False):
        attended = torch.nn.functional.scaled_dot_product_attention(
            folded.flatten(2, 3).contiguous(), keys, values, mask, scale=call.scale
        )
    attended = attended.where(mask.any(-1, keepdim=True), 0).view(folded.shape).transpose(1, 2)
    return _fake(call).copy_(attended.flatten(2, 3))


def _has_vector_rows(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    offsets = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in outer)]
    return inner == 1 and all(offset % _VECTOR_BYTES == 0 for offset in offsets)


def _splits(device: bindings.Device, tiles: int, max_length: int) -> int:
    """As many as run at once, while each has keys for all its warps."""
    fitting = device.multiprocessors * _RESIDENT_BLOCKS // tiles
    return max(min(fitting, ceil_div(max_length, _BLOCK_KEYS), _MAX_SPLITS), 1)


def _heads(tensor: Tensor) -> Any:
    return bindings.extension.Heads(tensor.data_ptr(), tensor.stride(-3), tensor.stride(-2))


def _native_tree(tree: TreeMask | None) -> Any:
    if tree is None:
        return bindings.extension.TreeMask(0, 0, 0, 0, bindings.ids(None))
    bits, firsts = tree
    return bindings.extension.TreeMask(
        bits.data_ptr(), *bits.stride()[:2], bits.shape[2], bindings.ids(firsts)
    )


def _kernel(call: _Call) -> Tensor:
    query, keys, values = call.query, call.keys, call.values
    requests, tokens, heads, size = query.shape
    entries, kv_heads, _ = keys.shape
    compiled = query.element_size() == 2 and size in _HEAD_SIZES
    if not (compiled and query.numel() and _has_vector_rows(keys) and _has_vector_rows(values)):
        return _reference(call)
    if not _has_vector_rows(query):
        query = query.clone(memory_format=torch.contiguous_format)
    tree = call.tree
    if tree is not None and tree.bits.stride(2) != 1:
        tree = tree._replace(bits=tree.bits.contiguous())

    tiles = requests * kv_heads * ceil_div(tokens * heads // kv_heads, _TILE_ROWS)
    splits = _splits(bindings.device_of(query), tiles, call.max_length)
    output = _fake(call)
    partial_rows = requests * tokens * heads * splits if splits > 1 else 0
    scratch = query.new_empty(partial_rows, size + 2, dtype=torch.float32)
    attention = bindings.extension.Attention(
        _heads(query), query.stride(0), _heads(keys), _heads(values), entries,
        heads, kv_heads, size, bindings.ids(call.starts), bindings.ids(call.positions),
        call.max_length, size**-0.5 if call.scale is None else call.scale, output.data_ptr(),
    )  # fmt: skip
    with bindings.launching(query) as queue:
        bindings.extension.cached_attention(
            queue, bindings.dtype(query), attention, _native_tree(tree), splits, scratch.data_ptr()
        )
    return output


registry.register(
    "cached_attention(Tensor query, Tensor keys, Tensor values, Tensor starts, Tensor positions,"
    " Tensor? tree_mask=None, Tensor? tree_starts=None, *, SymInt max_length, float? scale=None)"
    " -> Tensor",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
