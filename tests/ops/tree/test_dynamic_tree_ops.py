"""tree_grow and tree_prune, against sorted lists."""

import math

import oracle
import pytest
import torch
import trees
from batches import id_dtypes
from hypothesis import given
from hypothesis import strategies as st
from trees import mover, packed, padded, paths_from_root

import mtp_ops

pytestmark = pytest.mark.kernels

FORMS = {"layout": oracle.layouts, "id_dtype": id_dtypes, "dtype": oracle.dtypes}
specials = st.lists(st.sampled_from([math.nan, -math.inf, math.inf]), max_size=2)


def scores_with_ties(random, spread, odd_values, *shape):
    """Quarters, so that every sum is exact."""
    scores = random.integers(-spread, 1, *shape) / 4
    for value in odd_values:
        scores[random.integers(0, 9, *shape) == 0] = value
    return scores


def usable(score):
    return -math.inf if math.isnan(score) else score


def best_ids(scores, count):
    return sorted(sorted(scores, key=lambda id_: -scores[id_])[:count])


def naive_prune(root, tokens, parents, scores, nodes):
    worst = {0: math.inf}
    for id_, parent in enumerate(parents, 1):
        if parent in worst:
            worst[id_] = min(worst[parent], usable(scores[id_ - 1]))
    kept = best_ids(worst, nodes)
    return (
        padded([[root, *tokens][id_] for id_ in kept], nodes),
        padded([-1, *(kept.index(parents[id_ - 1]) for id_ in kept[1:])], nodes),
    )


def check_pruning(move, pool, nodes):
    roots = torch.arange(len(pool[0])) + 5
    results = mtp_ops.tree_prune(move(roots), *map(move, pool), nodes)
    for b, (root, *own) in enumerate(zip(*(t.tolist() for t in (roots, *pool)), strict=True)):
        assert tuple(result[b].tolist() for result in results) == naive_prune(root, *own, nodes)


@given(
    parents=trees.parent_rows(sizes=(13, 1, 2, 33, 65, 265, 1030, 4097)),
    seed=oracle.seeds,
    nodes=st.sampled_from([8, 1, 2, 64, 256, 1024]),
    spread=st.sampled_from([2, 100]),
    odd_values=specials,
    **FORMS,
)
def test_any_pool_gives_a_connected_tree(
    device, parents, seed, nodes, spread, odd_values, layout, id_dtype, dtype
):
    random, parents = oracle.Random(seed, dtype, "cpu"), parents[:, 1:]
    tokens = random.integers(0, 999, *parents.shape, dtype=torch.int64)
    scores = scores_with_ties(random, spread, odd_values, *parents.shape)
    check_pruning(mover(device, layout, id_dtype), (tokens, parents, scores), nodes)


def test_a_child_that_ties_with_its_parent_at_the_cut_and_nan_scores(device):
    move, parents = mover(device), [[0, 0, 2, 1]] * 2
    scores = [[-1.0, -2, -2, -3], [math.nan] * 4]
    tokens, kept = mtp_ops.tree_prune(*map(move, ([7, 8], [[1, 2, 3, 4]] * 2, parents, scores)), 3)
    assert (tokens.tolist(), kept.tolist()) == ([[7, 1, 2], [8, 1, 2]], [[-1, 0, 0]] * 2)


def check_growth(move, random, requests, k, levels, spread, odd_values):
    words = (levels * k) // 32 + 1
    frontier = move(torch.zeros(requests, 1, dtype=torch.int64)), move(torch.zeros(requests, 1))
    pool, mask = None, move(torch.eye(1, words, dtype=torch.int32).expand(requests, 1, -1))
    # For each request: its pool by id, its frontier's ids, and the parents of the frontiers' nodes.
    naive = [({0: (None, None, 0.0)}, [0], [-1]) for _ in range(requests)]
    for level in range(levels):
        shape = (requests, k if level else 1, k)
        logprobs = scores_with_ties(random, spread, odd_values, *shape)
        tokens = random.integers(0, 999, *shape, dtype=torch.int64)
        inputs = (move(logprobs), move(tokens), *frontier, level)
        grown = mtp_ops.tree_grow(*inputs, pool=pool, frontier_mask=mask)
        alone = mtp_ops.tree_grow(*inputs)
        oracle.assert_same(alone.pool, [each[:, -shape[1] * k :] for each in grown.pool])
        oracle.assert_same(alone[1:-1], grown[1:-1])
        for b, (entries, ids, parents) in enumerate(naive):
            first = len(entries)
            for parent, gains, children in zip(
                ids, logprobs[b].tolist(), tokens[b].tolist(), strict=True
            ):
                for gain, token in zip(gains, children, strict=True):
                    entries[len(entries)] = token, parent, entries[parent][2] + min(usable(gain), 0)
            best = best_ids({i: entries[i][2] for i in range(first, len(entries))}, k)
            rows = [ids.index(entries[id_][1]) for id_ in best]
            parents += [len(parents) - len(ids) + row for row in rows]
            ids[:] = best
            own_pool = zip(*(each[b].tolist() for each in grown.pool), strict=True)
            assert list(own_pool) == list(entries.values())[1:]
            assert [each[b].tolist() for each in grown[1:]] == [
                [entries[id_][0] for id_ in best],
                best,
                [entries[id_][2] for id_ in best],
                rows,
                [packed(path, words) for path in list(paths_from_root(parents).values())[-k:]],
            ]
        pool, mask, frontier = [*map(move, grown.pool)], move(grown.mask), (grown.ids, grown.scores)
    return grown.pool


@given(
    seed=oracle.seeds,
    requests=st.sampled_from([2, 1, 0]),
    size=st.sampled_from([(3, 3), (8, 5), (1, 35), (10, 4), (33, 2), (64, 1), (63, 2)]),
    spread=st.sampled_from([2, 100]),
    odd_values=specials,
    **FORMS,
)
def test_growth(device, seed, requests, size, spread, odd_values, layout, id_dtype, dtype):
    move, random = mover(device, layout, id_dtype), oracle.Random(seed, dtype, "cpu")
    check_pruning(move, check_growth(move, random, requests, *size, spread, odd_values), 20)


def test_1024_requests_of_256_nodes(device):
    random, move = oracle.Random(0, torch.float32, "cpu"), mover(device)
    check_pruning(move, check_growth(move, random, 1024, 16, 2, 100, []), 256)


def arguments(device="cpu", level=1):
    """Of tree_grow, with k = 2."""
    scores = -torch.rand(3, 2, 2, device=device)
    tokens, ids = (scores * -9).long(), torch.tensor([[1, 2]] * 3, device=device)
    return [scores, tokens, ids, scores[:, 0], level], (tokens[:, 0], ids * 0, scores[:, 0])


def test_opcheck(device):
    level, pool = arguments(device)
    torch.library.opcheck(torch.ops.mtp.tree_grow, level)
    torch.library.opcheck(torch.ops.mtp.tree_grow, (*level, *pool, pool[0].int()[:, :, None]))
    torch.library.opcheck(torch.ops.mtp.tree_prune, (pool[0][:, 0], *pool, 4))


def test_faults_are_named():
    level, pool = arguments()
    with pytest.raises(ValueError, match=r"logprobs must have shape \[3, 1, 2\] at level 0"):
        mtp_ops.tree_grow(*level[:-1], 0)
    with pytest.raises(ValueError, match=r"pool_tokens must have shape \[3, 6\] at level 2"):
        mtp_ops.tree_grow(*level[:-1], 2, pool=pool)
    with pytest.raises(ValueError, match="to hold the next frontier"):
        mtp_ops.tree_grow(*level[:-1], 15, frontier_mask=pool[0].int()[:, :, None])
    with pytest.raises(ValueError, match="entries in a pool must be from 0 to 4096"):
        mtp_ops.tree_grow(*level[:-1], 2000)
    with pytest.raises(ValueError, match="num_nodes must be at most 1024"):
        mtp_ops.tree_prune(pool[0][:, 0], *pool, 1025)
    with pytest.raises(ValueError, match="entries in a pool must be from 0 to 4096, got 4098"):
        mtp_ops.tree_prune(pool[0][:, 0], *(each.repeat(1, 2049) for each in pool), 4)
