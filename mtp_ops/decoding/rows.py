"""The state of a batch on the device, and how a step's verdict changes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.decoding.job import Job
from mtp_ops.decoding.placement import Piece


class Rows(NamedTuple):
    """A row for each request. Captured steps read and write these in place."""

    tokens: Tensor  # [B, N]: the newest token, then the drafts
    parents: Tensor  # [B, N], of those
    lengths: Tensor  # of the target's cache
    budgets: Tensor  # tokens still to come; 0 in a finished or padding row
    slots: Tensor  # in the KV cache and the drafter's pools; a request's slot is its number
    starts: Tensor  # the slot's first entry in the KV cache
    deltas: Tensor  # of relaxed acceptance
    temperatures: Tensor
    top_ks: Tensor
    top_ps: Tensor
    uniforms: Tensor  # [B, N]
    overflowed: Tensor  # 1 once a committed token has had a key or value that is not finite
    report: Tensor  # [B, K + 3]: the new tokens, padded with -1; how many were accepted; overflowed

    @classmethod
    def blank(cls, size: int, nodes: int, depth: int, device: torch.device) -> "Rows":
        floats = ("deltas", "temperatures", "top_ps", "uniforms")
        columns = {
            "tokens": [nodes],
            "parents": [nodes],
            "uniforms": [nodes],
            "report": [depth + 3],
        }
        return cls._make(
            torch.zeros(
                [size, *columns.get(name, [])],
                dtype=torch.float32 if name in floats else torch.int64,
                device=device,
            )
            for name in cls._fields
        )

    def reset(self, job: Job) -> None:
        for column in self:
            column.zero_()
        torch.arange(len(self.slots), out=self.slots)
        self.parents.copy_(torch.arange(self.parents.shape[1], device=self.parents.device) - 1)
        filled: list[tuple[Tensor, list[int] | list[float]]] = [(self.budgets, job.budgets)]
        if job.sampling:
            filled += zip(
                (self.temperatures, self.top_ks, self.top_ps), job.sampling[:3], strict=True
            )
        for column, values in filled:
            column[: len(values)] = torch.tensor(values, dtype=column.dtype, device="cpu")

    def part(self, rows: slice) -> "Rows":
        """Views, through which writes reach these rows."""
        return Rows._make(column[rows] for column in self)

    def copy_from(self, other: "Rows", kept: list[int]) -> None:
        index = torch.tensor(kept, device=self.tokens.device)
        for ours, theirs in zip(self, other, strict=True):
            torch.index_select(theirs, 0, index, out=ours)


class Prompts(NamedTuple):
    """The context requests of a prefill pass, as the ops take them."""

    ids: Tensor
    seq_lens: Tensor
    next_chunk_tokens: Tensor

    @classmethod
    def of(cls, pieces: list[Piece], texts: list[list[int]], device: torch.device) -> "Prompts":
        ids = [token for p in pieces for token in texts[p.request][p.first : p.end]]
        following = [(texts[p.request][p.end : p.end + 1] or [-1])[0] for p in pieces]
        columns = (ids, [p.size for p in pieces], following)
        return cls._make(torch.tensor(column, device=device) for column in columns)


class Verdict(NamedTuple):
    hidden: Tensor  # the target's final state at each of its inputs
    taps: tuple[Tensor, ...]  # the same of the layers that the drafter reads
    accepted: Tensor  # [B, K + 1], padded with -1
    counts: Tensor  # [B]
    nodes: Tensor | None = None  # of a tree: the input that gave each accepted token


class Drafts(NamedTuple):
    tokens: list[Tensor]  # blocks of columns, without the root
    parents: Tensor | None = None  # with the root; None for a chain

    def part(self, rows: slice) -> "Drafts":
        parents = None if self.parents is None else self.parents[rows]
        return Drafts([block[rows] for block in self.tokens], parents)


def take_rows(states: Tensor, rows: Tensor) -> Tensor:
    """``[B, R, H]`` from ``[B, T, H]``, by ``[B, R]``."""
    return states.gather(1, rows[:, :, None].expand(-1, -1, states.shape[2]))


def commit(
    rows: Rows, accepted: Tensor, counts: Tensor, finite: Tensor, drafts: Drafts, is_stop: Tensor
) -> None:
    """Report the accepted tokens up to a stop or the budget, rewind, and set up the next step.

    ``finite`` says, for each accepted token, whether its inputs had finite keys and values.
    """
    counts = counts.long()
    stops = (is_stop[accepted.clamp(min=0)] & (accepted >= 0)).long()
    depths = torch.arange(accepted.shape[1], device=accepted.device)
    # A masked sum, where a cumsum would be a kernel of its own.
    earlier_stops = (stops[:, None, :] * (depths < depths[:, None])).sum(2)
    returned = (depths < torch.minimum(counts, rows.budgets)[:, None]) & (earlier_stops == 0)
    newest = accepted.gather(1, (counts - 1).clamp(min=0)[:, None]).clamp(min=0)

    rows.overflowed.bitwise_or_((returned & ~finite).any(1))
    outcome = [accepted.where(returned, -1), counts[:, None], rows.overflowed[:, None]]
    rows.report.copy_(torch.cat(outcome, 1))
    rows.tokens.copy_(torch.cat([newest, *drafts.tokens], 1))
    if drafts.parents is not None:
        rows.parents.copy_(drafts.parents)
    rows.lengths.add_(counts * (rows.budgets > 0))
    rows.budgets.copy_((rows.budgets - counts).clamp(min=0) * (stops.sum(1) == 0))
