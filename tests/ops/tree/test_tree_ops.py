"""tree_mask, tree_accept and draft_inputs, against naive walks."""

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

FORMS = {"layout": oracle.layouts, "id_dtype": id_dtypes}


@given(parents=trees.parent_rows(), **FORMS)
def test_masks(device, parents, layout, id_dtype):
    depths, mask = mtp_ops.tree_mask(mover(device, layout, id_dtype)(parents))
    words = -(-parents.shape[1] // 32)
    assert (depths.dtype, mask.dtype, mask.shape) == (
        id_dtype,
        torch.int32,
        (*parents.shape, words),
    )
    for row, own_depths, own_mask in zip(parents.tolist(), depths, mask, strict=True):
        by_node = paths_from_root(row)
        paths = [by_node.get(node, []) for node in range(len(row))]
        assert own_depths.tolist() == [len(path) - 1 for path in paths]
        assert own_mask.tolist() == [packed(path, words) for path in paths]


def test_additive_masks(device):
    _, mask = mtp_ops.tree_mask(torch.tensor([[-1, 0, 0], [-1, 0, 1]], device=device))
    same = mtp_ops.additive_tree_mask(mask, 1, dtype=torch.float16)
    assert same.unique().tolist() == [-65504, 0]
    assert (same[0] == 0).tolist() == [[[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 1]]]
    ragged = mtp_ops.additive_tree_mask(mask, torch.tensor([2, 0], device=device), 40)
    assert (ragged[:, 0, 2] == 0).tolist() == [[1, 1, 1, 0, 1] + [0] * 35, [1] * 3 + [0] * 37]


def naive_walk(targets, tokens, parents, depth):
    live = [
        path
        for path in paths_from_root(parents).values()
        if len(path) <= depth + 1 and all(tokens[n] == targets[parents[n]] for n in path[1:])
    ]
    return max(live, key=len)


def check_walks(move, targets, tokens, parents, depth):
    results = mtp_ops.tree_accept(*map(move, (targets, tokens, parents)), max_depth=depth)
    rows = list(zip(targets.tolist(), tokens.tolist(), parents.tolist(), strict=True))
    paths = [naive_walk(*row, depth) for row in rows]
    assert results.counts.tolist() == [len(path) for path in paths]
    assert results.nodes.tolist() == [padded(path, depth + 1) for path in paths]
    assert results.tokens.tolist() == [
        padded([row[0][node] for node in path], depth + 1)
        for row, path in zip(rows, paths, strict=True)
    ]


@given(
    parents=trees.parent_rows(),
    seed=oracle.seeds,
    rarity=st.sampled_from([1, 4, 500]),
    depth=st.sampled_from([5, 0, 1, 40, 1024]),
    **FORMS,
)
def test_walks(device, parents, seed, rarity, depth, layout, id_dtype):
    random = oracle.Random(seed, torch.int64, "cpu")
    targets = random.integers(0, 99, *parents.shape)
    wrong = random.integers(0, rarity, *parents.shape) == 0
    tokens = targets.gather(1, parents.clamp(0, parents.shape[1] - 1)) + wrong
    check_walks(mover(device, layout, id_dtype), targets, tokens, parents, depth)


def test_1024_requests_of_256_nodes(device):
    random = oracle.Random(0, torch.int64, "cpu")
    parents = random.integers(0, 999, 1024, 256) % torch.arange(256).clamp(min=1)
    check_walks(mover(device), *random.integers(0, 1, 2, 1024, 256), parents, 6)
    depths, _ = mtp_ops.tree_mask(parents.to(device))
    assert torch.equal(depths.cpu()[:, 1:], depths.cpu().gather(1, parents)[:, 1:] + 1)


def test_a_chain_is_accept_tokens(device):
    targets, tokens = oracle.Random(0, torch.int64, device).integers(0, 1, 2, 50, 4)
    parents = (torch.arange(4, device=device) - 1).expand(50, 4)
    paths = mtp_ops.tree_accept(targets, tokens, parents, max_depth=3)
    oracle.assert_same(
        (paths.tokens, paths.counts), mtp_ops.accept_tokens(targets.flatten(), tokens[:, 1:])
    )


def naive_draft_inputs(ids, lengths, pasts, tokens, nodes, counts, contexts, following):
    rows, last_rows, start = [], [], 0
    for b, length in enumerate(max(length, 0) for length in lengths):
        own = []
        if start + length <= len(ids) and b < contexts:
            shifted = [
                *ids[start + 1 : start + length],
                following[b] if following[b] >= 0 else tokens[b][0],
            ]
            own = list(zip(shifted, range(length), strict=False))
        elif start + length <= len(ids) and 1 <= counts[b] <= min(length, len(tokens[b])):
            own = list(zip(tokens[b], nodes[b], strict=True))[: counts[b]]
        for place, (token, node) in enumerate(own):
            rows.append((token, start + node if 0 <= node < length else -1, pasts[b] + place))
        last_rows.append(len(rows) - 1 if own else -1)
        start += length
    return [*(padded([row[i] for row in rows], len(ids)) for i in range(3)), last_rows]


@given(
    seed=oracle.seeds,
    requests=st.sampled_from([4, 1, 0, 128, 1025]),
    context_share=st.sampled_from([0.5, 0, 1]),
    spare_rows=st.sampled_from([0, 0, 3, -3, 5000]),
    chunked=st.booleans(),
    **FORMS,
)
def test_draft_inputs(device, seed, requests, context_share, spare_rows, chunked, layout, id_dtype):
    random, contexts = oracle.Random(seed, torch.int64, "cpu"), int(requests * context_share)
    lengths = random.integers(-1, 9, requests)
    lengths[:1] *= 30
    tensors = (
        random.integers(0, 999, max(int(lengths.clamp(min=0).sum()) + spare_rows, 0)),
        lengths,
        random.integers(0, 99, requests),
        random.integers(0, 999, requests, 4),
        random.integers(-1, 6, requests, 4),
        random.integers(0, 5, requests),
    )
    following = random.integers(-1, 1 if chunked else -1, contexts)
    move = mover(device, layout, id_dtype)
    results = mtp_ops.draft_inputs(
        *map(move, tensors),
        num_contexts=contexts,
        next_chunk_tokens=move(following) if chunked else None,
    )
    expected = naive_draft_inputs(*(t.tolist() for t in tensors), contexts, following.tolist())
    assert [result.tolist() for result in results] == expected


def test_opcheck(device):
    parents = torch.tensor([[-1, 0, 0], [-1, 0, 1]], device=device)
    tokens, lengths = torch.ones_like(parents), torch.tensor([3, 3], device=device)
    torch.library.opcheck(torch.ops.mtp.tree_mask, (parents,))
    torch.library.opcheck(torch.ops.mtp.tree_accept, (tokens, tokens, parents), {"max_depth": 2})
    paths = mtp_ops.tree_accept(tokens, tokens, parents, max_depth=2)
    step = (tokens.flatten(), lengths, lengths, *paths, lengths[:1])
    torch.library.opcheck(torch.ops.mtp.draft_inputs, step, {"num_contexts": 1})


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mtp_ops.tree_mask([[-1]]), TypeError, "parents must be a tensor"),
        (lambda: mtp_ops.tree_mask(ids(3)), ValueError, r"parents must have shape \[B, N\]"),
        (lambda: mtp_ops.tree_mask(ids(1, 3).float()), TypeError, "parents must have dtype"),
        (lambda: mtp_ops.tree_mask(ids(1, 1025)), ValueError, "from 1 to 1024, got 1025"),
        (
            lambda: mtp_ops.additive_tree_mask(ids(1, 1, 1).int(), ids(1)),
            TypeError,
            "length must be an integer",
        ),
        (
            lambda: mtp_ops.tree_accept(ids(1, 2), ids(1, 3), ids(1, 3), max_depth=1),
            ValueError,
            "targets must have shape",
        ),
        (
            lambda: mtp_ops.tree_accept(*ids(3, 1, 2), max_depth=-1),
            ValueError,
            "max_depth must be at least 0",
        ),
        (
            lambda: mtp_ops.draft_inputs(*ids(3, 2), *ids(2, 2, 1), ids(2), num_contexts=3),
            ValueError,
            "num_contexts must be from 0",
        ),
        (
            lambda: mtp_ops.draft_inputs(*ids(3, 40000), *ids(2, 40000, 1), ids(40000)),
            ValueError,
            "requests must be from 0 to 32768",
        ),
    ],
)
def test_faults_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
