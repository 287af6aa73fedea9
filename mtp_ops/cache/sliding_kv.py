"""The KV cache of layers with a sliding window, which has pages only for the blocks in view."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from mtp_ops.cache.paged import PagedCache, compact
from mtp_ops.cache.state_cache import CacheSize, resize_rows
from mtp_ops.cache.window_pool import PageChanges
from mtp_ops.layers.attention import AttentionState
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata
from mtp_ops.layers.spans import Seen, Span
from mtp_ops.runtime import torch_compat
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.runtime.memory import to_device

if TYPE_CHECKING:
    from mtp_ops.cache.paged_kv import KVSpec

# Dynamo would compile a size of 1 apart.
_MIN_BLOCKS = 2


class SlidingKVCache(PagedCache):
    """Its buffers hold pages. For each window, a page table has each block's page, or the null one.

    So the metadata names the same blocks and entries for these layers as for all others.
    """

    def __init__(
        self, specs: Sequence["KVSpec"], step_tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__([(spec.keys, spec.values) for spec in specs], dtype, device)
        self._spans = [spec.span for spec in specs]
        self._indices: dict[int, list[int]] = {}  # of each window's buffers
        for layer, span in enumerate(self._spans):
            assert span.window is not None
            own = range(self._firsts[layer], self._firsts[layer + 1])
            self._indices.setdefault(span.window, []).extend(own)
        self.page_bytes = {
            window: sum(self._buffers[index].nbytes for index in indices)
            for window, indices in self._indices.items()
        }
        self._page_tables = {
            window: torch.zeros(_MIN_BLOCKS, dtype=torch.int64, device=device)
            for window in self._indices
        }
        self._pass: tuple[CompileWrapper, dict[Span, Seen]] | None = None

    def resize(self, size: CacheSize) -> None:
        rows = max(size.blocks + 1, _MIN_BLOCKS)
        for window, old in self._page_tables.items():
            pages = size.pages.get(window, 0)
            resize_rows(self._buffers, (pages + 1) * BLOCK_SIZE, self._indices[window])
            self._page_tables[window] = new = old.new_zeros(rows)
            new[: len(old)] = old[:rows]

    def assign_pages(self, changes: PageChanges) -> None:
        for window, table in self._page_tables.items():
            if own := changes.get(window):
                pairs = np.array([list(own), list(own.values())], np.int64)
                blocks, pages = to_device(pairs, table.device)
                table.index_copy_(0, blocks, pages)

    def for_pass(self, run: CompileWrapper) -> Self:
        twin = copy.copy(self)
        twin._pass = run, {}
        return twin

    def layer(self, index: int, metadata: AttentionMetadata) -> AttentionState:
        return self.shared(index, metadata, self._spans[index])

    def shared(self, index: int, metadata: AttentionMetadata, span: Span) -> AttentionState:
        (keys, values), window = self._buffers_of(index), self._spans[index].window
        assert window is not None
        page_table, seen = self._page_tables[window], None
        if self._pass is not None and metadata.block_table is not None:
            run, by_span = self._pass
            if span not in by_span:
                by_span[span] = new = run(Span.apply, span, metadata, page_table)
                assert new.tree is not None
                torch_compat.mark_dynamic(new.block_table, 1)
                torch_compat.mark_dynamic(new.tree.bits, 2)
            seen = by_span[span]
        return AttentionState(keys, values, metadata, span, page_table, seen)

    def commit(self, metadata: AttentionMetadata, counts: Tensor, nodes: Tensor | None) -> None:
        if nodes is not None and metadata.block_table is not None:
            for window, page_table in self._page_tables.items():
                buffers = [self._buffers[index] for index in self._indices[window]]
                compact(buffers, page_table[metadata.block_table], metadata.positions, nodes)
