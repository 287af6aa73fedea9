"""Gemma 3 and 4 give transformers' text, in each of their variants."""

import json
import re

import gemmas
import pytest
import shared_files
import torch
from blocks import block_drafter
from checkpoints import PROMPTS, edited, load, plain
from eagles import eagle
from engines import Detour, Script, buffers_of
from gemmas import COUNT, gemma, reference, texts
from quantized_models import assert_same_weights, dequantized_twin, load_as
from torch._dynamo.testing import CompileCounter
from transformers import AutoModelForCausalLM

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.sharding import Mode, Sharding
from mtp_ops.layers.logit_cap import CappedHead
from mtp_ops.layers.quantization.experts import QuantizedExperts
from mtp_ops.layers.quantization.linear import is_quantized
from mtp_ops.runtime import compiling

NGRAMS = {"decoding_type": "NGram"}


def cases(*quick, slow=()):
    return [*quick, *(pytest.param(each, marks=pytest.mark.slow) for each in slow)]


def check_text(folder, device, **settings):
    """The drafts mostly pass, so that steps commit every number of tokens."""
    decoder = load(folder, device, **{"dtype": "fp32", "chunk": 8} | NGRAMS | settings)
    Script(decoder).follow(PROMPTS, texts(folder), wrong=0.25)
    result = decoder.generate(PROMPTS, COUNT, [])
    assert result.tokens == texts(folder)
    assert result.stats.tokens_per_step > 1.5
    assert len({token for text in result.tokens for token in text}) > 8
    return decoder


@pytest.mark.compat
@pytest.mark.parametrize(
    "name",
    cases(
        "gemma3", "E2B", "26B",
        slow=("gemma3_text", "12B", "31B", "gemma4_text", "gemma4_unified_text"),
    ),
)  # fmt: skip
def test_text_is_transformers(device, name):
    check_text(gemma(name), device)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["E2B-it", "E4B-it", "12B-it", "26B-A4B", "31B-it"])
def test_a_released_config_at_a_tiny_size(tmp_path, device, size):
    config = json.loads(shared_files.release(f"gemma-4-{size}", "config.json").read_text())
    text, kind = config["text_config"], config["model_type"]
    tiny = gemmas.CONFIGS["gemma4_text"] | gemmas.EXPERTS | {"num_global_key_value_heads": 1}
    # The kinds of layer, the heads' sizes and the cap stay.
    kept = ("model_type", "head_dim", "global_head_dim", "final_logit_softcapping")
    text |= {k: v for k, v in tiny.items() if text.get(k) and k not in kept}
    config |= gemmas.PLACEHOLDERS | {"vision_config": gemmas.VISION[kind], "audio_config": None}
    check_text(gemmas.write(config, tmp_path), device)


@pytest.mark.slow
@pytest.mark.codegen_optional
@pytest.mark.parametrize("name", ["gemma3", "E2B", "26B"])
def test_the_same_when_compiled(device, name):
    check_text(gemma(name), device, compile=True)


@pytest.mark.slow
def test_like_layers_share_a_compilation(monkeypatch, device):
    """There are four kinds: sliding or full, with keys and values of their own or without."""
    counter = CompileCounter()

    def compile_layers(part, options):
        if part is not compiling._call_layer or "any_batch" not in options:
            return part
        return torch.compile(part, backend=counter, fullgraph=True, dynamic=False)

    torch.compiler.reset()
    monkeypatch.setattr(compiling, "_compile", compile_layers)
    load(gemma("E2B"), device, compile=True, **NGRAMS).generate([PROMPTS[2]], 2, [])
    assert counter.frame_count == 4


def test_shared_layers_keep_nothing_and_follow_a_tree(device):
    folder = gemma("E2B")
    decoder = load(folder, device, speculative_model=eagle(1), use_dynamic_tree=True)
    Detour(decoder).follow(PROMPTS, texts(folder))
    result = decoder.generate(PROMPTS, COUNT, [])
    assert result.tokens == texts(folder)
    assert result.stats.tokens_per_step > 1.5
    assert len(buffers_of(decoder)) == 2 * (3 + 1)  # One layer is the drafter's.


@pytest.mark.parametrize("name", cases("E2B", slow=("gemma3", "gemma3_text", "12B")))
def test_logprobs_and_samples_follow_the_cap(device, name):
    folder, prompt = gemma(name), [5, gemmas.IMAGE_ID, 7, gemmas.AUDIO_ID, gemmas.VIDEO_ID, 3]
    decoder = load(folder, device, **NGRAMS)
    sampling = {"do_sample": True, "seed": 3, "top_k": 0}
    result = decoder.generate([prompt], 8, [], logprobs=0, **sampling)
    [tokens] = result.tokens
    logits = reference(folder)(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(1)[range(8), tokens]
    torch.testing.assert_close(torch.tensor(result.logprobs[0]), expected, atol=1e-4, rtol=0)

    def theirs(ids, _):
        return reference(folder)(ids.cpu()).logits[:, -1].detach().to(device)

    assert decoder.generate([prompt], 8, [], **sampling).tokens == [tokens]
    forced = decoder.generate([prompt], 8, [], logits_processor=[theirs], **sampling)
    assert forced.tokens == [tokens]


def test_the_lowest_id_wins_where_the_cap_makes_a_tie(tmp_path, device):
    def amplify(tensors):
        tensors["model.norm.weight"] *= 100

    folder = edited(gemma("gemma4_text"), tmp_path, amplify)
    decoder, model = load(folder, device, **NGRAMS), reference(folder)
    raw = model.lm_head(model.model(torch.tensor(PROMPTS[:1])).last_hidden_state[0, -1])
    expected = plain(model, PROMPTS[0], 1)
    assert expected != [raw.argmax()]
    assert decoder.generate(PROMPTS[:1], 1).tokens == [expected]
    with pytest.raises(ValueError, match="verify_screen cannot be used with final_logit_softcap"):
        load(folder, verify_screen="int8", **NGRAMS)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_compiled_cap_rounds_as_transformers_does(device, dtype):
    logits = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    head = torch.compile(CappedHead(torch.nn.Identity(), 30.0), backend="mtp", fullgraph=True)
    expected = torch.tanh(logits / 30.0) * 30.0
    torch.testing.assert_close(head(logits), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", cases("E2B", slow=("gemma3", "12B", "26B")))
def test_a_whole_model_from_transformers_with_a_hook(device, name):
    model = AutoModelForCausalLM.from_pretrained(gemma(name)).to(device)
    for layer in model.get_decoder().layers[1::2]:
        layer.mlp.register_forward_hook(lambda module, args, output: -output)
    decoder = SpeculativeDecoder(model, compile=False)
    ours = plain(model, PROMPTS[2], 8, custom_generate=decoder)
    assert ours == plain(model, PROMPTS[2], 8) != texts(gemma(name))[2][:8]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "E2B"])
@pytest.mark.parametrize("drafter", [block_drafter, lambda: eagle(3)], ids=["DFlash", "EAGLE-3"])
def test_drafters_that_read_inner_layers_keep_the_text(device, name, drafter):
    decoder = load(gemma(name), device, speculative_model=drafter())
    assert decoder.generate(PROMPTS, COUNT, []).tokens == texts(gemma(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["E2B", "26B"])
def test_an_adapter_beside_the_weights_applies(tmp_path, device, name):
    peft = pytest.importorskip("peft")
    targets = r".*language_model.*\.(q_proj|k_proj|down_proj|per_layer_model_projection)"
    lora = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(gemma(name)), lora)
    tuned.save_pretrained(edited(gemma(name), tmp_path))
    expected = plain(tuned.base_model.model, PROMPTS[2], 8)
    assert expected != texts(gemma(name))[2][:8]
    assert load(tmp_path, device, **NGRAMS).generate(PROMPTS[2:], 8).tokens == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "E2B"])
def test_a_gemma_can_be_the_draft_model(device, name):
    folder = gemma(name)
    decoder = load(folder, device, decoding_type="DraftTarget", speculative_model=folder)
    result = decoder.generate(PROMPTS, COUNT, [])
    assert result.tokens == texts(folder)
    assert result.stats.tokens_per_step > 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "E2B", "12B", "26B"])
def test_the_weights_are_transformers_and_survive_saving(tmp_path, name):
    decoder = load(gemma(name), dtype="bf16", **NGRAMS)
    decoder.save_pretrained(tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(gemma(name), dtype=torch.bfloat16).get_decoder()
    saved = load(tmp_path, **NGRAMS).model, AutoModelForCausalLM.from_pretrained(tmp_path)
    for model in (decoder.model, *saved):
        assert model.lm_head.weight is model.get_input_embeddings().weight
        for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
            own = dict(tensors(model.get_decoder()))
            torch.testing.assert_close(own, dict(tensors(theirs)), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "E2B", "26B"])
def test_random_weights_from_the_config_alone(tmp_path, device, name):
    (tmp_path / "config.json").write_text(json.dumps(gemmas.CONFIGS[name]))
    decoder = SpeculativeDecoder.from_pretrained(
        tmp_path, None, "fp32", device, False, load_format="dummy"
    )
    assert decoder.model(torch.tensor(PROMPTS[:1], device=device)).logits.std() > 0.01
    assert decoder.generate(PROMPTS, 5).tokens == [plain(decoder.model, p, 5) for p in PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [("26B", "int4"), ("26B", "fp8"), ("E2B", "int4"), ("12B", "fp8"), ("gemma3", "int4")],
)
def test_a_quantised_checkpoint_gives_the_text_of_its_floats(tmp_path, device, name, method):
    config = SpeculativeConfig(max_draft_len=3, **NGRAMS)
    rounded = load_as(method, gemma(name), device, config=config)
    rounded.save_pretrained(tmp_path)
    decoder = load_as(None, tmp_path, device, config=config)
    assert_same_weights(rounded, decoder)
    if name == "26B":
        layer = decoder.model.get_decoder().layers[0]
        assert (type(layer.experts), type(layer.router.proj)) == (QuantizedExperts, torch.nn.Linear)
    twin = dequantized_twin(decoder, gemma(name))
    assert decoder.generate([PROMPTS[2]], 8).tokens == [plain(twin.model, PROMPTS[2], 8)]


def in_fp8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return codes.float() * scale, {"weight": codes, "weight_scale": scale}


def in_int4(weight):
    groups = weight.unflatten(1, (-1, 16))
    scale = groups.abs().amax(2, keepdim=True) / 7
    codes = (groups / scale).round()
    words = ((codes.long() + 8).view(len(weight), -1, 8) << 4 * torch.arange(8)).sum(2).int()
    parts = {"weight_packed": words, "weight_scale": scale[..., 0]}
    return (codes * scale).flatten(1), parts | {"weight_shape": torch.tensor(weight.shape)}


def in_nvfp4(weight):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])
    groups, divisor = weight.unflatten(1, (-1, 16)), 6 * 448 / weight.abs().max()
    scale = (groups.abs().amax(2, keepdim=True) / 6 * divisor).to(torch.float8_e4m3fn)
    step = scale.float() / divisor
    codes = ((groups / step)[..., None] - values).abs().argmin(3)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).byte()
    parts = {"weight_packed": pairs, "weight_scale": scale[..., 0]}
    return (values[codes] * step).flatten(1), parts | {"weight_global_scale": divisor[None]}


# Each packing has what rounds a weight to it, and the settings that say so.
PACKINGS = {
    "float-quantized": (in_fp8, {"num_bits": 8, "type": "float", "strategy": "channel"}),
    "pack-quantized": (in_int4, {"num_bits": 4, "type": "int", "group_size": 16}),
    "nvfp4-pack-quantized": (in_nvfp4, {"num_bits": 4, "type": "float", "group_size": 16}),
}


@pytest.mark.parametrize("packing", cases("float-quantized", slow=list(PACKINGS)[1:]))
@pytest.mark.parametrize("name", cases("26B", slow=("gemma3", "E2B", "12B")))
def test_a_quantised_release_gives_the_text_of_its_floats(tmp_path, device, name, packing):
    """As llm-compressor writes one: the whole model, with its experts apart and a second head."""
    pack, weights = PACKINGS[packing]
    stored = {}

    def rounded(module, weight):
        values, parts = pack(weight)
        stored.update({f"{module}.{part}": tensor for part, tensor in parts.items()})
        weight.copy_(values)

    def quantise(tensors):
        for key, tensor in tensors.items():
            module, _, leaf = key.rpartition(".")
            if module.endswith(".experts"):
                for expert, weight in enumerate(tensor):
                    kinds = leaf.removesuffix("_proj").split("_")
                    for kind, part in zip(kinds, weight.chunk(len(kinds)), strict=True):
                        rounded(f"{module}.{expert}.{kind}_proj", part)
            elif tensor.dim() == 2 and not re.search("vision|modal|embed|router", key):
                rounded(module, tensor)
            else:
                stored[key] = tensor
            if key.endswith("embed_tokens.weight"):
                stored["language_model." * (name == "gemma3") + "lm_head.weight"] = tensor.clone()

    def replace(tensors):
        tensors.clear()
        tensors.update(stored)

    settings = {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*vision.*", "re:.*router.*"],
    }
    floats = edited(gemma(name), tmp_path / "floats", quantise)
    folder = edited(floats, tmp_path / "packed", replace, quantization_config=settings)
    decoder = load(folder, device, **NGRAMS)
    assert is_quantized(decoder.model)
    assert decoder.generate([PROMPTS[2]], 8).tokens == [plain(reference(floats), PROMPTS[2], 8)]


@pytest.mark.parametrize("layer", [1, 2])
def test_an_overflow_shows_in_layers_of_either_shape(tmp_path, device, layer):
    """The sliding layers have more heads, and the full ones have wider heads."""

    def spoil(tensors):
        tensors[f"model.layers.{layer}.self_attn.k_norm.weight"][-1] = torch.inf

    decoder = load(edited(gemma("gemma4_unified_text"), tmp_path, spoil), device, **NGRAMS)
    with pytest.raises(RuntimeError, match="NaN or infinity"):
        decoder.generate(PROMPTS[:1], 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Steps will run torch's slower attention")
@pytest.mark.parametrize("name", ["E2B", "26B"])
def test_at_the_released_head_sizes_in_16_bits_text_differs_only_at_near_ties(device, name):
    heads = {"head_dim": 256, "global_head_dim": 512}
    folder, assistant = (
        gemmas.write(config | {"text_config": config["text_config"] | heads})
        for config in (gemmas.CONFIGS[name], gemmas.assistant_config(name, name == "E2B"))
    )
    decoder = load(
        folder, device, dtype="fp16", compile=device == "cuda", speculative_model=assistant
    )
    prompts = [PROMPTS[2] * 9, *PROMPTS]
    for prompt, reply in zip(prompts, decoder.generate(prompts, COUNT, []).tokens, strict=True):
        logits = reference(folder)(torch.tensor([prompt + reply[:-1]])).logits[0, -COUNT:]
        shortfalls = logits.amax(1) - logits[range(COUNT), reply]
        assert shortfalls.quantile(0.9) < 0.02 and len(set(reply)) > 3


@pytest.mark.parametrize("name", ["gemma3", "E2B"])
def test_what_cannot_run_is_named(tmp_path, name):
    folder, kind = gemma(name), gemmas.CONFIGS[name]["model_type"]
    for load_format in ("auto", "dummy"):
        with pytest.raises(ValueError, match=rf"{kind}\w* models have no MTP head"):
            SpeculativeDecoder.from_pretrained(folder, SpeculativeConfig(), load_format=load_format)

    model, group = reference(folder), object()
    for shared in ({}, {"enable_attention_dp": True, "enable_lm_head_tp_in_adp": True}):
        with pytest.raises(ValueError, match=f"{kind} does not run tensor-parallel"):
            Sharding.asked_for(SpeculativeConfig(**shared), group, model)
    alone = Sharding.asked_for(SpeculativeConfig(enable_attention_dp=True), group, model)
    assert alone.mode is Mode.INDEPENDENT

    two_way = {"use_bidirectional_attention": "all" if name == "E2B" else True}
    edited(folder, tmp_path, text_config=gemmas.CONFIGS[name]["text_config"] | two_way)
    with pytest.raises(ValueError, match="is_causal=False"):
        load(tmp_path, **NGRAMS)


def test_a_model_without_its_encoders_refuses_images():
    decoder = load(gemma("E2B"), **NGRAMS)
    image = {
        "pixel_values": torch.ones(1, 1, 12),
        "image_position_ids": torch.zeros(1, 1, 2).long(),
    }
    with pytest.raises(ValueError, match="loaded without its encoders"):
        plain(decoder.model, [5, gemmas.IMAGE_ID, 3], 2, **image)
    with pytest.raises(
        ValueError, match=r"without its encoders|the model input image_position_ids"
    ):
        plain(decoder.model, [5, gemmas.IMAGE_ID, 3], 2, custom_generate=decoder, **image)


def test_an_adapter_for_the_whole_of_gemma3_is_not_dropped(tmp_path):
    (edited(gemma("gemma3"), tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="a peft adapter for the whole gemma3 model"):
        load(tmp_path, **NGRAMS)
