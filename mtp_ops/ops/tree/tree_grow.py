"""One level of a dynamic tree."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.tree import tree_arguments
from mtp_ops.ops.tree.tree_arguments import Pool
from mtp_ops.runtime import bindings, checks, registry


class Growth(NamedTuple):
    """The pool, and the next frontier: its k nodes are ``[B, k]``, in the order of their ids."""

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
    checks.tensors(
        logprobs=logprobs, ids=ids, frontier_ids=frontier_ids, frontier_scores=frontier_scores
    )
    checks.optional_tensors(frontier_mask=frontier_mask)
    if pool is not None and not (isinstance(pool, tuple | list) and len(pool) == len(Pool._fields)):
        raise TypeError(f"pool must be (tokens, parents, scores), got {type(pool).__name__}")
    tokens, parents, scores = pool or (None, None, None)
    checks.optional_tensors(pool_tokens=tokens, pool_parents=parents, pool_scores=scores)
    results = torch.ops.mtp.tree_grow(
        logprobs, ids, frontier_ids, frontier_scores, checks.integer("level", level),
        tokens, parents, scores, frontier_mask,
    )  # fmt: skip
    return Growth(Pool(*results[:3]), *results[3:])


def pool_size(levels: int, k: int) -> int:
    """Its entries after so many levels."""
    return k + (levels - 1) * k * k if levels else 0


class _Call(NamedTuple):
    logprobs: Tensor
    tokens: Tensor
    ids: Tensor
    scores: Tensor
    level: int
    earlier: Pool
    mask: Tensor

    @property
    def k(self) -> int:
        return self.tokens.shape[2]

    @property
    def first_id(self) -> int:
        return pool_size(self.level, self.k) + 1

    @property
    def first_node(self) -> int:
        return self.level * self.k + 1


def _checked(
    logprobs: Tensor,
    ids: Tensor,
    frontier_ids: Tensor,
    frontier_scores: Tensor,
    level: int,
    pool_tokens: Tensor | None = None,
    pool_parents: Tensor | None = None,
    pool_scores: Tensor | None = None,
    frontier_mask: Tensor | None = None,
) -> _Call:
    checks.dtype_in("logprobs", logprobs, checks.VALUE_DTYPES)
    checks.dimensions("logprobs", logprobs, "B", "F", "k")
    requests, _, k = logprobs.shape
    tree_arguments.check_size("children of a node", k, 1, tree_arguments.MAX_BRANCHING)
    tree_arguments.check_size(
        "entries in a pool",
        pool_size(checks.integer("level", level) + 1, k),
        0,
        tree_arguments.MAX_POOL,
    )
    rows = (requests, k if level else 1)
    checks.shape("logprobs", logprobs, (*rows, k), f"at level {level}")
    checks.ids("ids", ids, logprobs.shape, "to match logprobs")
    checks.ids("frontier_ids", frontier_ids, rows, "to match logprobs")
    checks.dtype_in("frontier_scores", frontier_scores, checks.VALUE_DTYPES)
    checks.shape("frontier_scores", frontier_scores, rows, "to match logprobs")

    if pool_tokens is not None and pool_parents is not None and pool_scores is not None:
        earlier = Pool(pool_tokens, pool_parents, pool_scores)
        checks.shape(
            "pool_tokens", pool_tokens, (requests, pool_size(level, k)), f"at level {level}"
        )
    elif pool_tokens is None and pool_parents is None and pool_scores is None:
        earlier = Pool(*(each.new_empty(requests, 0) for each in (ids, ids, logprobs)))
    else:
        raise ValueError("give all of pool_tokens, pool_parents and pool_scores, or none")
    tree_arguments.check_pool(earlier)

    if frontier_mask is None:
        frontier_mask = ids.new_empty(*rows, 0, dtype=torch.int32)
    else:
        checks.dtype_in("frontier_mask", frontier_mask, (torch.int32,))
        checks.dimensions("frontier_mask", frontier_mask, "B", "F", "words")
        words = max(frontier_mask.shape[2], tree_arguments.mask_words((level + 1) * k + 1))
        checks.shape("frontier_mask", frontier_mask, (*rows, words), "to hold the next frontier")
    checks.same_device(
        "logprobs", logprobs, ids=ids, frontier_ids=frontier_ids, frontier_scores=frontier_scores,
        pool_tokens=pool_tokens, frontier_mask=frontier_mask,
    )  # fmt: skip
    return _Call(logprobs, ids, frontier_ids, frontier_scores, level, earlier, frontier_mask)


def _fake(call: _Call) -> tuple[Tensor, ...]:
    requests, rows, k = call.tokens.shape
    pool, frontier = (requests, call.earlier.tokens.shape[1] + rows * k), (requests, k)
    dtypes = (call.tokens.dtype, call.ids.dtype, torch.float32)
    return (
        *(call.ids.new_empty(shape, dtype=dtype) for shape in (pool, frontier) for dtype in dtypes),
        call.ids.new_empty(frontier, dtype=torch.int64),
        call.mask.new_empty(*frontier, call.mask.shape[2]),
    )


def _reference(call: _Call) -> tuple[Tensor, ...]:
    gains = tree_arguments.usable_scores(call.logprobs).clamp(max=0)
    scores = tree_arguments.usable_scores(call.scores.float()[:, :, None] + gains).flatten(1)
    tokens, parents = call.tokens.flatten(1), call.ids.repeat_interleave(call.k, 1)
    pool = (
        torch.cat(pair, 1) for pair in zip(call.earlier, (tokens, parents, scores), strict=True)
    )

    best, words = tree_arguments.best_in_order(scores, call.k), call.mask.shape[2]
    rows = best // call.k
    columns = torch.arange(words * tree_arguments.MASK_BITS, device=best.device)
    own = columns == call.first_node + torch.arange(call.k, device=best.device)[:, None]
    mask = call.mask.gather(1, rows[:, :, None].expand(-1, -1, words)) | tree_arguments.pack_bits(
        own
    )
    frontier = (tokens.gather(1, best), best + call.first_id, scores.gather(1, best), rows, mask)
    return registry.filled(_fake(call), (*pool, *frontier))


def _kernel(call: _Call) -> tuple[Tensor, ...]:
    *pool, tokens, ids, scores, rows, mask = results = _fake(call)
    if not len(tokens):
        return results
    extension, given_mask = bindings.extension, call.mask.contiguous()
    logprobs, children = call.logprobs.flatten(1), call.tokens.flatten(1)
    growth = extension.Growth(
        bindings.values(logprobs),
        bindings.ids(children),
        extension.Frontier(
            bindings.ids(call.ids), bindings.values(call.scores), given_mask.data_ptr()
        ),
        tree_arguments.native_pool(call.earlier),
        call.first_id,
        call.first_node,
        mask.shape[2],
        tree_arguments.native_pool(Pool(*pool)),
        extension.Frontier(bindings.ids(ids), bindings.values(scores), mask.data_ptr()),
        bindings.ids(tokens),
        bindings.ids(rows),
    )
    with bindings.launching(tokens) as queue:
        extension.tree_grow(queue, growth)
    return results


registry.register(
    "tree_grow(Tensor logprobs, Tensor ids, Tensor frontier_ids, Tensor frontier_scores, int level,"
    " Tensor? pool_tokens=None, Tensor? pool_parents=None, Tensor? pool_scores=None,"
    " Tensor? frontier_mask=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _checked,
    fake=_fake,
    reference=_reference,
    kernel=_kernel,
)
