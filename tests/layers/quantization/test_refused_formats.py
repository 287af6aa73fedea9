"""What we do not implement is refused by name, and so is a config that belies its tensors."""

import json

import pytest
import torch
from checkpoints import edited, load
from library_layers import (
    CASES,
    UP,
    InMemory,
    matrix_of,
    parts_of,
    settings_of,
    square_model,
    written,
)

from mtp_ops import quantize
from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.layers.quantization.registry import check_declared, weight_formats
from mtp_ops.layers.quantization.stored_weights import StoredWeights

INT4, ZEROS, NVFP4 = "compressed int4", "compressed int4 zeros", "modelopt nvfp4"
FP8_CACHE = {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with 'bitsandbytes'"),
        ({"quant_method": "mxfp4"}, "quantised with 'mxfp4'"),
        ({"quant_method": ["fp8"]}, r"quantised with \['fp8'\]"),
        (settings_of("fp8 block", fmt="e5m2"), "fmt must be .*'e5m2'"),
        (settings_of("fp8 block", expert_dtype="fp4"), "expert_dtype must be .*'fp4'"),
        (settings_of(INT4, {"num_bits": 8}), "type 'int' with num_bits=8"),
        (settings_of(INT4, {"type": "float"}), "format must be .*'pack-quantized'$"),
        (settings_of(INT4, {"strategy": "attn_head"}), "strategy must be .*'attn_head'"),
        (settings_of(INT4, {"group_size": 0}), "group_size must be .*0"),
        (settings_of(INT4, ignore="lm_head"), "ignore must be a list"),
        (settings_of(INT4, config_groups=["W4A16"]), "config_groups must map"),
        (settings_of("compressed fp8 channel", {"symmetric": False}), "symmetric must be True"),
        (settings_of("compressed nvfp4", {"group_size": 32}), "group_size must be 16"),
        (settings_of("awq", version="GEMV"), "version must be 'gemm', got 'GEMV'"),
        (settings_of("awq", format="marlin"), "format must be 'gemm', got 'marlin'"),
        (settings_of("awq", backend="llm-awq"), "llm-awq"),
        (settings_of("awq", bits=3), "bits must be 4, got 3"),
        (settings_of("gptq", bits=8), "bits must be 4, got 8"),
        (settings_of("gptq", dynamic={".*mlp": {"bits": 2}}), "bits must be 4, got 2"),
        (settings_of("gptq", dynamic={"-:(": {}}), "not a regular expression"),
        (settings_of("gptq", checkpoint_format="bitblas"), "checkpoint_format .*'bitblas'"),
        (settings_of("gptq", format="gptq_v2"), "different versions"),
        (settings_of("gptq", is_marlin_format=True), "is_marlin_format"),
        (settings_of("gptq", pack_dtype="int16"), "pack_dtype"),
        (settings_of(NVFP4, quant_algo="NVFP4_AWQ"), "quant_algo .*'NVFP4_AWQ'"),
        (settings_of(NVFP4, quantized_layers={UP: {"quant_algo": "MXFP8"}}), "'MXFP8'"),
        (settings_of(NVFP4, pre_quant_scale=True), "pre_quant_scale"),
        (settings_of(NVFP4, kv_cache_quant_algo="NVFP4"), "kv_cache_quant_algo .*'NVFP4'"),
        (settings_of(NVFP4, kv_cache_scheme=FP8_CACHE | {"type": "int"}), "kv_cache_scheme"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(settings, message):
    with pytest.raises(ValueError, match=f"^the model .*{message}"):
        check_declared("the model", settings)


@pytest.mark.parametrize("method", weight_formats())
def test_every_method_refuses_what_changes_more_than_weights(method):
    caches = {"kv_cache_scheme": FP8_CACHE, "kv_cache_quant_algo": "FP8"}
    others = {
        "transform_config": {"config_groups": {"u": {}}},
        "sparsity_config": {"format": "sparse-24-bitmask"},
        "rotation": "hadamard",
    }
    for key, value in (caches | others).items():
        check_declared("the model", {"quant_method": method, key: {}})
        if method == "modelopt" and key in caches:
            check_declared("the model", {"quant_method": method, key: value})
            continue
        with pytest.raises(ValueError, match=key):
            check_declared("the model", {"quant_method": method, key: value})


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("fp8 block", settings_of("fp8 block", weight_block_size=[16, 8]), r"blocks of \[16, 8\]"),
        ("fp8 block", {"quant_method": "fp8"}, r"scale_inv has shape \[4, 2\]"),
        ("fp8 block", {}, r"blocks of \[128, 128\]"),
        ("compressed fp8 channel", settings_of("compressed fp8 tensor"), "weight_scale has shape"),
        ("compressed fp8 tensor", settings_of("compressed fp8 block"), "weight_scale has shape"),
        ("compressed fp8 channel", settings_of(INT4), "e4m3 codes, but .* uint4"),
        (INT4, settings_of(INT4, {"group_size": 8}), r"blocks of \[1, 8\]"),
        (INT4, settings_of(ZEROS), "symmetric=False, but .*weight_zero_point is missing"),
        (ZEROS, settings_of(INT4), "symmetric=True, but .*weight_zero_point is stored"),
        (INT4, settings_of(INT4, {"actorder": "group"}), "missing .*weight_g_idx"),
        (NVFP4, settings_of("modelopt fp8"), "e2m1 codes, but .* e4m3"),
        ("awq", settings_of("awq", group_size=32), "scales has shape .*group_size"),
        ("awq", settings_of("gptq"), "scales has shape .*GPTQ"),
        ("gptq", settings_of("awq"), "scales has shape .*AWQ"),
        ("gptq", settings_of("gptq", group_size=-1), "scales has shape .*group_size"),
        ("gptq", settings_of("gptq", sym="no"), "sym must be"),
        ("gptq", settings_of("gptq v2 one group", group_size=16, sym=True), "qzeros are not all 8"),
        ("gptq shuffled", settings_of("gptq"), "sym=True.*qzeros are not all 8"),
        ("gptq", {}, "no quantization_config says whether with 'awq' or 'gptq'"),
        ("awq", settings_of("fp8 block"), "no quantization_config says whether"),
    ],
)
def test_a_config_that_disagrees_with_its_tensors(case, settings, message):
    with pytest.raises(ValueError, match=message):
        matrix_of(parts_of(case, "a"), settings)


def test_blocks_that_only_a_config_could_explain():
    with pytest.raises(
        ValueError, match=r"no quantization_config says how that divides \[11, 37\]"
    ):
        matrix_of(parts_of("compressed fp8 block", "odd"), {})


@pytest.mark.parametrize(
    ("case", "part", "change", "message"),
    [
        ("awq", "scales", lambda t: t * torch.inf, "up_proj.weight in .* scales must be finite"),
        ("compressed nvfp4", "weight_global_scale", torch.zeros_like, "scales must be finite"),
        ("modelopt fp8", "weight", lambda t: (t.float() * torch.nan).to(t.dtype), "not be NaN"),
        ("modelopt fp8", "weight", lambda t: t.float() / 3, "values are not FP8 codes"),
        ("modelopt fp8", "weight", lambda t: t.view(torch.int8), "quantised as torch.int8"),
        ("fp8 block", "weight", lambda t: t.view(torch.float8_e5m2), "float8_e5m2"),
        ("fp8 block", "weight_scale_inv", lambda t: t.byte(), "quantised as torch.uint8"),
        ("gptq", "g_idx", lambda t: t + 1, "groups must lie from 0 to 1"),
        ("gptq", "g_idx", torch.zeros_like, "g_idx puts 32 columns in a group"),
        (INT4, "weight_packed", lambda t: t.repeat(1, 2), "weight_packed has shape .* in 4 bits"),
        (NVFP4, "weight_scale", lambda t: t.T, r"weight_scale has shape \[2, 32\]"),
    ],
)
def test_a_faulty_tensor_is_named(case, part, change, message):
    parts = parts_of(case, "a")
    with pytest.raises(ValueError, match=message):
        matrix_of(parts | {part: change(parts[part])}, settings_of(case))


def with_one_layer(folder, case, parts):
    def edit(tensors):
        del tensors[f"{UP}.weight"]
        tensors.update({f"{UP}.{part}": tensor for part, tensor in parts.items()})

    return edited(square_model(), folder, edit, quantization_config=settings_of(case))


@pytest.fixture
def _headers_only(monkeypatch):
    read = Checkpoint.read

    def reading(self, name):
        assert name.endswith("weight_shape")
        return read(self, name)

    monkeypatch.setattr(Checkpoint, "read", reading)


@pytest.mark.many_cases
@pytest.mark.usefixtures("_headers_only")
@pytest.mark.parametrize("case", CASES)
def test_missing_and_misshapen_tensors_show_before_any_weight_is_read(tmp_path, case):
    parts = parts_of(case, "a")
    optional = {"input_scale"} if "shuffled" in case else {"input_scale", "g_idx"}
    for missing in parts.keys() - optional:
        rest = {part: tensor for part, tensor in parts.items() if part != missing}
        with pytest.raises(ValueError, match=UP):
            load(with_one_layer(tmp_path, case, rest))
    with pytest.raises(ValueError, match=f"{UP}.weight has shape .* the model's config"):
        load(with_one_layer(tmp_path, case, parts_of(case, "odd")))


@pytest.mark.usefixtures("_headers_only")
@pytest.mark.parametrize(
    ("case", "extra", "message"),
    [
        (NVFP4, "pre_quant_scale", "quantised .*pre_quant_scale"),
        (INT4, "v_input.weight", r"no place for: .*v_input\.weight"),
        (INT4, "weight", "weight has no meaning beside uint4 codes"),
        ("gptq", "weight", r"up_proj\.weight in two formats"),
        ("fp8 block", "weight_scale", "both a weight_scale and a weight_scale_inv"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(tmp_path, case, extra, message):
    with pytest.raises(ValueError, match=message):
        load(with_one_layer(tmp_path, case, parts_of(case, "a") | {extra: torch.ones(32, 32)}))


@pytest.mark.parametrize("case", ["fp8 block", "compressed fp8 channel", "modelopt fp8"])
@pytest.mark.parametrize("name", [f"{UP}.weight", "model.layers.1.mlp.experts.down_proj"])
def test_codes_that_lost_their_scales_are_refused(case, name):
    def read(stored, **changes):
        stored = torch.stack([stored] * 2) if "experts" in name else stored
        weights = StoredWeights(InMemory({name: stored}), [name], settings_of(case, **changes))
        weights.read_into(name, floats := torch.empty_like(stored))
        assert torch.equal(floats, stored)

    codes = parts_of(case, "a")["weight"].bfloat16()
    with pytest.raises(ValueError, match=f"{name} in memory holds FP8 codes as torch.bfloat16"):
        read(codes)
    module = name.removesuffix(".weight")
    read(codes, ignore=[module], modules_to_not_convert=[module])
    read(codes.sign())
    read(torch.cat([codes, torch.full_like(codes[:1], 0.3)]))


def test_only_a_bias_of_zeros_may_go_unused(tmp_path):
    parts = parts_of("gptq", "a")
    load(with_one_layer(tmp_path, "gptq", parts | {"bias": torch.zeros(32)}))
    with pytest.raises(ValueError, match=f"no place for: {UP}.bias"):
        load(with_one_layer(tmp_path, "gptq", parts | {"bias": torch.ones(32)}))


def test_two_files_that_disagree_on_the_zero_points(tmp_path):
    case = "gptq shuffled"
    folder = written(tmp_path, lambda module: case, settings_of(case))
    other = settings_of(case, checkpoint_format="gptq_v2")
    (folder / "quantize_config.json").write_text(json.dumps(other))
    with pytest.raises(ValueError, match=r"checkpoint_format 'gptq', but .* 'gptq_v2'"):
        load(folder)


@pytest.mark.parametrize(("stored", "declared"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_asymmetric_zero_points_of_the_other_version_are_refused(stored, declared):
    def words(codes):
        return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)

    matrix = quantize(torch.randn(256, 256).half(), "int4")
    parts = {
        "qweight": words(matrix.codes).T,
        "qzeros": words(matrix.zero_points.T - int(stored == "gptq")),
        "scales": matrix.scales.T,
    }
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
    loaded = matrix_of(parts, settings | {"checkpoint_format": stored})
    assert torch.equal(loaded.dequantize(), matrix.dequantize())
    with pytest.raises(ValueError, match=r"average -?1\.0\d|average -?0\.9\d"):
        matrix_of(parts, settings | {"checkpoint_format": declared})
