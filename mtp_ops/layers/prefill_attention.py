"""Attention for chunks of unequal prompts that lie one after another, as ``[1, N]``.

It is an opaque op, so that a layer compiles once for all lengths. It runs between the pieces of a
captured prefill, since its launches depend on the lengths.
"""

import bisect
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.layers import causal_attention
from mtp_ops.runtime import cuda_graphs

# Prompts that share a prefix each gather their own copy of it, so they go in groups of this size.
_GROUP_BYTES = 1 << 27


@dataclasses.dataclass(frozen=True)
class PackedPrompts:
    """Chunk i lies between bounds i and i + 1. Its queries are the last of its keys' tokens."""

    query_bounds: list[int]
    key_bounds: list[int]
    device_bounds: Tensor  # int32 [2, chunks + 1]: both lists
    key_entries: Tensor  # [keys]: where each key lies in the cache

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def spans(self) -> list[tuple[slice, slice]]:
        """Returns each chunk's queries and keys."""
        queries, keys = (
            map(slice, bounds, bounds[1:]) for bounds in (self.query_bounds, self.key_bounds)
        )
        return list(zip(queries, keys, strict=True))

    def groups(self, max_keys: int) -> Iterator[tuple[slice, "PackedPrompts"]]:
        """Yields the rows and the bounds of runs of chunks. Only a lone chunk has more keys."""
        first, queries, keys = 0, self.query_bounds, self.key_bounds
        while first < len(keys) - 1:
            end = max(bisect.bisect_right(keys, keys[first] + max_keys) - 1, first + 1)
            own = slice(first, end + 1)
            yield (
                slice(queries[first], queries[end]),
                PackedPrompts(
                    [bound - queries[first] for bound in queries[own]],
                    [bound - keys[first] for bound in keys[own]],
                    self.device_bounds[:, own] - self.device_bounds[:, first, None],
                    self.key_entries[keys[first] : keys[end]],
                ),
            )
            first = end

    def visible_entries(self, tokens: int) -> tuple[Tensor, Tensor]:
        """Returns all keys' entries ``[1, L]``, and the mask ``[1, tokens, L]``."""
        mask = self.key_entries.new_zeros(tokens, len(self.key_entries), dtype=torch.bool)
        for queries, keys in self.spans():
            own = mask[queries, keys]
            own.copy_(torch.ones_like(own).tril(own.shape[1] - own.shape[0]))
        return self.key_entries[None], mask[None]


_CURRENT: contextvars.ContextVar[PackedPrompts] = contextvars.ContextVar("packed_prompts")


def current_prompts() -> PackedPrompts:
    return _CURRENT.get()


def attend(query: Tensor, keys: Tensor, values: Tensor, up: Tensor | None, scale: float) -> Tensor:
    """Attention of ``query`` ``[1, N, heads, D]`` over a layer's cache, for the current prompts.

    ``up`` is given for latent attention. Rows past the last chunk are left uninitialised.
    """
    # The kernels give their result the query's layout. Compiled, this copy costs nothing.
    return torch.ops.mtp_engine.prefill_attention(query.contiguous(), keys, values, up, scale)


def _empty_result(
    query: Tensor, keys: Tensor, values: Tensor, up: Tensor | None, scale: float
) -> Tensor:
    _, _, heads, size = query.shape
    if up is not None:
        size = up.shape[0] // heads - (size - values.shape[-1])
    return query.new_empty(*query.shape[:3], size)


def _run(query: Tensor, keys: Tensor, values: Tensor, up: Tensor | None, scale: float) -> Tensor:
    if not cuda_graphs.is_capturing():
        return _attend(query, keys, values, up, scale)
    result = _empty_result(query, keys, values, up, scale)
    cuda_graphs.run_between_pieces(_attend_into, result, query, keys, values, up, scale)
    return result


def _attend_into(
    result: Tensor, query: Tensor, keys: Tensor, values: Tensor, up: Tensor | None, scale: float
) -> None:
    result.copy_(_attend(query, keys, values, up, scale))


def _attend(query: Tensor, keys: Tensor, values: Tensor, up: Tensor | None, scale: float) -> Tensor:
    prompts = current_prompts()
    key_values = (keys.numel() + values.numel()) // len(keys) if up is None else 2 * len(up)
    max_keys = _GROUP_BYTES // (key_values * query.element_size())
    if prompts.key_bounds[-1] <= max_keys or len(prompts.key_bounds) == 2:
        return _attend_group(query[0], keys, values, up, scale, prompts).contiguous()[None]
    result = _empty_result(query, keys, values, up, scale)
    for rows, group in prompts.groups(max_keys):
        result[0, rows] = _attend_group(query[0, rows], keys, values, up, scale, group)
    return result


def _attend_group(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    up: Tensor | None,
    scale: float,
    prompts: PackedPrompts,
) -> Tensor:
    # torch's kernels take no block table of our block size, so the entries are gathered.
    keys, values = (cache.index_select(0, prompts.key_entries) for cache in (keys, values))
    if up is not None:
        keys, values = _expand_latents(keys, values, up, *query.shape[1:])

    spans = prompts.spans()
    if not causal_attention.has_flash(query, values):
        alone, one = spans, causal_attention.with_sdpa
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
        result = causal_attention.with_flash(query, keys, values, bounds, *longest, scale=scale)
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
    both = F.linear(latents[:, 0], up).unflatten(-1, (heads, -1))
    keys = torch.cat([both[..., :plain_size], rotated.expand(-1, heads, -1)], -1)
    return keys, both[..., plain_size:]


_LIBRARY = torch.library.Library("mtp_engine", "DEF")
_NAME = _LIBRARY.define(
    "prefill_attention(Tensor query, Tensor keys, Tensor values, Tensor? up, float scale)"
    " -> Tensor",
    tags=(torch.Tag.needs_exact_strides,),
)
_LIBRARY.impl(_NAME, _run, "CompositeExplicitAutograd")
torch.library.register_fake(f"mtp_engine::{_NAME}", _empty_result, lib=_LIBRARY)
