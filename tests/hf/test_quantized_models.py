"""A model with quantised layers does all that its dequantised twin does, or says why not."""

import copy

import peft
import pytest
import releases
import torch
from checkpoints import PROMPTS, checkpoint, edited
from quantized_models import (
    dequantized_twin,
    load_as,
    texts_of,
    tokens_of,
    with_random_codes,
)
from test_peft import LAYERS, SETTINGS, adapted, config

import compile_passes
from mtp_ops import SpeculativeDecoder
from mtp_ops.hf.guards import peft_models

REMEDY = 'quantization="none"'


def twins(device, family="llama", **options):
    decoder = load_as("int4", checkpoint(family), device, **options)
    return decoder, dequantized_twin(decoder, checkpoint(family))


def adapted_alike(decoders, settings):
    wrappers = []
    for decoder in decoders:
        torch.manual_seed(0)
        wrappers.append(adapted(decoder.model, copy.deepcopy(settings)))
    return wrappers


@pytest.mark.parametrize("family", ["qwen2", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_every_way_to_generate_gives_the_twins_text(device, family):
    decoder, twin = twins(device, family)
    expected, model = texts_of(twin.model), decoder.model
    assert tokens_of(decoder) == texts_of(model) == expected
    assert texts_of(model, custom_generate=decoder) == expected
    assert tokens_of(SpeculativeDecoder(copy.deepcopy(model), compile=False)) == expected


@pytest.mark.parametrize("family", ["llama", pytest.param("glm4_moe", marks=pytest.mark.slow)])
def test_the_decoder_follows_a_move_and_a_cast(device, family):
    decoder = load_as("fp8", checkpoint(family))
    tokens_of(decoder)
    decoder.model.to(device, torch.float16)
    expected = load_as("fp8", checkpoint(family), device)
    expected.model.half()
    assert tokens_of(decoder) == tokens_of(expected)
    for layer in (decoder.model.model.layers[0], decoder.mtp_modules[0].layer):
        weight = layer.self_attn.q_proj.weight
        assert (weight.dtype, weight.device.type) == (torch.float16, device)


@pytest.mark.parametrize("assign", [False, True])
def test_no_prefix_outlives_a_loaded_state(device, assign):
    decoder, other = (with_random_codes(checkpoint("llama"), ["shuffled"], device) for _ in "ab")
    tokens_of(decoder)
    assert decoder.generate(PROMPTS, 1).stats.cached_prompt_tokens
    decoder.model.load_state_dict(other.model.state_dict(), assign=assign)
    assert tokens_of(decoder) == tokens_of(other)
    assert not decoder.last_stats.cached_prompt_tokens


@pytest.mark.slow
def test_experts_compile_once_for_any_routing(device):
    folder = releases.release("qwen3_5_moe")[0]
    decoder = load_as("int4", folder, device, compile=True, enable_prefix_caching=False)
    twin = dequantized_twin(decoder, folder)
    assert tokens_of(decoder) == tokens_of(twin)
    others = [prompt[::-1] for prompt in PROMPTS]
    with torch.compiler.set_stance("fail_on_recompile"):
        tokens = decoder.generate(others, 5).tokens
    assert tokens == twin.generate(others, 5).tokens


def test_a_lora_is_followed_however_it_is_loaded(tmp_path, device):
    decoder, twin = twins(device)
    before = tokens_of(decoder)
    wrapper, floats = adapted_alike((decoder, twin), config(target_modules="all-linear"))
    expected = texts_of(floats)
    assert tokens_of(decoder) == texts_of(wrapper) == expected != before
    wrapper.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"unload\(\).*{REMEDY}"):
        decoder.save_pretrained(tmp_path / "whole")
    wrapper.unload()
    assert tokens_of(decoder) == before
    peft.PeftModel.from_pretrained(decoder.model, tmp_path)
    assert tokens_of(decoder) == expected
    decoder = load_as("int4", checkpoint("llama"), device)
    decoder.model.load_adapter(tmp_path)
    assert tokens_of(decoder) == expected
    assert tokens_of(load_as("int4", edited(checkpoint("llama"), tmp_path), device)) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_is_compiled(device, use_dora):
    decoder, twin = twins(device, compile=True)
    _, floats = adapted_alike((decoder, twin), config(**LAYERS, use_dora=use_dora))
    assert tokens_of(decoder) == texts_of(floats)


@pytest.mark.parametrize("family", ["llama", "glm4_moe"])
def test_a_lora_gets_the_twins_gradients(device, family):
    ids, gradients = torch.tensor(PROMPTS[2:], device=device), []
    for wrapper in adapted_alike(twins(device, family), config(**LAYERS)):
        with torch.enable_grad():
            wrapper(ids, labels=ids).loss.backward()
        gradients.append({n: p.grad for n, p in wrapper.named_parameters() if p.requires_grad})
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_merge_raises_and_leaves_the_adapter(device, use_dora, safe_merge):
    decoder = load_as("int4", checkpoint("llama"), device)
    wrapper = adapted(decoder.model, config(**LAYERS, use_dora=use_dora))
    ids = torch.tensor(PROMPTS[:1], device=device)
    expected = wrapper(ids).logits
    for merge in (wrapper.merge_adapter, wrapper.merge_and_unload):
        with pytest.raises(RuntimeError, match=REMEDY):
            merge(safe_merge=safe_merge)
        assert torch.equal(wrapper(ids).logits, expected)


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_init_that_changes_the_weight_raises(device, init):
    model = load_as("int4", checkpoint("llama"), device).model
    with pytest.raises(RuntimeError, match=REMEDY):
        peft.get_peft_model(model, config(**LAYERS, init_lora_weights=init))


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(peft_models.WITHIN_LAYERS - {"GLORA", "PACA"}))
def test_another_method_works_and_loses_no_merge(monkeypatch, device, method):
    monkeypatch.setattr("peft.tuners.boft.layer.get_fbd_cuda", lambda: None)  # It runs nvcc.
    decoder, twin = twins(device)
    settings = config(method, **LAYERS | SETTINGS.get(method, {}))
    wrapper, floats = adapted_alike((decoder, twin), settings)
    expected = texts_of(floats)
    assert tokens_of(decoder) == expected
    if method in ("BEFT", "LN_TUNING", "TRAINABLE_TOKENS"):
        return  # These leave the linears' weights alone.
    with pytest.raises(RuntimeError, match=REMEDY):
        wrapper.merge_and_unload()
    assert tokens_of(decoder) == expected


@pytest.mark.parametrize(
    ("method", "error", "message"),
    [("GLORA", ValueError, "QuantizedLinear.* not support"), ("PACA", RuntimeError, REMEDY)],
)
def test_a_method_that_needs_floats_raises(device, method, error, message):
    """peft itself refuses GLoRA, and PaCA's forward writes the weight."""
    if method not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        pytest.skip("needs a newer peft")
    decoder = load_as("int4", checkpoint("llama"), device)
    with pytest.raises(error, match=message):
        adapted(decoder.model, config(method, **LAYERS))
        tokens_of(decoder)


@pytest.mark.parametrize(
    ("method", "name", "codes"),
    [
        ("fp8", "weight", torch.nn.Parameter(torch.zeros(8, dtype=torch.float8_e4m3fn))),
        ("compressed-tensors", "weight_packed", torch.nn.Parameter(torch.zeros(8).int(), False)),
        ("gptq", "qweight", torch.nn.Buffer(torch.zeros(8).int())),
        ("awq", "qweight", torch.nn.Buffer(torch.zeros(8).int())),
    ],
)
def test_another_librarys_layers_get_the_remedy(method, name, codes):
    model = load_as(None, checkpoint("llama")).model
    model.config.quantization_config = {"quant_method": method, "bits": 4, "group_size": 128}
    setattr(model.model.layers[0].mlp.up_proj, name, codes)
    model.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"load its checkpoint with SpeculativeDecoder\.from_pre"):
        SpeculativeDecoder(model)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "int4"])
def test_compiled_16_bit_steps_pick_the_dequantised_models_best_tokens(device, method):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 64}
    decoder = load_as(method, checkpoint("qwen2", **sizes), device, compile=True, dtype="bf16")
    with compile_passes.record() as report:
        replies = decoder.generate(PROMPTS, 24, []).tokens
    assert report.fusions["linear"] >= 4
    twin = dequantized_twin(decoder, checkpoint("qwen2", **sizes)).model
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        ids = torch.tensor([prompt + reply[:-1]], device=device)
        logits = twin(ids, logits_to_keep=len(reply)).logits[0].float()
        shortfalls = logits.amax(1) - logits[range(len(reply)), reply]
        assert shortfalls.max() < 0.15 * logits.std()
