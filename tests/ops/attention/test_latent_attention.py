import oracle
import pytest
import torch
from batches import id_dtypes
from hypothesis import given
from hypothesis import strategies as st

import mtp_ops
from mtp_ops.ops.attention import latent_attention as op
from mtp_ops.runtime import bindings

pytestmark = pytest.mark.kernels
SCALE = 0.07


def check(
    device, random, lengths, tokens, heads, sizes=(512, 64), block_size=16, words=0,
    layout="dense", id_dtype=torch.int64,
):  # fmt: skip
    """Against float64. Entries past a request's last position hold NaN."""
    requests, (rank, rotated) = len(lengths), sizes
    width = -(-(max(lengths, default=0) + 2 * tokens) // block_size)
    table = torch.randperm(requests * width, generator=random.generator).view(requests, width)
    query = random.normal(requests, tokens, heads, rank + rotated)
    cache = random.normal(requests * width * block_size + 1, 1, rank + rotated)
    firsts = torch.tensor(lengths, dtype=torch.int64)
    positions = firsts[:, None] + 2 * torch.arange(tokens)
    positions[random.integers(0, 5, *positions.shape) == 0] = -1
    mask = random.integers(-(2**31), 2**31 - 1, requests, tokens, words, dtype=torch.int32)
    expected = torch.zeros(requests, tokens, heads, rank, dtype=torch.float64)
    for request, first in enumerate(lengths):
        entries = (table[request, :, None] * block_size + torch.arange(block_size)).flatten()
        cache[entries[positions[request].max() + 1 :]] = torch.nan
        for token, row in enumerate(mask[request].tolist()):
            bits = sum(word % 2**32 << 32 * i for i, word in enumerate(row)) if words else -1
            reach = range(positions[request, token] + 1)
            seen = entries[[p for p in reach if p < first or bits >> p - first & 1]]
            keys = cache[seen, 0].double()
            weights = (query[request, token].double() @ keys.T * SCALE).softmax(1)
            expected[request, token] = weights @ keys[:, :rank]

    def moved(tensor):
        tensor = tensor.to(id_dtype) if tensor.dtype == torch.int64 else tensor
        return oracle.lay_out(tensor.to(device), layout)

    tensors = *query.split(sizes, 3), *cache.split(sizes, 2), positions, table
    tree = {"tree_mask": moved(mask), "tree_starts": moved(firsts)} if words else {}
    result = mtp_ops.latent_attention(
        *map(moved, tensors), scale=SCALE, block_size=block_size, **tree
    )
    assert result.dtype == query.dtype
    assert result.is_contiguous()
    tolerance = 4 * oracle.roundoff(query.dtype) + 2e-5
    torch.testing.assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance)


def force(monkeypatch, tiles, splits):
    if tiles == op.HOPPER_TILES and not bindings.device_of(torch.empty(0, device="cuda")).hopper:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(op, "plan", lambda *_: (tiles, splits))


SHAPES = {
    "seed": oracle.seeds,
    "lengths": st.lists(st.sampled_from([130, 0, 1, 27, 31, 32, 63, 300]), max_size=3),
    "tokens": st.sampled_from([4, 1, 19, 35]),
    "heads": st.sampled_from([20, 1, 3, 16]),
    "words": st.integers(0, 2),
    "id_dtype": id_dtypes,
}


@given(
    **SHAPES,
    dtype=st.sampled_from(oracle.DTYPES[1:]),
    block_size=st.sampled_from([16, 1, 4, 64]),
    layout=st.sampled_from(["dense", "padded"]),
)
def test_generated_shapes(device, seed, dtype, **case):
    check(device, oracle.Random(seed, dtype, "cpu"), **case)


@given(
    **SHAPES,
    dtype=oracle.dtypes,
    sizes=st.sampled_from([(40, 8), (7, 3), (512, 64)]),
    block_size=st.sampled_from([16, 3]),
    layout=oracle.layouts,
)
def test_the_torch_path(device, seed, dtype, **case):
    check(device, oracle.Random(seed, dtype, "cpu"), **case)


@pytest.mark.cuda
@pytest.mark.parametrize("splits", [1, 2, 5, 33, op.MAX_SPLITS])
@pytest.mark.parametrize("tiles", range(1, op.HOPPER_TILES + 1))
def test_every_plan(monkeypatch, tiles, splits):
    force(monkeypatch, tiles, splits)
    check("cuda", oracle.Random(0, torch.bfloat16, "cpu"), [4200, 20], 4, 20, words=splits % 2)


@pytest.mark.cuda
@given(**SHAPES, dtype=st.sampled_from(oracle.DTYPES[1:]), splits=st.integers(1, 3))
def test_generated_shapes_on_hoppers_kernel(seed, dtype, splits, **case):
    with pytest.MonkeyPatch.context() as patches:
        force(patches, op.HOPPER_TILES, splits)
        check("cuda", oracle.Random(seed, dtype, "cpu"), block_size=16 ** (seed % 2), **case)


def arguments(device, entries=40):
    random = oracle.Random(0, torch.bfloat16, device)
    queries = random.normal(1, 3, 2, 512), random.normal(1, 3, 2, 64)
    caches = random.normal(entries, 1, 512), random.normal(entries, 1, 64)
    return *queries, *caches


def test_values_out_of_range_stay_inside_the_cache(device):
    tensors = arguments(device)
    positions = torch.tensor([[47, 48, 2**40]], device=device)

    def attend(blocks):
        table = torch.tensor([blocks], device=device)
        return mtp_ops.latent_attention(*tensors, positions, table, scale=SCALE)

    result = attend([-5, 2**62, 2])
    oracle.assert_same(result, attend([0, 3, 2]))
    assert result[0, 0].isfinite().all()
    assert result[0, 0].any()
    assert not result[0, 1:].any()


@pytest.mark.parametrize("entries", [40, 0])
def test_opcheck(device, entries):
    places = [torch.tensor([each], device=device) for each in ([17, -1, 3], [1, 0])]
    tensors = *arguments(device, entries), *places
    torch.library.opcheck(torch.ops.mtp.latent_attention, tensors, {"scale": SCALE})


def test_wrong_arguments_are_named():
    query, rotated, latents, keys = arguments("cpu")
    places = torch.zeros(1, 3, dtype=torch.int64), torch.zeros(1, 2, dtype=torch.int64)
    two_heads = latents.repeat(1, 2, 1), keys.repeat(1, 2, 1)
    with pytest.raises(ValueError, match=r"latents must have shape .* since all heads share"):
        mtp_ops.latent_attention(query, rotated, *two_heads, *places, scale=1)
    with pytest.raises(ValueError, match="rotated_keys must have shape"):
        mtp_ops.latent_attention(query, rotated, latents, latents, *places, scale=1)
    with pytest.raises(ValueError, match="give both tree_mask and tree_starts"):
        mtp_ops.latent_attention(
            query, rotated, latents, keys, *places, scale=1, tree_starts=places[0][:, 0]
        )
