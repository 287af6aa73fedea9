"""More than 2^31 elements. The accept, history and screened ops have such tests of their own, and
`draft_inputs` takes no tensor of that size.
"""

import pytest
import torch
from oracle import Random, assert_same
from quantized import random_matrix

import mtp_ops
from mtp_ops.runtime import bindings

pytestmark = pytest.mark.cuda
ELEMENTS, DEVICE = 2**31, "cuda"


@pytest.fixture(autouse=True)
def _freeing():
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def random():
    return Random(0, torch.bfloat16, DEVICE)


@pytest.fixture(params=bindings.PATHS)
def _each_path(request, monkeypatch):
    monkeypatch.setenv(bindings.PATH_VARIABLE, request.param)


def after_zeros(tail, elements_per_row=None):
    """`tail`, as the last rows of a tensor whose other rows hold 2^31 elements."""
    rows = ELEMENTS // (elements_per_row or tail[0].numel()) + len(tail)
    whole = tail.new_zeros(rows, *tail.shape[1:])
    whole[-len(tail) :] = tail
    return whole


def far_apart(tensor):
    """The same rows, the last of which starts 2^31 elements after the first."""
    pitch = ELEMENTS // (len(tensor) - 1) + 64
    room = tensor.new_empty(pitch * (len(tensor) - 1) + tensor[0].numel())
    return room.as_strided(tensor.shape, (pitch, *tensor[0].stride())).copy_(tensor)


def assert_tails(results, expected):
    if isinstance(results, torch.Tensor):
        results, expected = [results], [expected]
    for result, tail in zip(results, expected, strict=True):
        assert_same(result[-len(tail) :], tail)


@pytest.mark.usefixtures("_each_path")
def test_weights_and_tables(random):
    embeds, hidden = random.signs(2, 8, 1024)
    norms, weight = random.integers(-1, 1, 2, 1024), random.integers(-1, 1, 64, 2048)
    table, large = after_zeros(embeds), after_zeros(weight)
    ids = torch.arange(len(table) - 8, len(table), device=DEVICE)
    expected = mtp_ops.eh_proj(embeds, hidden, *norms, weight, eps=0.0)
    assert_tails(mtp_ops.eh_proj(table, hidden, *norms, large, ids=ids, eps=0.0).T, expected.T)

    rows = torch.cat([embeds, hidden], 1)
    assert_tails(torch.ops.mtp.linear(rows, [large], [])[0].T, weight @ rows.T)
    tokens = mtp_ops.lm_head_argmax(rows, large)
    assert_same(tokens, (rows @ weight.T).argmax(-1) + len(large) - len(weight))


@pytest.mark.usefixtures("_each_path")
def test_packed_weights(random):
    small = mtp_ops.PackedWeight.pack(random_matrix("block fp8", 64, 2048, DEVICE, exact=True))
    records = after_zeros(small.records)
    large = small._replace(records=records, out_features=16 * len(records))
    rows = random.integers(-1, 1, 8, 2048)
    expected = mtp_ops.quantized_linear(rows, small)
    assert_tails(mtp_ops.quantized_linear(rows, large).T, expected.T)
    assert_tails(mtp_ops.quantized_linear(after_zeros(rows), small), expected)
    assert_same(mtp_ops.quantized_linear(far_apart(rows), small), expected)


def test_activations_and_results(random):
    hidden, norm = random.signs(8, 1024), random.integers(-1, 1, 1024)
    weight, large = random.integers(-1, 1, 1024, 1024), after_zeros(hidden)

    def head(rows):
        return mtp_ops.lm_head_outputs(rows, weight, norm_weight=norm, values=True)[:2]

    def stem(rows):
        return mtp_ops.eh_proj(rows, rows, norm, norm, weight.view(512, 2048)[:8])

    def gated(rows):
        return torch.ops.mtp.linear(rows, [weight[:8]], [], None, rows)

    assert_tails(head(large), head(hidden))
    assert_tails(stem(large[len(large) // 2 - 8 :]), stem(hidden))
    assert_tails(gated(large.abs_().mul_(16)), gated(hidden.abs() * 16))


def test_logits(random):
    logits = random.normal(4, 129280)
    large, expected = after_zeros(logits), logits.argmax(-1)
    assert_tails(mtp_ops.argmax(large), expected)
    logprobs, ids = mtp_ops.topk_logprobs(large, 8)
    assert_tails(ids, mtp_ops.topk_logprobs(logits, 8)[1])
    torch.testing.assert_close(logprobs[-4:], logits.float().log_softmax(-1).topk(8).values)
    large[-4:].scatter_(1, expected[:, None], 50.0)
    for filters in ({}, {"top_k": 5}, {"threshold": 0.1}):
        uniforms = torch.full([len(large)], 0.5, device=DEVICE)
        assert_tails(mtp_ops.sample_targets(large, 1.0, uniforms=uniforms, **filters), expected)


def test_draft_probabilities(random):
    logits, drafts = random.normal(9, 5000), random.integers(0, 4999, 3, 2, dtype=torch.int64)
    probabilities = random.normal(3, 2, 5000).softmax(-1)
    uniforms = random.integers(0, 99, 3, 3, dtype=torch.float32) / 100
    results = [
        mtp_ops.accept_drafts_sampled(logits, drafts, draft_probs=each, uniforms=uniforms)
        for each in (far_apart(probabilities), probabilities)
    ]
    assert_tails(*results)


def test_indexer_scores(random):
    scores = random.normal(4, 131072)
    large = after_zeros(scores)
    lengths = torch.full([len(large)], 131072, device=DEVICE)
    columns = mtp_ops.indexer_topk(large, lengths, 512)[-4:].long()
    expected = scores.topk(512).values
    assert_same(scores.gather(1, columns).sort(descending=True).values, expected)
    assert_tails(torch.ops.mtp.topk(large, 512)[0], expected)


def test_a_kv_cache(random):
    query, entries = random.normal(1, 4, 8, 128), random.normal(300, 2, 128)
    cache, positions = after_zeros(entries), torch.arange(296, 300, device=DEVICE)[None]

    def attend(keys):
        start = torch.tensor([len(keys) - 300], device=DEVICE)
        return mtp_ops.cached_attention(query, keys, keys, start, positions, max_length=300)

    assert_same(attend(cache), attend(entries))
    past = torch.tensor([len(cache) - 300], device=DEVICE)
    mtp_ops.cache_compact(cache[None], past * 0, past, torch.tensor([[0, 7, 9]], device=DEVICE))
    assert_same(cache[-300:-297], entries[[0, 7, 9]])


def test_recurrent_pools(random):
    channels, slots = 3 * 128, torch.tensor([2], device=DEVICE)
    inputs = [random.normal(1, 4, width) for width in (channels, 1, 1)]
    weights = random.normal(channels, 4), *random.normal(2, 1)
    state, updates = random.normal(3, 1, 128, 128).float(), random.normal(3, 4, 1, 257).float()
    pools = [state, random.normal(3, 3, channels), updates, random.normal(3, 4, channels)]

    def step(pools):
        output = mtp_ops.gated_delta(*inputs, *weights, *pools, slots)
        mtp_ops.gated_delta_commit(*([pool] for pool in pools), slots, slots)
        return [output, *(pool.clone() for pool in pools)]

    expected = step([pool.clone() for pool in pools])
    for far in pools:
        moved = step([far_apart(pool) if pool is far else pool.clone() for pool in pools])
        assert_tails(moved, expected)


def test_history_pools(random):
    hidden, ids = random.normal(2, 4096), torch.tensor([3, 4], device=DEVICE)
    pool = after_zeros(hidden.new_zeros(1, 2, 4096))
    one, tokens = ids.new_ones(1), ids.new_zeros(len(pool), 2)
    step = (tokens, pool, one * (len(pool) - 1), ids, hidden, one * 2)
    mtp_ops.update_history(*step, one * 2)
    assert_same(pool[-1], hidden)
    inputs = mtp_ops.prepare_drafter_inputs(*step, ids[None], one * 2, past_lens=one * 9)
    assert_same(inputs.hidden, hidden)


def test_trees(random):
    chain = torch.arange(1024, dtype=torch.int32, device=DEVICE)[None] - 1
    assert_tails(mtp_ops.tree_mask(after_zeros(chain, 1024 * 32)), mtp_ops.tree_mask(chain))

    tokens, parents = random.integers(0, 1, 3, 8, dtype=torch.int32), chain[:, :8].expand(3, 8)
    scores, roots = -random.normal(3, 8).float().abs(), tokens[:, 0].clone()

    def use(tokens):
        yield from mtp_ops.tree_accept(tokens, tokens, parents, max_depth=7)
        yield from mtp_ops.tree_prune(roots, tokens, parents + 1, scores, 5)
        root = parents[:, :1] + 1
        yield from mtp_ops.tree_grow(scores[:, None], tokens[:, None], root, root.float(), 0)[1:5]

    assert_tails(list(use(far_apart(tokens))), list(use(tokens)))


def test_noise_and_samples(random):
    logits = random.normal(2, 1, 4096)
    counters = random.integers(0, 2**40, 2, 1, dtype=torch.int64)
    settings = [torch.full((2,), each, device=DEVICE) for each in (0.7, 50, 0.9, 0.01)]
    sample = torch.ops.mtp.gumbel_sample
    assert_same(sample(far_apart(logits), counters, *settings), sample(logits, counters, *settings))
    arguments = logits[:, 0], counters[:, 0], settings[0]
    noisy = torch.ops.mtp.add_gumbel_noise(*(after_zeros(each, 4096) for each in arguments))
    assert_tails(noisy, torch.ops.mtp.add_gumbel_noise(*arguments))


@pytest.mark.usefixtures("_each_path")
def test_experts_and_routers(random):
    input, router = random.integers(-1, 1, 3, 1024), random.integers(-1, 1, 4, 1024)
    ids, weights = routed = mtp_ops.route_tokens(input, router, 2)
    assert_tails(mtp_ops.route_tokens(far_apart(input), far_apart(router), 2), routed)
    stacks = random.normal(3, 4, 1024, 1024, scale=0.03)
    expected = mtp_ops.fused_experts(input, ids, weights, *stacks)
    large = after_zeros(stacks.flatten(0, 1))
    # The three projections are one tensor, each a few experts further on.
    views = large[:-8], large[4:-4], large[8:]
    result = mtp_ops.fused_experts(far_apart(input), ids + len(large) - 12, weights, *views)
    assert_same(result, expected)


def test_latent_attention(random):
    queries = random.normal(1, 4, 3, 576).split([512, 64], 3)
    caches = random.normal(32, 1, 576).split([512, 64], 2)
    positions, table = torch.arange(28, 32, device=DEVICE)[None], torch.tensor([[1, 0]]).cuda()
    expected = mtp_ops.latent_attention(*queries, *caches, positions, table, scale=0.1)
    large = [after_zeros(cache, 512) for cache in caches]
    table += len(large[0]) // 16 - 2
    assert_same(mtp_ops.latent_attention(*queries, *large, positions, table, scale=0.1), expected)
