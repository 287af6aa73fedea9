import oracle
import pytest
import torch
from batches import id_dtypes
from hypothesis import given
from hypothesis import strategies as st
from trees import mover

import mtp_ops

pytestmark = pytest.mark.kernels

SLOTS, CAPACITY = 5, 30
entries = st.sampled_from([(2, 8), (), (3,), (3, 5), (1, 1100), (2, 0)])
dtypes = st.sampled_from([*oracle.DTYPES, torch.int8, torch.float64])


@given(
    seed=oracle.seeds,
    kinds=st.lists(st.tuples(entries, dtypes, oracle.layouts), max_size=12),
    requests=st.sampled_from([4, 1, 7, 0]),
    width=st.sampled_from([4, 1, 11, 0]),
    ascending=st.booleans(),
    id_dtype=id_dtypes,
)
def test_against_one_move_at_a_time(device, seed, kinds, requests, width, ascending, id_dtype):
    random = oracle.Random(seed, torch.int64, "cpu")
    expected = [random.integers(0, 99, SLOTS, CAPACITY, *e, dtype=dtype) for e, dtype, _ in kinds]
    caches = [
        oracle.lay_out(cache.to(device, copy=True), kind[2])
        for cache, kind in zip(expected, kinds, strict=True)
    ]
    slots = (torch.randperm(SLOTS + 2, generator=random.generator) - 1)[:requests]
    pasts, nodes = random.integers(-1, CAPACITY, requests), random.integers(-1, 20, requests, width)
    nodes = nodes.sort().values if ascending else nodes
    mtp_ops.cache_compact(caches, *map(mover(device, "padded", id_dtype), (slots, pasts, nodes)))
    for slot, past, path in zip(slots.tolist(), pasts.tolist(), nodes.tolist(), strict=True):
        for place, node in enumerate(path):
            if 0 <= slot < SLOTS and past >= 0 and place < node < CAPACITY - past:
                for cache in expected:
                    cache[slot, past + place] = cache[slot, past + node]
    oracle.assert_same([cache.cpu() for cache in caches], expected)


@given(
    seed=oracle.seeds,
    kinds=st.lists(st.tuples(entries, dtypes, oracle.layouts), min_size=1, max_size=4),
    block_size=st.sampled_from([16, 1, 3]),
    columns=st.sampled_from([5, 1, 24, 0]),
    width=st.sampled_from([4, 11, 19]),
    id_dtype=id_dtypes,
    table_layout=oracle.layouts,
)
def test_a_block_table_against_one_move_at_a_time(
    device, seed, kinds, block_size, columns, width, id_dtype, table_layout
):
    random, requests = oracle.Random(seed, torch.int64, "cpu"), 6
    blocks, capacity = requests * columns, columns * block_size
    expected = [random.integers(0, 99, blocks, block_size, *e, dtype=d) for e, d, _ in kinds]
    caches = [
        oracle.lay_out(cache.to(device, copy=True), kind[2])
        for cache, kind in zip(expected, kinds, strict=True)
    ]
    table = torch.randperm(blocks, generator=random.generator).view(requests, columns)
    for outside in (-1, blocks):
        table[random.integers(0, 12, requests, columns) == 0] = outside
    pasts = random.integers(-1, capacity + 1, requests)
    nodes = random.integers(-1, 25, requests, width).sort().values
    mtp_ops.cache_compact(
        caches, *map(mover(device, table_layout, id_dtype), (table, pasts, nodes))
    )
    for row, past, path in zip(table.tolist(), pasts.tolist(), nodes.tolist(), strict=True):
        cells = [(block, offset) for block in row for offset in range(block_size)]
        for place, node in enumerate(path):
            if past >= 0 and place < node < capacity - past:
                source, target = cells[past + node], cells[past + place]
                if 0 <= source[0] < blocks and 0 <= target[0] < blocks:
                    for cache in expected:
                        cache[target] = cache[source]
    oracle.assert_same([cache.cpu() for cache in caches], expected)


def test_a_path_crosses_blocks(device):
    cache = torch.arange(12.0, device=device).view(3, 4)
    table, pasts, nodes = (
        torch.tensor(each, device=device) for each in ([[2, 0, 1]], [2], [[0, 3, 4, 7]])
    )
    mtp_ops.cache_compact(cache, table, pasts, nodes)
    assert cache.tolist() == [[2, 5, 2, 3], [4, 5, 6, 7], [8, 9, 10, 1]]


def test_padding_rows_that_share_block_0_move_nothing(device):
    cache = torch.arange(48.0, device=device).view(3, 16)
    expected = cache.clone()
    expected[1, 0] = cache[1, 2]
    table = torch.zeros(4, 64, dtype=torch.int32, device=device)
    table[0, :2] = torch.tensor([2, 1])
    pasts = torch.tensor([15, 0, 0, 0], device=device)
    nodes = torch.tensor([[0, 3]] + [[0, -1]] * 3, device=device)
    mtp_ops.cache_compact(cache, table, pasts, nodes)
    assert torch.equal(cache, expected)


def compact_path(caches, requests, device):
    slots = torch.arange(requests, device=device)
    nodes = torch.tensor([0, 2, 255, -1], device=device).expand(requests, 4)
    mtp_ops.cache_compact(caches, slots, torch.ones_like(slots), nodes)


@pytest.mark.parametrize(("layers", "requests"), [(330, 2), (2, 1024)])
def test_many_layers_or_requests_with_heads_before_entries(device, layers, requests):
    stack = torch.randn(layers, requests, 2, 257, 2, device=device)
    expected = stack.clone()
    expected[:, :, :, 2:4] = stack[:, :, :, [3, 256]]
    compact_path(stack.transpose(2, 3).unbind(), requests, device)
    assert torch.equal(stack, expected)


@pytest.mark.cuda
def test_all_layers_take_one_launch():
    caches = [torch.randn(2, 300, 8, 128, device="cuda") for _ in range(64)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        compact_path(caches, 2, "cuda")
        torch.cuda.synchronize()
    assert sum("cache_compact_kernel" in event.name for event in profile.events()) == 1


def test_it_compiles_in_place(device):
    caches = [torch.arange(600.0, device=device).view(2, 300) for _ in range(2)]
    torch.compile(compact_path, backend="mtp", fullgraph=True)(caches, 2, device)
    assert [cache[1, :5].tolist() for cache in caches] == [[300, 301, 303, 556, 304]] * 2


def test_opcheck(device):
    slots, nodes = torch.tensor([1], device=device), torch.tensor([[0, 2]], device=device)
    caches = [torch.randn(2, 5, 3, device=device) for _ in range(2)]
    torch.library.opcheck(torch.ops.mtp.cache_compact, (slots, slots, nodes, caches))
    torch.library.opcheck(torch.ops.mtp.cache_compact, (slots[None], slots, nodes, caches))


def test_faults_are_named_before_anything_is_written():
    cache = torch.arange(300.0)[None]
    with pytest.raises(ValueError, match=r"cache\[1\] must have shape \[slots, capacity\]"):
        compact_path([cache, torch.zeros(1, 1, 1, 1, 1)], 1, "cpu")
    with pytest.raises(ValueError, match=r"cache\[1\] is written"):
        compact_path([cache, cache.expand(2, -1)], 1, "cpu")
    ids = torch.zeros(1, 1, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"slots must have shape \[B\] or \[B, W\]"):
        mtp_ops.cache_compact(cache, ids[None], ids[0], ids + 2)
    with pytest.raises(ValueError, match=r"slots must have shape \[1, 3\]"):
        mtp_ops.cache_compact(cache, ids.expand(2, 3), ids[0], ids + 2)
    assert torch.equal(cache[0], torch.arange(300.0))
