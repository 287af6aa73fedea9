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
_CHUNK_KEYS = 16
_BLOCK_KEYS = 64
_MAX_SPLITS = 32
_RESIDENT_BLOCKS = 2
_VECTOR_BYTES = 16

_SHORTEST_GROUP = 128  # Below this length, another call costs the CPU more than the padding does.


class TreeMask(NamedTuple):
    bits: Tensor  # int32 [B, T, words]
    firsts: Tensor  # [B]: the position that bit 0 stands for


def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor | None,
    positions: Tensor,
    *,
    max_length: int,
    scale: float | None = None,
    tree_mask: Tensor | None = None,
    tree_starts: Tensor | None = None,
    block_table: Tensor | None = None,
    block_size: int = 16,
) -> Tensor:
    """Attention of ``query`` ``[B, T, heads, D]`` over a cache ``[entries, KV heads, D]``.

    Request b's entries begin at ``starts[b]``, and its token t attends to those up to and including
    number ``positions[b, t]``. Entries past a request's last position may hold NaN. A token gives
    zeros if its position is -1, is not below ``max_length``, or lies outside the cache. The result
    has the query's shape, and ``scale`` defaults to ``D ** -0.5``.

    For a paged cache, give ``block_table`` ``[B, W]`` and None for ``starts``. Position p is then
    entry ``block_table[b, p // block_size] * block_size + p % block_size``, and gives zeros from
    ``W * block_size`` on. Cells past a request's last position may hold anything. A negative block
    counts as block 0, and an entry past the cache as its last one.

    ``tree_mask``, packed as ``[B, T, words]``, narrows that: from ``tree_starts`` ``[B]`` on, a
    token sees entry ``tree_starts[b] + j`` only if its bit j is set. Hidden entries must be finite.
    """
    checks.tensors(query=query, keys=keys, values=values, positions=positions)
    checks.optional_tensors(
        starts=starts, tree_mask=tree_mask, tree_starts=tree_starts, block_table=block_table
    )
    return torch.ops.mtp.cached_attention(
        query,
        keys,
        values,
        starts,
        positions,
        tree_mask,
        tree_starts,
        block_table,
        max_length=checks.integer("max_length", max_length, most=checks.MAX_SIZE),
        scale=None if scale is None else checks.number("scale", scale),
        block_size=checks.integer("block_size", block_size, 1, checks.MAX_SIZE),
    )


def visible_entries(
    starts: Tensor, positions: Tensor, entries: int, max_length: int, tree: TreeMask | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each request's entries ``[B, L]``, padded with its last, and mask ``[B, T, L]``."""
    starts, positions = starts.long()[:, None], positions.long()
    valid = (starts >= 0) & (positions < max_length) & (positions < entries - starts)
    offsets, visible = _visible_positions(positions.where(valid, -1), max_length, tree)
    return (starts + offsets).clamp(0, entries - 1), visible


def visible_paged_entries(
    block_table: Tensor,
    block_size: int,
    positions: Tensor,
    entries: int,
    tree: TreeMask | None = None,
) -> tuple[Tensor, Tensor]:
    """Does for a paged cache what :func:`visible_entries` does. L is ``W * block_size``."""
    length = block_table.shape[1] * block_size
    positions = positions.long()
    offsets, visible = _visible_positions(positions.where(positions < length, -1), length, tree)
    # The first clamp keeps the product from overflowing.
    blocks = block_table.long().clamp(0, entries // block_size + 1).gather(1, offsets // block_size)
    return (blocks * block_size + offsets % block_size).clamp(max=entries - 1), visible


def _visible_positions(
    positions: Tensor, length: int, tree: TreeMask | None
) -> tuple[Tensor, Tensor]:
    """Returns each request's positions ``[B, L]``, padded with its last, and the mask."""
    offsets = torch.arange(length, device=positions.device)
    visible = offsets <= positions[:, :, None]
    if tree is not None:
        visible = visible & tree_arguments.shown_entries(tree.bits, tree.firsts, length)
    return torch.minimum(offsets, positions.amax(1, keepdim=True).clamp(min=0)), visible


class _Call(NamedTuple):
    query: Tensor
    keys: Tensor
    values: Tensor
    places: Tensor  # the starts, or the block table
    block_size: int | None  # None with starts
    positions: Tensor
    max_length: int
    scale: float | None
    tree: TreeMask | None


def _checked(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor | None,
    positions: Tensor,
    tree_mask: Tensor | None = None,
    tree_starts: Tensor | None = None,
    block_table: Tensor | None = None,
    *,
    max_length: int,
    scale: float | None = None,
    block_size: int = 16,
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
    places = _checked_places(query, starts, block_table)
    checks.integer("block_size", block_size, 1, checks.MAX_SIZE)
    checks.ids("positions", positions, query.shape[:2], "to match query")
    checks.integer("max_length", max_length, most=checks.MAX_SIZE)
    checks.within_limit(query_rows=query.shape[0] * query.shape[1] * query.shape[2])
    checks.same_device("query", query, keys=keys, values=values, positions=positions)
    tree = _checked_tree(query, tree_mask, tree_starts)
    paging = None if block_table is None else block_size
    return _Call(query, keys, values, places, paging, positions, max_length, scale, tree)


def _checked_places(query: Tensor, starts: Tensor | None, table: Tensor | None) -> Tensor:
    checks.same_device("query", query, starts=starts, block_table=table)
    if starts is not None and table is None:
        checks.ids("starts", starts, query.shape[:1], "to match query")
        return starts
    if table is not None and starts is None:
        checks.dimensions("block_table", table, "B", "W")
        checks.ids("block_table", table, (query.shape[0], table.shape[1]), "to match query")
        return table
    given = "neither" if starts is None else "both"
    raise ValueError(f"give exactly one of starts and block_table, got {given}")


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


def _length_limit(call: _Call) -> int:
    """Positions from this one on give zeros."""
    entries = call.keys.shape[0]
    if call.block_size is None or not entries:
        return min(call.max_length, entries)
    return min(call.max_length, call.places.shape[1] * call.block_size)


def _reference(call: _Call) -> Tensor:
    limit = _length_limit(call)
    output = _fake(call)
    if not call.query.numel() or not limit:
        return output.zero_()
    positions = call.positions.long()
    call = call._replace(positions=positions.where(positions < limit, -1))
    if call.query.device.type != "cpu":
        return output.copy_(_attend(call, limit))

    # The CPU can read the lengths for free, so short requests need not be padded to the longest.
    groups: dict[int, list[int]] = {}
    for request, last in enumerate(call.positions.amax(1).tolist()):
        length = max(1 << max(last, 0).bit_length(), _SHORTEST_GROUP)
        groups.setdefault(min(length, limit), []).append(request)
    for length, requests in groups.items():
        rows = slice(None) if len(groups) == 1 else torch.tensor(requests, device="cpu")
        output[rows] = _attend(_requests_of(call, rows), length)
    return output


def _requests_of(call: _Call, rows: Tensor | slice) -> _Call:
    tree = None if call.tree is None else TreeMask(call.tree.bits[rows], call.tree.firsts[rows])
    return call._replace(
        query=call.query[rows], places=call.places[rows], positions=call.positions[rows], tree=tree
    )


def _attend(call: _Call, length: int) -> Tensor:
    """Gathers ``length`` entries for each request, whose positions must all be below that."""
    entries, kv_heads, _ = call.keys.shape
    if call.block_size is None:
        index, visible = visible_entries(call.places, call.positions, entries, length, call.tree)
    else:
        table = call.places[:, : ceil_div(length, call.block_size)]
        index, visible = visible_paged_entries(
            table, call.block_size, call.positions, entries, call.tree
        )
        index, visible = index[:, :length], visible[:, :, :length]
    # The heads that share K and V become more rows of one head, so that neither is copied out.
    folded = call.query.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    mask = visible[:, None, :, None].expand(-1, -1, -1, folded.shape[3], -1).flatten(2, 3)
    keys, values = (cache[index].transpose(1, 2) for cache in (call.keys, call.values))
    with torch.autocast(call.query.device.type, enabled=False):
        attended = torch.nn.functional.scaled_dot_product_attention(
            folded.flatten(2, 3).contiguous(), keys, values, mask, scale=call.scale
        )
    attended = attended.where(mask.any(-1, keepdim=True), 0).view(folded.shape).transpose(1, 2)
    return attended.flatten(2, 3)


def _has_vector_rows(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    offsets = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in outer)]
    return inner == 1 and all(offset % _VECTOR_BYTES == 0 for offset in offsets)


def _splits(device: bindings.Device, tiles: int, max_length: int) -> int:
    """Returns as many splits as run at once, while each has keys for all its warps."""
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


def _fits_the_kernel(call: _Call) -> bool:
    query, block_size = call.query, call.block_size
    return (
        query.element_size() == 2
        and query.shape[3] in _HEAD_SIZES
        and (block_size is None or (block_size >= _CHUNK_KEYS and block_size.bit_count() == 1))
        and len(call.keys) <= checks.MAX_SIZE
        and _has_vector_rows(call.keys)
        and _has_vector_rows(call.values)
    )


def _kernel(call: _Call) -> Tensor:
    query, keys, values = call.query, call.keys, call.values
    requests, tokens, heads, size = query.shape
    entries, kv_heads, _ = keys.shape
    limit = _length_limit(call)
    if not (query.numel() and limit and _fits_the_kernel(call)):
        return _reference(call)
    if not _has_vector_rows(query):
        query = query.clone(memory_format=torch.contiguous_format)
    tree = call.tree
    if tree is not None and tree.bits.stride(2) != 1:
        tree = tree._replace(bits=tree.bits.contiguous())

    tiles = requests * kv_heads * ceil_div(tokens * heads // kv_heads, _TILE_ROWS)
    splits = _splits(bindings.device_of(query), tiles, limit)
    output = _fake(call)
    partial_rows = requests * tokens * heads * splits if splits > 1 else 0
    scratch = query.new_empty(partial_rows, size + 2, dtype=torch.float32)
    attention = bindings.extension.Attention(
        _heads(query), query.stride(0), _heads(keys), _heads(values), entries,
        heads, kv_heads, size, bindings.ids(call.places), call.block_size or 0,
        bindings.ids(call.positions), limit, size**-0.5 if call.scale is None else call.scale,
        output.data_ptr(),
    )  # fmt: skip
    with bindings.launching(query) as stream:
        bindings.extension.cached_attention(
            stream, bindings.dtype(query), attention, _native_tree(tree), splits, scratch.data_ptr()
        )
    return output


registry.register(
    "cached_attention(Tensor query, Tensor keys, Tensor values, Tensor? starts, Tensor positions,"
    " Tensor? tree_mask=None, Tensor? tree_starts=None, Tensor? block_table=None, *,"
    " SymInt max_length, float? scale=None, int block_size=16) -> Tensor",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
