import pytest
import torch
from batches import as_lists, batches
from hypothesis import given
from hypothesis import strategies as st

import mtp_ops

pytestmark = pytest.mark.kernels

BEGIN, END = 3, 4
MARKERS = {"begin_think": BEGIN, "end_think": END, "relaxed_delta": 0.6}


def naive(rows, drafts, prompt, delta, top_k, gap, markers):
    """The tokens, and the delta before and after the last of them."""

    def after(token, delta):
        return dict(zip(markers, (gap, 0.0), strict=True)).get(token, delta)

    for token in prompt:
        delta = after(token, delta)
    tokens = []
    for row, draft in zip(rows, [*drafts, None], strict=True):
        best, probabilities = int(row.argmax()), row.double().softmax(0)
        near = [
            token
            for token in row.float().argsort(descending=True, stable=True)[:top_k].tolist()
            if delta > 0
            and row[token].isfinite()
            and probabilities[token] >= probabilities[best] - delta
        ]
        if draft not in (best, *near):
            return [*tokens, best], delta, after(best, delta)
        tokens.append(draft)
        delta = after(draft, delta)


@given(
    batch=batches(),
    top_k=st.sampled_from([3, 1, 2, 10**6]),
    gap=st.sampled_from([0.37109375, 0.046875, 1.5]),
    data=st.data(),
)
def test_generated_batches(device, batch, top_k, gap, data):
    random, size = batch.random, batch.size
    # Markers that occur among the drafts, where there are any.
    likely = dict.fromkeys(token for token in batch.drafts.flatten().tolist() if token >= 0)
    markers = list(dict.fromkeys([*likely, 0, 1]))[:2][:: data.draw(st.sampled_from([1, -1]))]
    pool = random.integers(0, 1, size + 2) * gap
    slots = torch.randperm(size + 4, generator=random.generator)[:size] - 1
    token = st.sampled_from([*markers, 2**30])
    prompts = [
        data.draw(st.lists(token, max_size=4)) * data.draw(st.sampled_from([1, 100]))
        for _ in range(size)
    ]
    ids = torch.tensor([token for prompt in prompts for token in prompt], dtype=torch.int64)
    lengths = torch.tensor([len(prompt) for prompt in prompts], dtype=torch.int32)
    following = random.integers(-1, 0, batch.contexts, dtype=torch.int64)

    moved = batch.moved(
        device, batch.logits, batch.drafts, pool.clone(), slots, ids, lengths, following
    )
    results = mtp_ops.accept_drafts_relaxed(
        *moved[:4], top_k=top_k, relaxed_delta=gap, begin_think=markers[0], end_think=markers[1],
        num_contexts=batch.contexts, input_ids=moved[4], seq_lens=moved[5],
        next_chunk_tokens=moved[6],
    )  # fmt: skip

    expected, deltas = [], pool.tolist()
    for index, (request, slot) in enumerate(zip(batch.requests(), slots.tolist(), strict=True)):
        if not 0 <= slot < len(pool):
            expected.append([])
            continue
        prompt = prompts[index] if index < batch.contexts else []
        tokens, before, after = naive(*request, prompt, deltas[slot], top_k, gap, markers)
        deltas[slot] = before if index < batch.contexts and following[index] >= 0 else after
        expected.append(tokens)
    assert as_lists(results, batch.drafts) == expected
    assert moved[2].tolist() == deltas


def accept(device, probabilities, drafts, deltas, **settings):
    logits = torch.tensor(probabilities, device=device).log()
    drafts, delta = torch.tensor(drafts, device=device), torch.tensor(deltas, device=device)
    slots = torch.arange(len(deltas), device=device)
    results = mtp_ops.accept_drafts_relaxed(logits, drafts, delta, slots, **MARKERS, **settings)
    return as_lists(results, drafts), delta.tolist()


def test_delta_is_a_gap_in_probability_and_only_a_thinking_row_has_one(device):
    tokens, _ = accept(device, [[0.5, 0.3, 0.2]] * 4, [[2], [2]], [0.6, 0.0], top_k=3)
    assert tokens == [[2, 0], [0]]


def test_a_tied_runner_up_fails_outside_thinking(device):
    assert accept(device, [[0.5, 0.5]] * 2, [[1]], [0.0], top_k=2)[0] == [[0]]


def test_a_marker_applies_to_the_very_next_draft(device):
    runner_up = [0.5, 0.4, 0.1, 0, 0]
    begins, ends = [0, 0, 0, 1.0, 0], [0, 0, 0, 0, 1.0]
    rows = [begins, runner_up, runner_up, ends, runner_up, runner_up]
    tokens, deltas = accept(device, rows, [[BEGIN, 1], [END, 1]], [0.0, 0.6], top_k=2)
    assert tokens == [[BEGIN, 1, 0], [END, 0]]
    assert deltas == [pytest.approx(0.6), 0.0]


def arguments(device="cpu"):
    tensors = {
        "logits": torch.randn(5, 6), "draft_tokens": torch.tensor([[1], [2]]),
        "delta": torch.zeros(4), "slots": torch.tensor([3, 0, 1]),
        "input_ids": torch.tensor([END, BEGIN, 0, 1, 0, 2]), "seq_lens": torch.tensor([2, 2, 2]),
    }  # fmt: skip
    return (
        {name: t.to(device) for name, t in tensors.items()}
        | MARKERS
        | {"top_k": 2, "num_contexts": 1}
    )


def test_opcheck(device):
    torch.library.opcheck(torch.ops.mtp.accept_drafts_relaxed, (), arguments(device))


def test_compiled_calls_update_delta(device):
    compiled = torch.compile(mtp_ops.accept_drafts_relaxed, backend="mtp", fullgraph=True)
    given_ = arguments(device)
    given_["logits"][:, 0] = 9
    for _ in range(3):
        given_["delta"].zero_()
        assert compiled(**given_)[1].tolist() == [1, 1, 1]
        assert given_["delta"].tolist() == [0, 0, 0, pytest.approx(0.6)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 0}, "top_k must be at least 1, got 0"),
        ({"relaxed_delta": -0.1}, "relaxed_delta must not be negative"),
        ({"end_think": BEGIN}, "must differ"),
        ({"seq_lens": None}, "got only input_ids"),
        ({"slots": torch.tensor([0])}, r"slots must have shape \[3\]"),
        ({"delta": torch.zeros(1).expand(4)}, "delta is written"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        mtp_ops.accept_drafts_relaxed(**arguments() | changes)
