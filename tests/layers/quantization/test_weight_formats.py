"""Every weight format passes these tests. A new format needs a case in `CASES`."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import eagles
import pytest
import torch
from checkpoints import MTP, PROMPTS, checkpoint, edited, greedy, load
from torch import nn

from mtp_ops.layers.quantization import registry
from mtp_ops.layers.quantization.base import WeightFormat, parts_of


class Case(NamedTuple):
    settings: dict  # This is the quantization_config.
    # From a weight's name and values, this gives the stored tensors and the floats that they mean.
    store: Callable


def store_plain(name, weight):
    return {name: weight.half()}, weight.half().float()


def store_block_fp8(name, weight):
    """Blocks of 24 x 40 divide no test model's sizes."""
    codes, floats = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(-(-weight.shape[0] // 24), -(-weight.shape[1] // 40))
    for row, column in itertools.product(*map(range, scales.shape)):
        block = slice(24 * row, 24 * row + 24), slice(40 * column, 40 * column + 40)
        scales[row, column] = scale = weight[block].abs().max() / 448
        codes[block] = (weight[block] / scale).to(codes.dtype)
        floats[block] = codes[block].float() * scale
    return {name: codes, f"{name}_scale_inv": scales}, floats


class TransposedLinear(nn.Module):
    def __init__(self, codes, factor, bias):
        super().__init__()
        self.codes, self.factor, self.bias = nn.Buffer(codes), nn.Buffer(factor), bias
        self.in_features, self.out_features = codes.shape

    def forward(self, input):
        output = input @ self.codes * self.factor
        return output if self.bias is None else output + self.bias


class TransposedExperts(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        self.gate_up, self.down = nn.Buffer(gate_up), nn.Buffer(down)

    def forward(self, hidden, ids, weights):
        gate, up = (hidden[:, None, None] @ self.gate_up[ids]).chunk(2, -1)
        outputs = (nn.functional.silu(gate) * up) @ self.down[ids]
        return (outputs.squeeze(2) * weights[..., None]).sum(1)


class Transposed(WeightFormat):
    """Like GPTQ, this keeps neither a weight's name nor its shape, and has modules of its own."""

    description = "transposed floats"
    linear_class = TransposedLinear

    @staticmethod
    def is_declared_by(settings):
        return settings.get("quant_method") == "transposed"

    def find(self, names):
        found = [name.removesuffix("_codes") for name in names if name.endswith("_codes")]
        return {name: [f"{name}_codes", f"{name}_factor"] for name in found}

    def shape(self, name):
        return self.tensors.shape(f"{name}_codes")[::-1]

    def dequantize(self, name, device):
        return self.tensors.read(f"{name}_codes").T * self.tensors.read(f"{name}_factor")

    def load_linear(self, linear, name, dtype, device):
        codes, factor = (self.tensors.read(name + part) for part in ("_codes", "_factor"))
        return TransposedLinear(codes.to(device, dtype), factor.to(device, dtype), linear.bias)

    def load_experts(self, experts, names, dtype, device):
        stacks = []
        for stack in ("gate_up_proj", "down_proj"):
            whole = torch.empty_like(experts.get_parameter(stack), dtype=dtype, device=device)
            for name, part in parts_of(whole, names[stack]):
                part.copy_(self.dequantize(name, device))
            stacks.append(whole.mT.contiguous())
        return TransposedExperts(*stacks)

    @staticmethod
    def shard_linear(linear, outputs, inputs):
        bias = None if linear.bias is None else nn.Parameter(linear.bias[outputs].clone())
        return TransposedLinear(linear.codes[inputs, outputs].clone(), linear.factor.clone(), bias)


def store_transposed(name, weight):
    codes = (weight.T / 2).contiguous()
    return {f"{name}_codes": codes, f"{name}_factor": torch.tensor(2.0)}, weight


CASES = {
    "plain": Case({}, store_plain),
    "block_fp8": Case({"quant_method": "fp8", "weight_block_size": [24, 40]}, store_block_fp8),
    "transposed": Case({"quant_method": "transposed"}, store_transposed),
}
FORMATS = {"transposed": Transposed} | registry.weight_formats()


@pytest.fixture(params=FORMATS)
def case(request, monkeypatch):
    monkeypatch.setattr(registry, "weight_formats", lambda: FORMATS)
    return CASES[request.param]


def stored_and_floats(source, folder, case, plain=("o_proj",)):
    """Writes a copy in the format, and one of its floats. `plain` weights stay as they are."""

    def edit(tensors, as_floats):
        for name, weight in list(tensors.items()):
            if weight.dim() == 2 and not any(part in name for part in ("embed", *plain)):
                stored, floats = case.store(name, tensors.pop(name))
                tensors.update({name: floats} if as_floats else stored)

    settings = {"quantization_config": case.settings}
    return (
        edited(source, folder / "stored", lambda tensors: edit(tensors, False), **settings),
        edited(source, folder / "floats", lambda tensors: edit(tensors, True)),
    )


def drafts(result):
    return [[step.tokens for step in steps] for steps in result.trees]


@pytest.mark.parametrize(
    "plain", [["o_proj"], ["experts.1.up_proj"]], ids=["one format", "mixed experts"]
)
def test_tokens_and_drafts_are_those_of_the_floats(tmp_path, device, case, plain):
    stored, floats = stored_and_floats(checkpoint("deepseek_v3"), tmp_path, case, plain)
    ours, expected = (
        load(folder, device).generate(PROMPTS, 6, record_trees=True) for folder in (stored, floats)
    )
    assert ours.tokens == greedy(floats, device, 6)
    assert drafts(ours) == drafts(expected)


def test_a_layer_is_applied_by_its_own_format(tmp_path, device, case):
    folders = stored_and_floats(checkpoint("deepseek_v3"), tmp_path, case)
    ours, expected = (load(folder, device) for folder in folders)
    kind = next(kind for kind in FORMATS.values() if kind.is_declared_by(case.settings))
    hidden = torch.randn(1, 5, 64, device=device)
    for layer, floats in (
        (ours.model.model.layers[1], expected.model.model.layers[1]),
        (ours.mtp_modules[0].layer, expected.mtp_modules[0].layer),
    ):
        assert type(layer.self_attn.q_a_proj) is kind.linear_class
        assert type(layer.self_attn.o_proj) is nn.Linear
        assert isinstance(layer.mlp.experts, TransposedExperts) == (kind is Transposed)
        torch.testing.assert_close(layer.mlp(hidden), floats.mlp(hidden))


@pytest.mark.parametrize(
    ("outputs", "inputs"),
    [(slice(24, 64), slice(None)), (slice(None), slice(40, 64))],
    ids=["outputs", "inputs"],
)
def test_a_shard_applies_its_part_of_a_linear(tmp_path, device, case, outputs, inputs):
    whole, floats = (
        load(folder, device).model.model.layers[0].self_attn.q_proj
        for folder in stored_and_floats(checkpoint("qwen2"), tmp_path, case)
    )
    shard, weight = registry.shard_linear(whole, outputs, inputs), floats.weight[outputs, inputs]
    for tensor in whole.state_dict().values():
        tensor.zero_()
    hidden = torch.randn(5, weight.shape[1], device=device)
    assert (shard.out_features, shard.in_features) == weight.shape
    torch.testing.assert_close(shard(hidden), hidden @ weight.T + floats.bias[outputs])


def test_a_module_of_no_format_is_not_sharded():
    with pytest.raises(TypeError, match="no weight format shards a module of type Identity"):
        registry.shard_linear(nn.Identity(), slice(None), slice(None))


def test_an_eagle_drafter_is_dequantised(tmp_path, device, case):
    ours, expected = (
        load(checkpoint("llama"), device, speculative_model=folder).mtp_modules[0].state_dict()
        for folder in stored_and_floats(eagles.eagle(3), tmp_path, case)
    )
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_a_weight_of_another_shape_is_named(tmp_path, case):
    def edit(tensors):
        tensors.update(case.store(name, tensors.pop(name)[:32])[0])

    name = MTP + "eh_proj.weight"
    with pytest.raises(ValueError, match=r"eh_proj\.weight has shape \[32, 128\]"):
        load(edited(checkpoint("llama"), tmp_path, edit, quantization_config=case.settings))


def test_no_tensor_of_a_weight_may_be_missing(tmp_path, case):
    name = "model.layers.0.mlp.up_proj.weight"
    parts, _ = case.store(name, torch.randn(96, 64))
    for missing in parts:

        def edit(tensors, missing=missing):
            del tensors[name]
            tensors.update({part: each for part, each in parts.items() if part != missing})

        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj"):
            load(edited(checkpoint("llama"), tmp_path, edit, quantization_config=case.settings))


@pytest.mark.parametrize("case", ["transposed"], indirect=True)
def test_a_weight_in_two_formats_is_refused(tmp_path, case):
    def edit(tensors):
        tensors.update(case.store("lm_head.weight", tensors["lm_head.weight"])[0])

    with pytest.raises(ValueError, match=r"holds lm_head\.weight in two formats"):
        load(edited(checkpoint("llama"), tmp_path, edit))
