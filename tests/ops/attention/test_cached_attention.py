import oracle
import pytest
import torch
from batches import id_dtypes
from hypothesis import given
from hypothesis import strategies as st

import mtp_ops
from mtp_ops.ops.attention.cached_attention import _SPLIT_KEYS

pytestmark = pytest.mark.kernels


def check(
    device, random, lengths, tokens, kv_heads, group, size, layout="dense", id_dtype=torch.int64
):
    """Against float64. Entries that no token may see hold NaN."""
    capacity = max(lengths, default=0) + tokens
    query = random.normal(len(lengths), tokens, kv_heads * group, size, scale=2.0)
    keys, values = torch.full(
        (2, len(lengths) * capacity + 1, kv_heads, size), torch.nan, dtype=random.dtype
    )
    starts = torch.randperm(len(lengths), generator=random.generator) * capacity
    positions = torch.tensor(lengths, dtype=torch.int64)[:, None] + torch.arange(tokens)
    positions[random.integers(0, 4, *positions.shape) == 0] = -1
    expected = torch.zeros_like(query, dtype=torch.float64)
    for request, start in enumerate(starts.tolist()):
        used = slice(start, start + int(positions[request].max()) + 1)
        keys[used], values[used] = random.normal(2, *keys[used].shape)
        own_keys, own_values = (
            x[used].double().repeat_interleave(group, 1) for x in (keys, values)
        )
        for token, position in enumerate(positions[request].tolist()):
            scores = torch.einsum(
                "hd,lhd->hl", query[request, token].double(), own_keys[: position + 1]
            )
            weights = (scores * size**-0.5).softmax(1)
            expected[request, token] = torch.einsum(
                "hl,lhd->hd", weights, own_values[: position + 1]
            )

    tensors = (query, keys, values, starts.to(id_dtype), positions.to(id_dtype))
    moved = [oracle.lay_out(tensor.to(device), layout) for tensor in tensors]
    result = mtp_ops.cached_attention(*moved, max_length=capacity)
    assert result.dtype == query.dtype
    assert result.is_contiguous()
    tolerance = 4 * oracle.roundoff(query.dtype) + 2e-5
    torch.testing.assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance)


SHAPES = {
    "seed": oracle.seeds,
    "lengths": st.lists(st.sampled_from([0, 1, 14, 15, 16, 63, 130, 700]), max_size=3),
    "tokens": st.sampled_from([4, 1, 6, 19]),
    "kv_heads": st.integers(1, 3),
    "group": st.sampled_from([4, 1, 3, 12]),
    "id_dtype": id_dtypes,
}


@given(
    **SHAPES,
    dtype=st.sampled_from(oracle.DTYPES[1:]),
    size=st.sampled_from([64, 128, 256, 512]),
    layout=st.sampled_from(["dense", "padded"]),
)
def test_generated_shapes(
    device, seed, dtype, lengths, tokens, kv_heads, group, size, layout, id_dtype
):
    check(
        device,
        oracle.Random(seed, dtype, "cpu"),
        lengths,
        tokens,
        kv_heads,
        group,
        size,
        layout,
        id_dtype,
    )


@given(**SHAPES, dtype=oracle.dtypes, size=st.sampled_from([7, 16, 64]), layout=oracle.layouts)
def test_the_torch_path(
    device, seed, dtype, lengths, tokens, kv_heads, group, size, layout, id_dtype
):
    check(
        device,
        oracle.Random(seed, dtype, "cpu"),
        lengths,
        tokens,
        kv_heads,
        group,
        size,
        layout,
        id_dtype,
    )


@pytest.mark.parametrize("lengths", [[5000], [150] * 70], ids=["all splits", "no split"])
@pytest.mark.parametrize("size", [128, 256, 512])
def test_warps_that_take_several_chunks(device, lengths, size):
    check(device, oracle.Random(0, torch.bfloat16, "cpu"), lengths, 4, 2, 4, size)


@pytest.mark.parametrize("splits", [2, 4, 5, 8, 9, 16, 17])  # around each size of a merging group
@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_splits_are_merged(device, size, splits):
    length = splits * _SPLIT_KEYS // max(size // 128, 1) - 3
    check(device, oracle.Random(0, torch.bfloat16, "cpu"), [length, 20], 3, 1, 3, size)


@given(
    **SHAPES,
    dtype=oracle.dtypes,
    size=st.sampled_from([64, 128, 256, 512]),
    layout=st.sampled_from(["dense", "padded", "stepped"]),
    words=st.integers(1, 3),
)
def test_a_tree_mask(
    device, seed, dtype, lengths, tokens, kv_heads, group, size, layout, id_dtype, words
):
    """Against float64. The mask starts anywhere, and may end before a token's position."""
    random, requests = oracle.Random(seed, dtype, "cpu"), len(lengths)
    capacity = max(lengths, default=0) + 100
    query = random.normal(requests, tokens, kv_heads * group, size, scale=2.0)
    keys, values = random.normal(2, requests, capacity, kv_heads, size)
    firsts = torch.tensor(lengths, dtype=id_dtype) - 2
    positions = firsts[:, None] + random.integers(1, 99, requests, tokens, dtype=id_dtype)
    mask = random.integers(-(2**31), 2**31 - 1, requests, tokens, words, dtype=torch.int32)
    expected = torch.zeros_like(query, dtype=torch.float64)
    for request, first in enumerate(firsts.tolist()):
        for token, row in enumerate(mask[request].tolist()):
            bits = sum(word % 2**32 << 32 * i for i, word in enumerate(row))
            reach = range(positions[request, token] + 1)
            seen = [entry for entry in reach if entry < first or bits >> entry - first & 1]
            own = (x[request, seen].double().repeat_interleave(group, 1) for x in (keys, values))
            scores = torch.einsum("hd,lhd->hl", query[request, token].double(), next(own))
            weights = (scores * size**-0.5).softmax(1)
            expected[request, token] = torch.einsum("hl,lhd->hd", weights, next(own))

    starts = torch.arange(requests) * capacity
    tensors = (query, keys.flatten(0, 1), values.flatten(0, 1), starts, positions)
    result = mtp_ops.cached_attention(
        *(tensor.to(device) for tensor in tensors),
        max_length=capacity,
        tree_mask=oracle.lay_out(mask.to(device), layout),
        tree_starts=firsts.to(device),
    )
    tolerance = 4 * oracle.roundoff(dtype) + 2e-5
    torch.testing.assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance)


def test_positions_and_starts_out_of_range_give_zeros(device):
    query, cache = torch.ones(4, 2, 2, 64).half(), torch.ones(10, 1, 64).half()
    starts = torch.tensor([0, 8, -1, 2**40])
    positions = torch.tensor([[4, 5], [1, 2], [0, 1], [0, -7]])
    tensors = (tensor.to(device) for tensor in (query, cache, cache, starts, positions))
    result = mtp_ops.cached_attention(*tensors, max_length=5)
    assert result.mean((2, 3)).tolist() == [[1, 0], [1, 0], [0, 0], [0, 0]]


def test_opcheck(device):
    random = oracle.Random(0, torch.float16, device)
    starts, positions = torch.tensor([0, 9], device=device), torch.tensor([[3], [5]], device=device)
    arguments = (
        random.normal(2, 1, 4, 64),
        random.normal(20, 2, 64),
        random.normal(20, 2, 64),
        starts,
        positions,
    )
    torch.library.opcheck(torch.ops.mtp.cached_attention, arguments, {"max_length": 9})
    tree = positions.int()[:, :, None], starts
    torch.library.opcheck(torch.ops.mtp.cached_attention, arguments + tree, {"max_length": 9})


def test_heads_that_do_not_divide_are_refused():
    cache, zero = torch.zeros(4, 2, 8), torch.zeros(1, dtype=torch.int64)
    with pytest.raises(ValueError, match="3 heads of query must be a multiple of the 2 of keys"):
        mtp_ops.cached_attention(
            torch.zeros(1, 1, 3, 8), cache, cache, zero, zero[None], max_length=4
        )
