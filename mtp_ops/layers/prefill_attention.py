"""Attention for packed prompts, over the paged cache."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mtp_ops.layers import causal_attention
from mtp_ops.layers.image_attention import InImages, image_masks
from mtp_ops.layers.packed_prompts import PackedPrompts, current_prompts, define_op

# Prompts that share a prefix each gather their own copy of it, so they go in groups of this size.
_GROUP_BYTES = 1 << 27


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    up: Tensor | None,
    scale: float,
    window: int | None = None,
    page_table: Tensor | None = None,
    in_images: InImages = "causal",
) -> Tensor:
    """Attention of ``query`` ``[1, N, heads, D]`` over a layer's cache, for the current prompts.

    ``up`` is given for latent attention, and ``window`` and ``page_table`` for a sliding layer.
    Rows past the last chunk are left uninitialised.
    """
    # The kernels give their result the query's layout. Compiled, this copy costs nothing.
    return _OP(query.contiguous(), keys, values, up, scale, window, page_table, in_images)


def empty_result(
    query: Tensor, keys: Tensor, values: Tensor, up: Tensor | None, *_: object
) -> Tensor:
    heads, size = query.shape[2:]
    if up is not None:
        size = up.shape[0] // heads - (size - values.shape[-1])
    return query.new_empty(*query.shape[:3], size)


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    up: Tensor | None,
    scale: float,
    window: int | None,
    page_table: Tensor | None,
    in_images: str,
) -> Tensor:
    prompts = current_prompts().within(window, page_table)
    result = _attend_causally(query, keys, values, up, scale, window, prompts)
    masks = image_masks(prompts.images, prompts.spans(), window, in_images, query.device)
    for rows, seen, mask in masks:
        own = keys[prompts.key_entries[seen]], values[prompts.key_entries[seen]]
        result[0, rows] = causal_attention.with_mask(query[0, rows], *own, mask, scale)
    return result


def _attend_causally(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    up: Tensor | None,
    scale: float,
    window: int | None,
    prompts: PackedPrompts,
) -> Tensor:
    key_values = (keys.numel() + values.numel()) // len(keys) if up is None else 2 * len(up)
    max_keys = max(_GROUP_BYTES // (key_values * query.element_size()), query.shape[1])
    if prompts.key_bounds[-1] <= max_keys or len(prompts.key_bounds) == 2:
        return _attend_group(query[0], keys, values, up, scale, window, prompts).contiguous()[None]
    result = empty_result(query, keys, values, up)
    for rows, group in prompts.groups(max_keys):
        result[0, rows] = _attend_group(query[0, rows], keys, values, up, scale, window, group)
    return result


def _attend_group(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    up: Tensor | None,
    scale: float,
    window: int | None,
    prompts: PackedPrompts,
) -> Tensor:
    # torch's kernels take no block table of our block size, so the entries are gathered.
    keys, values = (cache.index_select(0, prompts.key_entries) for cache in (keys, values))
    if up is not None:
        keys, values = _expand_latents(keys, values, up, *query.shape[1:])

    spans = prompts.spans()
    one: Callable[..., Tensor]
    if window is not None and all(seen.stop - seen.start <= window for _, seen in spans):
        window = None
    if not causal_attention.has_flash(query, values):
        alone, one = spans, functools.partial(causal_attention.with_sdpa, window=window)
    elif window is not None:
        alone = []  # cuDNN takes no window.
    else:
        # The engine puts the longest chunks first.
        is_long = functools.partial(causal_attention.prefers_cudnn, query, keys, values)
        alone = spans[: next((i for i, span in enumerate(spans) if not is_long(*span)), None)]
        one = causal_attention.with_cudnn

    if together := spans[len(alone) :]:
        longest = (
            max(part.stop - part.start for part in each) for each in zip(*together, strict=True)
        )
        bounds = prompts.device_bounds[:, len(alone) :]
        result = causal_attention.with_flash(
            query, keys, values, bounds, *longest, scale=scale, window=window
        )
    elif spans[0][0] == slice(0, len(query)):
        return one(query, keys, values, scale)
    else:
        result = query.new_empty(*query.shape[:2], values.shape[-1])
    for queries, seen in alone:
        result[queries] = one(query[queries], keys[seen], values[seen], scale)
    return result


def _expand_latents(
    latents: Tensor, rotated: Tensor, up: Tensor, heads: int, query_size: int
) -> tuple[Tensor, Tensor]:
    """Returns each head's keys and values."""
    plain_size = query_size - rotated.shape[-1]
    keys = latents.new_empty(len(latents), heads, query_size)
    values = latents.new_empty(len(latents), heads, len(up) // heads - plain_size)
    keys[..., plain_size:] = rotated
    # Each head's product is written in place, since joining the parts would cost as much again.
    weights = up.unflatten(0, (heads, -1)).tensor_split([plain_size], 1)
    for weight, part in zip(weights, (keys[..., :plain_size], values), strict=True):
        torch.bmm(
            latents.transpose(0, 1).expand(heads, -1, -1), weight.mT, out=part.transpose(0, 1)
        )
    return keys, values


_OP = define_op(
    "prefill_attention(Tensor query, Tensor keys, Tensor values, Tensor? up, float scale,"
    " int? window, Tensor? page_table, str in_images) -> Tensor",
    empty_result,
    _attend,
)
