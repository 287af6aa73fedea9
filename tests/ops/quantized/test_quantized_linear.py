import itertools

import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from quantized import BF16, FP16, KINDS, random_matrix

from mtp_ops import PackedWeight, QuantizedMatrix, quantized_linear
from mtp_ops.ops.gemm import register_planning
from mtp_ops.runtime import bindings

pytestmark = pytest.mark.kernels_and_cublas


@pytest.fixture(autouse=True)
def _fp32_sums():
    """By default, cuBLAS may round the partial sums of a long K to 16 bits."""
    cublas = torch.backends.cuda.matmul
    cublas.allow_fp16_reduced_precision_reduction = False
    cublas.allow_bf16_reduced_precision_reduction = False
    yield
    cublas.allow_fp16_reduced_precision_reduction = True
    cublas.allow_bf16_reduced_precision_reduction = True


def packed_and_floats(kind, rows, columns, device, dtype, **settings):
    matrix = random_matrix(kind, rows, columns, **settings)
    return PackedWeight.pack(matrix).to(device), matrix.dequantize(dtype).to(device)


def joined(rows, weights, biases, *others, **settings):
    return torch.ops.mtp.quantized_linear(
        rows, [weight.records for weight in weights], biases, *others, **settings,
        scheme=weights[0].scheme, out_features=[weight.out_features for weight in weights],
    )  # fmt: skip


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", KINDS)
@given(
    seed=oracle.seeds, dtype=oracle.dtypes, layout=oracle.layouts, bias=st.booleans(),
    leading=oracle.leading_shapes | st.sampled_from([(7,), (256,), (257,)]),
    width=st.sampled_from([128, 192, 8, 200, 2112, 33, 0]),
    height=st.sampled_from([64, 1, 70, 300, 1031, 0]),
)  # fmt: skip
def test_generated_calls(op_device, kind, seed, dtype, layout, bias, leading, width, height):
    torch.manual_seed(seed)
    random = oracle.Random(seed, dtype, op_device)
    packed, floats = packed_and_floats(kind, height, width, op_device, dtype)
    packed = packed._replace(
        records=oracle.lay_out(packed.records.char(), layout).view(torch.uint8)
    )
    rows = oracle.lay_out(random.normal(*leading, width), layout)
    bias = oracle.lay_out(random.normal(height), layout) if bias else None
    result = quantized_linear(rows, packed, bias)
    assert result.dtype == dtype
    oracle.assert_within(result, *oracle.linear64(rows, floats, bias))


@pytest.mark.many_cases
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("exponents", [(-7, -4), (-24, -10), (2, 7)])
@pytest.mark.parametrize("kind", KINDS)
def test_it_multiplies_by_the_very_weights_of_the_floats(op_device, kind, exponents, dtype):
    """Rows of the identity pick single weights, in each loop and from an expanded copy."""
    packed, floats = packed_and_floats(kind, 72, 320, op_device, dtype, exponents=exponents)
    identity = torch.eye(320, dtype=dtype, device=op_device)
    for tokens in (8, 16, 32, 64, 160, 320):
        picked = torch.cat([quantized_linear(part, packed) for part in identity.split(tokens)])
        oracle.assert_same(picked.T, floats)


@pytest.mark.parametrize("exponents", [(-110, -100), (90, 99)])
@pytest.mark.parametrize("kind", ["block fp8", "int4", "fp32 scales"])
def test_scales_far_beyond_fp16(device, kind, exponents):
    packed, floats = packed_and_floats(kind, 32, 128, device, BF16, exponents=exponents)
    oracle.assert_same(quantized_linear(torch.eye(128).to(floats), packed).T, floats)


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("kind", ["block fp8", "shuffled"])
def test_a_nan_stays_in_its_row(device, kind, tokens):
    packed, _ = packed_and_floats(kind, 40, 200, device, BF16)
    rows = oracle.Random(0, BF16, device).normal(tokens, 200)
    expected = quantized_linear(rows, packed)
    rows[1, -1] = expected[1] = torch.nan
    oracle.assert_same(quantized_linear(rows, packed), expected)


@pytest.mark.parametrize("groups", [[0] * 64, [0] * 40 + [1] * 24], ids=["padded", "filled"])
def test_padding_adds_no_nan(op_device, groups):
    """In the padding, a code of 0 would overflow, and an infinite input would meet a zero."""
    codes, scales = torch.full((16, 64), 9, dtype=torch.uint8), torch.full((16, 2), 1e4).half()
    packed = PackedWeight.pack(QuantizedMatrix("uint4", codes, scales, torch.tensor(groups)))
    rows = torch.zeros(2, 64, dtype=FP16, device=op_device)
    rows[:, -1] = torch.tensor([1, torch.inf])
    assert quantized_linear(rows, packed.to(op_device)).tolist() == [[1e4] * 16, [torch.inf] * 16]


@pytest.mark.parametrize("tokens", [4, 100, 300])
@pytest.mark.parametrize("before", ["norm", "gate"])
def test_what_the_backend_joins_to_it(op_device, before, tokens):
    random = oracle.Random(0, BF16, op_device)
    rows, gate, scale = random.normal(tokens, 512), random.normal(tokens, 512), random.normal(512)
    heights = (72, 16, 33) if before == "norm" else (72,)
    weights, floats = zip(
        *(packed_and_floats("zero points", n, 512, op_device, BF16) for n in heights), strict=True
    )
    if before == "norm":
        results = joined(rows, weights, [], scale)
        inputs = oracle.norm64(rows, scale, 1e-6, "cast_then_scale")
    else:
        results = joined(rows, weights, [], None, gate)
        inputs = F.silu(gate.double()) * rows.double()
    for result, weight in zip(results, floats, strict=True):
        error = oracle.norm_bound(inputs, BF16)
        oracle.assert_within(result, *oracle.linear64(inputs, weight, None, error))


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 13, 30, 64, 200])
@pytest.mark.parametrize(("heights", "width"), [((1200, 250, 16), 1984), ((4500,), 1032)])
@pytest.mark.parametrize(
    ("path", "kind"),
    [*itertools.product(("auto", "portable"), ("block fp8", "int4", "nvfp4")), ("portable", None)],
)
def test_every_plan_is_exact(monkeypatch, path, kind, heights, width, tokens):
    """Without a kind, this is the same loop on 16-bit weights."""
    monkeypatch.setenv(bindings.PATH_VARIABLE, path)
    dtype = FP16 if tokens == 13 else BF16
    random = oracle.Random(0, dtype, "cuda")
    pairs = [
        packed_and_floats(kind or "int4", n, width, "cuda", dtype, exact=True) for n in heights
    ]
    weights, floats = zip(*pairs, strict=True)
    rows = random.integers(-1, 1, tokens if kind else 1 + tokens % 16, width)
    biases = [random.integers(-9, 9, height) for height in heights]
    residual = random.integers(-9, 9, len(rows), heights[0]) if len(heights) == 1 else None
    expected = [
        F.linear(rows.double(), weight.double(), bias.double()).to(dtype)
        for weight, bias in zip(floats, biases, strict=True)
    ]
    if residual is not None:
        expected[0] += residual

    plans, op = [], joined if kind else torch.ops.mtp.linear

    def next_plan(device, work):
        if not plans:
            plans.extend([None, *register_planning.candidates(device, work)])
        return plans.pop()

    monkeypatch.setattr(register_planning, "choose", next_plan)
    while plans != [None]:
        ours = op(
            rows, weights if kind else floats, biases, None, None, residual, settled=tokens > 8
        )
        assert plans, "the portable loop did not run"
        assert all(map(torch.equal, ours, expected)), len(plans)


@pytest.mark.cuda
def test_two_captured_graphs_at_once():
    random = oracle.Random(0, BF16, "cuda")
    packed, floats = packed_and_floats("int4", 256, 8192, "cuda", BF16, exact=True)
    inputs, outputs, graphs = random.integers(-1, 1, 2, 64, 8192), [], []
    for rows in inputs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            outputs.append(quantized_linear(rows, packed))
    inputs.neg_()
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    oracle.assert_same(torch.stack(outputs), (inputs.double() @ floats.double().T).bfloat16())


@pytest.mark.parametrize("kind", ["int4", "shuffled"])
def test_gradients_are_those_of_the_floats(device, kind):
    random = oracle.Random(0, torch.float32, device)
    packed, floats = packed_and_floats(kind, 24, 200, device, torch.float32)
    inputs = random.normal(2, 3, 200).requires_grad_(), random.normal(24).requires_grad_()
    outer = random.normal(2, 3, 24)
    with torch.enable_grad():
        ours = torch.autograd.grad(quantized_linear(inputs[0], packed, inputs[1]), inputs, outer)
        expected = torch.autograd.grad(F.linear(inputs[0], floats, inputs[1]), inputs, outer)
    torch.testing.assert_close(ours, expected)


def test_opcheck(device):
    random = oracle.Random(0, BF16, device)
    weights = [packed_and_floats("int4", rows, 16, device, BF16)[0] for rows in (9, 5)]
    torch.library.opcheck(
        torch.ops.mtp.quantized_linear,
        (random.normal(2, 3, 16), [weight.records for weight in weights], [], random.normal(16)),
        {"scheme": weights[0].scheme, "out_features": [9, 5]},
    )


@pytest.mark.parametrize(
    ("width", "changes", "bias", "error", "message"),
    [
        (120, {}, None, ValueError, r"input must have shape \[2, 128\] to match weight"),
        (128, {}, torch.ones(3), ValueError, r"bias must have shape \[16\]"),
        (128, {}, torch.ones(16).half(), TypeError, "bias must have dtype torch.float32"),
        (128, {"out_features": 17}, None, ValueError, r"weight must have shape \[2, 1, 1056\]"),
        (128, {"scheme": "e4m3 float16 1x128"}, None, ValueError, "scheme must be that of a"),
    ],
)
def test_a_bad_argument_is_named(width, changes, bias, error, message):
    packed = PackedWeight.pack(random_matrix("int4", 16, 128))._replace(**changes)
    with pytest.raises(error, match=message):
        quantized_linear(torch.ones(2, width), packed, bias)
