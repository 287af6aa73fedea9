"""Quantised linears and experts act as float ones with the dequantised weights do."""

import copy
import functools
import io

import peft
import pytest
import torch
import torch.nn.functional as F
from quantized import KINDS, random_matrix
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from mtp_ops import PackedWeight
from mtp_ops.layers.quantization.experts import quantized_experts
from mtp_ops.layers.quantization.linear import PackedLinear, QuantizedLinear
from mtp_ops.layers.quantization.sharded_linear import as_shard

REMEDY = 'quantization="none"'
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-3)


def linear_of(kind, device, rows=40, columns=200):
    matrix = random_matrix(kind, rows, columns, device)
    bias = nn.Parameter(torch.randn(rows, device=device))
    return QuantizedLinear(PackedWeight.pack(matrix), bias, torch.float32), matrix.dequantize()


def test_a_shard_has_its_linears_weights(device):
    layer, floats = linear_of("int4", device)
    shard, input = as_shard(layer), torch.randn(3, layer.in_features, device=device)
    assert torch.equal(shard.weight, floats)
    assert_close(shard(input), F.linear(input, floats, layer.bias))


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_of_a_matrix_is_packed_with_those_weights(device, kind):
    matrix = random_matrix(kind, 40, 200, device)
    for rows, columns in [
        (slice(7, 33), slice(None)),
        (slice(None), slice(24, 131)),
        (slice(3, 5), slice(128, 256)),
        (slice(0, 0), slice(None)),
        (slice(None), slice(0, 0)),
    ]:
        shard = PackedLinear(PackedWeight.pack(matrix.part(rows, columns)), None, torch.float32)
        expected = matrix.dequantize()[rows, columns]
        assert torch.equal(shard.weight, expected)
        input = torch.randn(3, shard.in_features, device=device)
        assert_close(shard(input), F.linear(input, expected))


def test_peft_does_not_take_a_shard_for_a_layer():
    shard = as_shard(linear_of("int4", "cpu")[0])
    with pytest.raises(ValueError, match="is not supported"):
        peft.get_peft_model(nn.Sequential(shard), peft.LoraConfig(target_modules=["0"]))


def test_only_a_linear_is_sharded():
    with pytest.raises(TypeError, match="got a Identity"):
        as_shard(nn.Identity())


def test_describing_the_weight_does_not_expand_it(device, monkeypatch):
    layer = linear_of("int4", "cpu")[0].to(device, torch.float16)
    monkeypatch.delattr(PackedWeight, "_places")
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((40, 200), torch.float16, device)
    assert (weight.size(1), weight.numel(), weight.requires_grad) == (200, 8000, False)


def _saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_weight_reads_as_the_dequantised_one(device, mode):
    layer, floats = linear_of("shuffled", device)
    reads = [
        lambda w: w.data, lambda w: w.T[3], lambda w: w.half(), lambda w: w.clone().add_(1),
        lambda w: torch.cat([w, w]), lambda w: torch.zeros_like(floats).copy_(w), torch.tensor,
        lambda w: torch.tensor(w.tolist()), lambda w: torch.from_numpy(w.cpu().numpy()),
        lambda w: w.chunk(2)[1], lambda w: w.max(1).values, copy.deepcopy, _saved,
    ]  # fmt: skip
    with mode():
        for read in reads:
            assert torch.equal(read(layer.weight), read(floats))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        "weight += 1", "weight.data += 1", "weight.data.copy_(floats * 2)", "weight.data = floats",
        "weight[0] = 0", "weight.data.T[1].zero_()", "weight.detach().chunk(2)[1].mul_(2)",
        "weight.float().neg_()", "torch.add(floats, 1, out=weight)", "nn.init.normal_(weight)",
        "weight.requires_grad_()", "nn.Parameter(weight)", "layer.weight = nn.Parameter(floats)",
        "layer.weight = weight.T", "layer.load_state_dict({'weight': floats}, strict=False)",
    ],
)  # fmt: skip
def test_a_write_raises_and_changes_nothing(device, write, mode):
    layer, floats = linear_of("int4", device)
    weight = layer.weight
    with mode(), pytest.raises(RuntimeError, match=REMEDY):
        exec(write, globals() | {"layer": layer, "weight": weight, "floats": floats})
    assert torch.equal(weight, floats)
    assert torch.equal(layer.weight, floats)


def test_a_state_dict_loads_only_into_the_same_packing(device):
    (layer, _), (other, floats) = linear_of("int4", device), linear_of("int4", device)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer.weight, floats)
    packed = layer.packed._replace(scheme=layer.scheme.replace("bfloat16", "float16"))
    with pytest.raises(ValueError, match="not packed as this layer is"):
        layer.load_state_dict(QuantizedLinear(packed, layer.bias, torch.float32).state_dict())


def experts_of(kinds, device):
    """Returns ours, and transformers' with the dequantised weights."""
    config = Qwen3MoeConfig(hidden_size=136, moe_intermediate_size=72, num_experts=len(kinds))
    config._experts_implementation = "eager"
    floats = Qwen3MoeExperts(config).to(device)
    gate, up, down = (
        [PackedWeight.pack(random_matrix(kind, *shape, device)) for kind in order]
        for shape, order in [((72, 136), kinds), ((72, 136), kinds[::-1]), ((136, 72), kinds)]
    )
    for expert, weights in enumerate(zip(gate, up, down, strict=True)):
        floats.gate_up_proj[expert] = torch.cat([each.dequantize() for each in weights[:2]])
        floats.down_proj[expert] = weights[2].dequantize()
    return quantized_experts(floats, gate, up, down), floats


def routed(tokens, count, device):
    weights, chosen = torch.rand(tokens, count, device=device).topk(2)
    return torch.randn(tokens, 136, device=device), chosen, weights


@pytest.mark.parametrize("kinds", [["int4"] * 4, ["shuffled", "nvfp4", "shuffled", "block fp8"]])
def test_experts_give_the_dequantised_ones_results_and_gradients(device, kinds):
    ours, floats = experts_of(kinds, device)
    for tokens in (0, 1, 9):
        hidden, chosen, weights = arguments = routed(tokens, len(kinds), device)
        assert_close(ours(*arguments), floats(*arguments))
    leaves = hidden.requires_grad_(), weights.requires_grad_()
    with torch.enable_grad():
        losses = [each(hidden, chosen, weights).square().sum() for each in (ours, floats)]
    assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))
    with pytest.raises(RuntimeError, match=REMEDY):
        ours.load_state_dict(floats.state_dict(), strict=False)


@pytest.mark.parametrize("kinds", [["int4"] * 4, ["shuffled", "nvfp4", "shuffled", "block fp8"]])
def test_an_index_outside_the_experts_adds_nothing(device, kinds):
    ours, floats = experts_of(kinds, device)
    hidden, chosen, weights = routed(9, len(kinds), device)
    expected = floats(hidden, chosen[:, :1], weights[:, :1])
    chosen[::2, 1], chosen[1::2, 1] = len(kinds), -1
    assert_close(ours(hidden, chosen, weights), expected)


@pytest.mark.compat
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_layers_share_one_whole_graph(device):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def run(linear, experts, *arguments):
        hidden = experts(*arguments)
        return linear(hidden) + hidden @ linear.weight.T  # DoRA reads the weight.

    compiled = torch.compile(run, backend=backend, fullgraph=True)
    for _ in range(2):
        layers = linear_of("shuffled", device, 8, 136)[0], experts_of(["int4", "nvfp4"], device)[0]
        arguments = *layers, *routed(3, 2, device)
        assert_close(compiled(*arguments), run(*arguments))
    assert len(graphs) == 1
