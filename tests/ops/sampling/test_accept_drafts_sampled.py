import pytest
import torch
from batches import as_lists, batches
from frequencies import assert_follows
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, Random
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import mtp_ops

pytestmark = pytest.mark.kernels

DRAWS = 200_000
TARGET, DRAFT = [0.5, 0.3, 0.2], [0.2, 0.2, 0.6]
SLACK = 2e-5  # of fp32 sums


def distribution(row, temperature, top_k, top_p):
    row = row.double()
    if temperature == 0 or not row.max().isfinite():
        return torch.nn.functional.one_hot(row.argmax(), len(row)).double()
    if top_k:
        row = row.where(row >= row.topk(min(top_k, len(row))).values[-1], -torch.inf)
    probabilities = (row / temperature).softmax(0)
    if top_p < 1:
        ranked = probabilities.sort(descending=True).values
        probabilities[probabilities < ranked[ranked.cumsum(0) >= top_p][0]] = 0
    return probabilities / probabilities.sum()


def assert_is_rejection_sampling(tokens, rows, drafts, proposals, uniforms, settings):
    assert tokens[:-1] == drafts[: len(tokens) - 1]
    for depth in range(len(tokens)):
        weights = distribution(rows[depth], *settings)
        is_last = depth == len(tokens) - 1
        if depth == len(drafts) or not 0 <= drafts[depth] < len(weights):
            assert is_last
            continue
        draft = drafts[depth]
        proposal = (
            torch.nn.functional.one_hot(torch.tensor(draft), len(weights))
            if proposals is None
            else proposals[depth]
        )
        bar = uniforms[depth] * proposal[draft]
        assert (
            bar >= weights[draft] * (1 - SLACK) if is_last else bar < weights[draft] * (1 + SLACK)
        )
        weights = (weights - proposal).clamp(min=0)
    running, last = weights.cumsum(0), tokens[-1]
    assert weights[last] > 0
    assert (
        running[last] - weights[last] - SLACK <= uniforms[-1] * running[-1] <= running[last] + SLACK
    )


SETTINGS = st.tuples(
    st.sampled_from([1.0, 0.7, 2.5, 0.0]),
    st.sampled_from([0, 0, 1, 3, 50, 1500]),
    st.sampled_from([1.0, 1.0, 0.9137, 0.4171, 0.0013]),
)


@given(batch=batches(), sampled_drafts=st.booleans(), for_each=st.booleans(), data=st.data())
def test_generated_batches(device, batch, sampled_drafts, for_each, data):
    size, (generations, depth) = batch.size, batch.drafts.shape
    settings = (
        [data.draw(SETTINGS) for _ in range(size)]
        if for_each
        else [data.draw(SETTINGS)] * (size + 1)
    )
    values = list(zip(*settings, strict=True)) or [[]] * 3 if for_each else settings[0]
    uniforms = torch.rand(size, depth + 1, generator=batch.random.generator) ** 2
    judged = (
        batch.logits[batch.contexts :]
        .float()
        .nan_to_num(0, 9, -9)
        .unflatten(0, (generations, depth + 1))[:, :-1]
    )
    proposals = (judged + batch.random.normal(*judged.shape)).softmax(-1)

    moved = batch.moved(device, batch.logits, batch.drafts, uniforms, proposals)
    results = mtp_ops.accept_drafts_sampled(
        *moved[:2], uniforms=moved[2], draft_probs=moved[3] if sampled_drafts else None,
        num_contexts=batch.contexts,
        **dict(zip(("temperature", "top_k", "top_p"), values, strict=True)),
    )  # fmt: skip
    accepted = as_lists(results, batch.drafts)
    for index, request in enumerate(batch.requests()):
        own = proposals[index - batch.contexts] if sampled_drafts and request[1] else None
        assert_is_rejection_sampling(
            accepted[index], *request, own, uniforms[index], settings[index]
        )


@pytest.mark.parametrize("settings", [(0.7, 0, 1.0), (1.3, 5, 1.0), (1.0, 0, 0.8), (0.6, 40, 0.9)])
def test_the_filters_are_transformers(settings):
    temperature, top_k, top_p = settings
    logits = scores = torch.randn(8, 300) * 3
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 300),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    ours = torch.stack([distribution(row, *settings) for row in logits])
    torch.testing.assert_close(ours.float(), scores.softmax(1))


def sample(device, *, sampled_drafts, told=None, dtype=torch.float32, **settings):
    """The first tokens, the logits, and how often the draft passed."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.tensor(TARGET).log().to(dtype)
    proposal = torch.tensor(DRAFT).to(dtype)
    drafts = (
        proposal.float().multinomial(DRAWS, True, generator=generator)
        if sampled_drafts
        else torch.full((DRAWS,), 2)
    )
    told = proposal if told is None and sampled_drafts else told
    accepted, counts = mtp_ops.accept_drafts_sampled(
        logits.to(device).expand(2 * DRAWS, 3),
        drafts[:, None].to(device),
        draft_probs=None if told is None else told.to(device).expand(DRAWS, 1, 3),
        generator=generator,
        **settings,
    )
    return accepted[:, 0], logits, counts.float().mean().item() - 1


@pytest.mark.parametrize(("sampled_drafts", "acceptance"), [(True, 0.6), (False, 0.2)])
def test_the_distribution_is_the_targets(device, sampled_drafts, acceptance):
    tokens, _, rate = sample(device, sampled_drafts=sampled_drafts)
    assert_follows(tokens, TARGET)
    assert rate == pytest.approx(acceptance, abs=0.005)
    tokens, logits, _ = sample(
        device, sampled_drafts=sampled_drafts, dtype=torch.bfloat16, temperature=0.7
    )
    assert_follows(tokens, (logits.double() / 0.7).softmax(0))
    for settings in ({"top_k": 2}, {"top_p": 0.7}):
        assert_follows(
            sample(device, sampled_drafts=sampled_drafts, **settings)[0], [0.625, 0.375, 0]
        )


def test_the_distribution_test_fails_a_biased_sampler(device):
    """The drafts are judged against slightly other probabilities than they were drawn from."""
    tokens, _, _ = sample(device, sampled_drafts=True, told=torch.tensor([0.22, 0.2, 0.58]))
    with pytest.raises(AssertionError, match="biased"):
        assert_follows(tokens, TARGET)


def test_the_distribution_at_every_depth_of_a_wide_vocabulary(device):
    random, draws, width = Random(0, torch.float32, "cpu"), 3000, 1100
    logits = random.normal(3, width, scale=4.0)
    proposals = (logits[:2] + random.normal(2, width, scale=0.7)).softmax(1)
    drafts = proposals.multinomial(draws, True, generator=random.generator).T
    accepted, counts = mtp_ops.accept_drafts_sampled(
        logits.repeat(draws, 1).to(device), drafts.to(device),
        draft_probs=proposals.expand(draws, 2, width).to(device), generator=random.generator,
    )  # fmt: skip
    for depth in range(3):
        assert (counts > depth).sum() > 500
        assert_follows(accepted[counts > depth, depth], logits[depth].double().softmax(0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24, 1.0, torch.nan, -3.0])
def test_no_uniform_draws_an_impossible_token(device, dtype, uniform):
    logits = torch.full((2, 5000), -torch.inf, dtype=dtype, device=device)
    logits[:, 1500:3500:7] = 1
    drafts = torch.tensor([[0]], device=device)
    uniforms = torch.full((1, 2), uniform, device=device)
    results = mtp_ops.accept_drafts_sampled(logits, drafts, uniforms=uniforms)
    assert as_lists(results, drafts) == [[3495 if uniform > 0 else 1500]]


def test_a_rejection_with_nothing_left_over_draws_from_the_target(device):
    logits = torch.tensor([[-torch.inf, 0.0]] * 2, device=device)
    drafts, proposal = torch.tensor([[0]], device=device), torch.tensor([[[0, 1.0]]], device=device)
    assert as_lists(
        mtp_ops.accept_drafts_sampled(logits, drafts, draft_probs=proposal), drafts
    ) == [[1]]


def test_compiled_calls_draw_afresh(device):
    compiled = torch.compile(mtp_ops.accept_drafts_sampled, backend="mtp", fullgraph=True)
    logits, drafts = (
        torch.zeros(8, 1000, device=device),
        torch.zeros(4, 1, dtype=torch.int64, device=device),
    )
    assert len({str(compiled(logits, drafts, top_p=0.9)[0].tolist()) for _ in range(4)}) == 4


def test_opcheck(device):
    tensors = (
        torch.randn(5, 9),
        torch.tensor([[1], [2]]),
        torch.rand(3, 2),
        torch.rand(2, 1, 9),
        torch.rand(3),
    )
    arguments = tuple(tensor.to(device) for tensor in tensors)
    torch.library.opcheck(
        torch.ops.mtp.accept_drafts_sampled, arguments, {"top_k": 3, "num_contexts": 1}
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": -1}, "temperature must not be negative, got -1"),
        ({"temperature": [1.0]}, r"temperature must have shape \[2\]"),
        ({"top_k": [1, -2]}, "top_k must be at least 0, got -2"),
        ({"top_p": 1.5}, "top_p must be above 0 and at most 1, got 1.5"),
        ({"draft_probs": torch.zeros(2, 5)}, r"draft_probs must have shape \[2, 1, 5\]"),
        ({"uniforms": torch.zeros(2, 1)}, r"uniforms must have shape \[2, 2\]"),
        ({"uniforms": torch.zeros(2, 2), "generator": torch.Generator()}, "got both"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        mtp_ops.accept_drafts_sampled(torch.zeros(4, 5), torch.zeros(2, 1).int(), **changes)
