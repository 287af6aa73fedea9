"""A quantised model is saved as compressed-tensors, and loads with the very same weights."""

import json

import eagles
import pytest
import releases
import torch
from checkpoints import checkpoint
from quantized import KINDS, random_matrix
from quantized_models import (
    assert_same_weights,
    dequantized_twin,
    load_as,
    with_random_codes,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mtp_ops import PackedWeight, QuantizedMatrix, SpeculativeConfig
from mtp_ops.hf.checkpoints.compressing import compress

WIDE = {"hidden_size": 256, "intermediate_size": 384}


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def compressed(matrix):
    tensors, config = compress({"layer.weight": PackedWeight.pack(matrix)}, torch.float32)
    return {name.removeprefix("layer."): each for name, each in tensors.items()}, config


@pytest.mark.parametrize("family", ["qwen2", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_every_kind_in_one_model_loads_again(tmp_path, device, family):
    source = checkpoint(family, **WIDE) if family == "qwen2" else releases.release(family)[0]
    decoder = with_random_codes(source, KINDS, device)
    decoder.save_pretrained(tmp_path)
    assert_same_weights(decoder, load_as(None, tmp_path, device))
    assert settings_in(tmp_path)["format"] == "mixed-precision"
    assert not hasattr(decoder.model.config, "quantization_config")


@pytest.mark.parametrize("family", releases.CONFIGS)
@pytest.mark.slow
def test_a_family_is_saved_without_floats_for_its_quantised_layers(tmp_path, device, family):
    decoder = load_as("int4", releases.release(family)[0], device)
    decoder.save_pretrained(tmp_path)
    assert_same_weights(decoder, load_as(None, tmp_path, device))
    tensors, ignored = load_file(tmp_path / "model.safetensors"), settings_in(tmp_path)["ignore"]
    floats = [name for name, each in tensors.items() if name.endswith("weight") and each.dim() == 2]
    assert {name.removesuffix(".weight") for name in floats} <= set(ignored)
    assert not any(name.endswith(("down_proj", "o_proj")) for name in ignored)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("block fp8", {"strategy": "block", "block_structure": (32, 128)}),
        ("odd blocks", {"strategy": "block", "block_structure": (24, 40)}),
        ("channel fp8", {"strategy": "channel"}),
        ("int4", {"strategy": "group", "group_size": 128, "symmetric": True}),
        ("zero points", {"group_size": 32, "symmetric": False}),
        ("shuffled", {"group_size": 64, "actorder": "group"}),
        ("nvfp4", {"strategy": "tensor_group", "group_size": 16}),
    ],
)
def test_the_original_groups_are_found_again(device, kind, expected):
    matrix = random_matrix(kind, 72, 384, device)
    tensors, config = compressed(matrix)
    [group] = config["quantization_config"]["config_groups"].values()
    assert expected.items() <= group["weights"].items()
    assert tensors["weight_scale"].shape[1] == matrix.scales.shape[1]


@pytest.mark.parametrize("code_type", ["uint4", "e4m3"])
@pytest.mark.parametrize(("columns", "size"), [(576, 64), (144, 16), (136, 128)])
def test_groups_divide_the_inputs_unless_they_would_be_tiny(code_type, columns, size):
    codes, groups = torch.randint(16, (8, columns)).byte(), torch.arange(columns) // 128
    matrix = QuantizedMatrix(code_type, codes, torch.rand(8, 5), groups)
    tensors, config = compressed(matrix)
    [group] = config["quantization_config"]["config_groups"].values()
    assert group["weights"]["group_size"] == size
    scales = tensors["weight_scale"].repeat_interleave(size, 1)[:, :columns]
    assert torch.equal(scales, matrix.scales[:, groups])


def test_a_global_scale_that_is_no_reciprocal_is_kept():
    matrix = random_matrix("nvfp4", 16, 32)
    scales = torch.rand(100)
    scale = scales[scales.reciprocal().reciprocal() != scales][0]
    matrix = QuantizedMatrix("e2m1", matrix.codes, matrix.scales, matrix.groups, None, scale)
    assert compressed(matrix)[0]["weight_global_scale"].reciprocal().float() == scale


@pytest.mark.parametrize("code_type", ["uint4", "e2m1"])
def test_groups_of_unequal_sizes_become_floats(code_type):
    codes, groups = torch.randint(16, (8, 32)).byte(), torch.tensor([0, 1, 2, 1] * 8)
    scales = torch.rand(8, 3).to(torch.float8_e4m3fn if code_type == "e2m1" else torch.float32)
    matrix = QuantizedMatrix(code_type, codes, scales, groups)
    tensors, config = compressed(matrix)
    assert torch.equal(tensors.pop("weight"), matrix.dequantize())
    assert not tensors
    assert not config


def test_an_eagle_drafter_stays_quantised(tmp_path, device):
    config = SpeculativeConfig(speculative_model=str(eagles.eagle(3)))
    decoder = load_as("fp8", checkpoint("llama"), device, config=config)
    decoder.save_pretrained(tmp_path)
    assert_same_weights(decoder, load_as(None, tmp_path, device))
    assert settings_in(tmp_path / "drafter")["format"] == "float-quantized"


def test_old_files_of_settings_are_replaced_too(tmp_path):
    (tmp_path / "drafter").mkdir()
    names = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
    for name in names:
        for folder in (tmp_path, tmp_path / "drafter"):
            (folder / name).write_text('{"bits": 4}')
    config = SpeculativeConfig(speculative_model=str(eagles.eagle(3)))
    load_as(None, checkpoint("llama"), config=config).save_pretrained(tmp_path)
    assert not list(tmp_path.rglob("*quant*.json"))


def test_the_models_own_method_writes_nothing(tmp_path):
    with pytest.raises(RuntimeError, match="call the decoder's save_pretrained"):
        load_as("fp8", checkpoint("llama")).model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*sorted(KINDS.keys() - {"shuffled", "odd blocks"}), "mixed"])
def test_transformers_reads_the_same_weights(tmp_path, kind):
    pytest.importorskip("compressed_tensors")
    source = checkpoint("qwen2", **WIDE | {"intermediate_size": 320})  # 128 does not divide it.
    decoder = with_random_codes(source, ["int4", "block fp8"] if kind == "mixed" else [kind])
    decoder.save_pretrained(tmp_path)
    # The library always expands NVFP4 to bf16.
    dtype, rtol = (torch.bfloat16, 2**-7) if kind == "nvfp4" else (torch.float32, 0)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    theirs(torch.tensor([[1]]))  # The first call expands the weights.
    for name, weight in dequantized_twin(decoder, source).model.state_dict().items():
        actual = theirs.get_parameter(name).float()
        torch.testing.assert_close(actual, weight, atol=0, rtol=rtol)
