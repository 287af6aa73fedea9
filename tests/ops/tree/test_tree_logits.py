"""topk_logprobs and sample_targets."""

import math

import oracle
import pytest
import torch
from batches import batches
from frequencies import assert_follows
from hypothesis import given
from hypothesis import strategies as st

import mtp_ops

pytestmark = pytest.mark.kernels


def check_topk(logits, on_device, k):
    logprobs, ids = mtp_ops.topk_logprobs(on_device, k)
    expected = logits.double().argsort(dim=-1, descending=True, stable=True)[..., :k]
    oracle.assert_same(ids.cpu(), expected)
    exact = logits.double().log_softmax(-1).gather(-1, expected).float()
    torch.testing.assert_close(logprobs.cpu(), exact, rtol=1e-5, atol=2e-5, equal_nan=True)
    assert not (logprobs > 0).any()


@given(batch=batches(), k=st.sampled_from([8, 1, 3, 17, 64, 0]))
def test_topk_of_generated_rows(device, batch, k):
    check_topk(batch.logits, *batch.moved(device, batch.logits), min(k, batch.logits.shape[1]))


@pytest.mark.parametrize("width", [64, 1030, 70000, 600001])
@pytest.mark.parametrize("k", [10, 64])
def test_topk_of_hard_rows(device, width, k):
    rising = torch.arange(width) / 64
    few = torch.full((width,), -math.inf).index_fill(0, torch.tensor([5, width - 1]), 1.0)
    zeros = torch.zeros(width).copysign(rising % 2 - 1)
    rows = [rising, -rising, rising % 16, few, zeros, few * -math.inf, few - math.inf]
    logits = torch.stack(rows)[:, None]
    check_topk(logits, logits.to(device), k)


def test_topk_of_a_long_row_of_equal_values(device):
    logits = torch.full((1, 130000), -9.0).index_fill(1, torch.tensor([0]), 0.0)
    check_topk(logits, logits.to(device), 2)


def distribution(row, temperature, alpha=1.0, threshold=0.0, top_k=0):
    row = row.double()
    if temperature < 1e-6 or not row.max().isfinite():
        return torch.zeros_like(row).index_fill(0, row.argmax(), 1), 0.0
    if 0 < top_k < len(row):
        row = row.where(row >= row.topk(top_k).values[-1], -math.inf)
    p = (row / temperature).softmax(0)
    entropy = -(p[p > 0] * p[p > 0].log()).sum()
    least = min(threshold, alpha * math.exp(-entropy))
    # How much probability lies so close to the cut that rounding could move it.
    doubtful = p[(p - least).abs() < 1e-4 * least].sum()
    p = p.where((p >= least) | (p == p.max()), 0)
    return p / p.sum(), doubtful


@given(
    batch=batches(),
    data=st.data(),
    per_request=st.booleans(),
    group=st.sampled_from([1, 2]),
)
def test_draws_from_generated_rows(device, batch, data, per_request, group):
    logits = batch.logits[: min(len(batch.logits) // group, 6) * group].unflatten(0, (-1, group))
    options = {
        "temperature": [1.0, 0.0, 1e-7, 0.6, 3.0],
        "alpha": [0.3, 1.1, 0.0, 50.0],
        "threshold": [0.09, 0.0, 0.001, 0.99],
        "top_k": [0, 0, 4],
    }
    size = len(logits) if per_request else 1
    settings = {
        name: data.draw(st.lists(st.sampled_from(values), min_size=size, max_size=size))
        for name, values in options.items()
    }
    uniforms = batch.random.integers(-1, 21, *logits.shape[:2], dtype=torch.float32) / 20
    moved, shares = batch.moved(device, logits, uniforms)
    passed = {name: values if per_request else values[0] for name, values in settings.items()}
    tokens = mtp_ops.sample_targets(moved, uniforms=shares, **passed).cpu()
    assert (tokens.shape, tokens.dtype) == (uniforms.shape, torch.int64)
    for b, j in torch.cartesian_prod(torch.arange(len(logits)), torch.arange(group)).tolist():
        own = {name: values[b * per_request] for name, values in settings.items()}
        (p, doubtful), token = distribution(logits[b, j], **own), tokens[b, j]
        if not doubtful:
            assert p[token] > 0
            assert (
                p[:token].sum() - 1e-4 <= uniforms[b, j].clamp(0, 1) <= p[: token + 1].sum() + 1e-4
            )


def test_the_first_token_whose_sum_reaches_the_number(device):
    logits = torch.tensor([[-math.inf, 0, 0, -math.inf, 0, 0, -math.inf]] * 5, device=device)
    uniforms = torch.tensor([0, 0.25, 0.26, 0.5, 1], device=device)
    assert mtp_ops.sample_targets(logits, 1.0, uniforms=uniforms).tolist() == [1, 1, 2, 2, 5]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.7}, [0.625, 0.375, 0]),
        ({"threshold": 0.25, "alpha": 9}, [0.625, 0.375, 0]),
        ({"threshold": 0.9, "alpha": 0.7}, [0.625, 0.375, 0]),  # e^-entropy is 0.357
        ({"threshold": 0.9, "alpha": 0.5}, [0.5, 0.3, 0.2]),
        ({"threshold": 0.9, "alpha": 9}, [1, 0, 0]),
    ],
)
def test_the_distribution(device, settings, expected):
    logits = torch.tensor([0.5, 0.3, 0.2], device=device).log().mul(0.7).expand(50000, 3)
    generator = torch.Generator().manual_seed(0)
    assert_follows(mtp_ops.sample_targets(logits, 0.7, generator=generator, **settings), expected)


def test_opcheck(device):
    logits, settings = torch.randn(2, 3, 9, device=device), torch.rand(2, device=device)
    torch.library.opcheck(torch.ops.mtp.topk_logprobs, (logits, 4))
    arguments = (logits, logits[..., 0].abs(), settings, None, None, settings, settings)
    torch.library.opcheck(torch.ops.mtp.sample_targets, arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mtp_ops.topk_logprobs(x, 65), "k must be at most 64, got 65"),
        (lambda x: mtp_ops.topk_logprobs(x[:, :3], 4), "at most the 3 columns of logits"),
        (lambda x: mtp_ops.sample_targets(x, -1), "temperature must not be negative"),
        (lambda x: mtp_ops.sample_targets(x, 1, threshold=math.nan), "threshold must not be"),
        (lambda x: mtp_ops.sample_targets(x, 1, alpha=[1, 2, 3]), r"alpha must have shape \[2\]"),
        (lambda x: mtp_ops.sample_targets(x, 0, uniforms=x), r"uniforms must have shape \[2\]"),
        (lambda x: mtp_ops.sample_targets(x, 0, top_k=[1]), r"top_k must have shape \[2\]"),
        (lambda x: mtp_ops.sample_targets(x, 1, uniforms=x), r"uniforms must have shape \[2\]"),
    ],
)
def test_faults_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 99))
