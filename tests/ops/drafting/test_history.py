"""``update_history`` and ``prepare_drafter_inputs``."""

import oracle
import pytest
import shared_files
import torch
from batches import id_dtypes
from hypothesis import given
from hypothesis import strategies as st

import mtp_ops

pytestmark = pytest.mark.kernels

STEP = ("past_tokens", "past_hidden", "slots", "input_ids", "hidden", "seq_lens")


def naive(step, accepted, counts, past_lens, following, contexts):
    """The pools afterwards, and the drafter's inputs."""
    tokens, states, slots, ids, hidden, lengths = (tensor.tolist() for tensor in step)
    window, blank = step[0].shape[1], [0] * step[4].shape[1]
    rows, last_rows, start = [], [], 0
    for request, (slot, length, count) in enumerate(zip(slots, lengths, counts, strict=True)):
        is_context = request < contexts
        size = length if is_context else window
        if not 0 <= slot < len(tokens) or not (is_context or 1 <= count <= length):
            rows += [(0, blank, -1)] * size
            last_rows.append(-1)
        else:
            new = slice(start, start + (length if is_context else count))
            tokens[slot] = (tokens[slot] + ids[new])[len(ids[new]) :]
            states[slot] = (states[slot] + hidden[new])[len(ids[new]) :]
            if is_context:
                newest = following[request] if following[request] >= 0 else accepted[request][0]
                own_ids, own_states, first = ids[new], hidden[new], past_lens[request]
            else:
                newest = accepted[request][count - 1]
                own_ids, own_states, first = (
                    tokens[slot],
                    states[slot],
                    past_lens[request] + count - window,
                )
            shifted = [*own_ids, newest][1:]
            rows += [(max(shifted[i], 0), own_states[i], max(first + i, -1)) for i in range(size)]
            last_rows.append(len(rows) - 1 if size else -1)
        start += length
    return [tokens, states], [[row[field] for row in rows] for field in range(3)] + [last_rows]


@given(
    seed=oracle.seeds, dtype=oracle.dtypes, id_dtype=id_dtypes, layout=oracle.layouts,
    width=st.sampled_from([8, 12, 1, 1040, 7, 0]), depth=st.integers(0, 5),
    window=st.sampled_from([3, 4, 1, 9, 0]),
    prompts=st.lists(st.integers(0, 12), max_size=4), generations=st.sampled_from([3, 1, 0, 6]),
)  # fmt: skip
def test_generated_steps(
    device, seed, dtype, id_dtype, layout, width, depth, window, prompts, generations
):
    random = oracle.Random(seed, dtype, "cpu")
    contexts, size = len(prompts), len(prompts) + generations
    lengths = torch.tensor(prompts + [depth + 1] * generations, dtype=id_dtype)
    total = int(lengths.sum())

    def ids(low, high, *shape):
        return random.integers(low, high, *shape, dtype=id_dtype)

    slots = torch.randperm(size + 4, generator=random.generator)[:size].to(id_dtype) - 1
    step = [ids(-1, 99, size + 2, window), random.normal(size + 2, window, width), slots]
    step += [ids(-1, 99, total), random.normal(total, width), lengths]
    rest = [
        ids(-1, 99, size, depth + 1),
        ids(0, depth + 2, size),
        ids(0, 9, size),
        ids(-1, 1, contexts),
    ]
    pools, expected = naive(step, *(tensor.tolist() for tensor in rest), contexts)

    step, (accepted, counts, past_lens, following) = (
        [oracle.lay_out(tensor.to(device), layout) for tensor in group] for group in (step, rest)
    )
    mtp_ops.update_history(*step, counts, num_contexts=contexts)
    assert [pool.tolist() for pool in step[:2]] == pools
    inputs = mtp_ops.prepare_drafter_inputs(
        *step,
        accepted,
        counts,
        past_lens=past_lens,
        next_chunk_tokens=following,
        num_contexts=contexts,
    )
    assert [tensor.tolist() for tensor in inputs] == expected
    assert [tensor.dtype for tensor in inputs] == [id_dtype, dtype, id_dtype, id_dtype]


def from_vector(case, device):
    def tensor(name, dtype=torch.int32):
        return torch.tensor(case[name], dtype=dtype, device=device)

    slots = torch.arange(len(case["seq_lens"]), device=device)
    step = [tensor("past_tokens"), tensor("past_hidden_states", torch.float32), slots]
    return [
        *step,
        tensor("input_ids"),
        tensor("hidden_states", torch.float32),
        tensor("seq_lens"),
    ], tensor


def test_tensorrt_llms_vectors(device):
    for case, expected in shared_files.mtp_vectors("update_mtp_hidden_states"):
        step, tensor = from_vector(case, device)
        mtp_ops.update_history(
            *step, tensor("num_accepted_tokens"), num_contexts=case["num_contexts"]
        )
        assert step[0].tolist() == expected["past_tokens"]
        assert step[1].tolist() == expected["past_hidden_states"]
    for case, expected in shared_files.mtp_vectors("prepare_drafter_inputs"):
        step, tensor = from_vector(case, device)
        inputs = mtp_ops.prepare_drafter_inputs(
            *step, tensor("accepted_tokens"), tensor("num_accepted_tokens"),
            past_lens=tensor("position_ids")[step[5].cumsum(0) - step[5]],
            num_contexts=case["num_contexts"],
        )  # fmt: skip
        assert inputs.ids.tolist() == expected["input_ids"]
        assert inputs.hidden.tolist() == expected["hidden_states"]


def arguments(device="cpu", lengths=(3, 3)):
    """A prompt of three tokens, and a generation request with two drafts."""
    tensors = {
        "past_tokens": torch.tensor([[11, 12], [0, 0]]), "past_hidden": torch.ones(2, 2, 8),
        "slots": torch.tensor([1, 0]), "input_ids": torch.tensor([10, 11, 12, 13, 14, 15]),
        "hidden": torch.randn(6, 8), "seq_lens": torch.tensor(lengths),
        "accepted_tokens": torch.tensor([[13, -1, -1], [20, -1, -1]]),
        "num_accepted": torch.tensor([1, 1]), "past_lens": torch.tensor([0, 3]),
    }  # fmt: skip
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {"num_contexts": 1}


def both(given_):
    step = [given_[name] for name in (*STEP, "num_accepted")]
    mtp_ops.update_history(*step, num_contexts=given_["num_contexts"])
    return mtp_ops.prepare_drafter_inputs(**given_)


def test_a_prefill_beside_a_rejection_when_compiled(device):
    compiled = torch.compile(both, backend="mtp", fullgraph=True)
    given_ = arguments(device)
    for _ in range(3):
        given_["past_tokens"][0] = torch.tensor([11, 12])
        inputs = compiled(given_)
        assert given_["past_tokens"].tolist() == [[12, 13], [11, 12]]
        assert inputs.ids.tolist() == [11, 12, 13, 13, 20]
        assert inputs.positions.tolist() == [0, 1, 2, 2, 3]
        assert inputs.last_rows.tolist() == [2, 4]


@pytest.mark.parametrize("lengths", [(2**62, 2**62), (-5, 99), (7, 3)])
def test_lengths_out_of_range_are_skipped(device, lengths):
    given_ = arguments(device, lengths)
    inputs = both(given_)
    assert given_["past_tokens"].tolist() == [[11, 12], [0, 0]]
    assert inputs.positions.tolist()[:3] == [-1] * 3
    assert inputs.last_rows[0] == -1


def test_more_requests_than_one_round_of_the_scan(device):
    size = 700
    lengths = torch.arange(size, device=device) % 3 + 1
    ids = torch.arange(int(lengths.sum()), device=device)
    pools = ids.new_zeros(size, 1), torch.zeros(size, 1, 1, device=device)
    step = (*pools, torch.arange(size, device=device), ids, ids.float()[:, None], lengths)
    mtp_ops.update_history(*step, lengths, num_contexts=size)
    inputs = mtp_ops.prepare_drafter_inputs(
        *step, pools[0] + 1, lengths, past_lens=lengths * 0, num_contexts=size
    )
    assert torch.equal(inputs.ids, ids + 1)
    assert torch.equal(inputs.last_rows, lengths.cumsum(0) - 1)


@pytest.mark.cuda
def test_offsets_past_32_bits():
    rows = 300_000
    hidden = torch.zeros(rows, 7168, dtype=torch.bfloat16, device="cuda")
    hidden[-1] = 5
    ids, one = torch.arange(rows, device="cuda"), torch.ones(1, dtype=torch.int64, device="cuda")
    step = (ids.new_zeros(2, 1), hidden.new_zeros(2, 1, 7168), one, ids, hidden, one * rows)
    mtp_ops.update_history(*step, one, num_contexts=1)
    inputs = mtp_ops.prepare_drafter_inputs(*step, one[None], one, past_lens=one, num_contexts=1)
    assert torch.equal(step[1][1, 0], hidden[-1])
    assert torch.equal(inputs.hidden, hidden)


def test_opcheck(device):
    given_ = arguments(device)
    torch.library.opcheck(torch.ops.mtp.prepare_drafter_inputs, (), given_)
    step = tuple(given_[name] for name in (*STEP, "num_accepted"))
    torch.library.opcheck(torch.ops.mtp.update_history, step, {"num_contexts": 1})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"past_hidden": torch.zeros(2, 3, 8)},
            ValueError,
            r"past_hidden must have shape \[2, 2, 8\]",
        ),
        ({"past_hidden": torch.zeros(2, 2, 8).half()}, TypeError, "past_hidden must have dtype"),
        ({"past_hidden": torch.zeros(8).expand(2, 2, 8)}, ValueError, "past_hidden is written"),
        ({"input_ids": torch.zeros(5).int()}, ValueError, r"input_ids must have shape \[6\]"),
        ({"num_accepted": torch.zeros(2)}, TypeError, "num_accepted must have dtype"),
        ({"num_contexts": 3}, ValueError, "num_contexts must be from 0 to the 2 requests, got 3"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(changes, error, message):
    given_ = arguments() | changes
    with pytest.raises(error, match=message):
        both(given_)
    assert given_["past_tokens"].tolist() == [[11, 12], [0, 0]]


def test_generation_rows_must_match_the_accepted_tokens():
    with pytest.raises(ValueError, match="hidden must have 7 rows for each of 1 generation"):
        both(arguments() | {"accepted_tokens": torch.zeros(2, 7).int()})
