"""Grows one level of a dynamic tree."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.ops.tree.tree_arguments import Pool
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Bits, Ids, Integer, Values


class Growth(NamedTuple):
    """Holds the pool and the next frontier, whose k nodes are ``[B, k]``, in order of their ids."""

    pool: Pool
    tokens: Tensor
    ids: Tensor
    scores: Tensor
    parent_rows: Tensor  # in the frontier that was given
    mask: Tensor  # int32 [B, k, words]


def tree_grow(
    logprobs: Tensor,
    ids: Tensor,
    frontier_ids: Tensor,
    frontier_scores: Tensor,
    level: int,
    *,
    pool: Sequence[Tensor] | None = None,
    frontier_mask: Tensor | None = None,
) -> Growth:
    """Adds each frontier node's k tokens to the pool, and makes the best k of them the frontier.

    ``logprobs`` and ``ids`` are ``[B, F, k]``, and the frontier is ``[B, F]``. At level 0 it is the
    root, with id 0 and score 0; later F is k. A child scores its parent's score plus its
    log-probability, which counts as at most 0. NaN counts as -inf, and the lower id wins a tie.

    ``pool`` is that of the earlier levels; without it, only the new entries are returned.
    ``frontier_mask`` holds the frontier's rows of a packed mask, in which the next frontier's nodes
    are numbered from ``level * k + 1``. Without it, the returned mask has no words.
    """
    if pool is not None and not (isinstance(pool, tuple | list) and len(pool) == len(Pool._fields)):
        raise TypeError(f"pool must be (tokens, parents, scores), got {type(pool).__name__}")
    earlier = pool or (None, None, None)
    results = _TreeGrow.dispatch(
        logprobs, ids, frontier_ids, frontier_scores, level, *earlier, frontier_mask
    )
    return Growth(Pool(*results[:3]), *results[3:])


def pool_size(levels: int, k: int) -> int:
    """Returns the number of entries in a pool after so many levels."""
    return k + (levels - 1) * k * k if levels else 0


@registry.register("tree_grow")
class _TreeGrow(registry.Op):
    logprobs: Annotated[Tensor, Values("B", "F", "k")]
    ids: Annotated[Tensor, Ids()]
    frontier_ids: Annotated[Tensor, Ids()]
    frontier_scores: Annotated[Tensor, Values()]
    level: Annotated[int, Integer(static=True)]
    pool_tokens: Annotated[Tensor | None, Ids()] = None
    pool_parents: Annotated[Tensor | None, Ids()] = None
    pool_scores: Annotated[Tensor | None, Values()] = None
    frontier_mask: Annotated[Tensor | None, Bits("B", "F", "words")] = None

    def check(self) -> None:
        (requests, _, k), level = self.logprobs.shape, self.level
        tree_arguments.check_size("children of a node", k, 1, tree_arguments.MAX_BRANCHING)
        entries = pool_size(level + 1, k)
        tree_arguments.check_size("entries in a pool", entries, 0, tree_arguments.MAX_POOL)
        rows = (requests, k if level else 1)
        checks.shape("logprobs", self.logprobs, (*rows, k), f"at level {level}")
        checks.shape("ids", self.ids, self.logprobs.shape, "to match logprobs")
        checks.shape("frontier_ids", self.frontier_ids, rows, "to match logprobs")
        checks.shape("frontier_scores", self.frontier_scores, rows, "to match logprobs")
        self.k, self.first_id, self.first_node = k, pool_size(level, k) + 1, level * k + 1
        self.earlier = self._earlier_pool(requests, pool_size(level, k))
        tree_arguments.check_pool_size(self.earlier)
        if (mask := self.frontier_mask) is None:
            mask = self.ids.new_empty(*rows, 0, dtype=torch.int32)
        else:
            words = max(mask.shape[2], tree_arguments.mask_words(self.first_node + k))
            checks.shape("frontier_mask", mask, (*rows, words), "to hold the next frontier")
        self.mask = mask

    def _earlier_pool(self, requests: int, entries: int) -> Pool:
        """Returns the pool that was given, checked, or else one with no entries."""
        tokens, parents, scores = self.pool_tokens, self.pool_parents, self.pool_scores
        if tokens is None and parents is None and scores is None:
            like = (self.ids, self.ids, self.logprobs)
            return Pool(*(each.new_empty(requests, 0) for each in like))
        if tokens is None or parents is None or scores is None:
            raise ValueError("give all of pool_tokens, pool_parents and pool_scores, or none")
        checks.shape("pool_tokens", tokens, (requests, entries), f"at level {self.level}")
        checks.shape("pool_parents", parents, tokens.shape, "to match pool_tokens")
        checks.shape("pool_scores", scores, tokens.shape, "to match pool_tokens")
        return Pool(tokens, parents, scores)

    def fake(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        requests, rows, k = self.ids.shape
        pool, frontier = (requests, self.earlier.tokens.shape[1] + rows * k), (requests, k)
        tokens, ids = self.ids.new_empty, self.frontier_ids.new_empty
        return (
            tokens(pool), ids(pool), ids(pool, dtype=torch.float32),
            tokens(frontier), ids(frontier), ids(frontier, dtype=torch.float32),
            ids(frontier, dtype=torch.int64), self.mask.new_empty(*frontier, self.mask.shape[2]),
        )  # fmt: skip

    def reference(self) -> tuple[Tensor, ...]:
        gains = tree_arguments.usable_scores(self.logprobs).clamp(max=0)
        scores = tree_arguments.usable_scores(
            self.frontier_scores.float()[:, :, None] + gains
        ).flatten(1)
        tokens, parents = self.ids.flatten(1), self.frontier_ids.repeat_interleave(self.k, 1)
        pool = (
            torch.cat(pair, 1) for pair in zip(self.earlier, (tokens, parents, scores), strict=True)
        )

        best, words = tree_arguments.best_in_order(scores, self.k), self.mask.shape[2]
        rows = best // self.k
        columns = torch.arange(words * tree_arguments.MASK_BITS, device=best.device)
        own = columns == self.first_node + torch.arange(self.k, device=best.device)[:, None]
        mask = self.mask.gather(
            1, rows[:, :, None].expand(-1, -1, words)
        ) | tree_arguments.pack_bits(own)
        frontier = (
            tokens.gather(1, best),
            best + self.first_id,
            scores.gather(1, best),
            rows,
            mask,
        )
        return registry.filled(self.fake(), (*pool, *frontier))

    def kernel(self) -> tuple[Tensor, ...]:
        *pool, tokens, ids, scores, rows, mask = results = self.fake()
        if not len(tokens):
            return results
        extension, given_mask = bindings.extension, self.mask.contiguous()
        logprobs, children = self.logprobs.flatten(1), self.ids.flatten(1)
        growth = extension.Growth(
            bindings.values(logprobs),
            bindings.ids(children),
            extension.Frontier(
                bindings.ids(self.frontier_ids),
                bindings.values(self.frontier_scores),
                given_mask.data_ptr(),
            ),
            tree_arguments.native_pool(self.earlier),
            self.first_id,
            self.first_node,
            mask.shape[2],
            tree_arguments.native_pool(Pool(*pool)),
            extension.Frontier(bindings.ids(ids), bindings.values(scores), mask.data_ptr()),
            bindings.ids(tokens),
            bindings.ids(rows),
        )
        with bindings.launching(tokens) as stream:
            extension.tree_grow(stream, growth)
        return results
