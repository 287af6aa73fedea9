"""The indexer's picks and the attention over them, against each token worked out alone."""

import pytest
import torch
from oracle import Random

import mtp_ops
from mtp_ops.layers import indexer, prefill_attention, sparse_attention
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata
from mtp_ops.layers.packed_prompts import PackedPrompts
from mtp_ops.layers.sparse_attention import SparseState
from mtp_ops.ops.attention.visibility import TreeMask

RANK, ROPE, PLAIN, VALUE, HEADS, INDEX_HEADS, INDEX_SIZE = 512, 64, 24, 40, 3, 2, 8
K, BLOCKS, SCALE = 9, 16, 0.1
PARENTS = [-1, 0, 0, 1, 2, 2, 4, 3]


class Layer:
    """Its indexer has small integers, so scores are exact and often tie. Unused entries are NaN."""

    def __init__(self, device, shape):
        self.random = random = Random(0, torch.bfloat16, device)
        sizes = RANK, ROPE, INDEX_SIZE
        self.buffers = [random.normal(BLOCKS * BLOCK_SIZE, 1, size) * torch.nan for size in sizes]
        self.fill(torch.arange(BLOCK_SIZE))
        self.up = random.normal(HEADS * (PLAIN + VALUE), RANK, scale=RANK**-0.5)
        self.query = random.normal(*shape, HEADS, PLAIN + ROPE)
        self.index_query = random.integers(-1, 1, *shape, INDEX_HEADS, INDEX_SIZE)
        self.weights = random.integers(-2, 2, *shape, INDEX_HEADS, dtype=torch.float32)

    def fill(self, entries):
        latents, rotated, keys = self.buffers
        latents[entries] = self.random.normal(len(entries), 1, RANK)
        rotated[entries] = self.random.normal(len(entries), 1, ROPE)
        keys[entries] = self.random.integers(-1, 1, len(entries), 1, INDEX_SIZE)

    def run(self, metadata):
        state = SparseState(*self.buffers, metadata)
        picks = state.pick(self.index_query, self.weights, K)
        result = state.attend(self.query, self.up, picks, SCALE)
        return picks.unflatten(0, self.query.shape[:2]), result

    def check(self, token, seen, picks, result):
        """`seen` are the entries that the token may see. No `picks` means that it made none."""
        latents, rotated, keys = (buffer[:, 0].double() for buffer in self.buffers)
        products = self.index_query[token].double() @ keys[seen].T
        scores = self.weights[token].double() @ products.relu()
        best = seen[scores.argsort(descending=True, stable=True)[:K].sort().values]
        if picks is not None:
            assert picks[token].tolist() == best.tolist() + [-1] * (K - len(best))
        both = (latents[best] @ self.up.double().T).unflatten(1, (HEADS, -1))
        keys = torch.cat([both[..., :PLAIN], rotated[best, None].expand(-1, HEADS, -1)], 2)
        weights = (torch.einsum("hd,shd->hs", self.query[token].double(), keys) * SCALE).softmax(1)
        expected = torch.einsum("hs,shv->hv", weights, both[..., PLAIN:])
        torch.testing.assert_close(result[token].double(), expected, rtol=0.02, atol=0.02)


def entries_of(blocks, length, device):
    places = torch.arange(length, device=device)
    return torch.tensor(blocks, device=device)[places // BLOCK_SIZE] * BLOCK_SIZE + places % 16


@pytest.mark.parametrize("is_tree", [False, True])
def test_a_step(device, is_tree):
    table, lengths, size = [[5, 2, 9], [7, 0, 0], [1, 0, 0], [0, 0, 0]], [37, 0, 5], len(PARENTS)
    layer = Layer(device, (len(table), size))
    positions = torch.full((len(table), size), -1, device=device)
    for row, length in enumerate(lengths):
        positions[row] = length + torch.arange(size)
        layer.fill(entries_of(table[row], length + size, device))
    parents = PARENTS if is_tree else list(range(-1, size - 1))
    _, mask = mtp_ops.tree_mask(torch.tensor([parents] * len(table), device=device))
    metadata = AttentionMetadata(
        positions,
        positions,
        torch.tensor(table, dtype=torch.int32, device=device),
        tree=TreeMask(mask, positions[:, 0]) if is_tree else None,
    )
    for spoilt in (layer.query, layer.index_query):
        spoilt[0, 3] = torch.nan
    picks, result = layer.run(metadata)

    assert (picks[-1] == -1).all() and not result[-1].any()
    for row, length in enumerate(lengths):
        entries, paths = entries_of(table[row], length + size, device), {-1: [*range(length)]}
        for node, parent in enumerate(parents):
            paths[node] = [*paths[parent], length + node]
            if (row, node) != (0, 3):
                layer.check((row, node), entries[paths[node]], picks, result)


def prefill(device, chunks):
    """A chunk is its blocks, its first position and its end. Returns its layer's results too."""
    query_bounds, key_bounds = [0], [0]
    for _, start, end in chunks:
        query_bounds.append(query_bounds[-1] + end - start)
        key_bounds.append(key_bounds[-1] + end)
    layer = Layer(device, (1, query_bounds[-1] + 3))
    for padded in (layer.query, layer.index_query, layer.weights):
        padded[0, -3:] = torch.nan
    entries = [entries_of(blocks, end, device) for blocks, _, end in chunks]
    layer.fill(torch.cat(entries))
    bounds = torch.tensor([query_bounds, key_bounds], dtype=torch.int32, device=device)
    prompts = PackedPrompts(query_bounds, key_bounds, bounds, torch.cat(entries), [])
    positions = torch.zeros(layer.query.shape[:2], dtype=torch.int64, device=device)
    with prompts.as_current():
        picks, result = layer.run(AttentionMetadata(positions, positions))
    for (_, start, end), first, own in zip(chunks, query_bounds, entries, strict=False):
        for position in range(start, end):
            token = 0, first + position - start
            layer.check(token, own[: position + 1], picks if end > K else None, result)


def spy_on(monkeypatch, module, name):
    """Returns a list, which gets the first argument's shape at each call."""
    shapes, function = [], getattr(module, name)

    def spy(first, *args, **kwargs):
        shapes.append(first.shape)
        return function(first, *args, **kwargs)

    monkeypatch.setattr(module, name, spy)
    return shapes


def test_a_prefill_works_in_pieces_and_only_past_k(monkeypatch, device):
    monkeypatch.setattr(indexer, "_PIECE_PRODUCTS", 200)
    monkeypatch.setattr(sparse_attention, "_PIECE_BYTES", 15_000)
    scored = spy_on(monkeypatch, indexer, "indexer_topk")
    sparse = spy_on(monkeypatch, sparse_attention, "attend_absorbed")
    dense = spy_on(monkeypatch, prefill_attention, "attend")
    long = [([3, 8], 0, 21), ([6, 1, 9], 30, 41), ([12], K, K + 1)]
    prefill(device, [long[0], ([2], 0, K), long[1], ([4], 2, 5), ([5], 0, 1), long[2]])
    assert [shape[1] for shape in dense] == [K, 4]
    for shapes in (scored, sparse):
        assert len(shapes) > len(long) and sum(shape[0] for shape in shapes) == 21 + 11 + 1
    assert max(shape.numel() for shape in scored) * INDEX_HEADS <= 200


def test_short_prompts_share_one_call_of_dense_attention(monkeypatch, device):
    scored = spy_on(monkeypatch, indexer, "indexer_topk")
    dense = spy_on(monkeypatch, prefill_attention, "attend")
    prefill(device, [([2], 0, K), ([4], 2, K), ([5], 0, 1)])
    assert (len(dense), scored) == (1, [])
