"""``indexer_topk`` as it is dispatched. test_topk_paths.py forces each launch."""

import runpy
import sys

import oracle
import pytest
import topk_cases as cases
import torch
from hypothesis import given
from hypothesis import strategies as st
from repository import ROOT

import mtp_ops

marked_blanks = cases.marked_blanks


def run(scores, k, device, **settings):
    """On whole rows."""
    lengths = [scores.shape[1]] * len(scores)
    seq_lens = torch.tensor(lengths, device=device)
    columns = mtp_ops.indexer_topk(scores.to(device), seq_lens, k, **settings)
    assert columns.shape == (len(scores), k)
    cases.check(scores, lengths, columns, settings.get("deterministic", False))
    return columns


@given(
    seed=oracle.seeds,
    law=st.sampled_from(cases.LAWS),
    width=st.sampled_from([5000, 0, 1, 7, 257, 1023, 4096, 8193, 20001, 40000]),
    k=st.sampled_from([512, 0, 1, 5, 100, 1024, 2048, 4097, 12000]),
    requests=st.sampled_from([2, 1, 0, 5]),
    next_n=st.sampled_from([1, 4]),
    ratio=st.sampled_from([1, 4]),
    hinted=st.booleans(),
    deterministic=st.booleans(),
    dtype=oracle.dtypes,
    layout=oracle.layouts,
    id_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_batch(
    device,
    seed,
    law,
    width,
    k,
    requests,
    next_n,
    ratio,
    hinted,
    deterministic,
    dtype,
    layout,
    id_dtype,
):
    torch.manual_seed(seed)
    choices = torch.tensor([width, width, width - 3, width // 2, width + 9, k - 1, k, k + 1, 0, -5])
    seq_lens = choices[torch.randint(len(choices), (requests,))] * ratio
    lengths = cases.lengths_of(seq_lens.tolist(), width, next_n, ratio)
    scores = cases.rows.draw(law, len(lengths) + 1, width + 2, dtype, "cpu")[1:, 2:].contiguous()
    cases.spoil_tails(scores, lengths)
    hint = torch.randint(-2, width + 2, (requests, k))
    seq_lens, hint = (oracle.lay_out(t.to(device, id_dtype), layout) for t in (seq_lens, hint))
    logits = oracle.lay_out(scores.to(device), layout)
    columns = mtp_ops.indexer_topk(
        logits, seq_lens, k, next_n=next_n, compress_ratio=ratio,
        hint=hint if hinted else None, deterministic=deterministic,
    )  # fmt: skip
    assert columns.shape == (len(lengths), k)
    cases.check(scores, lengths, columns, deterministic)
    oracle.assert_same(logits.cpu(), scores)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize(("width", "k"), [(4096, 1024), (32768, 2048), (131072, 512)])
def test_every_law(device, dtype, width, k):
    scores = torch.cat([cases.rows.draw(law, 1, width, dtype, "cpu") for law in cases.LAWS])
    for part in (scores, *scores.split(4)):
        run(part, k, device, deterministic=True)


@pytest.mark.parametrize("law", ["beta", "10 + 0.1 g", "ties, then the best"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_hint_changes_the_result(device, law, dtype):
    scores, k = cases.rows.draw(law, 2, 131072, dtype, "cpu"), 512
    for hint in (scores.topk(k).indices, torch.full((2, k), 2**31 - 1)):
        run(scores, k, device, hint=hint.to(device), deterministic=True)


@pytest.mark.parametrize("k", [512, 1024, 2048])
@pytest.mark.parametrize(("rows", "width"), [(1, 262144), (33, 131072)])
def test_one_block_with_too_many_candidates(device, rows, width, k):
    scores = cases.with_plateau(torch.randn(rows, width), k, 8500)
    run(scores, k, device)
    run(scores.bfloat16(), k, device, deterministic=True)


def test_adjacent_floats(device):
    steps = torch.randperm(8192)
    columns = run(1 + steps[None] * 2.0**-23, 2048, device)
    assert sorted(steps[columns[0].cpu()].tolist()) == list(range(6144, 8192))


def test_a_million_columns(op_device):
    for law, dtype in (("beta", torch.float32), ("beta", torch.bfloat16), ("equal", torch.float16)):
        run(cases.rows.draw(law, 1, 2**20 + 3, dtype, "cpu"), 2048, op_device, deterministic=True)


def test_extreme_lengths(device):
    seq_lens = torch.tensor([2**63 - 1, -(2**63), 2**32 + 2], device=device)
    scores = torch.randn(6, 300)
    columns = mtp_ops.indexer_topk(scores.to(device), seq_lens, 8, next_n=2)
    cases.check(scores, [300, 300, 0, 0, 300, 300], columns)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("rows", "width"), [(64, 262144), (1024, 4096), (1024, 32768), (70000, 300)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_rows(rows, width, dtype):
    scores, k = cases.rows.draw("beta", rows, width, dtype, "cuda"), min(2048, width // 2)
    seq_lens = torch.full((rows,), width, device="cuda")
    cases.rows.check(scores, mtp_ops.indexer_topk(scores, seq_lens, k))


@pytest.mark.cuda
def test_rows_past_32_bits():
    scores = torch.empty(3, 2**30 + 8, dtype=torch.bfloat16, device="cuda")[:, :50000].normal_()
    run(scores, 512, "cuda", deterministic=True)
    cases.rows.check(scores, torch.ops.mtp.topk(scores, 512)[1])


@pytest.mark.cuda
@pytest.mark.parametrize("path", ["auto", "portable"])
def test_a_graph_follows_the_lengths(monkeypatch, path):
    monkeypatch.setenv("MTP_OPS_PATH", path)
    scores = torch.randn(4, 300000, device="cuda")
    seq_lens, hint = (torch.zeros(s, dtype=torch.int32, device="cuda") for s in (2, (2, 512)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        columns = mtp_ops.indexer_topk(scores, seq_lens, 512, next_n=2, hint=hint)
        hint.copy_(columns[1::2])
    for tokens in ([0, 513], [300000, 9001], [700, 299999], [702, 300000], [1, 140000]):
        seq_lens.copy_(torch.tensor(tokens))
        graph.replay()
        cases.check(scores, cases.lengths_of(tokens, 300000, next_n=2), columns)


def test_opcheck(device):
    scores, seq_lens = torch.randn(4, 3000, device=device), torch.tensor([2500, 9], device=device)
    arguments = scores, seq_lens, 16, seq_lens.new_zeros(2, 16)
    settings = {"next_n": 2, "deterministic": True}
    torch.library.opcheck(torch.ops.mtp.indexer_topk, arguments, settings)
    torch.library.opcheck(torch.ops.mtp.topk, (scores, 16, False))


def test_it_compiles_once_for_all_sizes(device):
    def select(scores, seq_lens):
        return mtp_ops.indexer_topk(scores * 2, seq_lens, 64, next_n=2, deterministic=True)

    compiled = torch.compile(select, backend="mtp", fullgraph=True, dynamic=True)
    for stance, requests, width in (("default", 3, 3000), ("fail_on_recompile", 5, 50)):
        scores = torch.randn(2 * requests, width, device=device)
        seq_lens = torch.randint(width, (requests,), device=device)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(scores, seq_lens), select(scores, seq_lens))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.ones(4, 9).long()}, TypeError, "logits must have dtype"),
        ({"logits": torch.ones(9)}, ValueError, r"logits must have shape \[rows, N\]"),
        ({"seq_lens": [1, 2]}, TypeError, "seq_lens must be a"),
        ({"seq_lens": torch.ones(4)}, TypeError, "seq_lens must have dtype"),
        ({"next_n": 2}, ValueError, r"seq_lens must have shape \[2\]"),
        ({"next_n": 3}, ValueError, "4 rows of logits must be a multiple of next_n, got 3"),
        ({"next_n": 0}, ValueError, "next_n must be at least 1, got 0"),
        ({"k": -1}, ValueError, "k must be at least 0, got -1"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"compress_ratio": 2}, ValueError, "compress_ratio must be 1 or 4, got 2"),
        ({"hint": torch.ones(4, 3).int()}, ValueError, r"hint must have shape \[4, 2\]"),
        ({"deterministic": 1}, TypeError, "deterministic must be True or False"),
    ],
)
def test_faults_are_named(change, error, message):
    arguments = {"logits": torch.ones(4, 9), "seq_lens": torch.ones(4).int(), "k": 2}
    with pytest.raises(error, match=message):
        mtp_ops.indexer_topk(**arguments | change)


def test_the_example(monkeypatch, capsys, device):
    monkeypatch.setattr(sys, "argv", ["indexer_loop.py", "--device", device])
    runpy.run_path(str(ROOT / "examples/indexer_loop.py"), run_name="__main__")
    assert capsys.readouterr().out.count("scores are torch.topk's: True") == 4
