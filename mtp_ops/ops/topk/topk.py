"""Computes ``torch.topk`` along wide rows, as the backend's ``topk`` rewrite calls it."""

import math

import torch
from torch import Tensor

from mtp_ops.ops.rows import flatten_rows
from mtp_ops.ops.topk import selection
from mtp_ops.runtime import checks, registry


@registry.register("topk")
class _Topk(registry.Op):
    """Returns the values and int64 columns ``[..., k]`` of the best of ``scores`` ``[..., N]``.

    They come best first, or by rising column if not ``sorted``. The lower column wins a tie, and
    NaN beats every number.
    """

    scores: Tensor
    k: int
    sorted: bool = True

    def check(self) -> None:
        checks.rows("scores", self.scores)
        *leading, columns = self.scores.shape
        checks.within_limit(rows=math.prod(leading), columns=columns)
        if isinstance(self.k, int) and isinstance(columns, int) and self.k > columns:
            raise ValueError(f"k must be at most the {columns} columns of scores, got {self.k}")

    def fake(self) -> tuple[Tensor, Tensor]:
        shape = (*self.scores.shape[:-1], self.k)
        return self.scores.new_empty(shape), self.scores.new_empty(shape, dtype=torch.int64)

    def reference(self) -> tuple[Tensor, ...]:
        columns = selection.best_columns(self.scores, self.k)
        return self._with_values(columns if self.sorted else columns.sort().values)

    def kernel(self) -> tuple[Tensor, ...]:
        if not self.scores.numel() or not self.k:
            return self.fake()
        scores = selection.with_adjacent_columns(flatten_rows(self.scores))
        too_many = self.k > selection.MAX_ORDERED
        columns = selection.select(scores, self.k, selection.Lengths(), ordered=too_many)
        if too_many:
            columns = columns.long()
            if self.sorted:
                columns = columns.gather(
                    1, selection.best_columns(scores.gather(1, columns), self.k)
                )
            return self._with_values(columns.view(*self.scores.shape[:-1], self.k))
        values, ordered = self.fake()
        selection.order(scores, columns, ordered.view(-1, self.k), values, by_score=self.sorted)
        return values, ordered

    def _with_values(self, columns: Tensor) -> tuple[Tensor, ...]:
        return registry.filled(self.fake(), (self.scores.gather(-1, columns), columns))
