"""``cached_attention`` with a block table."""

import oracle
import pytest
import torch
from batches import id_dtypes
from hypothesis import given
from hypothesis import strategies as st

import mtp_ops
from mtp_ops.ops.attention import cached_attention as module
from mtp_ops.ops.attention.visibility import TreeMask, visible_paged_entries
from mtp_ops.runtime.sizes import ceil_div

pytestmark = pytest.mark.kernels


def exact(query, keys, values, table, block_size, positions, tree=None):
    """In float64, a token at a time."""
    expected = torch.zeros_like(query, dtype=torch.float64)
    group = query.shape[2] // keys.shape[1]
    for request, blocks in enumerate(table.tolist()):
        for token, position in enumerate(positions[request].tolist()):
            seen = range(position + 1)
            if tree is not None:
                first, words = int(tree.firsts[request]), tree.bits[request, token].tolist()
                bits = sum(word % 2**32 << 32 * i for i, word in enumerate(words))
                seen = [p for p in seen if p < first or bits >> p - first & 1]
            index = [max(blocks[p // block_size], 0) * block_size + p % block_size for p in seen]
            index = [min(entry, len(keys) - 1) for entry in index]
            own = (x[index].double().repeat_interleave(group, 1) for x in (keys, values))
            scores = torch.einsum("hd,lhd->hl", query[request, token].double(), next(own))
            weights = (scores * query.shape[3] ** -0.5).softmax(1)
            expected[request, token] = torch.einsum("hl,lhd->hd", weights, next(own))
    return expected


def check(device, query, keys, values, table, block_size, positions, tree=None, layout="dense"):
    masks = {} if tree is None else {"tree_mask": tree.bits, "tree_starts": tree.firsts}
    result = mtp_ops.cached_attention(
        *(tensor.to(device) for tensor in (query, keys, values)),
        None,
        positions.to(device),
        max_length=table.shape[1] * block_size,
        block_table=oracle.lay_out(table.to(device), layout),
        block_size=block_size,
        **{name: tensor.to(device) for name, tensor in masks.items()},
    )
    assert result.is_contiguous()
    expected = exact(query, keys, values, table, block_size, positions, tree)
    tolerance = 4 * oracle.roundoff(query.dtype) + 2e-5
    torch.testing.assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance)


def scattered(random, lengths, tokens, block_size, kv_heads=2, group=4, size=64):
    """Arguments for ``check``. Unused entries hold NaN, and unused cells hold anything."""
    requests, width = len(lengths), ceil_div(max(lengths, default=0) + tokens, block_size)
    query = random.normal(requests, tokens, kv_heads * group, size, scale=2.0)
    positions = torch.tensor(lengths, dtype=torch.int64)[:, None] + torch.arange(tokens)
    positions[random.integers(0, 4, *positions.shape) == 0] = -1
    table = random.integers(-(2**31), 2**31 - 1, requests, width, dtype=torch.int64)
    needs = [ceil_div(last + 1, block_size) for last in positions.amax(1).tolist()]
    blocks = torch.randperm(sum(needs) + 1, generator=random.generator)
    cache = torch.full((2, len(blocks) * block_size, kv_heads, size), torch.nan, dtype=random.dtype)
    for request, own in enumerate(blocks[1:].split(needs) if needs else []):
        table[request, : len(own)] = own
        used = torch.arange(int(positions[request].max()) + 1)
        index = own[used // block_size] * block_size + used % block_size
        cache[:, index] = random.normal(2, len(used), kv_heads, size)
    return query, *cache, table, block_size, positions


@pytest.mark.parametrize("block_sizes", [(16, 32, 256), (1, 5, 8, 48)], ids=["kernel", "torch"])
@given(
    data=st.data(),
    seed=oracle.seeds,
    dtype=st.sampled_from(oracle.DTYPES[1:]),
    lengths=st.lists(st.sampled_from([0, 1, 14, 15, 16, 63, 127, 130, 700]), max_size=4),
    tokens=st.sampled_from([4, 1, 19]),
    heads=st.tuples(
        st.integers(1, 3), st.sampled_from([4, 1, 3]), st.sampled_from([64, 128, 256, 512])
    ),
    id_dtype=id_dtypes,
    layout=oracle.layouts,
    words=st.integers(0, 2),
)
def test_scattered_blocks(
    device, block_sizes, data, seed, dtype, lengths, tokens, heads, id_dtype, layout, words
):
    random, block_size = oracle.Random(seed, dtype, "cpu"), data.draw(st.sampled_from(block_sizes))
    *tensors, table, _, positions = scattered(random, lengths, tokens, block_size, *heads)
    bits = random.integers(-(2**31), 2**31 - 1, len(lengths), tokens, words, dtype=torch.int32)
    tree = TreeMask(bits, torch.tensor(lengths, dtype=id_dtype) - 2) if words else None
    check(device, *tensors, table.to(id_dtype), block_size, positions.to(id_dtype), tree, layout)


@pytest.mark.parametrize("block_size", [16, 128])
@pytest.mark.parametrize(
    "lengths",
    [[9000], [333, 70] * 35, [*[20] * 139, 8300]],
    ids=["all splits", "no split", "one long"],
)
def test_warps_that_take_several_chunks(device, lengths, block_size):
    check(device, *scattered(oracle.Random(0, torch.bfloat16, "cpu"), lengths, 4, block_size))


@pytest.mark.parametrize("padding_position", [0, -1])
@pytest.mark.parametrize("tree", [False, True])
def test_a_padded_batch_with_a_wide_table(device, padding_position, tree):
    """As in a captured step, padding rows and unused cells all point at block 0."""
    random = oracle.Random(0, torch.bfloat16, "cpu")
    query, keys, values, own, _, own_positions = scattered(random, [30, 500, 0], 4, 16, size=128)
    table, positions = torch.zeros(8, 512, dtype=torch.int32), torch.full((8, 4), padding_position)
    used = torch.arange(own.shape[1]) * 16 <= own_positions.amax(1, keepdim=True)
    table[:3, : own.shape[1]], positions[:3] = (own + 1) * used, own_positions
    keys, values = (torch.cat([each[:16] * torch.nan, each]) for each in (keys, values))
    keys[0], values[0] = random.normal(2, *keys.shape[1:])
    query = torch.cat([query, random.normal(5, *query.shape[1:])])
    bits = torch.tensor([0b1, 0b11, 0b101, 0b1011], dtype=torch.int32).expand(8, 4)[..., None]
    mask = TreeMask(bits, torch.tensor([30, 500] + [0] * 6)) if tree else None
    check(device, query, keys, values, table, 16, positions, mask)


@pytest.mark.parametrize("entries", [64, 55, 3])
def test_blocks_out_of_range_are_clamped(device, entries):
    random = oracle.Random(0, torch.float16, "cpu")
    table = torch.tensor([[1, -1, 3], [4, 2, 2**62], [-(2**63), 2**32 + 1, 2**63 - 1]])
    keys, values = random.normal(2, entries, 1, 64)
    check(device, random.normal(3, 1, 2, 64), keys, values, table, 16, torch.full((3, 1), 47))


@pytest.mark.parametrize(
    ("entries", "width", "max_length", "seen"),
    [(16, 2, 99, 3), (16, 2, 20, 1), (16, 0, 99, 0), (0, 2, 99, 0)],
)
def test_positions_past_the_table_or_max_length_give_zeros(
    device, entries, width, max_length, seen
):
    query, cache = (torch.ones(size, device=device).half() for size in [(1, 6, 2, 64), (16, 1, 64)])
    positions = torch.tensor([[19, 20, 31, 32, 2**40, -7]], device=device)
    table = torch.zeros(1, width, dtype=torch.int32, device=device)
    cache = cache[:entries]
    result = mtp_ops.cached_attention(
        query, cache, cache, None, positions, max_length=max_length, block_table=table
    )
    assert result.mean((2, 3)).tolist() == [[1] * seen + [0] * (6 - seen)]


@pytest.mark.parametrize("paged", [True, False])
def test_the_cpu_gathers_little_for_short_requests_beside_a_long_one(monkeypatch, paged):
    gathered, attend = [], torch.nn.functional.scaled_dot_product_attention

    def counting(query, keys, *arguments, **options):
        gathered.append((keys.shape[0], keys.shape[2]))
        return attend(query, keys, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    positions = torch.tensor([9] * 300 + [127, 128, 3000])[:, None]
    cache, table = torch.ones(8192, 1, 4), torch.zeros(303, 512, dtype=torch.int64)
    starts, table = (None, table) if paged else (table[:, 0], None)
    mtp_ops.cached_attention(
        torch.ones(303, 1, 1, 4),
        cache,
        cache,
        starts,
        positions,
        max_length=8192,
        block_table=table,
    )
    assert gathered == [(301, 128), (1, 256), (1, 4096)]


def test_visible_entries_trace_with_any_sizes():
    traced = torch.compile(visible_paged_entries, backend="aot_eager", fullgraph=True, dynamic=True)
    table, positions = torch.tensor([[3, 1, -9], [0, 77, 77]]), torch.tensor([[1, 2], [0, 6]])
    index, visible = traced(table, 2, positions, 8)
    assert index.tolist() == [[6, 7, 2, 2, 2, 2], [0] * 6]
    assert visible.sum(2).tolist() == [[2, 3], [1, 0]]


def small_call(device, size=64):
    random = oracle.Random(0, torch.float16, device)
    table, positions = torch.tensor([[1, 0], [2, -1]]), torch.tensor([[20], [5]])
    query, keys, values = random.normal(2, 1, 4, size), *random.normal(2, 48, 2, size)
    return query, keys, values, None, positions.to(device), None, None, table.to(device)


def test_opcheck(device):
    torch.library.opcheck(torch.ops.mtp.cached_attention, small_call(device), {"max_length": 32})


@pytest.mark.cuda
@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_the_kernel_takes_a_block_table(monkeypatch, size):
    monkeypatch.setattr(
        module._CachedAttention, "reference", lambda call: pytest.fail("the reference ran")
    )
    torch.ops.mtp.cached_attention(*small_call("cuda", size), max_length=32)


IDS = torch.zeros(1, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("starts", "options", "error", "message"),
    [
        (None, {}, ValueError, "exactly one of starts and block_table, got neither"),
        (IDS[:, 0], {"block_table": IDS}, ValueError, "exactly one of .* got both"),
        (None, {"block_table": IDS[0]}, ValueError, r"block_table must have shape \[1, W\]"),
        (None, {"block_table": IDS.T}, ValueError, r"block_table must have shape \[1, W\]"),
        (None, {"block_table": IDS.float()}, TypeError, "block_table must have dtype"),
        (None, {"block_table": [[0]]}, TypeError, "block_table must be a tensor"),
        (None, {"block_table": IDS, "block_size": 0}, ValueError, "block_size must be at least 1"),
    ],
)
def test_faults_are_named(starts, options, error, message):
    query, cache = torch.zeros(1, 2, 1, 8), torch.zeros(32, 1, 8)
    with pytest.raises(error, match=message):
        mtp_ops.cached_attention(query, cache, cache, starts, IDS, max_length=4, **options)
