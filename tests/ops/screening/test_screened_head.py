"""A screen's tokens, its bound, and the rows that it rescores."""

import math

import hard_heads
import oracle
import pytest
import torch
from hard_heads import INF, NAN, copy_of
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, Random, assert_same, lay_out

import mtp_ops
from mtp_ops import ScreenedHead
from mtp_ops.ops.gemm import planning
from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.screening import screen_bound, screen_store, screened_argmax
from mtp_ops.ops.screening.row_hashes import row_hashes
from mtp_ops.runtime import bindings

pytestmark = pytest.mark.kernels_and_cublas

HALVES = DTYPES[1:]


@pytest.fixture
def screening_device(device, monkeypatch):
    if device == "cuda":
        if not bindings.device_of(torch.empty(0, device=device)).hopper:
            pytest.skip("needs Hopper")
        monkeypatch.setattr(planning, "_LARGE_HEAD_BYTES", 0)  # for the widest token tile
    return device


def gaussian(device, tokens=5, rows=4099, width=256, dtype=torch.bfloat16):
    random = Random(0, dtype, device)
    return random.normal(tokens, width), random.normal(rows, width, scale=width**-0.5)


def screened_and_plain(case, bits=8, **settings):
    screen_store.watch(case.weight)
    arguments = (case.hidden, case.weight, case.norm_weight, case.bias)
    return (
        torch.ops.mtp.screened_argmax(*arguments, bits=bits, values=True, **settings),
        torch.ops.mtp.lm_head_outputs(*arguments, values=True, logits=True, **settings),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data(), round_before_bias=st.booleans())
def test_8_bits_give_the_unscreened_token(screening_device, dtype, data, round_before_bias):
    case = data.draw(hard_heads.cases([dtype])).to(screening_device)
    ours, plain = screened_and_plain(case, round_before_bias=round_before_bias)
    assert_same(ours[:2], plain[:2])


@pytest.mark.parametrize("leading", [(33,), (7, 7), (2, 32)])
def test_4_bits_take_up_to_64_tokens_in_two_passes(monkeypatch, screening_device, leading):
    hidden, weight = gaussian(screening_device, math.prod(leading))
    hidden, scale = hidden.view(*leading, -1), weight[0].abs() + 1
    screen_store.watch(weight)
    wanted = {"values": True, "normed": True}
    tokens, values, _, normed = torch.ops.mtp.lm_head_outputs(hidden, weight, scale, **wanted)
    if screening_device == "cpu":  # It tests the halving, with the reference as the kernel.
        kernel, op = screened_argmax._ScreenedArgmax.kernel, screened_argmax._ScreenedArgmax
        reference = op.reference
        monkeypatch.setattr(planning, "max_screened_tokens", lambda *_: 64)
        monkeypatch.setattr(op, "reference", kernel)
        monkeypatch.setattr(op, "kernel", reference)
    *ours, counts = torch.ops.mtp.screened_argmax(
        hidden, weight, scale, bits=4, survivors=True, **wanted
    )
    assert_same(ours, [tokens, values, normed])
    assert len(counts) == tokens.numel() + 1
    assert 48 <= counts[:-1].min() <= counts[:-1].max() < counts[-1] < len(weight)


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data(), round_before_bias=st.booleans())
def test_no_logit_is_above_its_ceiling_or_below_its_cut(dtype, data, round_before_bias):
    hidden, weight, bias, _ = data.draw(hard_heads.cases([dtype]))
    linear, copy = Linear(weight, bias, round_before_bias), copy_of(weight)
    logits, estimates = linear.matmul(hidden), screen_bound.estimate(copy, hidden)
    upper_bounds = screen_bound.upper_bounds(copy, linear, estimates)
    assert bool(((logits <= upper_bounds) | upper_bounds.isnan()).all())
    rows = torch.arange(len(hidden))[:, None] % len(weight)
    thresholds = screen_bound.thresholds(copy, linear, hidden, estimates, rows)
    assert not (logits.gather(1, rows) < thresholds).any()


@pytest.mark.parametrize(
    ("make_case", "term"),
    [(hard_heads.coarse_activations, "mass"), (hard_heads.nearly_equal_rows, "drift")],
)
def test_a_bound_without_one_of_its_small_terms_loses_winners(make_case, term):
    case = make_case(torch.float32)
    assert_same(*(results[0] for results in screened_and_plain(case)))
    _, error, mass, drift = copy_of(case.weight).row_terms.unbind(1)
    if term == "mass":
        mass.zero_()
    else:
        error.sub_(drift)
        drift.zero_()
    assert not torch.equal(*(results[0] for results in screened_and_plain(case)))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_past_the_end_never_leads(screening_device, bits):
    """Every sum overflows fp16, as the mean row's alone would."""
    weight = Random(0, torch.float16, screening_device).normal(1001, 64, scale=0.1) + 8
    case = hard_heads.Case(torch.full_like(weight[:1], 200), weight, weight[:, 0] * 0)
    ours, plain = screened_and_plain(case, bits, round_before_bias=True)
    assert_same(ours[:2], plain[:2])


@pytest.mark.parametrize("dtype", HALVES)
def test_a_shrunken_bound_loses_the_winner(screening_device, dtype):
    hidden, weight, bias, _ = hard_heads.narrow_win(dtype, screening_device)
    head = ScreenedHead(weight, bias=bias)
    assert head.argmax(hidden).item() == 0
    copy_of(weight).row_terms[:, 1] *= 0.75
    assert head.argmax(hidden).item() != 0


@given(case=hard_heads.cases(HALVES, tokens=(1, 3, 8, 9, 17, 32)))
def test_a_guess_comes_with_its_exact_logit(screening_device, case):
    (tokens, values, *_), plain = screened_and_plain(case.to(screening_device), bits=4)
    assert_same(values, plain[2].gather(1, tokens[:, None])[:, 0])


@pytest.mark.parametrize("width", [8, 264, 576, 8200, 16424])
@pytest.mark.parametrize("tokens", [1, 9, 16])
@pytest.mark.many_cases
def test_guesses_are_right_from_few_rows(screening_device, tokens, width):
    hidden, weight = gaussian(screening_device, tokens, 1200 if width > 1000 else 9000, width)
    head = ScreenedHead(weight, bits=4)
    assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, weight))
    counts = head.survivors(hidden).per_token
    assert screen_bound.GUESSES <= counts.min() <= counts.max() <= 3 * screen_bound.GUESSES


@pytest.mark.cuda
@pytest.mark.parametrize("width", [8, 576, 8200])
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("tokens", [1, 8, 9, 17, 32, 33, 64])
def test_the_kernels_keep_the_rows_that_the_reference_keeps(screening_device, tokens, width):
    hidden, weight = gaussian("cpu", tokens, 2051, width)
    expected = ScreenedHead(weight).survivors(hidden)
    hidden, weight = hidden.to(screening_device), weight.to(screening_device)
    for ours, theirs in zip(ScreenedHead(weight).survivors(hidden), expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=1)  # a ceiling on the border


@pytest.mark.parametrize("tokens", [1, 7, 16, 31, 47, 64])
def test_each_token_of_a_batch_gets_its_own_rows(screening_device, tokens):
    hidden, weight = gaussian(screening_device, tokens, 34001, 136)
    ours, plain = screened_and_plain(hard_heads.Case(hidden, weight))
    assert_same(ours[:2], plain[:2])


def test_survivors_are_few_and_their_union_counts_each_once(screening_device):
    hidden, weight = gaussian(screening_device)
    head = ScreenedHead(weight)
    per_token, union = head.survivors(hidden)
    assert 1 <= per_token.min() <= per_token.max() < union <= per_token.sum() < len(weight) / 50
    twice = head.survivors(hidden.expand(2, -1, -1))
    assert_same(twice, (per_token.expand(2, -1), union))


@pytest.mark.parametrize("rows", [3000, 70001, 300001])
@pytest.mark.parametrize("cause", ["equal rows", "NaN input", "infinite input", "huge input"])
def test_every_row_can_survive(screening_device, cause, rows):
    hidden, weight = gaussian(screening_device, 3, rows, 24)
    if cause == "equal rows":
        weight[:] = weight[0].clone()
        hidden[1] = 0
        hidden[1, :2] = torch.stack([weight[0, 1], -weight[0, 0]])  # a logit of 0 has fine steps
    else:
        hidden[1, 3] = {"NaN input": NAN, "infinite input": INF, "huge input": 1e30}[cause]
    head = ScreenedHead(weight)
    assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, weight))
    per_token, union = head.survivors(hidden)
    assert per_token[1] == union == rows


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [300, 40000])
@pytest.mark.many_cases
def test_rescoring_sums_in_the_unscreened_order(screening_device, dtype, rows):
    """Each row is the first one shuffled, so the true logits tie and rounding decides."""
    random = Random(0, dtype, "cpu")
    half = random.normal(260) * 2.0 ** random.integers(-10, 10, 260)
    orders = torch.rand(rows, 520, generator=random.generator).argsort(1)
    weight = torch.cat([half, -half])[orders].to(screening_device)
    hidden = random.normal(16, 1).expand(-1, 520).to(screening_device)
    ours, plain = screened_and_plain(hard_heads.Case(hidden, weight))
    assert plain[0].max() > 0
    assert_same(ours[:2], plain[:2])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("width", [8, 264, 8200])
@pytest.mark.parametrize("changed", ["one leader", "the first row", "row 171", "the last row"])
def test_one_changed_bit_makes_every_token_read_the_weight(screening_device, changed, width, bits):
    hidden, weight = gaussian(screening_device, 3, 600, width)
    weight[100:103] = 4 * hidden  # so that the winners also lead
    head = ScreenedHead(weight, bits=bits)
    copy, leader = copy_of(weight, bits), head.argmax(hidden)[2]
    assert not copy.stale
    row = {"one leader": leader, "the first row": 0, "row 171": 171, "the last row": -1}[changed]
    weight.data.view(torch.int16)[row, -1] ^= 1
    assert head.survivors(hidden).per_token.tolist() == [len(weight)] * 3
    assert copy.stale and copy.stale_on_host
    assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, weight))
    assert not copy.stale and not copy.stale_on_host


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [7, 8, 1032, 8200])
def test_a_rows_hash_follows_its_bits_and_their_places(device, dtype, width):
    row = gaussian("cpu", 1, 1, width, dtype)[1][0]
    row[0] = 0
    swapped, minus_zero, negated_pair = row.clone(), row.clone(), row.clone()
    swapped[[1, 5]], minus_zero[0], negated_pair[[1, 3]] = row[[5, 1]], -0.0, -row[[1, 3]]
    rows = [row, -row, row * 2, row.roll(2), row.roll(8 % width + 3), row * NAN]
    weight = torch.stack([*rows, swapped, minus_zero, negated_pair, row])
    hashes = row_hashes(weight)
    assert len(set(hashes.tolist())) == len(weight) - 1 and hashes[0] == hashes[-1]
    weight = weight.to(device)
    for laid_out in (weight, weight.T.contiguous().T, weight.repeat(1, 2)[:, :width]):
        assert_same(row_hashes(laid_out).cpu(), hashes)


def test_a_zero_token_needs_one_row(screening_device):
    hidden, weight = gaussian(screening_device)
    head = ScreenedHead(weight)
    assert head.argmax(hidden * 0).tolist() == [0] * len(hidden)
    assert head.survivors(hidden * 0).union == 1


def test_a_masked_vocabulary_stays_masked_and_cheap(screening_device):
    hidden, weight = gaussian(screening_device)
    bias = torch.zeros_like(weight[:, 0]).index_fill_(0, torch.arange(2000).to(weight.device), -INF)
    head = ScreenedHead(weight, bias=bias)
    assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, weight, bias=bias))
    assert head.survivors(hidden).union < len(weight) / 50


@given(
    dtype=oracle.dtypes, leading=oracle.leading_shapes, width=oracle.widths | st.just(0),
    layout=oracle.layouts, weight_layout=oracle.weight_layouts, style=oracle.styles,
    seed=oracle.seeds,
)  # fmt: skip
def test_any_shape_layout_and_path(
    op_device, dtype, leading, width, layout, weight_layout, style, seed
):
    random = Random(seed, dtype, op_device)
    hidden = lay_out(random.normal(*leading, width), layout)
    weight = lay_out(random.normal(133, width), weight_layout)
    settings = {"bias": lay_out(random.normal(133), layout), "eps": 0.25, "norm_style": style}
    settings["norm_weight"] = lay_out(random.normal(width), layout)
    head = ScreenedHead(weight, **settings)
    assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, weight, **settings))
    per_token, union = head.survivors(hidden)
    assert per_token.shape == leading
    assert (union > 0) == (per_token.numel() > 0)


def test_a_norm_weight_that_shows_outlier_channels_tightens_the_bound():
    hidden, weight = gaussian("cpu", 40)
    sizes = torch.ones_like(hidden[0]).index_fill_(0, torch.arange(4), 16)

    def margin():
        copy = copy_of(weight)
        return copy.row_terms[:, 1].mean() * (hidden * sizes * copy.column_scales).float().norm()

    unhinted = margin()
    weight = weight.clone()
    ScreenedHead(weight, norm_weight=sizes)
    assert margin() < 0.8 * unhinted


@pytest.mark.parametrize("bits", [8, 4])
def test_past_the_token_limit_every_row_is_read(device, bits):
    limit = 64 if (device, bits) == ("cpu", 8) else 32
    hidden, weight = gaussian(device, limit + 1)
    head = ScreenedHead(weight, bits=bits)
    assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, weight))
    assert head.survivors(hidden).per_token.min() == len(weight)
    assert head.survivors(hidden[1:]).per_token.max() < len(weight) / 10


def test_an_fp32_matmul_in_fewer_bits_is_not_screened():
    hidden, weight = gaussian("cpu", dtype=torch.float32)
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert ScreenedHead(weight).survivors(hidden).union == len(weight)
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("width", [576, 1024, 7168])
def test_memory(width):
    weight = gaussian("cpu", 1, 2048, width)[1]
    assert 0.5 < ScreenedHead(weight).nbytes / weight.nbytes < 0.52
    assert 0.25 < ScreenedHead(weight, bits=4).nbytes / weight.nbytes < 0.26


@pytest.mark.cuda
def test_rows_past_32_bits_of_offset():
    weight = torch.zeros(2**18 + 5, 2**14, dtype=torch.bfloat16, device="cuda")
    weight[:, :64].normal_()
    weight[-1, -8:] = 50
    hidden = torch.ones_like(weight[:2])
    hidden[1, -8:] = 0
    expected = mtp_ops.lm_head_argmax(hidden, weight)
    assert expected[0] == len(weight) - 1
    for bits in (8, 4):
        assert_same(ScreenedHead(weight, bits=bits).argmax(hidden), expected)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("wanted", [False, True])
@pytest.mark.filterwarnings("ignore:A head is not screened")  # opcheck copies some weights
def test_opcheck(device, bits, wanted):
    random = Random(0, torch.bfloat16, device)
    weight = torch.nn.Parameter(random.normal(9, 16), requires_grad=False)
    arguments = (random.normal(16, 3).T, weight, random.normal(16), random.normal(9))
    settings = dict.fromkeys(("values", "normed", "survivors"), wanted)
    torch.library.opcheck(torch.ops.mtp.screened_argmax, arguments, {"bits": bits, **settings})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": None}, TypeError, "weight must be a tensor, got NoneType"),
        ({"weight": torch.ones(8)}, ValueError, r"weight must have shape \[vocabulary, width\]"),
        ({"weight": torch.ones(0, 8)}, ValueError, "weight must have at least one row"),
        ({"weight": torch.ones(4, 8).double()}, TypeError, "weight must have dtype"),
        ({"bits": 2}, ValueError, "bits must be 8 or 4, got 2"),
        ({"bits": "int8"}, TypeError, "bits must be an integer, got 'int8'"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
        ({"norm_style": "plain"}, ValueError, "norm_style must be one of"),
        ({"norm_weight": torch.ones(7)}, ValueError, "norm_weight must have shape .* match weight"),
        ({"bias": torch.ones(5)}, ValueError, r"bias must have shape \[4\]"),
        ({"bias": torch.ones(4, device="meta")}, ValueError, "bias is on meta, but weight"),
        ({"hidden": torch.ones(2, 7)}, ValueError, "to match hidden"),
        ({"hidden": torch.ones(2, 8).half()}, TypeError, "weight must have dtype torch.float16"),
        ({"hidden": [1.0]}, TypeError, "hidden must be a tensor, got list"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"weight": torch.ones(4, 8), "hidden": torch.ones(2, 8), **change}
    hidden = arguments.pop("hidden")
    with pytest.raises(error, match=message):
        ScreenedHead(**arguments).argmax(hidden)
