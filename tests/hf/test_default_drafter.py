"""What a decoder chooses where its config is silent."""

import dataclasses
import logging
import shutil

import pytest
from checkpoints import MTP, PROMPTS, checkpoint, edited, greedy
from eagles import eagle
from transformers import AutoModelForCausalLM

from mtp_ops import SpeculativeConfig, SpeculativeDecoder


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "mtp_ops")
    return lambda: [each.getMessage() for each in caplog.records if each.name == "mtp_ops"]


def opened(folder, config=None, **options):
    return SpeculativeDecoder.from_pretrained(
        folder, config, device="cpu", compile=False, **options
    )


def chosen(decoder):
    return decoder.config.decoding_type, decoder.config.max_draft_len, decoder.config.adapts


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(
    ("modules", "choice", "line"),
    [
        (1, ("MTP", 3, True), "the MTP head of the checkpoint: an adaptive length of 0 to 3."),
        (0, ("NGram", 15, True), "n-gram lookup, since the checkpoint has no drafter: an adaptive"),
    ],
)
def test_no_config(log, load_format, modules, choice, line):
    folder = checkpoint("llama", modules)
    decoder = opened(folder, load_format=load_format)
    tokens = decoder.generate(PROMPTS, 20).tokens
    assert chosen(decoder) == choice and len(decoder.mtp_modules) == modules
    [message] = log()
    assert message.startswith(f"Drafting with {line}")
    assert load_format == "dummy" or tokens == greedy(folder, "cpu", 20)


def test_a_model_that_is_loaded_already(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(
        shutil.copytree(checkpoint("llama"), tmp_path / "m")
    )
    with_head = SpeculativeDecoder(model, compile=False)
    assert chosen(with_head) == ("MTP", 3, True)
    (tmp_path / "m" / "model.safetensors").rename(tmp_path / "m" / "pytorch_model.bin")
    assert chosen(SpeculativeDecoder(model))[0] == "NGram"
    assert chosen(SpeculativeDecoder(model, mtp_modules=with_head.mtp_modules))[0] == "MTP"
    assert chosen(SpeculativeDecoder(AutoModelForCausalLM.from_config(model.config)))[0] == "NGram"


def test_a_model_is_no_drafter_module():
    model = opened(checkpoint("llama", 0)).model
    with pytest.raises(TypeError, match="got a LlamaForCausalLM; name a draft model's folder"):
        SpeculativeDecoder(model, mtp_modules=[model])


def test_a_head_that_was_dropped_gives_ngrams_but_a_damaged_one_raises(tmp_path):
    def drop(part):
        return lambda tensors: [tensors.pop(name) for name in [*tensors] if name.startswith(part)]

    assert chosen(opened(edited(checkpoint("llama"), tmp_path, drop(MTP))))[0] == "NGram"
    with pytest.raises(ValueError, match="MTP weights are missing"):
        opened(edited(checkpoint("llama"), tmp_path, drop(f"{MTP}enorm")))


@pytest.mark.parametrize(
    ("settings", "choice", "lines"),
    [
        ({}, ("MTP", 3, True), 1),
        ({"max_draft_len": 3}, ("MTP", 3, False), 0),
        ({"max_draft_len": 7, "adaptive_draft_len": True}, ("MTP", 7, True), 0),
        ({"adaptive_draft_len": False}, ("MTP", 3, False), 1),
        ({"use_dynamic_tree": True}, ("MTP", 3, False), 1),
        ({"decoding_type": "NGram"}, ("NGram", 15, True), 1),
        ({"decoding_type": "NGram", "max_draft_len": 4}, ("NGram", 4, False), 0),
        ({"decoding_type": "AUTO", "max_draft_len": 2}, ("MTP", 2, False), 1),
        ({"decoding_type": "AUTO", "max_draft_len": 0}, ("NGram", 0, False), 0),
    ],
)
def test_what_a_config_leaves_open(log, settings, choice, lines):
    assert chosen(opened(checkpoint("llama"), SpeculativeConfig(**settings))) == choice
    assert len(log()) == lines


def test_a_drafter_that_was_saved_with_the_model(tmp_path, log):
    opened(checkpoint("llama", 0), SpeculativeConfig(speculative_model=eagle(3))).save_pretrained(
        tmp_path
    )
    assert opened(tmp_path).config.adapts
    assert "the EAGLE drafter of the checkpoint" in log()[-1]


def test_a_saved_drafter_is_not_left_beside_another_model(tmp_path):
    opened(checkpoint("llama", 0), SpeculativeConfig(speculative_model=eagle(3))).save_pretrained(
        tmp_path
    )
    with pytest.raises(FileExistsError, match="holds a drafter and this decoder none"):
        opened(checkpoint("qwen2", 0)).save_pretrained(tmp_path)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(("width", "kind"), [(64, "MTP"), (32, "DraftTarget")])
def test_a_named_model_with_a_head_of_its_own(load_format, width, kind):
    named = checkpoint("llama", hidden_size=width)
    config = SpeculativeConfig(decoding_type="Auto", speculative_model=named)
    assert chosen(opened(checkpoint("llama", 0), config, load_format=load_format))[0] == kind


def test_a_decoders_config_can_be_built_on():
    config = opened(checkpoint("llama")).config
    assert config == SpeculativeConfig()
    for change in ({"use_dynamic_tree": True}, {"max_draft_len": 5}):
        assert not dataclasses.replace(config, **change).adapts


def test_a_config_that_asks_for_a_head_does_not_get_ngrams():
    with pytest.raises(ValueError, match=r"has no MTP weights.*Set decoding_type='NGram'"):
        opened(checkpoint("llama", 0), SpeculativeConfig(max_draft_len=3))
