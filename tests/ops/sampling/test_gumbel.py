"""add_gumbel_noise and gumbel_sample, and heads that add the noise themselves."""

import math

import oracle
import pytest
import torch
import transformers
from batches import batches
from frequencies import assert_follows
from hypothesis import given
from hypothesis import strategies as st

import mtp_ops
from mtp_ops.ops.sampling.add_gumbel_noise import Noise, add_gumbel_noise, first_counter
from mtp_ops.ops.sampling.gumbel_sample import gumbel_sample
from mtp_ops.ops.screening import screen_bound

kernels = pytest.mark.kernels


def noise_for(shape, device, temperatures=(1.0,), seed=0):
    """The rows are positions of one seed, and the temperatures repeat."""
    places = torch.arange(math.prod(shape), device=device)
    temperatures = torch.tensor(temperatures, device=device)[places % len(temperatures)]
    start = torch.full_like(places, first_counter(seed, 0))
    return Noise(*(each.view(shape) for each in Noise(start, temperatures).after(places)[:2]))


def on_cpu(noise):
    return Noise(*(None if each is None else each.cpu() for each in noise))


def splitmix(index):
    state = index * 0x9E3779B97F4A7C15 % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    return (state ^ state >> 27) * 0x94D049BB133111EB % 2**64


def assert_near_best(tokens, scores, slack=1e-3):
    chosen, best = scores.gather(-1, tokens.cpu()[..., None])[..., 0], scores.amax(-1)
    is_exact = tokens.cpu() == scores.argmax(-1)
    assert (is_exact | (best.isfinite() & (chosen >= best - slack * (1 + best.abs())))).all()


@kernels
def test_the_noise_is_splitmix64s_with_all_32_bits_in_the_tail(device):
    assert splitmix(1) ^ splitmix(1) >> 31 == 0xE220A8397B1DCDAF  # its published first output
    width, counter = 100_003, 2**62 + 5
    tails = [((splitmix(counter + token) >> 32) + 0.5) / 2**32 for token in range(width)]
    tails = torch.tensor(tails, dtype=torch.float64)
    noise = Noise(torch.tensor(counter, device=device), torch.tensor(1.0, device=device))
    actual = add_gumbel_noise(torch.zeros(width, device=device), noise).cpu().double()
    kept = tails < 0.99  # The others are too low to win, and have fewer bits.
    torch.testing.assert_close(actual[kept], -(-(-tails[kept]).log1p()).log(), rtol=0, atol=3e-5)
    assert actual.isfinite().all() and actual.max() > 10


@kernels
@given(batch=batches(), reduced=st.booleans())
def test_noise_on_generated_rows(device, batch, reduced):
    logits, [on_device] = batch.logits, batch.moved(device, batch.logits)
    rows, width = logits.shape
    noise = noise_for((rows,), device, (1.0, 0.0, 0.3, 7.0))
    ids = torch.arange(width) * (3 if reduced else 1)
    whole = add_gumbel_noise(torch.zeros(rows, 3 * width), on_cpu(noise))
    d2t = (ids - torch.arange(width)).to(device) if reduced else None
    actual = add_gumbel_noise(on_device, noise._replace(d2t=d2t)).cpu()
    expected = logits.float() + whole[:, ids]
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-3, equal_nan=True)
    oracle.assert_same(actual[1::4], logits[1::4].float())


def kept_by_transformers(row, temperature, top_k, top_p, min_p):
    """Returns the least logit that stays. transformers would split a tie at top-p's edge."""
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    scores = transformers.LogitsProcessorList(warpers)(None, row[None].double())[0]
    return row[scores > -math.inf].min()


def check_filtered(logits, on_device, settings, seed):
    """`settings` has a temperature, top-k, top-p and min-p for each request."""
    device, columns = on_device.device, list(zip(*settings, strict=True))
    counters = noise_for(logits.shape[:2], device, seed=seed).counters
    tensors = [torch.tensor(column, device=device) for column in columns]
    tokens = gumbel_sample(on_device, counters, *tensors).cpu()
    for rows, own, picks, (temperature, top_k, top_p, min_p) in zip(
        logits.float(), counters.cpu(), tokens, settings, strict=True
    ):
        for row, counter, token in zip(rows, own, picks, strict=True):
            if not temperature or not row.max().isfinite():
                assert token == row.argmax()
                continue
            # Rounding may move a cut, so the token must win somewhere between two of them.
            loose, tight = (
                kept_by_transformers(
                    row, temperature, top_k, min(top_p * by, 1), min(min_p / by, 1)
                )
                for by in (1.001, 0.999)
            )
            scores = add_gumbel_noise(row, Noise(counter, torch.tensor(temperature)))
            best = scores[row >= tight].max()
            assert row[token] >= loose and scores[token] >= best - 1e-4 * (1 + best.abs())


FILTERS = st.tuples(
    st.sampled_from([1.0, 0.0, 0.6, 3.0]),
    st.sampled_from([0, 1, 4, 50, 2000]),
    st.sampled_from([1.0, 0.9, 0.3]),
    st.sampled_from([0.0, 0.05, 0.5, 1.0]),
)


@kernels
@given(batch=batches(), data=st.data(), group=st.sampled_from([1, 2]))
def test_filters_on_generated_rows(device, batch, data, group):
    if requests := min(len(batch.logits) // group, 4):
        logits = batch.logits[: requests * group].unflatten(0, (-1, group))
        settings = [data.draw(FILTERS) for _ in logits]
        check_filtered(logits, *batch.moved(device, logits), settings, seed=0)


@kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "width", [20001, *(pytest.param(n, marks=pytest.mark.slow) for n in (151680, 600001))]
)
def test_filters_on_wide_rows_whose_best_are_spread_or_together(device, dtype, width):
    spread = torch.randn(width) * 2
    logits = torch.stack([spread, spread.sort().values, spread.masked_fill(spread < 6, -math.inf)])
    settings = [(5.0, 3, 1.0, 0.0), (5.0, 19, 0.9, 0.0), (9.0, 140, 1.0, 0.0), (1.0, 0, 0.5, 0.01)]
    logits = logits.to(dtype).expand(len(settings), -1, -1)
    check_filtered(logits, logits.to(device), settings, seed=width)


@pytest.mark.parametrize("levels", [3, 40, 10**6])
def test_a_row_gives_the_same_token_beside_one_without_top_k(device, levels):
    """The CPU then sorts whole rows. With few levels, ties reach far past the k-th logit."""
    logits = (torch.randint(levels, (41, 1, 300)) * 4 / levels).to(device)
    counters, temperatures, _ = noise_for((41, 1), device, (1.0, 0.0, 0.5))
    top_ks, shares = torch.arange(40, -1, -1, device=device), torch.ones(41, device=device)
    arguments = logits, counters, temperatures[:, 0], top_ks, shares * 0.9, shares * 0.1
    narrowed = gumbel_sample(*(each[:40] for each in arguments))
    assert torch.equal(narrowed, gumbel_sample(*arguments)[:40])


def test_the_typical_filter_keeps_what_sample_targets_keeps(device):
    logits = torch.tensor([3.0, 2.5, 1.0, 0.0, 2.0], device=device).expand(1, 500, -1)
    settings = [torch.tensor([each], device=device) for each in (1.0, 0, 1.0, 0.0)]
    counters = noise_for((1, 500), device).counters
    tokens = gumbel_sample(logits, counters, *settings, alpha=0.3, threshold=0.09)
    expected = mtp_ops.sample_targets(logits, 1.0, 0.3, 0.09)
    assert tokens.unique().tolist() == expected.unique().tolist() == [0, 1, 4]


P, Q = torch.tensor([0.5, 0.3, 0.15, 0.05]), torch.tensor([0.3, 0.4, 0.1, 0.2])
DRAWS = 200_000


def draws(probabilities, noise):
    logits = probabilities.log().to(noise.counters.device)
    return add_gumbel_noise(logits.expand(*noise.counters.shape, -1), noise).argmax(-1)


def test_the_distribution_of_pairs_at_neighbouring_positions_and_seeds(device):
    tokens = draws(P, noise_for((DRAWS // 2, 2), device))
    assert_follows(tokens[:, 0] * 4 + tokens[:, 1], P[:, None] * P)
    others = draws(P, noise_for((DRAWS // 2, 2), device, seed=1))
    assert_follows(tokens[:, 0] * 4 + others[:, 0], P[:, None] * P)


def test_the_distribution_of_accepted_drafts_under_shared_noise(device):
    noise = noise_for((DRAWS,), device)
    passes = draws(P, noise) == draws(Q, noise)
    assert_follows(passes.long(), [1 - 0.7195, 0.7195])


@pytest.mark.kernels_and_cublas
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 9, 32, 33, 64, 100, 128, 131])
def test_a_head_adds_the_same_noise(op_device, dtype, tokens):
    """The sums are exact, so the logits are the same by any route."""
    random, rows = oracle.Random(tokens, dtype, op_device), 777 if op_device == "cpu" else 40001
    hidden, weight = random.integers(-1, 1, tokens, 64), random.integers(-2, 2, rows, 64) / 8
    bias, d2t = random.integers(-1, 1, rows), random.integers(0, 9, rows, dtype=torch.int64)
    logits = (hidden.float() @ weight.float().T + bias).cpu()
    for offsets in (None, d2t):
        noise = noise_for((tokens,), op_device, (1.0, 0.0, 50.0))._replace(d2t=offsets)
        picked = torch.ops.mtp.lm_head_argmax(hidden, weight, None, bias, *noise)
        assert_near_best(picked, add_gumbel_noise(logits, on_cpu(noise)), 1e-5)
        assert torch.equal(picked[1::3].cpu(), logits[1::3].argmax(1))


@pytest.mark.kernels_and_cublas
@pytest.mark.parametrize("tokens", [1, 20, 32])
def test_a_screen_samples_among_its_guesses(device, tokens):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("screens need Hopper")
    random = oracle.Random(0, torch.bfloat16, device)
    rows = 2000 if device == "cpu" else 40001
    hidden, weight = random.normal(tokens, 256), torch.nn.Parameter(random.normal(rows, 256) / 16)
    logits = (hidden @ weight.T).float().cpu()
    d2t = random.integers(0, 9, rows, dtype=torch.int64)
    for temperature in (0.1, 100.0):
        noise = noise_for((tokens,), device, (temperature,))._replace(d2t=d2t)
        picked = torch.ops.mtp.screened_argmax(hidden, weight, None, None, *noise, bits=4)[0].cpu()
        ahead = (logits > logits.gather(1, picked[:, None])).sum(1)
        scores = add_gumbel_noise(logits, on_cpu(noise))
        if temperature < 1:
            assert_near_best(picked, scores, 1e-2)
        else:
            assert ahead.max() < 8 * screen_bound.GUESSES
            # Its pick beats the best few, which are surely among the guesses.
            few = scores.gather(1, logits.topk(8).indices).amax(1)
            assert (scores.gather(1, picked[:, None])[:, 0] >= few - 0.1).all()


@pytest.mark.cuda
def test_a_screen_in_two_passes_gives_each_row_its_noise(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("screens need Hopper")
    monkeypatch.setattr(mtp_ops.ops.gemm.planning, "_LARGE_HEAD_BYTES", 0)
    random = oracle.Random(0, torch.bfloat16, "cuda")
    hidden, weight = random.normal(51, 256), torch.nn.Parameter(random.normal(40001, 256) / 16)
    counters, temperatures, _ = noise_for((51,), "cuda", (1.0, 5.0))

    def picks(rows):
        noise = counters[rows], temperatures[rows]
        return torch.ops.mtp.screened_argmax(hidden[rows], weight, None, None, *noise, bits=4)[0]

    assert torch.equal(picks(slice(None)), torch.cat([picks(slice(26)), picks(slice(26, None))]))


def test_noise_is_refused_where_it_would_be_dropped():
    hidden, weight, noise = torch.ones(2, 8), torch.ones(5, 8), noise_for((2,), "cpu")
    ops = torch.ops.mtp
    with pytest.raises(ValueError, match="needs bits=4, got 8"):
        ops.screened_argmax(hidden, weight, None, None, *noise, bits=8)
    with pytest.raises(ValueError, match="neither values nor logits"):
        ops.lm_head_outputs(hidden, weight, None, None, *noise, values=True)
    with pytest.raises(ValueError, match="both counters and temperatures"):
        ops.lm_head_argmax(hidden, weight, None, None, noise.counters)
    with pytest.raises(ValueError, match=r"counters must have shape \[3\]"):
        add_gumbel_noise(torch.ones(3, 5), noise)
    with pytest.raises(ValueError, match=r"d2t must have shape \[8\]"):
        add_gumbel_noise(hidden, noise._replace(d2t=noise.counters))


def test_opcheck(device):
    logits, noise = torch.randn(2, 3, 40, device=device), noise_for((2, 3), device)
    settings = [torch.full((2,), each, device=device) for each in (0.7, 5, 0.9, 0.1)]
    torch.library.opcheck(torch.ops.mtp.add_gumbel_noise, (logits, *noise))
    torch.library.opcheck(torch.ops.mtp.gumbel_sample, (logits, noise.counters, *settings))
