"""Holds what the tree ops share: their limits, packed masks, and walks up ``[B, N]`` trees."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime import bindings, checks

# These mirror csrc/tree/tree.h.
MAX_NODES = 1024
MAX_BRANCHING = 64
MAX_POOL = 4096

ABSENT = -1
MASK_BITS = 32


class Pool(NamedTuple):
    """Holds a dynamic tree's candidates, each ``[B, entries]``.

    Entry e has id e + 1, and the root 0.
    """

    tokens: Tensor
    parents: Tensor  # ids
    scores: Tensor  # sums of log-probabilities from the root


def check_pool_size(pool: Pool) -> None:
    check_size("entries in a pool", pool.tokens.shape[1], 0, MAX_POOL)
    checks.within_limit(requests=pool.tokens.shape[0])


def native_pool(pool: Pool) -> Any:
    return bindings.extension.Pool(
        bindings.ids(pool.tokens), bindings.ids(pool.parents), bindings.values(pool.scores)
    )


def check_size(what: str, size: int, least: int, most: int) -> None:
    # A symbolic size is checked when the op runs, which keeps a guard out of the graph.
    if isinstance(size, int) and not least <= size <= most:
        raise ValueError(f"the number of {what} must be from {least} to {most}, got {size}")


def check_tree_size(parents: Tensor) -> None:
    check_size("nodes in parents", parents.shape[1], 1, MAX_NODES)
    checks.within_limit(requests=parents.shape[0])


def mask_words(nodes: int) -> int:
    return (nodes + MASK_BITS - 1) // MASK_BITS


def pack_bits(bits: Tensor) -> Tensor:
    """Packs bool ``[..., N]`` as int32 ``[..., words]``, least significant first."""
    padded = torch.nn.functional.pad(bits, (0, -bits.shape[-1] % MASK_BITS))
    shifts = torch.arange(MASK_BITS, device=bits.device, dtype=torch.int32)
    by_word = padded.unflatten(-1, (padded.shape[-1] // MASK_BITS, MASK_BITS))
    return (by_word.int() << shifts).sum(-1, dtype=torch.int32)


def shown_entries(packed_mask: Tensor, firsts: Tensor, length: int) -> Tensor:
    """Returns bool ``[B, T, length]``: all before ``firsts`` ``[B]``, then the mask's columns."""
    columns = torch.arange(length, device=firsts.device) - firsts.long()[:, None]
    words = torch.nn.functional.pad(packed_mask, (0, 1))
    index = (columns // MASK_BITS).clamp(0, packed_mask.shape[2])[:, None]
    bits = words.gather(2, index.expand(-1, words.shape[1], -1)) >> (columns % MASK_BITS)[:, None]
    return (bits & 1).bool() | (columns < 0)[:, None]


def links_of(parents: Tensor) -> Tensor:
    """Returns each node's parent, or the node itself if its parent is not an earlier node."""
    nodes = torch.arange(parents.shape[1], device=parents.device)
    return torch.where((parents >= 0) & (parents < nodes), parents, nodes)


def climb(links: Tensor, values: Tensor, combine: Any) -> tuple[Tensor, Tensor]:
    """Returns whether each node reaches the root, and ``values`` combined along the way.

    The jumps double, so the last node's value is combined more than once.
    """
    for _ in range(links.shape[1].bit_length()):
        values = combine(values, values.gather(1, links))
        links = links.gather(1, links)
    return links == 0, values


def depths_of(links: Tensor) -> Tensor:
    has_parent = links != torch.arange(links.shape[1], device=links.device)
    present, depths = climb(links, has_parent.long(), torch.add)
    return depths.where(present, ABSENT)


def usable_scores(scores: Tensor) -> Tensor:
    """Converts scores to fp32, with -inf in place of NaN."""
    return scores.float().nan_to_num(-torch.inf, torch.inf, -torch.inf)


def best_in_order(scores: Tensor, count: int) -> Tensor:
    """Returns the columns of each row's ``count`` best, rising. The lower column wins a tie."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort(1).values
