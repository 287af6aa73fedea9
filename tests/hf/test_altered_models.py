"""A model that its user has changed gives transformers' tokens, or an error that says why not."""

import contextlib
import functools
import types

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, edited, greedy, load, plain
from engines import Script, graphs_of
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaForCausalLM

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.adapting import adapter

COUNT = 8


def assert_transformers_text(decoder, differs_from=None):
    expected = [plain(decoder.model, prompt, COUNT) for prompt in PROMPTS]
    assert expected != differs_from
    assert decoder.generate(PROMPTS, COUNT).tokens == expected
    return expected


def wrap_forward(module):
    original = module.forward
    module.forward = lambda *args, **kwargs: -original(*args, **kwargs)


@pytest.mark.parametrize("settings", [{}, {"eagle_choices": [[0], [1], [0, 0]]}])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_layer_whose_forward_is_wrapped(device, family, attention, settings):
    decoder = load(checkpoint(family), device, **settings)
    decoder.model.set_attn_implementation(attention)
    wrap_forward(decoder.model.model.layers[0])
    expected = assert_transformers_text(decoder, greedy(checkpoint(family), device, COUNT))
    if not settings:
        Script(decoder).follow(PROMPTS, expected, 0.3)
        assert decoder.generate(PROMPTS, COUNT).tokens == expected


def test_a_hook_runs_at_every_step_and_gets_its_own_module(device):
    decoder = load(checkpoint("llama"), device, compile=True)
    attention, scales, calls = decoder.model.model.layers[1].self_attn, {0: 1, 1: 9}, []

    def steer(module, inputs, outputs):
        calls.append(module)
        return outputs[0] * scales[module.layer_idx], None

    attention.register_forward_hook(steer)
    with pytest.warns(RuntimeWarning, match=r"model\.layers\.1\.self_attn has a hook"):
        first = assert_transformers_text(decoder, greedy(checkpoint("llama"), device, COUNT))
    scales[1] = -9
    assert_transformers_text(decoder, first)
    calls.clear()
    steps = decoder.generate(PROMPTS[:1], COUNT).stats.steps
    assert calls == [attention] * (1 + steps)


def test_a_hook_on_the_latent_projection():
    decoder = load(checkpoint("deepseek_v3"))
    decoder.model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda m, x, y: -9 * y)
    assert_transformers_text(decoder, greedy(checkpoint("deepseek_v3"), "cpu", COUNT))


@pytest.mark.compat
def test_what_transformers_and_torch_leave_on_a_model_is_no_alteration():
    model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    decoder = SpeculativeDecoder(model, compile=False)
    model(torch.tensor(PROMPTS[:1]), output_hidden_states=True)
    model.enable_input_require_grads()
    layer = model.model.layers[0]
    layer.forward = types.MethodType(type(layer).forward, layer)
    model.forward = torch.compile(model.forward, backend="eager")
    assert layer._forward_hooks
    assert adapter.why_not_compiled(model, decoder.mtp_modules) is None
    assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint("llama"), "cpu", COUNT)


def test_a_hooked_layer_that_would_drop_the_cache_is_refused():
    decoder = load(checkpoint("llama"))
    wrap_forward(decoder.model.model.layers[0])
    decoder.model.train().model.layers[0].gradient_checkpointing = True
    with pytest.raises(ValueError, match=r"call model\.eval\(\)"):
        decoder.generate(PROMPTS, 1)


@pytest.mark.parametrize("owner", ["", "model"])
@pytest.mark.parametrize("change", ["register_forward_hook", "register_forward_pre_hook", "wrap"])
def test_the_calls_around_the_layers_must_be_plain(owner, change):
    decoder = load(checkpoint("llama"))
    decoder.generate(PROMPTS, 1)
    module = decoder.model.get_submodule(owner)
    wrap_forward(module) if change == "wrap" else getattr(module, change)(lambda *_: None)
    message = f"^{'model.model' if owner else 'the model'} has a (hook|replaced forward)"
    for attempt in (
        lambda: decoder.generate(PROMPTS, 1),
        lambda: plain(decoder.model, PROMPTS[0], 1, custom_generate=decoder),
        lambda: SpeculativeDecoder(decoder.model),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()


def test_a_global_hook_is_refused_while_it_lasts():
    decoder = load(checkpoint("llama"))
    expected = decoder.generate(PROMPTS, 2)
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.raises(ValueError, match="registered for all modules"):
        decoder.generate(PROMPTS, 2)
    assert decoder.generate(PROMPTS, 2) == expected


def test_a_subclass_may_add_but_not_override():
    class Named(LlamaForCausalLM):
        pass

    class Capped(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model = load(checkpoint("llama")).model
    model.__class__ = Named
    assert_transformers_text(SpeculativeDecoder(model, compile=False))
    model.__class__ = Capped
    with pytest.raises(ValueError, match=r"Capped overrides LlamaForCausalLM\.forward"):
        SpeculativeDecoder(model)


@pytest.mark.compat
@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("method", ["forward", "prepare_inputs_for_generation"])
def test_a_patch_that_keeps_the_methods_name_is_refused(monkeypatch, method, on_class):
    decoder = load(checkpoint("llama"))
    owner = LlamaForCausalLM if on_class else decoder.model
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, functools.wraps(original)(lambda *a, **k: original(*a, **k)))
    with pytest.raises(ValueError, match=f"has a replaced {method}"):
        decoder.generate(PROMPTS, 1)


def test_attention_that_ours_cannot_stand_in_for_is_refused(monkeypatch):
    decoder = load(checkpoint("llama"))
    monkeypatch.setitem(AttentionInterface._global_mapping, "mine", lambda *a, **k: None)
    decoder.model.set_attn_implementation("mine")
    with pytest.raises(ValueError, match="custom attention function 'mine'"):
        decoder.generate(PROMPTS, 1)
    decoder.model.set_attn_implementation("flex_attention")
    assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint("llama"), "cpu", COUNT)
    decoder.model.model.layers[1].self_attn.is_causal = False
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn has is_causal=False"):
        decoder.generate(PROMPTS, 1)


def test_an_edit_to_the_config_is_followed(device):
    decoder = load(checkpoint("deepseek_v3"), device)
    before = assert_transformers_text(decoder)
    engine = decoder._engine()
    assert_transformers_text(decoder)
    assert decoder._engine() is engine
    decoder.model.config.rope_interleave = False
    before = assert_transformers_text(decoder, before)
    decoder.model.config.num_hidden_layers = 1
    assert_transformers_text(decoder, before)
    decoder.model.config.is_causal = False
    with pytest.raises(ValueError, match="is_causal=False"):
        decoder.generate(PROMPTS, 1)


def test_an_attention_argument_is_never_dropped():
    decoder = load(checkpoint("llama"))
    attention = decoder.model.model.layers[0].self_attn

    class Capped(type(attention)):
        def forward(self, *args, cache=None, **kwargs):
            return super().forward(*args, cache=cache, softcap=30.0, **kwargs)

    attention.__class__ = Capped
    with pytest.raises(ValueError, match="does not support the argument"):
        decoder.generate(PROMPTS, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_dynamic_quantisation_is_refused():
    model = load(checkpoint("llama")).model
    model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    with pytest.raises(ValueError, match=r"quantised with torch\.ao"):
        SpeculativeDecoder(model)


def test_both_ways_to_load_give_one_remedy_for_bitsandbytes(tmp_path):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    model = load(checkpoint("llama")).model
    model.config.quantization_config = settings
    model.lm_head.weight = torch.nn.Parameter(torch.zeros(8, 1, dtype=torch.uint8), False)
    for attempt in (
        lambda: SpeculativeDecoder(model),
        lambda: load(edited(checkpoint("llama"), tmp_path, quantization_config=settings)),
    ):
        with pytest.raises(ValueError, match=r"bitsandbytes.*use the model's 16-bit checkpoint"):
            attempt()


def test_lora_on_the_latent_projection_gets_a_remedy_that_works():
    import peft

    settings = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load(checkpoint("deepseek_v3")).model, settings)
    with pytest.raises(ValueError, match=r"kv_b_proj directly.*merge_and_unload"):
        SpeculativeDecoder(model)
    assert_transformers_text(SpeculativeDecoder(model.merge_and_unload(), compile=False))


def test_a_shared_drafter_is_left_as_it_is(device):
    first = load(checkpoint("deepseek_v3"))
    [module] = first.mtp_modules
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    model = AutoModelForCausalLM.from_pretrained(checkpoint("deepseek_v3"), dtype=torch.bfloat16)
    second = SpeculativeDecoder(model.to(device), mtp_modules=[module], compile=False)
    second.generate(PROMPTS, 2)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    [expected] = load(checkpoint("deepseek_v3"), device, dtype="bf16").mtp_modules
    torch.testing.assert_close(
        second.mtp_modules[0].state_dict(), expected.state_dict(), rtol=0, atol=0
    )
    third = SpeculativeDecoder(first.model, mtp_modules=[module], compile=False)
    third.generate(PROMPTS, 2)
    assert third.mtp_modules == (module,)


@pytest.mark.parametrize(
    ("major", "dtype", "reason"),
    [(7, "bf16", 'dtype="fp16"'), (6, "fp16", "cannot compile"), (7, "fp16", ""), (8, "bf16", "")],
)
def test_old_cards_run_uncompiled(monkeypatch, major, dtype, reason):
    model = load(checkpoint("llama"), dtype=dtype).model
    monkeypatch.setattr(type(model), "device", torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (major, 5))
    found = adapter.why_not_compiled(model, [])
    assert reason in found if reason else found is None


@pytest.mark.cuda
def test_bf16_generates_on_a_card_without_it(monkeypatch):
    expected = load(checkpoint("llama"), "cuda", dtype="bf16").generate(PROMPTS, COUNT)
    decoder = load(checkpoint("llama"), "cuda", dtype="bf16", compile=True)
    monkeypatch.setattr(adapter, "_OLDEST_BF16_GENERATION", 99)
    with pytest.warns(RuntimeWarning, match='dtype="fp16"'):
        assert decoder.generate(PROMPTS, COUNT) == expected
    assert not graphs_of(decoder)


def test_a_closed_decoder_raises_and_leaves_its_model():
    with contextlib.closing(load(checkpoint("llama"))) as decoder:
        stream = decoder.stream(PROMPTS, COUNT)
        next(stream)
    decoder.close()
    for attempt in (lambda: next(stream), lambda: decoder.generate(PROMPTS, 1)):
        with pytest.raises(RuntimeError, match="closed"):
            attempt()
    stream.close()
    no_drafts = SpeculativeConfig(max_draft_len=0)
    assert_transformers_text(SpeculativeDecoder(decoder.model, no_drafts, compile=False))
