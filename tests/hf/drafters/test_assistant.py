"""Gemma 4's assistants draft as transformers' module does."""

import itertools
import json

import gemmas
import pytest
import shared_files
import torch
from checkpoints import PROMPTS, checkpoint, edited, load
from engines import Script, runner_of, set_capture
from gemmas import COUNT, assistant, gemma, reference, texts
from quantized_models import assert_same_weights, load_as

import compile_passes
from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.checkpoints.target import blank_model
from mtp_ops.hf.drafters.assistant import FORMAT, AssistantModule
from mtp_ops.hf.drafters.base import Wanted
from mtp_ops.layers.spans import Span

DRAFTS = 3


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@torch.no_grad()
def transformers_drafts(model, module, text):
    """The module gets the keys and values of all tokens but the newest, at the last of those."""
    outputs = model.get_decoder()(
        torch.tensor([[0 if t in gemmas.PLACEHOLDERS.values() else t for t in text[:-1]]]),
        use_cache=False,
        return_shared_kv_states=True,
    )
    token, state, drafts = text[-1], outputs.last_hidden_state[:, -1:], []
    for _ in range(DRAFTS):
        token = 0 if token in gemmas.PLACEHOLDERS.values() else token
        result = module(
            inputs_embeds=torch.cat(
                [model.get_input_embeddings()(torch.tensor([[token]])), state], 2
            ),
            position_ids=torch.tensor([[len(text) - 2]]),
            shared_kv_states=outputs.shared_kv_states,
        )
        token, state = int(result.logits.argmax()), result.last_hidden_state
        drafts.append(token)
    return drafts


def check_drafts(folder, drafter, device, prompts=PROMPTS, count=COUNT, **settings):
    model, module = reference(folder), reference(drafter)
    expected = [gemmas.plain(model, prompt, count, eos_token_id=None) for prompt in prompts]
    decoder = load(folder, device, DRAFTS, dtype="fp32", speculative_model=drafter, **settings)
    set_capture(decoder, False)  # or the device would be a step ahead of the stream
    script = Script(decoder).follow(prompts, expected, wrong=0.25)
    stream, seen = decoder.stream(prompts, count, []), set()
    for _ in itertools.islice(stream, 1, None):
        for row, tokens in enumerate(stream.result.tokens):
            if 0 < len(tokens) < count:
                drafts = transformers_drafts(model, module, prompts[row] + tokens)
                assert script.real_drafts[row].tolist() == drafts
                seen.add(tuple(drafts))
    assert stream.result.tokens == expected
    assert len(seen) >= 2 * len(prompts)
    return decoder


@pytest.mark.compat
@pytest.mark.parametrize(
    ("name", "clustered"), [("E2B", True), ("12B", False), slow("26B", False), slow("31B", True)]
)
def test_drafts_are_those_of_transformers_module(device, name, clustered):
    decoder = check_drafts(gemma(name), assistant(name, clustered), device)
    assert runner_of(decoder).model.proposer.cache.block_bytes == 0


@pytest.mark.slow
def test_the_same_far_past_the_window_with_a_reused_prefix(device):
    prompt = (PROMPTS[2] * 4)[:80]
    prompts = [prompt, prompt[:65], PROMPTS[1]]
    check_drafts(gemma("E2B"), assistant("E2B"), device, prompts, 70, max_batch_size=1)


@pytest.mark.slow
@pytest.mark.codegen_optional
@pytest.mark.parametrize("clustered", [False, True])
def test_the_same_when_compiled(device, clustered):
    with compile_passes.record() as report:
        check_drafts(gemma("12B"), assistant("12B", clustered), device, compile=True)
    # The model's own head is capped, so only a dense assistant's can be fused.
    assert ("lm_head_argmax" in report.fusions) != clustered


@pytest.mark.parametrize("clustered", [True, slow(False)])
def test_samples_do_not_depend_on_the_assistant(capturing, device, clustered):
    folder, drafter = gemma("E2B"), assistant("E2B", clustered)
    decoder = set_capture(load(folder, device, speculative_model=drafter))
    sampling = {"do_sample": True, "seed": 1, "top_k": 0, "temperature": 3.0}
    result = decoder.generate(PROMPTS, 12, [], **sampling)
    assert result.tokens == load(folder, device, 0).generate(PROMPTS, 12, [], **sampling).tokens
    assert result.stats.tokens_per_step > 1.1  # The drafts have the model's noise.


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_it_is_saved_with_the_model(tmp_path, device, quantization):
    config = SpeculativeConfig(speculative_model=assistant("E2B", True))
    decoder = load_as(quantization, gemma("E2B"), device, config=config)
    decoder.save_pretrained(tmp_path)
    again = SpeculativeDecoder.from_pretrained(tmp_path, device=device, compile=False)
    assert [type(each) for each in again.mtp_modules] == [AssistantModule]
    assert_same_weights(decoder, again)
    assert again.generate(PROMPTS, 5).tokens == decoder.generate(PROMPTS, 5).tokens
    if quantization is None:
        saved, first = (
            reference(each) for each in (tmp_path / "drafter", config.speculative_model)
        )
        torch.testing.assert_close(saved.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_it_serves_a_whole_model_in_another_dtype(device):
    modules = load(gemma("E2B"), dtype="bf16", speculative_model=assistant("E2B", True)).mtp_modules
    model = type(reference(gemma("E2B"))).from_pretrained(gemma("E2B")).to(device)
    decoder = SpeculativeDecoder(model, mtp_modules=modules, compile=False)
    assert decoder.generate(PROMPTS, COUNT, []).tokens == texts(gemma("E2B"))


@pytest.mark.slow
@pytest.mark.parametrize("size", ["E2B-it", "26B-A4B"])
def test_a_released_config_with_random_weights(tmp_path, device, size):
    """The layers' kinds, the heads and the assistant's clusters are the release's."""
    names = {"model": size, "assistant": f"{size.removesuffix('-it')}-it-assistant"}
    tiny = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 4096} | gemmas.EXPERTS
    tiny |= {"vocab_size_per_layer_input": 4096, "hidden_size_per_layer_input": 8}
    for folder, name in names.items():
        config = json.loads(shared_files.release(f"gemma-4-{name}", "config.json").read_text())
        text = config["text_config"]
        text |= {key: value for key, value in tiny.items() if text.get(key)}
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(
            json.dumps(config | {"backbone_hidden_size": 64})
        )
    config = SpeculativeConfig(max_draft_len=2, speculative_model=tmp_path / "assistant")
    decoder = SpeculativeDecoder.from_pretrained(
        tmp_path / "model", config, "fp32", device, False, load_format="dummy"
    )
    assert decoder.generate(PROMPTS[:1], 4).tokens == [gemmas.plain(decoder.model, PROMPTS[0], 4)]


@pytest.mark.slow
def test_it_has_the_tensors_of_the_release():
    """At full size, on the meta device."""
    name = "gemma-4-E2B-it-assistant"
    own, folder = (
        Folder(str(shared_files.release(each, "config.json").parent), {})
        for each in ("gemma-4-E2B-it", name)
    )
    model = blank_model(own, torch.bfloat16)
    blank = FORMAT.blank(folder, Wanted(model, SpeculativeConfig(), lambda: None))
    expected = {}
    for line in shared_files.release(name, "tensors.tsv").read_text().splitlines()[1:]:
        pattern, _, shape = line.split("\t")
        expected |= dict.fromkeys(shared_files.expanded(pattern), tuple(json.loads(shape)))
    expected["lm_head.weight"] = expected.pop("model.embed_tokens.weight")
    assert {key: tensor.shape for key, tensor in blank.state_dict().items()} == expected


def test_its_layers_and_drafts_share_one_mask(monkeypatch):
    decoder = load(gemma("E2B"), speculative_model=assistant("E2B", True))
    windows, apply = [], Span.apply
    monkeypatch.setattr(Span, "apply", lambda s, *rest: windows.append(s.window) or apply(s, *rest))
    decoder.generate(PROMPTS[:1], 1)
    assert [window for window in windows if window] == [gemmas.WINDOW + 1]


def test_a_misfit_is_named(tmp_path):
    folder, drafter = gemma("E2B"), assistant("E2B", True)

    def refused(message, model=folder, drafter=drafter, **settings):
        with pytest.raises(ValueError, match=message):
            load(model, speculative_model=drafter, **settings)

    def repeat_an_id(tensors):
        tensors["masked_embedding.token_ordering"][:2] = 0

    refused("cannot draft for a llama model", checkpoint("llama"))
    refused(
        "num_key_value_heads in full_attention layers is 2, but this model needs 1", gemma("12B")
    )
    for load_format in ("auto", "dummy"):
        config = SpeculativeConfig(decoding_type="DraftTarget", speculative_model=drafter)
        with pytest.raises(ValueError, match="no draft model; its Gemma 4 assistant needs 'MTP'"):
            SpeculativeDecoder.from_pretrained(folder, config, load_format=load_format)
    refused("a tree needs an MTP head or an EAGLE drafter, not a Gemma 4", use_dynamic_tree=True)
    for message, edit, settings in [
        ("backbone_hidden_size is 32", lambda _: None, {"backbone_hidden_size": 32}),
        ("best 3 of 7 equal clusters", lambda _: None, {"num_centroids": 7}),
        ("must list each of the 96 ids once", repeat_an_id, {}),
        ("missing .*: post_projection.weight", lambda t: t.pop("post_projection.weight"), {}),
    ]:
        refused(message, drafter=edited(drafter, tmp_path, edit, **settings))
