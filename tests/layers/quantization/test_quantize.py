"""Floats are quantised by `quantize`, and while loading."""

import pytest
import ranks
import releases
import torch
from checkpoints import MTP, PROMPTS, checkpoint, edited, greedy
from library_layers import UP, settings_of, written

import mtp_ops
from mtp_ops.layers.quantization.linear import is_quantized
from mtp_ops.ops.quantized.quantize import METHODS, NVFP4, quantize, quantize_as

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def load(folder, quantization, device="cpu", **options):
    return mtp_ops.SpeculativeDecoder.from_pretrained(
        folder, device=device, compile=False, quantization=quantization, **options
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e-6, 0.02, 1e4])
def test_int4_is_within_half_a_step(device, dtype, size):
    weight = (torch.randn(37, 300, device=device) * size).to(dtype)
    weight[1, :128], weight[2], weight[3] = 0, weight[2].abs(), -weight[3].abs()
    matrix = quantize(weight, "int4")
    assert (matrix.scales.shape, matrix.scales.dtype) == ((37, 3), dtype)
    steps = matrix.scales.float()[:, matrix.groups]
    assert ((matrix.dequantize() - weight).abs() <= 0.501 * steps).all()
    assert (steps <= weight.abs().amax(1, keepdim=True).float() / 7 + 2**-23).all()
    assert not matrix.dequantize()[1, :128].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_has_a_scale_for_each_block(device, dtype):
    weight = torch.randn(130, 300, device=device).to(dtype)
    weight[:128, :128] *= 1000
    weight[128:, 256:] = 0
    matrix = quantize(weight.T.contiguous().T, "fp8")
    assert (matrix.scales.dtype, len(matrix.scales.unique())) == (torch.float32, 6)
    least = matrix.scales[:, matrix.groups] * 2**-10
    assert ((matrix.dequantize() - weight).abs() <= weight.float().abs() / 16 + least).all()


def test_nvfp4_takes_the_nearest_code(device):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    weight = torch.cat([values, -values])[None]
    noisy = weight + 0.2 * (weight.abs() < 6)
    torch.testing.assert_close(quantize_as(noisy, NVFP4).dequantize(), weight)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1)])
def test_the_smallest_matrices(device, method, shape):
    weight = torch.ones(shape, device=device, requires_grad=True)
    torch.testing.assert_close(quantize(weight, method).dequantize(), weight.detach())


@pytest.mark.parametrize(
    ("weight", "method", "message"),
    [
        (torch.tensor([[1, torch.nan]]), "fp8", "weight must be finite"),
        (torch.tensor([[1, -torch.inf]]), "int4", "weight must be finite"),
        (torch.ones(4), "fp8", "weight"),
        (torch.ones(4, 4).int(), "fp8", "weight"),
        ([[1.0]], "fp8", "weight"),
        (torch.ones(4, 4), "int8", "method must be 'fp8' or 'int4', got 'int8'"),
    ],
)
def test_wrong_arguments_are_named(weight, method, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(weight, method)


@pytest.mark.parametrize("method", METHODS)
def test_tokens_and_drafts_are_those_of_the_rounded_weights(tmp_path, device, method):
    def rounded(tensors):
        for name, weight in tensors.items():
            if "_proj" in name and "kv_b_proj" not in name and "eh_proj" not in name:
                tensors[name] = quantize(weight.to(device), method).dequantize().cpu().contiguous()

    source = checkpoint("deepseek_v3")
    floats = edited(source, tmp_path, rounded)
    ours, expected = (
        decoder.generate(PROMPTS, 4, record_trees=True)
        for decoder in (load(source, method, device), load(floats, None, device))
    )
    assert ours.tokens == greedy(floats, device, 4)
    assert [s.tokens for s in ours.trees[0]] == [s.tokens for s in expected.trees[0]]


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_which_layers_are_quantised(device, load_format):
    decoder = load(releases.release("qwen3_5_moe")[0], "int4", device, load_format=load_format)
    parts = (decoder.model, *decoder.mtp_modules)
    layers = [(path.rpartition(".")[2], m) for part in parts for path, m in part.named_modules()]
    floats = {name for name, layer in layers if type(layer) is torch.nn.Linear}
    assert floats == {"lm_head", "eh_proj", "in_proj_a", "in_proj_b", "shared_expert_gate"}
    assert all(is_quantized(layer) for name, layer in layers if name == "experts")
    assert len(decoder.generate(PROMPTS[:1], 2).tokens[0]) == 2


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("method", METHODS)
def test_a_quantised_model_is_not_quantised_again(tmp_path, method, load_format):
    folder = written(tmp_path, {UP: "fp8 block"}.get, settings_of("fp8 block"))
    with pytest.raises(ValueError, match=f"quantization='{method}' needs .* already quantised"):
        load(folder, method, load_format=load_format)


def test_a_quantised_drafter_of_a_float_model_stays_as_stored(tmp_path):
    folder = written(tmp_path, {f"{MTP}self_attn.q_proj": "awq"}.get, settings_of("awq"))
    decoder = load(folder, "fp8")
    layers = decoder.model.model.layers[0], decoder.mtp_modules[0].layer
    assert [each.self_attn.q_proj.scheme.split()[0] for each in layers] == ["e4m3", "uint4"]


def test_a_weight_that_cannot_be_quantised_is_named(tmp_path):
    folder = edited(checkpoint("llama"), tmp_path, lambda t: t[f"{UP}.weight"].div_(0))
    with pytest.raises(ValueError, match=f"cannot quantise {UP}.weight: .* finite"):
        load(folder, "int4")


def test_an_unknown_quantization_is_named():
    with pytest.raises(ValueError, match=r"quantization must be one of None, 'fp8', .* got 'awq'"):
        load(checkpoint("llama"), "awq")


def _with_other_methods(mesh, folder):
    with pytest.raises(ValueError, match="quantization must be the same on every rank"):
        load(folder, list(METHODS)[mesh.get_local_rank()], device_mesh=mesh)


@pytest.mark.slow
def test_ranks_must_agree_on_the_quantization():
    ranks.run(2, _with_other_methods, checkpoint("llama"))
