import subprocess
import sys

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import Random, assert_same, assert_within, lay_out

import mtp_ops

pytestmark = pytest.mark.kernels_and_cublas

TABLE_ROWS = 11


@given(
    dtype=oracle.dtypes,
    leading=oracle.leading_shapes,
    widths=st.tuples(oracle.widths, oracle.widths),
    rows=st.sampled_from([0, 1, 9, 64, 130, 896, 2111]),
    styles=st.tuples(oracle.styles, oracle.styles),
    layout=oracle.layouts,
    weight_layout=oracle.weight_layouts,
    id_dtype=st.sampled_from([None, torch.int32, torch.int64]),
    hidden_first=st.booleans(),
    biased=st.booleans(),
    cut=st.none() | st.tuples(st.floats(0, 1), st.floats(0, 1), st.sampled_from([8, 8, 1])),
    exact=st.booleans(),
    seed=oracle.seeds,
)
def test_against_float64(
    op_device, dtype, leading, widths, rows, styles, layout, weight_layout, id_dtype, hidden_first,
    biased, cut, exact, seed,
):  # fmt: skip
    random = Random(seed, dtype, op_device)
    state = random.signs if exact else random.normal
    parameter = (lambda *shape: random.integers(-1, 1, *shape)) if exact else random.normal
    eps = (0.0, 0.0) if exact else (0.5, 1e-5)
    ids = None
    if id_dtype:
        ids = lay_out(random.integers(0, TABLE_ROWS - 1, *leading, dtype=id_dtype), layout)
    embeds = lay_out(state(*((TABLE_ROWS,) if id_dtype else leading), widths[0]), layout)
    hidden = lay_out(state(*leading, widths[1]), layout)
    norm_weights = [parameter(width) for width in widths]
    weight = lay_out(parameter(rows, sum(widths)), weight_layout)
    bias = lay_out(parameter(rows), layout) if biased else None

    ours = mtp_ops.eh_proj(
        embeds, hidden, *norm_weights, weight,
        eps=eps, bias=bias, ids=ids, hidden_first=hidden_first, norm_style=styles,
    )  # fmt: skip

    inputs = (embeds if ids is None else embeds[ids.long()], hidden)
    halves = list(map(oracle.norm64, inputs, norm_weights, eps, styles))
    joined = torch.cat(halves[::-1] if hidden_first else halves, -1)
    expected, bound = oracle.linear64(joined, weight, bias, oracle.norm_bound(joined, dtype))
    assert ours.is_contiguous()
    if exact:
        assert_same(ours, expected.to(dtype))
    else:
        assert_within(ours, expected, bound)
    if cut is None:
        return

    *ends, multiple = cut
    own = slice(*sorted(int(end * sum(widths)) // multiple * multiple for end in ends))
    sums = torch.ops.mtp.eh_proj_partial(
        embeds, hidden, *norm_weights, lay_out(weight[:, own].clone(), weight_layout), ids,
        first_column=own.start, enorm_eps=eps[0], hnorm_eps=eps[1], enorm_style=styles[0],
        hnorm_style=styles[1], hidden_first=hidden_first,
    )  # fmt: skip
    columns = joined[..., own]
    error = oracle.norm_bound(joined, dtype)[..., own]
    expected, bound = oracle.linear64(columns, weight[:, own].float(), None, error)
    assert sums.dtype == torch.float32
    assert_within(sums, expected, 0 if exact else bound)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [65, 96, 127, 128])
def test_many_tokens(count):
    random = Random(0, torch.bfloat16, "cuda")
    halves = [random.signs(count, 1536) for _ in range(2)]
    scale, weight = random.integers(1, 1, 1536), random.integers(-1, 1, 1536, 3072)
    joined = torch.cat([oracle.norm64(half, scale, 0.0, "cast_then_scale") for half in halves], -1)
    ours = mtp_ops.eh_proj(*halves, scale, scale, weight, eps=0.0)
    assert_same(ours, (joined @ weight.double().T).bfloat16())


def stem_arguments(device, count=3, width=8, dtype=torch.float32):
    random = Random(0, dtype, device)
    return {
        "embeds": random.normal(count, width),
        "hidden": random.normal(count, width),
        "enorm_weight": random.normal(width),
        "hnorm_weight": random.normal(width),
        "weight": torch.eye(width, 2 * width, dtype=dtype, device=device),
    }


@pytest.mark.parametrize(("hidden_first", "first"), [(False, "e"), (True, "h")])
def test_concat_order(op_device, hidden_first, first):
    arguments = stem_arguments(op_device)
    source = arguments["hidden" if first == "h" else "embeds"]
    expected = torch.nn.functional.rms_norm(source, (8,), arguments[f"{first}norm_weight"], 1e-6)
    torch.testing.assert_close(mtp_ops.eh_proj(**arguments, hidden_first=hidden_first), expected)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_a_bad_value_stays_in_its_row(op_device, dtype, value):
    arguments = stem_arguments(op_device, dtype=dtype)
    expected = mtp_ops.eh_proj(**arguments)
    arguments["hidden"][1, 2] = value
    expected[1] = float("nan")
    assert_same(mtp_ops.eh_proj(**arguments), expected)


@pytest.mark.parametrize("bad_id", [-1, 3, 2**40])
def test_id_outside_the_table(bad_id):
    with pytest.raises(IndexError):
        mtp_ops.eh_proj(**stem_arguments("cpu"), ids=torch.tensor([0, bad_id, 2]))


_STEM_WITH_A_BAD_ID = """
import sys, torch, compile_passes, mtp_ops
from torch.nn.functional import embedding, linear, rms_norm

def stem(ids):
    halves = [rms_norm(x, (8,), scale, 1e-6) for x in (embedding(ids, table), hidden)]
    return linear(torch.cat(halves, -1), weight)

def op(ids):
    return mtp_ops.eh_proj(table, hidden, scale, scale, weight, ids=ids)

table, hidden, scale, weight = (
    torch.randn(shape).bfloat16().cuda() for shape in [(3, 8), (3, 8), (8,), (8, 16)]
)
run, ids = op, torch.arange(3, device="cuda")
if sys.argv[1] == "compiled":
    run = torch.compile(stem, backend="mtp")
    assert compile_passes.explain(run, ids).fusions["eh_proj"] == 1
for _ in range(3):
    assert run(ids).isfinite().all()
print("good ids passed", flush=True)
ids[1] = int(sys.argv[2])
run(ids)
torch.cuda.synchronize()
"""


@pytest.mark.cuda
@pytest.mark.parametrize(("call", "bad_id"), [("compiled", -1), ("op", 3), ("op", 2**40)])
def test_id_outside_the_table_on_a_gpu(call, bad_id):
    """In a process of its own, since the assertion ends the CUDA context."""
    command = [sys.executable, "-c", _STEM_WITH_A_BAD_ID, call, str(bad_id)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "good ids passed" in ended.stdout, ended.stderr
    assert ended.returncode != 0 and "device-side assert triggered" in ended.stderr
    assert "an id is outside the embedding table" in ended.stdout + ended.stderr


@pytest.mark.parametrize("ids", [None, [2, 0, 0]])
def test_opcheck(device, ids):
    ids = ids and torch.tensor(ids, device=device)
    torch.library.opcheck(torch.ops.mtp.eh_proj, (*stem_arguments(device).values(), None, ids))
    *inputs, weight = stem_arguments(device).values()
    partial = torch.ops.mtp.eh_proj_partial
    torch.library.opcheck(partial, (*inputs, weight[:, 3:9], ids), {"first_column": 3})


@pytest.mark.parametrize("first_column", [-1, 9])
def test_partial_columns_must_lie_in_the_concat(first_column):
    *inputs, weight = stem_arguments("cpu").values()
    with pytest.raises(ValueError, match=f"8 columns from first_column={first_column} must lie"):
        torch.ops.mtp.eh_proj_partial(*inputs, weight[:, :8], first_column=first_column)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"enorm_weight": None}, TypeError, "enorm_weight must be a tensor"),
        ({"embeds": torch.ones(3, 8).half()}, TypeError, "embeds must have dtype .*float16"),
        ({"embeds": torch.ones(4, 8)}, ValueError, r"embeds must have shape \[3, 8\].*\[4, 8\]"),
        ({"hnorm_weight": torch.ones(1)}, ValueError, r"hnorm_weight must have shape \[8\]"),
        ({"weight": torch.ones(16, 8)}, ValueError, r"weight must have shape \[rows, 16\]"),
        ({"ids": torch.ones(3)}, TypeError, "ids must have dtype .* got torch.float32"),
        ({"ids": torch.ones(2).long()}, ValueError, r"ids must have shape \[3\]"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on meta"),
        ({"eps": (1e-6,) * 3}, ValueError, "eps must be one value or a pair"),
        ({"eps": (1e-6, float("nan"))}, ValueError, "hnorm_eps must not be negative, got nan"),
        ({"norm_style": "gemma"}, ValueError, "norm_style must be one of .* got 'gemma'"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        mtp_ops.eh_proj(**{**stem_arguments("cpu"), **change})
