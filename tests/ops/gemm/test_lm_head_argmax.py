import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, Random, assert_could_win, assert_same, assert_within, lay_out

import mtp_ops
from mtp_ops.ops.gemm.projection import Linear

pytestmark = pytest.mark.kernels_and_cublas

NAN, INF = float("nan"), float("inf")
shapes = {
    "dtype": oracle.dtypes,
    "leading": oracle.leading_shapes,
    "width": oracle.widths,
    "vocabulary": st.sampled_from([1, 5, 130, 1057, 4099]),
    "layout": oracle.layouts,
    "weight_layout": oracle.weight_layouts,
    "biased": st.booleans(),
    "seed": oracle.seeds,
}


@given(**shapes, style=oracle.styles, fp32_norm=st.booleans())
def test_within_the_rounding_bound(
    op_device, dtype, leading, width, vocabulary, layout, weight_layout, biased, seed, style,
    fp32_norm,
):  # fmt: skip
    random = Random(seed, dtype, op_device)
    hidden = lay_out(random.normal(*leading, width, scale=3), layout)
    weight = lay_out(random.normal(vocabulary, width, scale=width**-0.5), weight_layout)
    bias = lay_out(random.normal(vocabulary), layout) if biased else None
    norm_weight = lay_out(random.normal(width).to(torch.float32 if fp32_norm else dtype), layout)
    arguments = {"norm_weight": norm_weight, "eps": 0.25, "bias": bias, "norm_style": style}

    ours = mtp_ops.lm_head_outputs(
        hidden, weight, **arguments, values=True, logits=True, normed=True
    )
    normed = oracle.norm64(hidden, norm_weight, 0.25, style)
    assert_within(ours.normed, normed, oracle.norm_bound(normed, dtype))
    assert_within(ours.logits, *oracle.linear64(ours.normed, weight, bias))
    assert_same((ours.values, ours.tokens), tuple(ours.logits.max(-1)))

    tokens = mtp_ops.lm_head_argmax(hidden, weight, **arguments)
    assert_same(tokens, ours.tokens)
    assert_could_win(
        tokens, *oracle.linear64(normed, weight, bias, oracle.norm_bound(normed, dtype))
    )


@given(
    **shapes,
    normed=st.booleans(),
    specials=st.lists(st.sampled_from([NAN, INF, -INF]), max_size=2),
)
def test_exact_sums_give_eagers_token(
    op_device, dtype, leading, width, vocabulary, layout, weight_layout, biased, seed, normed,
    specials,
):  # fmt: skip
    random = Random(seed, dtype, op_device)
    hidden = random.signs(*leading, width)
    weight = random.integers(-1, 1, vocabulary, width)
    for value in specials:
        weight.view(-1)[random.integers(0, weight.numel() - 1, dtype=torch.int64)] = value
    bias = random.integers(-2, 2, vocabulary) if biased else None
    norm_weight = random.integers(1, 2, width) if normed else None

    activations = hidden.double() / 2 * norm_weight.double() if normed else hidden.double()
    logits = oracle.linear64(activations, weight, bias)[0].to(dtype)
    ours = mtp_ops.lm_head_outputs(
        lay_out(hidden, layout),
        lay_out(weight, weight_layout),
        norm_weight=norm_weight,
        eps=0.0,
        bias=bias,
        values=True,
    )
    assert_same((ours.values, ours.tokens), tuple(logits.max(-1)))
    assert ours.logits is ours.normed is None


@pytest.mark.parametrize("count", [1, 20, 64, 65, 96, 127, 128])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.many_cases
def test_equal_rows_tie_across_blocks_and_waves(op_device, dtype, count):
    random = Random(1, dtype, op_device)
    hidden = random.integers(-8, 8, count, 136)
    weight = random.integers(-2, 2, 40009, 136).repeat(2, 1)
    expected = (hidden.double() @ weight.double().T).to(dtype).argmax(-1)
    assert_same(mtp_ops.lm_head_argmax(hidden, weight), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [65, 96, 127, 128])
@pytest.mark.parametrize("vocabulary", [1057, 25100, 50001])
def test_many_tokens_refill_the_pipeline(vocabulary, count):
    random = Random(1, torch.bfloat16, "cuda")
    hidden, weight = random.integers(-1, 1, count, 584), random.integers(-1, 1, vocabulary, 584)
    logits = (hidden.float() @ weight.float().T).bfloat16()
    ours = mtp_ops.lm_head_outputs(hidden, weight, logits=True)
    assert_same((ours.logits, ours.tokens), (logits, logits.argmax(-1)))


@pytest.mark.parametrize("width", [2, 8])
def test_logits_are_rounded_before_they_are_compared(op_device, width):
    hidden = torch.ones(width, dtype=torch.bfloat16, device=op_device)
    weight = hidden.new_zeros(2, width)
    weight[:, 0], weight[1, 1] = 1, 2**-9
    assert mtp_ops.lm_head_argmax(hidden, weight).item() == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_never_wins(op_device, dtype):
    hidden = torch.ones(3, 8, dtype=dtype, device=op_device)
    hidden[0] = NAN
    hidden[2] = INF
    padded = -torch.ones(192, 8, dtype=dtype, device=op_device)
    padded[129], padded[130:] = -0.5, 9
    assert mtp_ops.lm_head_argmax(hidden, padded[:130]).tolist() == [0, 129, 0]
    padded[77] = NAN
    assert mtp_ops.lm_head_argmax(hidden, padded[:130]).tolist() == [0, 77, 77]


def test_round_before_bias(op_device):
    hidden = torch.ones(1, 8, dtype=torch.bfloat16, device=op_device)
    weight = hidden.new_zeros(2, 8)
    weight[:, 0], weight[1, 1] = 1, 2**-9
    bias = hidden.new_full((2,), -1)
    tokens = torch.ops.mtp.lm_head_argmax(hidden, weight, None, bias, round_before_bias=True)
    assert tokens.tolist() == [0]


@pytest.mark.parametrize(
    ("style", "spelling"),
    [
        ("cast_then_scale", lambda unit, w: w * unit.bfloat16()),
        ("scale_then_cast", lambda unit, w: (unit * w.float()).bfloat16()),
        ("offset_cast_then_scale", lambda unit, w: (1 + w) * unit.bfloat16()),
        ("offset_scale_then_cast", lambda unit, w: (unit * (1 + w.float())).bfloat16()),
    ],
)
def test_each_style_rounds_where_its_models_do(op_device, style, spelling):
    random = Random(2, torch.bfloat16, op_device)
    hidden, norm_weight = random.normal(16, 256), random.normal(256)
    unit = hidden.float() * torch.rsqrt(hidden.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    normed = mtp_ops.lm_head_outputs(
        hidden, random.normal(4, 256), norm_weight=norm_weight, norm_style=style, normed=True
    ).normed
    # The wrong style changes a quarter of the values; the order of the sum, very few.
    assert (normed != spelling(unit, norm_weight)).float().mean() < 0.002


@pytest.mark.parametrize("width", [8192, 8200, 16391, 20000])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_wider_than_the_norm_holds_in_registers(op_device, dtype, width):
    random = Random(3, dtype, op_device)
    hidden, weight = random.normal(2, width), random.normal(9, width, scale=0.01)
    hidden[0, 0] = hidden[1, -1] = 100  # so that a part left out of the sum shows
    norm_weight = random.normal(width)
    ours = mtp_ops.lm_head_outputs(hidden, weight, norm_weight=norm_weight, normed=True)
    normed = oracle.norm64(hidden, norm_weight, 1e-6, "cast_then_scale")
    oracle.assert_within(ours.normed, normed, oracle.norm_bound(normed, dtype))
    logits = mtp_ops.lm_head_outputs(hidden, weight, logits=True).logits
    oracle.assert_within(logits, *oracle.linear64(hidden, weight, None))


@pytest.mark.parametrize("round_before_bias", [False, True])
@pytest.mark.parametrize("rows", [7, 8, 9, 31])
def test_an_odd_vocabulary_is_multiplied_in_two_parts(device, rows, round_before_bias):
    random = Random(4, torch.bfloat16, device)
    hidden, weight = random.integers(-2, 2, 5, 16), random.integers(-2, 2, rows, 16)
    bias = random.integers(-9, 9, rows)
    logits = Linear(weight, bias, round_before_bias).aligned_matmul(hidden)
    assert_same(logits, hidden @ weight.T + bias)
    assert rows < 8 or logits.stride(0) % 8 == 0


def test_parameters_with_gradients_on(op_device):
    layer = torch.nn.Linear(16, 9, device=op_device)
    hidden = torch.randn(3, 16, device=op_device)
    with torch.enable_grad():
        ours = mtp_ops.lm_head_outputs(hidden, layer.weight, bias=layer.bias, logits=True)
    torch.testing.assert_close(ours.logits, layer(hidden))


def test_autocast_does_not_change_the_result(device):
    hidden, weight = torch.randn(200, 16, device=device), torch.randn(9, 16, device=device)
    expected = mtp_ops.lm_head_outputs(hidden, weight, logits=True).logits
    with torch.autocast(device, dtype=torch.bfloat16):
        assert_same(mtp_ops.lm_head_outputs(hidden, weight, logits=True).logits, expected)


@pytest.mark.parametrize("wanted", [None, "values", "logits", "normed"])
def test_opcheck(device, wanted):
    random = Random(0, torch.bfloat16, device)
    arguments = (random.normal(16, 3).T, random.normal(9, 16), random.normal(16), random.normal(9))
    if wanted is None:
        torch.library.opcheck(torch.ops.mtp.lm_head_argmax, arguments)
    else:
        torch.library.opcheck(torch.ops.mtp.lm_head_outputs, arguments, {wanted: True})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden": None}, TypeError, "hidden must be a tensor, got NoneType"),
        ({"hidden": torch.ones(2, 8).double()}, TypeError, "hidden must have dtype .*float64"),
        ({"weight": torch.ones(5, 8).half()}, TypeError, "weight must have dtype .*float16"),
        ({"weight": torch.ones(8, 5)}, ValueError, r"weight must have shape \[rows, 8\].*\[8, 5\]"),
        ({"weight": torch.ones(0, 8)}, ValueError, "weight must have at least one row"),
        ({"weight": torch.ones(5, 8, device="meta")}, ValueError, "weight is on meta, but hidden"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[5\].*\[4\]"),
        ({"norm_weight": torch.ones(7)}, ValueError, r"norm_weight must have shape \[8\].*\[7\]"),
        ({"eps": -1.0}, ValueError, "eps must not be negative, got -1.0"),
        ({"eps": "1e-6"}, TypeError, "eps must be a number, got '1e-6'"),
        ({"norm_style": "llama"}, ValueError, "norm_style must be one of .* got 'llama'"),
        ({"normed": True}, ValueError, "normed=True needs a norm_weight"),
        ({"logits": 1}, TypeError, "logits must be True or False, got 1"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        mtp_ops.lm_head_outputs(
            **{"hidden": torch.ones(2, 8), "weight": torch.ones(5, 8), **change}
        )
