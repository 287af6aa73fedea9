"""Holds what the accept ops share: a packed batch's layout, and the form of their results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime import bindings, checks

MAX_DRAFTS = 255  # one below kMaxRequestRows in csrc/sampling/batch.cuh
NO_TOKEN = -1

Accepted = tuple[Tensor, Tensor]


def check_contexts(contexts: int, requests: int) -> None:
    if not 0 <= contexts <= requests:
        raise ValueError(f"num_contexts must be from 0 to the {requests} requests, got {contexts}")


def check_next_chunk_tokens(tokens: Tensor | None, contexts: int, requests: int) -> None:
    if tokens is not None:
        size = requests if tokens.shape == (requests,) else contexts
        checks.ids("next_chunk_tokens", tokens, (size,), "to match the context requests")


def span_scratch(logits: Tensor) -> Tensor:
    """Allocates scratch for the kernels that summarise ``[rows, V]`` span by span."""
    size = bindings.extension.accept_scratch_bytes(*logits.shape)
    return logits.new_empty(size, dtype=torch.uint8)


def row_offsets(stream: Any, seq_lens: Tensor) -> Tensor:
    """Returns each request's first row and then the total, as int64 ``[B + 1]``, by our kernel."""
    offsets = seq_lens.new_empty(seq_lens.shape[0] + 1, dtype=torch.int64)
    bindings.extension.row_offsets(stream, bindings.ids(seq_lens), offsets.data_ptr())
    return offsets


def reference_offsets(seq_lens: Tensor) -> Tensor:
    return torch.nn.functional.pad(seq_lens.long().clamp(0, 2**31).cumsum(0), (1, 0))


def write_slots(pool: Tensor, slots: Tensor, live: Tensor, entries: Tensor) -> None:
    """Does ``pool[slots[live]] = entries[live]`` without a host sync."""
    size = pool.shape[0]
    writers = slots.new_full((size + 1,), -1, dtype=torch.int64)
    requests = torch.arange(slots.shape[0], device=slots.device)
    writers = writers.scatter_(0, torch.where(live, slots.long(), size), requests)[:size]
    written = (writers >= 0).view(size, *[1] * (pool.dim() - 1))
    pool.copy_(torch.where(written, entries[writers].to(pool.dtype), pool))


class DraftBatch(NamedTuple):
    drafts: Tensor  # [G, K]
    contexts: int

    @classmethod
    def checked(cls, name: str, per_row: Tensor, drafts: Tensor, contexts: int) -> "DraftBatch":
        """``per_row`` must have a row for each context, and K + 1 for each row of ``drafts``."""
        generations, draft_len = drafts.shape
        if isinstance(draft_len, int) and draft_len > MAX_DRAFTS:
            raise ValueError(
                f"draft_tokens must have at most {MAX_DRAFTS} columns, got {draft_len}"
            )
        rows = contexts + generations * (draft_len + 1)
        if per_row.shape[0] != rows:
            raise ValueError(
                f"{name} must have {rows} rows for num_contexts={contexts} and draft_tokens of "
                f"shape {list(drafts.shape)}, got {per_row.shape[0]}"
            )
        return cls(drafts, contexts)

    @property
    def requests(self) -> int:
        return self.contexts + self.drafts.shape[0]

    @property
    def width(self) -> int:
        return self.drafts.shape[1] + 1

    def allocate(self) -> Accepted:
        accepted = self.drafts.new_empty(self.requests, self.width)
        return accepted, self.drafts.new_empty(self.requests, dtype=torch.int32)

    def native(self, results: Accepted) -> Any:
        accepted, counts = results
        return bindings.extension.DraftBatch(
            self.contexts, bindings.ids(self.drafts), bindings.ids(accepted), counts.data_ptr()
        )

    # The references work on [B, K + 1] grids, in which a context request repeats its one row.

    def grid(self, per_row: Tensor) -> Tensor:
        """Spreads ``[rows]`` into ``[B, K + 1]``."""
        contexts = per_row[: self.contexts, None].expand(-1, self.width)
        return torch.cat([contexts, per_row[self.contexts :].reshape(-1, self.width)])

    def per_row(self, grid: Tensor) -> Tensor:
        """Packs ``[B, K + 1]`` back into ``[rows]``."""
        return torch.cat([grid[: self.contexts, 0], grid[self.contexts :].flatten()])

    def draft_grid(self) -> Tensor:
        """Returns the draft that each row judges, or NO_TOKEN, as ``[B, K + 1]``."""
        return torch.nn.functional.pad(self.drafts.long(), (0, 1, self.contexts, 0), value=NO_TOKEN)

    def leading(self, passes: Tensor) -> Tensor:
        """Returns how many drafts pass before the first that does not, as ``[B]``."""
        counts = passes[self.contexts :, :-1].long().cumprod(1).sum(1)
        return torch.nn.functional.pad(counts, (self.contexts, 0))

    def results(self, passed: Tensor, last: Tensor) -> Accepted:
        """Accepts ``passed`` drafts and then ``last``, both ``[B]``. Passing -1 accepts nothing."""
        depths = torch.arange(self.width, device=passed.device)
        tail = torch.where(depths == passed[:, None], last[:, None], NO_TOKEN)
        accepted = torch.where(depths < passed[:, None], self.draft_grid(), tail)
        return accepted.to(self.drafts.dtype).contiguous(), (passed + 1).int()
