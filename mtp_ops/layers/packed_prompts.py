"""Chunks of unequal prompts that lie one after another, as ``[1, N]``, and the ops that mix them.

Such an op is opaque, so that a layer compiles once for all lengths. If its launches depend on the
lengths, it runs between the pieces of a captured prefill.
"""

import bisect
import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.attention_metadata import in_pages
from mtp_ops.layers.causal_attention import causal_mask
from mtp_ops.layers.image_attention import image_masks
from mtp_ops.ops.recurrent.gated_delta_prefill import PromptTables
from mtp_ops.runtime import cuda_graphs

_LIBRARY = torch.library.Library("mtp_engine", "DEF")


@dataclasses.dataclass(frozen=True)
class PackedPrompts:
    """Chunk i lies between bounds i and i + 1. Its queries are the last of its keys' tokens."""

    query_bounds: list[int]
    key_bounds: list[int]
    device_bounds: Tensor  # int32 [2, chunks + 1]: both lists
    key_entries: Tensor  # [keys]: where each key lies in the cache
    slots: list[int]  # of each chunk's request
    tables: PromptTables | None = None  # for a model with recurrent layers
    images: Sequence[slice] = ()  # the rows of each image whose tokens see one another
    _within: dict[tuple[int, int], "PackedPrompts"] = dataclasses.field(default_factory=dict)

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

    def within(self, window: int | None, page_table: Tensor | None) -> "PackedPrompts":
        """Returns the prompts with only the keys that a sliding layer sees, where it keeps them."""
        if window is None or page_table is None:
            return self
        key = window, page_table.data_ptr()
        if key not in self._within:
            parts = [
                self.key_entries[keys][-(queries.stop - queries.start + window - 1) :]
                for queries, keys in self.spans()
            ]
            # The bounds are worked out on both sides, which saves a copy to the device.
            bounds, (query_counts, key_counts) = (
                self.device_bounds.clone(),
                self.device_bounds.diff(),
            )
            bounds[1, 1:] = key_counts.minimum(query_counts + (window - 1)).cumsum(0)
            self._within[key] = PackedPrompts(
                self.query_bounds,
                [0, *itertools.accumulate(map(len, parts))],
                bounds,
                in_pages(torch.cat(parts), page_table),
                self.slots,
                images=self.images,
            )
        return self._within[key]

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
                    self.slots[first:end],
                ),
            )
            first = end

    def visible_entries(
        self, tokens: int, window: int | None, in_images: str
    ) -> tuple[Tensor, Tensor]:
        """Returns all keys' entries ``[1, L]``, and the mask ``[1, tokens, L]``."""
        mask = self.key_entries.new_zeros(tokens, len(self.key_entries), dtype=torch.bool)
        for queries, keys in self.spans():
            own = mask[queries, keys]
            own.copy_(causal_mask(len(own), own.shape[1], window, mask.device))
        for rows, keys, own in image_masks(
            self.images, self.spans(), window, in_images, mask.device
        ):
            mask[rows, keys] = own
        return self.key_entries[None], mask[None]


_CURRENT: contextvars.ContextVar[PackedPrompts] = contextvars.ContextVar("packed_prompts")


def current_prompts() -> PackedPrompts:
    return _CURRENT.get()


def define_op(
    schema: str,
    empty_result: Callable[..., Tensor],
    run: Callable[..., Tensor],
    can_capture: Callable[..., bool] = lambda *_: False,
) -> Any:
    """``run`` reads the current prompts. It returns a contiguous tensor like ``empty_result``.

    ``can_capture`` tells whether a call reads nothing of them but their ``tables``.
    """

    def run_into(result: Tensor, *args: Any) -> None:
        result.copy_(run(*args))

    def dispatch(*args: Any) -> Tensor:
        if not cuda_graphs.is_capturing() or can_capture(*args):
            return run(*args)
        result = empty_result(*args)
        cuda_graphs.run_between_pieces(run_into, result, *args)
        return result

    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, dispatch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mtp_engine::{name}", empty_result, lib=_LIBRARY)
    return getattr(torch.ops.mtp_engine, name)
