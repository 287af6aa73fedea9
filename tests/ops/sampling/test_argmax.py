import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, Random, assert_same, dtypes, lay_out, layouts, seeds

import mtp_ops

pytestmark = pytest.mark.kernels

NAN, INF = float("nan"), float("inf")


@given(
    dtype=dtypes,
    leading=st.sampled_from([(), (0,), (1,), (4,), (2, 3), (37,)]),
    width=st.sampled_from([1, 2, 7, 8, 9, 130, 1023, 8192, 8201, 50257]),
    layout=layouts,
    tied=st.booleans(),
    specials=st.lists(st.sampled_from([NAN, -NAN, INF, -INF, 0.0, -0.0]), max_size=4),
    seed=seeds,
)
def test_equals_eager(op_device, dtype, leading, width, layout, tied, specials, seed):
    random = Random(seed, dtype, op_device)
    logits = random.integers(-40, -1, *leading, width) if tied else random.normal(*leading, width)
    for value in specials:
        logits.scatter_(-1, random.integers(0, width - 1, *leading, 1, dtype=torch.int64), value)
    assert_same(mtp_ops.argmax(lay_out(logits, layout)), logits.double().argmax(-1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_column_can_win_at_every_alignment(op_device, dtype):
    logits = torch.eye(131, dtype=dtype, device=op_device) - 2
    assert mtp_ops.argmax(logits).tolist() == list(range(131))


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity(op_device, dtype):
    logits = torch.zeros(5, 130, dtype=dtype, device=op_device)
    logits[0] = NAN
    logits[1, 3], logits[1, 77], logits[1, 90] = INF, NAN, NAN
    logits[2] = -INF
    logits[3, :9] = -0.0
    logits[4, 0], logits[4, 1] = NAN, 4.6
    assert mtp_ops.argmax(logits).tolist() == [0, 77, 0, 0, 0]


def test_large_index_survives_a_narrow_dtype(op_device):
    logits = torch.zeros(1, 129280, dtype=torch.bfloat16, device=op_device)
    logits[0, 128001] = 1
    assert mtp_ops.argmax(logits).tolist() == [128001]


def test_more_rows_than_a_grid_is_tall(op_device):
    logits = Random(0, torch.float16, op_device).normal(70000, 5)
    assert_same(mtp_ops.argmax(logits), logits.argmax(-1))


def test_opcheck(device):
    torch.library.opcheck(torch.ops.mtp.argmax, (torch.randn(9, 3, 2, device=device).mT,))


@pytest.mark.parametrize(
    ("logits", "error", "message"),
    [
        ([1.0], TypeError, "logits must be a tensor, got list"),
        (torch.ones(3, dtype=torch.int64), TypeError, "logits must have dtype .* got torch.int64"),
        (torch.ones(()), ValueError, "logits must have at least one dimension"),
        (torch.ones(2, 0), ValueError, r"logits must have at least one column, .*\[2, 0\]"),
        (torch.ones(1).expand(2**30 + 1), ValueError, "columns must be at most"),
    ],
)
def test_bad_input(logits, error, message):
    with pytest.raises(error, match=message):
        mtp_ops.argmax(logits)
