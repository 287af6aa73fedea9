import oracle
import pytest
import torch
import torch.nn.functional as F
from batches import id_dtypes
from hypothesis import given
from hypothesis import strategies as st
from quantized import KINDS, random_matrix

import mtp_ops
from mtp_ops import PackedWeight
from mtp_ops.ops.experts import fused_experts, grouped_planning
from mtp_ops.ops.experts.stack import Stack
from mtp_ops.runtime import bindings

pytestmark = pytest.mark.kernels_and_cublas
BF16 = torch.bfloat16


def routing(random, tokens, top_k, experts, shared="none", id_dtype=torch.int32):
    """Some ids lie outside the experts, and a token may name one twice."""
    ids = random.integers(-1, experts, tokens, top_k, dtype=id_dtype)
    return ids, random.normal(tokens, top_k + (shared == "gated")).float()


def projections(random, experts, inner, width):
    """The last of each is the shared expert's. Gate and up are halves, as in transformers."""
    both = random.normal(experts + 1, 2 * inner, width, scale=width**-0.5)
    return *both.chunk(2, 1), random.normal(experts + 1, width, inner, scale=inner**-0.5)


def assert_as_in_float64(result, input, ids, weights, floats, has_shared, activate=F.silu):
    gate, up, down = (each.double() for each in floats)
    x, shares = input.double(), F.pad(weights.double(), (0, 1), value=1.0)
    inner = activate(torch.einsum("th,eih->tei", x, gate)) * torch.einsum("th,eih->tei", x, up)
    chosen = ids[..., None] == torch.arange(len(gate) - 1, device=ids.device)
    terms = shares[:, : ids.shape[1], None] * chosen
    shared = shares[:, ids.shape[1], None] * has_shared
    expected = torch.einsum("te,tei,ehi->th", torch.cat([terms.sum(1), shared], 1), inner, down)
    size = torch.cat([terms.abs().sum(1), shared.abs()], 1)
    size = torch.einsum("te,tei,ehi->th", size**2, inner**2 + 0.01, down**2).sqrt()
    assert result.dtype == input.dtype
    assert result.is_contiguous()
    oracle.assert_within(result, expected, (24 * oracle.roundoff(input.dtype) + 2e-5) * size + 1e-6)


def check(random, tokens, top_k, experts, inner, width, shared="gated", layout="dense", **ids):
    input, floats = random.normal(tokens, width), projections(random, experts, inner, width)
    ids, weights = routing(random, tokens, top_k, experts, shared, **ids)
    own = [oracle.lay_out(each, layout) for each in (input, ids, weights, *floats)]
    result = mtp_ops.fused_experts(
        *own[:3],
        *(each[:-1] for each in own[3:]),
        shared=[each[-1] for each in own[3:] if shared != "none"],
    )
    assert_as_in_float64(result, input, ids, weights, floats, shared != "none")


@pytest.mark.compat
def test_generated_shapes(op_device):
    @given(
        seed=oracle.seeds,
        dtype=st.sampled_from([BF16, torch.float16, BF16, torch.float32]),
        tokens=st.sampled_from([4, 1, 0, 9, 33, 150]),
        top_k=st.sampled_from([4, 1, 9]),
        experts=st.sampled_from([20, 1, 3, 70]),
        inner=st.sampled_from([48, 8, 136, 24, 7]),
        width=st.sampled_from([128, 8, 648, 72, 33]),
        shared=st.sampled_from(["gated", "none", "plain"]),
        layout=oracle.weight_layouts,
        id_dtype=id_dtypes,
    )
    def run(seed, dtype, **case):
        check(oracle.Random(seed, dtype, op_device), **case)

    run()


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("stages", grouped_planning.STAGES)
@pytest.mark.parametrize("warps", grouped_planning.WARPS)
@pytest.mark.parametrize(("tokens", "top_k"), [(3, 9), (20, 1), (70, 6)])
def test_every_plan(monkeypatch, tokens, top_k, warps, stages):
    def choose(device, work):
        return grouped_planning.plan_of(work, warps, stages)

    monkeypatch.setattr(grouped_planning, "choose", choose)
    check(oracle.Random(0, BF16, "cuda"), tokens, top_k, 2, 168, 904)


def test_many_tokens_go_in_ranges_and_pieces(op_device, monkeypatch):
    monkeypatch.setattr(fused_experts, "_PIECE_VALUES", 1500 * 6 * 72)
    check(oracle.Random(0, BF16, op_device), 2700, 6, 5, 40, 72)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_gelu_takes_the_place_of_silu(op_device, dtype):
    random = oracle.Random(0, dtype, op_device)
    floats = projections(random, 3, 40, 72)
    routed = random.normal(20, 72), *routing(random, 20, 2, 3, "gated")
    stacks, shared = [each[:-1] for each in floats], [each[-1] for each in floats]
    result = mtp_ops.fused_experts(*routed, *stacks, shared=shared, activation="gelu_tanh")
    assert_as_in_float64(result, *routed, floats, True, lambda x: F.gelu(x, approximate="tanh"))


@pytest.mark.kernels
def test_experts_with_any_number_of_tokens_all_run(op_device):
    random, sizes = oracle.Random(0, BF16, op_device), [0, 16, 1, 65, 17, 0, 64, 130] * 5
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).view(5, -1).T
    routed = random.normal(len(ids), 72), ids.to(op_device), random.normal(*ids.shape).float()
    floats = projections(random, len(sizes), 40, 72)
    result = mtp_ops.fused_experts(*routed, *(each[:-1] for each in floats))
    assert_as_in_float64(result, *routed, floats, has_shared=False)


def test_an_id_does_not_wrap_into_the_experts(device):
    random = oracle.Random(0, BF16, device)
    ids = torch.tensor([[2**32, -(2**32) + 1, 2**63 - 1]], device=device)
    input, weights = random.normal(1, 16), random.normal(1, 3)
    assert not mtp_ops.fused_experts(input, ids, weights, *projections(random, 2, 8, 16)).any()


def test_a_nan_stays_with_its_token_and_with_an_expert_that_no_one_chose(op_device):
    random = oracle.Random(0, BF16, op_device)
    input, stacks = random.normal(20, 72), projections(random, 3, 40, 72)
    ids, weights = routing(random, 20, 2, 2)
    expected = mtp_ops.fused_experts(input, ids, weights, *stacks)
    input[7], expected[7], ids[7], weights[ids < 0] = torch.nan, torch.nan, 0, torch.nan
    for stack in stacks:
        stack[3] = torch.nan
    oracle.assert_same(mtp_ops.fused_experts(input, ids, weights, *stacks), expected)


def packed(kind, experts, rows, columns, device):
    return [PackedWeight.pack(random_matrix(kind, rows, columns, device)) for _ in range(experts)]


@pytest.mark.many_cases
@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("shuffled", "odd blocks")])
def test_packed_experts_are_those_of_their_floats(op_device, kind, dtype):
    device = op_device
    random, (inner, width) = oracle.Random(0, dtype, device), (168, 392)
    each = [packed(kind, 4, inner, width, device) for _ in "gu"]
    each.append(packed("int4", 4, width, inner, device))
    floats = [torch.stack([weight.dequantize(dtype) for weight in own]) for own in each]
    stacks, shared = [PackedWeight.stack(own[:-1]) for own in each], [own[-1] for own in each]
    for tokens in (1, 37):
        input = random.normal(tokens, width, scale=0.2)
        routed = input, *routing(random, tokens, 2, 3, "gated")
        result = mtp_ops.fused_experts(*routed, *stacks, shared=shared)
        assert_as_in_float64(result, *routed, floats, has_shared=True)


@pytest.mark.parametrize("kind", ["nvfp4", "zero points"])
def test_records_are_expanded_for_the_scalar_kernel(kind):
    each = packed(kind, 3, 24, 40, "cpu")
    stack = Stack(PackedWeight.stack(each).records, each[0].records, each[0].scheme, 24, 40)
    values = stack.for_kernels(torch.float32)
    oracle.assert_same(values.routed[:, :24, :40], torch.stack([w.dequantize() for w in each]))
    oracle.assert_same(values.shared[:24, :40], each[0].dequantize())


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_grouped_linear_is_exact_on_small_integers(device, dtype):
    random = oracle.Random(0, dtype, device)
    input, weight = random.integers(-1, 1, 90, 200), random.integers(-1, 1, 3, 50, 200)
    ids = random.integers(-1, 3, 90, dtype=torch.int64)
    expected = torch.einsum("rk,rnk->rn", input.float(), weight.float()[ids % 3])
    result = torch.ops.mtp.grouped_linear(input, ids, weight, out_features=50)
    oracle.assert_same(result, expected.where((ids % 3 == ids)[:, None], 0).to(dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("path", bindings.PATHS)
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_a_captured_call_follows_the_ids_and_repeats_its_bits(monkeypatch, dtype, path):
    monkeypatch.setenv(bindings.PATH_VARIABLE, path)
    random = oracle.Random(0, dtype, "cuda")
    input, stacks = random.normal(12, 1024), projections(random, 15, 512, 1024)
    ids, weights = routing(random, 12, 4, 16)
    mtp_ops.fused_experts(input, ids, weights, *stacks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = mtp_ops.fused_experts(input, ids, weights, *stacks)
    for _ in range(20):
        ids.copy_(routing(random, 12, 4, 16)[0])
        graph.replay()
        oracle.assert_same(result, mtp_ops.fused_experts(input, ids, weights, *stacks))


def test_opcheck(device):
    random = oracle.Random(0, BF16, device)
    input, stacks = random.normal(5, 16), [*projections(random, 2, 8, 16)]
    ids, weights = routing(random, 5, 2, 3, "gated")
    arguments = input, ids, weights, stacks, [each[0].clone() for each in stacks]
    torch.library.opcheck(torch.ops.mtp.fused_experts, arguments, {"inner": 8})
    stack = PackedWeight.stack(packed("int4", 3, 24, 16, device))
    settings = {"out_features": 24, "scheme": stack.scheme}
    torch.library.opcheck(torch.ops.mtp.grouped_linear, (input, ids[:, 0], stack.records), settings)


def test_wrong_arguments_are_named():
    random = oracle.Random(0, BF16, "cpu")
    gate, up, down = projections(random, 2, 8, 16)
    ids, weights = routing(random, 5, 2, 3)
    good = {"input": random.normal(5, 16), "ids": ids, "weights": weights}
    good |= {"gate": gate, "up": up, "down": down}
    four_bits, narrow, shuffled = (
        PackedWeight.stack(packed(kind, 3, rows, columns, "cpu"))
        for kind, rows, columns in [("int4", 8, 16), ("int4", 16, 7), ("odd blocks", 16, 100)]
    )
    for changes, kind, message in [
        ({"down": gate}, ValueError, r"down must have shape \[3, 16, 8\]"),
        ({"up": up[:2]}, ValueError, "as many experts"),
        ({"up": up.float()}, TypeError, "up must have dtype"),
        ({"gate": gate[0]}, ValueError, r"gate must have shape \[experts, inner, H\]"),
        ({"gate": None}, TypeError, "gate must be a tensor"),
        ({"weights": F.pad(weights, (0, 1))}, ValueError, "weights must have shape"),
        ({"shared": [gate[0]]}, ValueError, "shared must have three"),
        ({"shared": [gate[0], up[0], up[0]]}, ValueError, "the shared down must have shape"),
        ({"activation": "relu"}, ValueError, "activation must be one of"),
        ({"shared": gate}, TypeError, "shared must be a list"),
        ({"input": gate[0, 0, 0]}, ValueError, r"input must have shape \[tokens, H\]"),
        ({"down": narrow._replace(records=narrow.records[0])}, ValueError, "PackedWeight.stack"),
        ({"up": four_bits}, ValueError, "packed alike"),
        ({"down": narrow}, ValueError, r"down must have weights of \[16, 8\]"),
        ({"down": shuffled}, ValueError, "must not be shuffled"),
    ]:
        with pytest.raises(kind, match=message):
            mtp_ops.fused_experts(**good | changes)
    with pytest.raises(TypeError, match="PackedWeight of one matrix"):
        PackedWeight.stack([gate])
    for read in (four_bits.unpack, four_bits.dequantize):
        with pytest.raises(ValueError, match="a stack of experts"):
            read()
    with pytest.raises(ValueError, match="packed alike"):
        PackedWeight.stack(packed("int4", 1, 8, 16, "cpu") + packed("nvfp4", 1, 8, 16, "cpu"))


@pytest.mark.parametrize("hopper", [False, True])
def test_a_plan_fits_the_smallest_card(hopper):
    device = bindings.Device(0, 132, (227 if hopper else 99) << 10, hopper, hopper)
    for tokens in (1, 4, 128, 8192):
        for step_bytes in (1056, 2064, 4096):
            work = grouped_planning.GroupedWork(tokens, 8, 256, 1024, 64, step_bytes)
            for each in (work, work._replace(columns=7168, rows=4096)):
                plan = grouped_planning.choose(device, each)
                least = grouped_planning.plan_of(each, plan.warps, 2).pipeline_bytes
                assert least <= plan.pipeline_bytes <= device.shared_bytes - 1024
