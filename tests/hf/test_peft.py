"""peft's adapters give peft's tokens, or an error that names the method."""

import peft
import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load, plain

from mtp_ops import SpeculativeDecoder
from mtp_ops.hf.guards import peft_models

COUNT = 5
LAYERS = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
EVERY_TOKEN = sorted({token for prompt in PROMPTS for token in prompt})
# What a method needs to fit a model this small.
SETTINGS = {
    "ADALORA": {"total_step": 5},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 50},
    "GRALORA": {"r": 8},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "MISS": {"r": 8},
    "PSOFT": {"r": 4},
    "RANDLORA": {"r": 4},
    "ROAD": {"group_size": 16},
    "SHIRA": {"r": 4},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": EVERY_TOKEN},
    "VBLORA": {"vector_length": 16},
    "WAVEFT": {"n_frequency": 50},
}
ALORA = LAYERS | {"alora_invocation_tokens": [9, 2]}


def config(method="LORA", **settings):
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](task_type="CAUSAL_LM", **settings)


def adapted(model, adapter, **options):
    """As after training: a new adapter changes nothing."""
    wrapper = peft.get_peft_model(model, adapter, **options).eval()
    for weight in wrapper.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight))
    return wrapper


def decoder_of(model, decoder):
    return SpeculativeDecoder(model, mtp_modules=decoder.mtp_modules, compile=False)


def assert_followed(adapter, family="llama", **options):
    decoder = load(checkpoint(family))
    before = decoder.generate(PROMPTS, COUNT).tokens
    wrapper = adapted(decoder.model, adapter, **options)
    expected = [plain(wrapper, prompt, COUNT) for prompt in PROMPTS]
    assert expected != before
    for each in (decoder, decoder_of(wrapper, decoder)):
        assert each.model is decoder.model
        assert each.generate(PROMPTS, COUNT).tokens == expected
        assert plain(wrapper, PROMPTS[0], COUNT, custom_generate=each) == expected[0]


@pytest.mark.parametrize("method", sorted(peft_models.WITHIN_LAYERS))
@pytest.mark.many_cases
def test_a_method_within_the_layers_is_followed(monkeypatch, method):
    monkeypatch.setattr("peft.tuners.boft.layer.get_fbd_cuda", lambda: None)  # it runs nvcc
    assert_followed(config(method, **LAYERS | SETTINGS.get(method, {})))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "norm", "lm_head"]},
        {"trainable_token_indices": EVERY_TOKEN},
        {"layer_replication": [(0, 2), (1, 2)]},
    ],
    ids=" ".join,
)
@pytest.mark.many_cases
def test_loras_variants_are_followed(settings):
    assert_followed(config(**LAYERS | settings))


def test_lora_on_experts_is_followed():
    assert_followed(config(target_modules=[], target_parameters=["experts.down_proj"]), "glm4_moe")


@pytest.mark.codegen_optional
def test_an_adapter_that_torch_cannot_trace_runs_uncompiled(device):
    decoder = load(checkpoint("glm4_moe"), device, compile=True)
    on_experts = config(target_modules=[], target_parameters=["mlp.experts.down_proj"])
    wrapper = adapted(decoder.model, on_experts)
    expected = [plain(wrapper, prompt, COUNT) for prompt in PROMPTS]
    with pytest.warns(RuntimeWarning, match="uncompiled.*torch cannot trace the model"):
        assert decoder.generate(PROMPTS, COUNT).tokens == expected
    assert decoder.generate(PROMPTS, COUNT).tokens == expected


def test_a_mixed_model_is_followed():
    assert_followed(config("LOHA", **LAYERS), mixed=True)


def assert_refused(name, wrapper, decoder, *, in_model=True):
    """`decoder` is older than the adapter."""
    with pytest.raises(ValueError, match=f"peft's {name}"):
        plain(wrapper, PROMPTS[0], COUNT, custom_generate=decoder)
    with pytest.raises(ValueError, match=f"peft's {name}"):
        decoder_of(wrapper, decoder).generate(PROMPTS, COUNT)
    if in_model:
        with pytest.raises(ValueError, match=f"peft's {name}"):
            decoder.generate(PROMPTS, COUNT)
    else:
        assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint("llama"), "cpu", COUNT)


@pytest.mark.parametrize(
    "method", ["PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING"]
)
def test_prompt_learning_is_refused_and_leaves_the_base_model_usable(method):
    decoder = load(checkpoint("llama"))
    wrapper = adapted(decoder.model, config(method, num_virtual_tokens=3))
    assert_refused(method, wrapper, decoder, in_model=False)


@pytest.mark.parametrize(
    ("name", "method", "settings"),
    [
        ("aLoRA", "LORA", ALORA),
        ("ADAPTION_PROMPT", "ADAPTION_PROMPT", {"adapter_len": 2, "adapter_layers": 1}),
        ("POLY", "POLY", LAYERS),
        ("LILY", "LILY", LAYERS),  # its router averages over the tokens of a call
        ("SHADOW", "SHADOW", {}),
        ("PVERA", "PVERA", LAYERS | {"sample_at_inference": True}),
    ],
)
def test_other_methods_are_refused(name, method, settings):
    decoder = load(checkpoint("llama"))
    decoder.generate(PROMPTS, 1)
    assert_refused(name, adapted(decoder.model, config(method, **settings)), decoder)


def test_xlora_is_refused(tmp_path):
    adapted(load(checkpoint("llama")).model, config(**LAYERS)).save_pretrained(tmp_path)
    decoder = load(checkpoint("llama"))
    decoder.model.config.use_cache = False
    mixture = config("XLORA", hidden_size=64, adapters=dict.fromkeys("01", str(tmp_path)))
    assert_refused("XLORA", adapted(decoder.model, mixture), decoder)


def test_a_switch_of_adapters_is_followed():
    loaded = load(checkpoint("llama"))
    wrapper = adapted(loaded.model, config(**LAYERS))
    decoder = decoder_of(wrapper, loaded)
    expected = [plain(wrapper, prompt, COUNT) for prompt in PROMPTS]
    wrapper.add_adapter("activated", config(**ALORA))
    assert decoder.generate(PROMPTS, COUNT).tokens == expected
    wrapper.set_adapter("activated")
    assert_refused("aLoRA", wrapper, decoder)
    with wrapper.disable_adapter():
        assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint("llama"), "cpu", COUNT)
    wrapper.set_adapter("default")
    assert decoder.generate(PROMPTS, COUNT).tokens == expected


@pytest.mark.parametrize("method", ["LORA", "ROAD"])
def test_a_mixed_batch_is_refused_and_leaves_nothing_behind(method):
    decoder = load(checkpoint("llama"))
    wrapper = adapted(decoder.model, config(method, **LAYERS | SETTINGS.get(method, {})))
    expected = plain(wrapper, PROMPTS[0], COUNT)
    with pytest.raises(ValueError, match="peft's adapter_names"):
        plain(wrapper, PROMPTS[0], COUNT, custom_generate=decoder, adapter_names=["__base__"])
    assert plain(wrapper, PROMPTS[0], COUNT) == expected
    assert plain(wrapper, PROMPTS[0], COUNT, custom_generate=decoder) == expected
