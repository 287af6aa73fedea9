"""The ``linear`` op, and the rewrite that inserts it."""

import gemmas
import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from quantized import random_matrix
from transformers import Gemma4TextConfig, Qwen2Config
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextDecoderLayer
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

import compile_passes
from mtp_ops import PackedWeight
from mtp_ops.layers.quantization.linear import QuantizedLinear
from mtp_ops.ops.gemm import planning
from mtp_ops.ops.gemm.fused_linear import FusedLinear
from mtp_ops.ops.gemm.rms_norm import STYLES
from mtp_ops.runtime import bindings
from mtp_ops.runtime.compiling import StepCompiler

pytestmark = pytest.mark.kernels_and_cublas

WIDE_TOKENS = [65, 96, 127, 128]


@given(
    seed=oracle.seeds, dtype=oracle.dtypes, leading=oracle.leading_shapes, layout=oracle.layouts,
    height=st.sampled_from([64, 1, 33, 8200]), style=st.sampled_from(list(STYLES)),
    wide_scale=st.booleans(), scaled=st.booleans(),
)  # fmt: skip
def test_a_norm_between_the_product_and_the_residual(
    op_device, seed, dtype, leading, layout, height, style, wide_scale, scaled
):
    random = oracle.Random(seed, dtype, op_device)
    rows, weight = random.normal(*leading, 64), random.normal(height, 64)
    residual = oracle.lay_out(random.normal(*leading, height), layout)
    scale = random.normal(height).to(torch.float32 if wide_scale else dtype)
    factor = random.normal(1) if scaled else None
    [product] = torch.ops.mtp.linear(rows, [weight], [])
    [result] = torch.ops.mtp.linear(
        rows, [weight], [], None, None, residual, scale, factor, eps=0.5, norm_style=style
    )
    normed, after = oracle.norm64(product, scale, 0.5, style), factor.double() if scaled else 1
    size = (normed.abs() + residual.double().abs() + scale.double().abs()) * abs(after)
    bound = (6 * oracle.roundoff(dtype) + 1e-6) * size + 1e-7
    oracle.assert_within(result, (normed + residual.double()) * after, bound)


@given(
    seed=oracle.seeds, dtype=oracle.dtypes, leading=oracle.leading_shapes, layout=oracle.layouts,
    width=st.sampled_from([64, 8, 200, 2120, 33]), weight_layout=oracle.weight_layouts,
    heights=st.lists(st.sampled_from([64, 1, 70, 300, 1031]), min_size=1, max_size=4),
    before=st.sampled_from(["norm", "silu", "sigmoid", "gelu_tanh", None]),
    bias=st.booleans(), add=st.booleans(),
)  # fmt: skip
def test_generated_calls(
    op_device, seed, dtype, leading, layout, width, weight_layout, heights, before, bias, add
):
    random = oracle.Random(seed, dtype, op_device)
    rows, gate = (oracle.lay_out(random.normal(*leading, width), layout) for _ in range(2))
    scale = random.normal(width)
    weights = [
        oracle.lay_out(random.normal(n, width, scale=width**-0.5), weight_layout) for n in heights
    ]
    biases = [random.normal(height) for height in heights if bias]
    residual = (
        oracle.lay_out(random.normal(*leading, heights[0]), layout)
        if add and len(heights) == 1
        else None
    )
    results = torch.ops.mtp.linear(
        rows,
        weights,
        biases,
        scale if before == "norm" else None,
        None if before in ("norm", None) else gate,
        residual,
        settled=seed % 2 == 0,
        activation="silu" if before in ("norm", None) else before,
    )

    inputs = {
        "norm": oracle.norm64(rows, scale, 1e-6, "cast_then_scale"),
        "silu": F.silu(gate.double()) * rows.double(),
        "sigmoid": gate.double().sigmoid() * rows.double(),
        "gelu_tanh": F.gelu(gate.double(), approximate="tanh") * rows.double(),
        None: rows.double(),
    }[before]
    for result, weight, own_bias in zip(
        results, weights, biases or [None] * len(weights), strict=True
    ):
        exact, bound = oracle.linear64(inputs, weight, own_bias, oracle.norm_bound(inputs, dtype))
        if residual is not None:
            exact = exact + residual.double()
            bound = bound + oracle.roundoff(dtype) * (exact.abs() + bound)
        oracle.assert_within(result, exact, bound)


@given(
    seed=oracle.seeds, dtype=oracle.dtypes, leading=oracle.leading_shapes, layout=oracle.layouts,
    heads=st.sampled_from([1, 3, 17, 48]), size=st.sampled_from([128, 8, 32, 256, 24, 512, 5]),
    style=st.sampled_from(list(STYLES)), wide_scale=st.booleans(),
)  # fmt: skip
def test_a_gated_norm_is_of_each_head(
    op_device, seed, dtype, leading, layout, heads, size, style, wide_scale
):
    random, width = oracle.Random(seed, dtype, op_device), heads * size
    # Each head has its own magnitude, so that a norm over the wrong columns shows.
    by_head = random.normal(*leading, heads, size) * random.integers(1, 30, heads, 1)
    rows = oracle.lay_out(by_head.flatten(-2), layout)
    gate = oracle.lay_out(random.normal(*leading, width), layout)
    scale = random.normal(size).to(torch.float32 if wide_scale else dtype)
    picked = torch.randperm(width, generator=torch.Generator().manual_seed(seed))[:256]
    weight = F.one_hot(picked, width).to(op_device, dtype)
    [result] = torch.ops.mtp.linear(rows, [weight], [], scale, gate, norm_style=style)

    inputs = oracle.norm64(by_head, scale, 1e-6, style).flatten(-2) * F.silu(gate.double())
    error = oracle.norm_bound(inputs, dtype) + oracle.roundoff(dtype) * inputs.abs()
    oracle.assert_within(result, *oracle.linear64(inputs, weight, None, error))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"norm_weight": torch.ones(5)}, r"divides the 16 columns of input, got shape \[5\]"),
        ({"norm_weight": torch.ones(0)}, r"got shape \[0\]"),
        ({"post_norm_weight": torch.ones(4)}, "a post_norm_weight needs a residual"),
        ({"factor": torch.ones(1)}, "a factor needs a post_norm_weight"),
        ({"factor": torch.ones(2)}, "factor must have shape"),
        ({"activation": "gelu"}, "activation must be one of silu, sigmoid, gelu_tanh, got 'gelu'"),
    ],
)
def test_a_bad_gate_is_named(arguments, message):
    rows = torch.ones(2, 16)
    with pytest.raises(ValueError, match=message):
        torch.ops.mtp.linear(rows, [rows], [], gate=rows, **arguments)


@pytest.mark.parametrize("heights", [(14336, 14336), (8192, 4096, 32, 32), (70001,)])
def test_more_rows_than_one_wave(device, heights):
    random = oracle.Random(0, torch.bfloat16, device)
    rows, weights = random.integers(-1, 1, 4, 72), [random.integers(-1, 1, n, 72) for n in heights]
    for result, weight in zip(torch.ops.mtp.linear(rows, weights, []), weights, strict=True):
        oracle.assert_same(result.float(), rows.float() @ weight.float().T)


@pytest.mark.parametrize("offsets", [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize(("height", "width"), [(17004, 72), (132, 72), (132, 2048), (132, 8192)])
def test_a_bias_and_a_residual_at_any_alignment(device, height, width, offsets):
    """On Hopper these shapes have 1, 2, 4 and 8 splits."""
    random, tokens = oracle.Random(0, torch.bfloat16, device), 19
    rows, weight = random.integers(-1, 1, tokens, width), random.integers(-1, 1, height, width)
    bias = random.integers(-9, 9, offsets[0] + height)[offsets[0] :]
    residual = random.integers(-9, 9, offsets[1] + tokens * height)[offsets[1] :].view(tokens, -1)
    [result] = torch.ops.mtp.linear(rows, [weight], [bias], None, None, residual)
    product = F.linear(rows.float(), weight.float(), bias.float()).bfloat16()
    oracle.assert_same(result, product + residual)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", WIDE_TOKENS)
@pytest.mark.parametrize(
    ("heights", "width"),
    [
        ((4096, 1024, 1024), 4096),
        ((11008, 11008), 1032),
        ((6144, 2048, 16, 16), 1024),
        ((4096,), 11008),
        ((1536, 256, 256), 1536),
        ((1536,), 8960),
        ((70001,), 72),
        ((131,), 2120),
    ],
)
def test_every_wide_plan_is_exact(monkeypatch, heights, width, tokens):
    random = oracle.Random(0, torch.float16 if tokens == 96 else torch.bfloat16, "cuda")
    rows = random.integers(-1, 1, tokens, width)
    weights = [random.integers(-1, 1, height, width) for height in heights]
    biases = [random.integers(-9, 9, height) for height in heights]
    residual = random.integers(-9, 9, tokens, heights[0]) if len(heights) == 1 else None
    expected = [
        F.linear(rows.float(), weight.float(), bias.float()).to(rows.dtype)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    if residual is not None:
        expected[0] += residual
    gpu = bindings.device_of(rows)
    if not gpu.hopper:
        pytest.skip("needs the Hopper kernels")
    for plan in planning.wide_projection_plans(gpu, heights):
        monkeypatch.setattr(planning, "for_projection", lambda *_, plan=plan: plan)
        for settled in (False, True):
            ours = torch.ops.mtp.linear(
                rows, weights, biases, None, None, residual, settled=settled
            )
            assert all(map(torch.equal, ours, expected)), plan


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", WIDE_TOKENS)
@pytest.mark.parametrize("before", ["norm", "gate"])
def test_many_tokens_after_a_norm_or_a_gate(before, tokens):
    random = oracle.Random(0, torch.bfloat16, "cuda")
    rows, gate, scale = (
        random.normal(tokens, 4096),
        random.normal(tokens, 4096),
        random.normal(4096),
    )
    weight = random.normal(4096, 4096, scale=1 / 64)
    if before == "norm":
        [result] = torch.ops.mtp.linear(rows, [weight], [], scale)
        inputs = oracle.norm64(rows, scale, 1e-6, "cast_then_scale")
    else:
        [result] = torch.ops.mtp.linear(rows, [weight], [], None, gate)
        inputs = F.silu(gate.double()) * rows.double()
    error = oracle.norm_bound(inputs, rows.dtype)
    oracle.assert_within(result, *oracle.linear64(inputs, weight, None, error))


def test_opcheck(device):
    random = oracle.Random(0, torch.bfloat16, device)
    weights = [random.normal(9, 16), random.normal(5, 16)]
    torch.library.opcheck(
        torch.ops.mtp.linear, (random.normal(2, 3, 16), weights, [], random.normal(16))
    )


def compiled_calls(monkeypatch, function, *args):
    """Checks the results. Returns, for each call of the op, its weights and what else it took."""
    compiled = torch.compile(function, backend="mtp", fullgraph=True, options={"cudagraphs": False})
    compiled(*args)
    expected = function(*args)
    calls, check = [], FusedLinear.check

    def spy(call):
        check(call)
        norm, bias = call.norm, call.each_bias[0]
        options = {"norm": norm.weight, "gate": norm.gate, "bias": bias, "add": call.residual}
        options |= {"post": call.post_norm_weight, "factor": call.factor}
        given = (name for name, option in options.items() if option is not None)
        calls.append((len(call.weights), *given))

    monkeypatch.setattr(FusedLinear, "check", spy)
    torch.testing.assert_close(compiled(*args), expected, rtol=0.03, atol=0.03)
    return calls


@pytest.mark.compat
@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("kind", [None, pytest.param("int4", marks=pytest.mark.codegen_optional)])
def test_a_decoder_layer_compiles_to_four_calls(monkeypatch, device, kind):
    config = Qwen2Config(
        hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2
    )
    config._attn_implementation = "eager"
    layer = Qwen2DecoderLayer(config, 0).to(device, torch.bfloat16)
    for name, linear in list(layer.named_modules()):
        if kind and isinstance(linear, torch.nn.Linear):
            packed = PackedWeight.pack(random_matrix(kind, *linear.weight.shape, device))
            layer.set_submodule(name, QuantizedLinear(packed, linear.bias, torch.bfloat16))
    hidden, rotary = (
        torch.randn(2, 3, 64).to(device, torch.bfloat16),
        torch.rand(2, 1, 3, 16).to(device, torch.bfloat16),
    )
    torch._dynamo.mark_dynamic(hidden, 0)
    calls = compiled_calls(
        monkeypatch, lambda x: layer(x, position_embeddings=tuple(rotary)), hidden
    )
    assert calls == [(3, "norm", "bias"), (1, "add"), (2, "norm"), (1, "gate", "add")]


@pytest.mark.compat
@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float32])
def test_qwens_gates_join_their_projections(monkeypatch, device, scale_dtype):
    random = oracle.Random(0, torch.bfloat16, device)
    norm = Qwen3_5RMSNormGated(16).to(device)
    norm.weight.data = random.normal(16).to(scale_dtype)

    def function(rows, scale, *weights):
        normed = F.rms_norm(rows, [32], scale)
        values, gates, a, b = (F.linear(normed, weight) for weight in weights[:4])
        heads = norm(values.reshape(-1, 16), gates.reshape(-1, 16)).view(rows.shape)
        return rows + F.linear(heads, weights[4]), F.linear(a * b.sigmoid(), weights[5])

    rows, weights = random.normal(2, 3, 32), [random.normal(32, 32, scale=0.1) for _ in range(6)]
    torch._dynamo.mark_dynamic(rows, 0)
    calls = compiled_calls(monkeypatch, function, rows, random.normal(32), *weights)
    assert sorted(calls) == [(1, "gate"), (1, "norm", "gate", "add"), (4, "norm")]


@pytest.mark.compat
@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
def test_gemmas_norms_join_the_projections_before_them(monkeypatch, device):
    config = Gemma4TextConfig(**gemmas.GEMMA4, hidden_size_per_layer_input=8)
    config._attn_implementation = "eager"
    layer = Gemma4TextDecoderLayer(config, 0).to(device, torch.bfloat16)
    layer.layer_scalar.fill_(0.3)
    random = oracle.Random(0, torch.bfloat16, device)

    def function(hidden, per_layer, *rotary):
        return layer(hidden, per_layer, {}, rotary)

    inputs = random.normal(2, 3, 64), random.normal(2, 3, 8), *random.normal(2, 1, 3, 16, scale=0.3)
    assert compiled_calls(monkeypatch, function, *inputs) == [
        (3, "norm"), (1, "add", "post"), (2, "norm"), (1, "gate", "add", "post"), (1,),
        (1, "gate", "add", "post", "factor"),
    ]  # fmt: skip


@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
def test_other_norms_after_a_projection_are_left_alone(monkeypatch, device):
    random = oracle.Random(0, torch.bfloat16, device)

    def function(scale, weight, *rows):
        def norm(x, eps=1e-6):
            return F.rms_norm(x, [16], scale, eps)

        products = [F.linear(each, weight) for each in rows[:4]]
        return (
            (norm(products[0]) + rows[0], products[0]),
            norm(products[1]) + products[1],
            norm(products[2]) + rows[2][:1],
            (norm(products[3]) + rows[3]) * scale,
            norm(F.linear(norm(rows[4], 0.5), weight)) + rows[4],
        )

    arguments = random.normal(16), random.normal(16, 16, scale=0.2), *random.normal(5, 4, 16)
    calls = compiled_calls(monkeypatch, function, *arguments)
    assert sorted(calls) == [(1,), (1,), (1,), (1, "add", "post"), (1, "norm")]


@pytest.mark.compat
@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize(("form", "call"), [("tanh", (1, "gate")), ("none", (1,))])
def test_only_the_tanh_form_of_gelu_is_a_gate(monkeypatch, device, form, call):
    random = oracle.Random(0, torch.bfloat16, device)

    def function(rows, gate, weight):
        return F.linear(F.gelu(gate, approximate=form) * rows, weight)

    arguments = random.normal(4, 32), random.normal(4, 32), random.normal(8, 32, scale=0.1)
    assert compiled_calls(monkeypatch, function, *arguments) == [call]


@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
def test_other_gated_norms_are_left_alone(monkeypatch, device):
    random = oracle.Random(0, torch.bfloat16, device)

    def gated(rows, scale, gate, activation=F.silu):
        unit = rows.float() * rows.float().pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()
        return (scale * unit.bfloat16() * activation(gate.float())).bfloat16()

    def function(rows, gate, scale, wide, narrow):
        return (
            F.linear(gated(rows, scale, gate).view(-1, 16), narrow),  # It cuts each head in two.
            F.linear(gated(rows, scale, gate[:1]), wide),
            F.linear(gated(rows, scale, gate, F.gelu), wide),
            F.linear(gated(rows, scale.float(), gate), wide),  # Its product is not rounded.
        )

    arguments = random.normal(4, 32), random.normal(4, 32), random.normal(32)
    weights = random.normal(8, 32, scale=0.1), random.normal(8, 16, scale=0.1)
    assert compiled_calls(monkeypatch, function, *arguments, *weights) == [(1,)] * 4


@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
def test_what_others_read_is_still_computed(monkeypatch, device):
    random = oracle.Random(0, torch.bfloat16, device)

    def function(rows, scale, row, *weights):
        normed = F.rms_norm(rows, [16], scale)
        first = F.linear(normed, weights[0])
        second = F.linear(first + rows, weights[1]) + row
        return normed, first, F.linear(second, weights[2] * 2)

    weights = [random.normal(16, 16, scale=0.2) for _ in range(3)]
    calls = compiled_calls(
        monkeypatch,
        function,
        random.normal(3, 16),
        random.normal(16),
        random.normal(1, 16),
        *weights,
    )
    assert calls == [(1,), (1,)]


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [(4, torch.bfloat16), (128, torch.bfloat16), (129, torch.bfloat16), (4, torch.float32)],
)
def test_it_compiles_in_only_where_it_streams(device, tokens, dtype):
    layer = torch.nn.Linear(1024, 1024, device=device, dtype=dtype)
    report = compile_passes.explain(layer, torch.randn(tokens, 1024, device=device, dtype=dtype))
    assert report.fusions == (
        {"linear": 1} if device == "cuda" and tokens <= 128 and dtype == torch.bfloat16 else {}
    )
    assert not report.misses


@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("promised", [False, True])
def test_weights_are_settled_by_the_option_or_by_an_earlier_call(monkeypatch, device, promised):
    def function(rows, first, second, written, apart):
        result = F.linear(F.linear(F.linear(rows, first).cos(), second), written)
        written.mul_(2)
        return result, F.linear(rows.sin(), apart)

    random, seen, check = oracle.Random(0, torch.bfloat16, device), {}, FusedLinear.check
    options = {"cudagraphs": False, "settled_weights": promised}
    compiled = torch.compile(function, backend="mtp", options=options)
    shapes = (3, 16), (24, 16), (32, 24), (40, 32), (48, 16)
    compiled(*(arguments := [random.normal(*shape) for shape in shapes]))
    monkeypatch.setattr(
        FusedLinear, "check", lambda c: (check(c), seen.update({c.heights[0]: c.settled}))
    )
    compiled(*arguments)
    assert seen == {24: promised, 32: True, 40: promised, 48: promised}


@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
def test_the_report_says_why_a_linear_is_left_to_torch(device):
    def function(rows, many, weight, other):
        left = F.linear(many, weight), F.linear(rows, weight * 2), rows @ weight
        return *left, F.linear(rows.float(), other), F.linear(rows, weight)

    random = oracle.Random(0, torch.bfloat16, device)
    rows, weight = random.normal(3, 16), random.normal(16, 16)
    report = compile_passes.explain(function, rows, random.normal(129, 16), weight, weight.float())
    assert report.fusions == {"linear": 1} and not report.misses
    in_fp32 = "is not on a GPU" if device == "cpu" else "is torch.float32, not of 16 bits"
    assert sorted(sentence.partition(": ")[2] for sentence in report.unfused) == [
        "it is not of the form x @ weight.T.",
        "its number of tokens is not from 1 to 128.",
        f"its weight {in_fp32}.",
        "its weight or bias is computed in the graph.",
    ]
    assert "Left to torch:\n- linear at test_linear.py:" in str(report)


@pytest.mark.codegen_optional
@pytest.mark.usefixtures("anywhere")
def test_a_step_that_starts_with_a_large_batch_still_streams_a_small_one(device):
    def project(input, layer):
        return layer(input)

    layer = torch.nn.Linear(16, 8, device=device, dtype=torch.bfloat16)
    input = oracle.Random(0, torch.bfloat16, device).normal(300, 16)
    for options, fusions in [({}, {"linear": 1}), ({"any_batch": False}, {})]:
        with compile_passes.record() as report:
            StepCompiler(options, on_gpu=False)(project, input, layer)
        assert report.fusions == fusions
