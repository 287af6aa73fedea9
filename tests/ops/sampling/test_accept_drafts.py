import pytest
import shared_files
import torch
from batches import as_lists, batches
from hypothesis import given
from oracle import Random

import compile_passes
import mtp_ops

pytestmark = pytest.mark.kernels


def naive(rows, drafts):
    tokens = []
    for row, draft in zip(rows, [*drafts, None], strict=True):
        tokens.append(int(row.argmax()))
        if tokens[-1] != draft:
            return tokens


@given(batch=batches())
def test_generated_batches(device, batch):
    logits, drafts = batch.moved(device, batch.logits, batch.drafts)
    results = mtp_ops.accept_drafts(logits, drafts, num_contexts=batch.contexts)
    assert as_lists(results, drafts) == [naive(*request) for request in batch.requests()]


def test_tensorrt_llms_vectors(device):
    for given_, expected in shared_files.mtp_vectors("sample_and_accept_draft_tokens"):
        logits = torch.tensor(given_["logits"], dtype=torch.float32, device=device)
        drafts = torch.tensor(given_["draft_tokens"], dtype=torch.int32, device=device)
        drafts = drafts.view(-1, given_["num_modules"])
        results = mtp_ops.accept_drafts(logits, drafts, num_contexts=given_["num_contexts"])
        assert as_lists(results, drafts) == expected["accepted_tokens"]
        assert results[1].tolist() == expected["num_accepted_tokens"]


def every_op(logits, drafts, contexts):
    size = contexts + len(drafts)
    delta, slots = torch.full((size,), 0.5, device=logits.device), torch.arange(size).to(drafts)
    yield mtp_ops.accept_drafts(logits, drafts, num_contexts=contexts)
    yield mtp_ops.accept_drafts_sampled(logits, drafts, top_k=1, num_contexts=contexts)
    yield mtp_ops.accept_drafts_relaxed(
        logits, drafts, delta, slots,
        top_k=3, relaxed_delta=0.5, begin_think=900, end_think=901, num_contexts=contexts,
    )  # fmt: skip


@pytest.mark.parametrize("vocabulary", [3, 100, 511])
def test_every_id_can_win(device, vocabulary):
    drafts = torch.zeros(0, 2, dtype=torch.int32, device=device)
    for results in every_op(torch.eye(vocabulary, device=device), drafts, vocabulary):
        assert as_lists(results, drafts) == [[token] for token in range(vocabulary)]


def test_rows_without_a_distribution_still_commit_a_token(device):
    logits = torch.zeros(6, 130, device=device)
    logits[0], logits[1, 77], logits[2], logits[3, [9, 99]] = (
        torch.nan,
        torch.nan,
        -torch.inf,
        torch.inf,
    )
    logits[4:] = torch.nan
    drafts = torch.tensor([[5]], device=device)
    for results in every_op(logits, drafts, 4):
        assert as_lists(results, drafts) == [[0], [77], [0], [9], [0]]


@pytest.mark.cuda
def test_offsets_past_32_bits():
    logits = torch.zeros(16700, 129280, dtype=torch.bfloat16, device="cuda")
    winners = torch.arange(16700, device="cuda") * 7
    logits.scatter_(1, winners[:, None], 30.0)
    drafts = winners.view(-1, 4)[:, :3]
    for accepted, _ in every_op(logits, drafts, 0):
        assert torch.equal(accepted, winners.view(-1, 4))


@pytest.mark.parametrize("widen", [False, True])
def test_the_head_compiles_into_it_and_writes_no_logits(device, widen):
    random = Random(0, torch.bfloat16, device)
    hidden, weight = random.integers(-2, 2, 9, 64), random.integers(-2, 2, 300, 64)
    drafts = (hidden @ weight.T).argmax(-1)[1:].view(2, 4)[:, :3].clone()
    drafts[1, 1] += 1

    def verify(hidden, weight, drafts):
        logits = torch.nn.functional.linear(hidden, weight)
        return mtp_ops.accept_drafts(logits.float() if widen else logits, drafts, num_contexts=1)

    compiled = torch.compile(verify, backend="mtp", fullgraph=True)
    with compile_passes.record() as report, torch.profiler.profile() as profile:
        results = compiled(hidden, weight, drafts)
    assert report.fusions == {"lm_head_argmax": 1}
    called = {event.name for event in profile.events()}
    assert "mtp::lm_head_argmax" in called
    assert "mtp::lm_head_outputs" not in called
    assert results[1].tolist() == [1, 4, 2]
    assert torch.equal(results[0], verify(hidden, weight, drafts)[0])


def test_opcheck(device):
    logits, drafts = torch.randn(7, 9, device=device), torch.randint(9, (2, 2), device=device)
    torch.library.opcheck(torch.ops.mtp.accept_drafts, (logits, drafts), {"num_contexts": 1})
    torch.library.opcheck(
        torch.ops.mtp.accept_tokens, (logits.argmax(1), drafts), {"num_contexts": 1}
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.zeros(7, 5)}, ValueError, "logits must have 6 rows .* got 7"),
        ({"logits": torch.zeros(2, 3, 5)}, ValueError, r"logits must have shape \[rows, V\]"),
        ({"logits": torch.zeros(6, 0)}, ValueError, "at least one column"),
        ({"logits": torch.zeros(6, 5).double()}, TypeError, "logits .* torch.float64"),
        ({"draft_tokens": torch.zeros(2, 2)}, TypeError, "draft_tokens .* torch.float32"),
        ({"draft_tokens": torch.zeros(4).int()}, ValueError, r"draft_tokens .* \[G, K\]"),
        ({"draft_tokens": torch.zeros(1, 256).int()}, ValueError, "at most 255 columns"),
        ({"draft_tokens": [[0, 0]]}, TypeError, "draft_tokens must be a tensor"),
        ({"num_contexts": -1}, ValueError, "num_contexts must be at least 0, got -1"),
        ({"num_contexts": 1.0}, TypeError, "num_contexts must be an integer"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        mtp_ops.accept_drafts(
            **{"logits": torch.zeros(6, 5), "draft_tokens": torch.zeros(2, 2).int(), **changes}
        )
