"""Every weight format passes these tests. A new one needs a case in stored/quantized/write.py."""

import itertools
import json

import eagles
import pytest
import releases
import torch
from checkpoints import MTP, PROMPTS, checkpoint, edited, greedy, load
from library_layers import CASES, TENSORS, UP, InMemory, matrix_of, parts_of, settings_of, written
from torch import nn

import mtp_ops
from mtp_ops.hf.checkpoints import weights
from mtp_ops.layers.quantization import registry, stored_weights
from mtp_ops.layers.quantization.experts import QuantizedExperts
from mtp_ops.layers.quantization.linear import QuantizedLinear, is_quantized

ODD_BLOCKS = {"quant_method": "fp8", "weight_block_size": [24, 40]}
FP8 = torch.float8_e4m3fn


def drafts(result):
    return [[step.tokens for step in steps] for steps in result.trees]


def assert_runs_as(stored, floats, device, **settings):
    decoder = load(stored, device, **settings)
    ours, expected = (
        each.generate(PROMPTS[:2], 5, record_trees=True) for each in (decoder, load(floats, device))
    )
    assert ours.tokens == greedy(floats, device, 5, tuple(map(tuple, PROMPTS[:2])))
    assert drafts(ours) == drafts(expected)
    return decoder


def assert_same_weights(ours, expected):
    for own, other in zip(*((d.model, *d.mtp_modules) for d in (ours, expected)), strict=True):
        torch.testing.assert_close(own.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_every_format_has_a_case():
    methods = {case["settings"]["quant_method"] for case in CASES.values()}
    assert methods == registry.weight_formats().keys()


@pytest.mark.parametrize("case", CASES)
def test_a_layer_reads_as_its_own_library_dequantises_it(device, case):
    for layer in ("a", "b", "c", "odd"):
        matrix = matrix_of(parts_of(case, layer), settings_of(case), device)
        ours = matrix.dequantize(getattr(torch, CASES[case]["dtype"])).double().cpu()
        probe = TENSORS["probe"][: ours.shape[1]].double()
        errors = (ours @ probe - TENSORS[f"{case}/{layer}/product"]).abs()
        assert (errors <= 1e-6 * (ours.abs() @ probe.abs())).all()


@pytest.mark.many_cases
@pytest.mark.parametrize("case", CASES)
def test_tokens_and_drafts_are_those_of_the_dequantised_model(tmp_path, device, case):
    def case_of(module):
        return None if module.endswith("o_proj") else case

    stored = written(tmp_path / "stored", case_of, settings_of(case))
    decoder = assert_runs_as(stored, written(tmp_path / "floats", case_of, as_floats=True), device)
    for layer in (decoder.model.model.layers[1], decoder.mtp_modules[0].layer):
        assert type(layer.self_attn.q_proj) is QuantizedLinear
        assert type(layer.self_attn.o_proj) is nn.Linear
        assert type(layer.mlp.experts) is QuantizedExperts
    assert not hasattr(decoder.model.config, "quantization_config")


def test_formats_mix_in_a_file_and_in_a_block_of_experts(tmp_path, device):
    cases = {
        "q_proj": "modelopt fp8", "k_proj": "compressed int4 zeros", "v_proj": "compressed nvfp4",
        "1.up_proj": "modelopt fp8",
    }  # fmt: skip

    def case_of(module):
        if module == MTP + "mlp.experts.2.down_proj":
            return None
        return next((c for end, c in cases.items() if module.endswith(end)), "modelopt nvfp4")

    listed = {"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}, UP: {"quant_algo": "NVFP4"}}
    settings = settings_of("modelopt fp8", quant_algo="MIXED_PRECISION", quantized_layers=listed)
    stored = written(tmp_path / "stored", case_of, settings)
    decoder = assert_runs_as(stored, written(tmp_path / "floats", case_of, as_floats=True), device)
    assert is_quantized(decoder.model.model.layers[1].mlp.experts)
    assert not is_quantized(decoder.mtp_modules[0].layer.mlp.experts)


def two_groups():
    settings = settings_of("compressed int4", format="mixed-precision", ignore=["re:.*o_proj"])
    other = settings_of("compressed fp8 channel")["config_groups"]["group_0"]
    settings["config_groups"]["group_1"] = other | {"targets": ["re:.*[qkv]_proj"]}
    return settings


@pytest.mark.parametrize(
    ("settings", "usual", "for_qkv"),
    [
        (two_groups(), "compressed int4", "compressed fp8 channel"),
        (
            settings_of("gptq", dynamic={"+:.*[qkv]_proj": {"sym": False}, "-:.*mlp": {}}),
            "gptq",
            "gptq shuffled",
        ),
    ],
    ids=["config_groups", "dynamic"],
)
def test_layers_have_their_own_settings_and_skip_lists_may_be_wrong(
    tmp_path, settings, usual, for_qkv
):
    def case_of(module):
        return for_qkv if module.endswith(("q_proj", "k_proj", "v_proj")) else usual

    stored = written(tmp_path / "stored", case_of, settings)
    floats = written(tmp_path / "floats", case_of, as_floats=True)
    expanded = mtp_ops.SpeculativeDecoder.from_pretrained(
        stored, device="cpu", compile=False, quantization="none"
    )
    assert_same_weights(expanded, load(floats))


@pytest.mark.parametrize(
    ("case", "file", "contents"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 16, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 16, "version": "GEMM"}),
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, case, file, contents):
    apart = written(tmp_path / "apart", lambda module: case)
    (apart / file).write_text(json.dumps(contents))
    expected = load(written(tmp_path / "within", lambda module: case, settings_of(case)))
    assert_same_weights(load(apart), expected)


def test_scales_for_activations_and_an_fp8_cache_go_unused(tmp_path):
    case, attention = "modelopt nvfp4", "model.layers.0.self_attn."
    plain = written(tmp_path / "plain", lambda module: case, settings_of(case))
    names = ["k_proj.k_scale", "v_proj.v_scale", "k_scale", "q_proj.input_global_scale"]
    extras = {attention + name: torch.tensor(3.0) for name in names}
    assert_same_weights(
        load(edited(plain, tmp_path / "b", lambda t: t.update(extras))), load(plain)
    )


@pytest.mark.parametrize("case", ["fp8 block", "gptq shuffled", "modelopt nvfp4"])
def test_a_weight_is_expanded_in_bands_of_rows(monkeypatch, case):
    parts, heights, dequantize = parts_of(case, "a"), [], mtp_ops.QuantizedMatrix.dequantize
    expected = matrix_of(parts, settings_of(case)).dequantize()

    def counting(matrix):
        heights.append(len(matrix.codes))
        return dequantize(matrix)

    monkeypatch.setattr(mtp_ops.QuantizedMatrix, "dequantize", counting)
    monkeypatch.setattr(stored_weights, "_WEIGHTS_PER_BAND", 13 * 32)
    tensors = {f"lm_head.{part}": tensor for part, tensor in parts.items()}
    stored = stored_weights.StoredWeights(InMemory(tensors), tensors, settings_of(case))
    stored.read_into("lm_head.weight", floats := torch.empty(32, 32))
    assert torch.equal(floats, expected)
    assert heights == [13, 13, 6]


@pytest.mark.parametrize("case", CASES)
def test_a_window_has_those_weights_and_reads_little_else(case):
    tensors = {f"{UP}.{part}": tensor for part, tensor in parts_of(case, "a").items()}
    files, sizes = InMemory(tensors), []
    weights = stored_weights.StoredWeights(files, tensors, settings_of(case))
    whole, read = weights.matrix(f"{UP}.weight", torch.device("cpu")).dequantize(), files.read

    def counting(name, *index):
        if name.endswith((".weight", ".qweight", ".weight_packed")):
            sizes.append(read(name, *index).nbytes / tensors[name].nbytes)
        return read(name, *index)

    files.read, spans = counting, [slice(0, 32), slice(16, 32), slice(3, 21), slice(9, 10)]
    for index in itertools.product(spans, repeat=2):
        part = weights.matrix(f"{UP}.weight", torch.device("cpu"), *index)
        assert torch.equal(part.dequantize(), whole[index])
        # A word holds eight codes.
        rows, columns = (-(-span.stop // 8) - span.start // 8 for span in index)
        assert sizes.pop() <= rows * columns / 16 and not sizes


def test_shuffled_groups_of_compressed_tensors(device):
    case = "compressed int4 zeros"
    parts, settings = parts_of(case, "odd"), settings_of(case, {"actorder": "group"})
    plain = matrix_of(parts, settings_of(case), device)
    order = (torch.randperm(6)[:, None] * 8 + torch.arange(8)).flatten()  # It moves whole words.
    parts["weight_packed"] = parts["weight_packed"][:, order[::8] // 8]
    shuffled = matrix_of(parts | {"weight_g_idx": (order // 16).int()}, settings, device)
    assert torch.equal(shuffled.dequantize(), plain.dequantize()[:, order])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.float8_e8m0fnu])
def test_block_scales_in_fewer_bits(device, dtype):
    parts, settings = parts_of("fp8 ue8m0", "odd"), settings_of("fp8 ue8m0")
    scales = parts["weight_scale_inv"].float()
    expected = matrix_of(parts | {"weight_scale_inv": scales}, settings, device).dequantize()
    parts["weight_scale_inv"] = (scales.log2() + 127 if dtype == torch.uint8 else scales).to(dtype)
    assert torch.equal(matrix_of(parts, settings, device).dequantize(), expected)


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16])
def test_fp8_with_one_scale(device, scale, dtype):
    codes = torch.randn(5, 9).to(FP8)
    parts = {"weight": codes.to(dtype), scale: torch.tensor(0.3), "input_scale": torch.ones(1)}
    matrix = matrix_of(parts, {"quant_method": "fp8", "activation_scheme": "static"}, device)
    assert torch.equal(matrix.dequantize().cpu(), codes.float() * 0.3)


def test_nvfp4_scales_that_were_cast_to_wider_floats():
    parts, settings = parts_of("modelopt nvfp4", "a"), settings_of("modelopt nvfp4")
    wide = parts["weight_scale"].bfloat16()
    matrix = matrix_of(parts | {"weight_scale": wide}, settings)
    assert torch.equal(matrix.dequantize(), matrix_of(parts, settings).dequantize())
    with pytest.raises(ValueError, match=r"weight_scale has .* not FP8"):
        matrix_of(parts | {"weight_scale": wide / 3}, settings)


def in_odd_blocks(weight):
    """Returns the codes, the scales and their floats. The blocks divide no test model's sizes."""
    if weight.dim() == 3:
        return [torch.stack(each) for each in zip(*map(in_odd_blocks, weight), strict=True)]
    codes, floats = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight)
    scales = torch.empty(-(-weight.shape[0] // 24), -(-weight.shape[1] // 40))
    for row, column in itertools.product(*map(range, scales.shape)):
        block = slice(24 * row, 24 * row + 24), slice(40 * column, 40 * column + 40)
        scales[row, column] = scale = weight[block].abs().max() / 448
        codes[block] = (weight[block] / scale).to(FP8)
        floats[block] = codes[block].float() * scale
    return codes, scales, floats


def stored_and_floats(source, folder, prepare=lambda tensors: None):
    """Writes a copy with every matrix in block FP8, and one of its floats."""

    def edit(tensors, as_floats):
        prepare(tensors)
        for name in [name for name in tensors if tensors[name].dim() > 1]:
            codes, scales, floats = in_odd_blocks(tensors[name])
            tensors |= {name: floats} if as_floats else {name: codes, f"{name}_scale_inv": scales}

    return (
        edited(source, folder / "stored", lambda t: edit(t, False), quantization_config=ODD_BLOCKS),
        edited(source, folder / "floats", lambda t: edit(t, True)),
    )


def fuse_experts(tensors):
    for owner in {name.rsplit(".", 3)[0] for name in tensors if ".experts." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{owner}.{e}.{part}_proj.weight") for e in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{owner}.gate_up_proj": torch.cat([gate, up], 1), f"{owner}.down_proj": down}


def test_fused_experts_stay_packed_and_what_is_read_as_floats_is_expanded(tmp_path, device):
    folders = stored_and_floats(checkpoint("deepseek_v3"), tmp_path, fuse_experts)
    decoder = assert_runs_as(*folders, device, dtype=torch.float32)
    model, [module] = decoder.model, decoder.mtp_modules
    assert is_quantized(module.layer.mlp.experts)
    floats = model.lm_head, module.stem.eh_proj, module.layer.self_attn.kv_b_proj
    assert {type(linear) for linear in floats} == {nn.Linear}


def test_a_stack_with_another_count_of_scales_is_refused(tmp_path):
    stored, _ = stored_and_floats(checkpoint("glm4_moe"), tmp_path, fuse_experts)
    name = MTP + "mlp.experts.down_proj_scale_inv"
    with pytest.raises(ValueError, match=r"must count the same experts.*scale_inv \[3, "):
        load(edited(stored, tmp_path / "cut", lambda t: t.update({name: t[name][:3]})))


@pytest.mark.parametrize("version", [1, 3])
def test_an_eagle_drafter_stays_packed(tmp_path, device, version):
    ours, expected = (
        load(checkpoint("llama"), device, speculative_model=folder)
        for folder in stored_and_floats(eagles.eagle(version), tmp_path)
    )
    [module] = ours.mtp_modules
    assert {type(module.fc), type(module.layers[0].mlp.up_proj)} == {QuantizedLinear}
    assert version == 1 or type(module.lm_head) is nn.Linear
    results = [each.generate(PROMPTS[:2], 5, record_trees=True) for each in (ours, expected)]
    assert drafts(results[0]) == drafts(results[1])


def test_a_converted_drafter_keeps_its_codes(tmp_path, device):
    case = "gptq shuffled"
    decoder = load(written(tmp_path, lambda module: case, settings_of(case)))
    [module] = decoder.mtp_modules
    moved = weights.converted(module, decoder.model.to(device, torch.bfloat16))
    ours, original = moved.layer.self_attn.q_proj, module.layer.self_attn.q_proj
    assert (ours.weight.dtype, original.weight.dtype) == (torch.bfloat16, torch.float32)
    assert {tensor.device.type for tensor in moved.buffers()} == {device}
    assert torch.equal(ours.packed.dequantize().cpu(), original.packed.dequantize())
    hidden = torch.randn(1, 3, 32)
    output = moved.layer.mlp(hidden.to(device, torch.bfloat16)).float().cpu()
    torch.testing.assert_close(output, module.layer.mlp(hidden), atol=0.1, rtol=0.1)


def random_decoder(folder, family, settings, device="cpu"):
    config = releases.CONFIGS[family] | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return mtp_ops.SpeculativeDecoder.from_pretrained(
        folder, device=device, compile=False, load_format="dummy"
    )


@pytest.mark.many_cases
@pytest.mark.parametrize("case", CASES)
def test_random_weights_follow_the_config(tmp_path, device, case):
    decoder = random_decoder(tmp_path, "mimo", settings_of(case), device)
    stored = matrix_of(parts_of(case, "a"), settings_of(case))
    for layer in (decoder.model.model.layers[0], decoder.mtp_modules[0].layer):
        matrix = layer.mlp.up_proj.packed.unpack()
        assert matrix.code_type == stored.code_type
        assert matrix.dequantize().std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        settings_of("compressed int4", ignore=["re:.*mtp.*", "re:model.language_model.*experts"]),
        settings_of("fp8 block", modules_to_not_convert=["mtp", "mlp.experts"]),
        settings_of("awq", modules_to_not_convert=["mtp", "experts"]),
        settings_of("gptq", dynamic={"-:mtp": {}, "-:.*experts": {}}),
        settings_of("modelopt nvfp4", ignore=["mtp*", "*.experts.*"]),
    ],
    ids=lambda settings: settings["quant_method"],
)
def test_random_weights_honour_skip_lists(tmp_path, settings):
    decoder = random_decoder(tmp_path, "qwen3_5_moe", settings)
    block = decoder.model.model.layers[0].mlp
    assert is_quantized(block.shared_expert)
    assert not is_quantized(block.experts)
    assert not is_quantized(decoder.mtp_modules[0])
