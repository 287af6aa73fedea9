"""examples/train_mtp_head.py refuses before it trains, and never loses a trained head."""

import importlib
import json
import re
import sys
import tempfile

import pytest
import torch
from checkpoints import PROMPTS, VOCABULARY, checkpoint, edited, load
from repository import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast


def with_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, "1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


class Example:
    """Runs the example's `main`, with a moment between training and saving."""

    def __init__(self, monkeypatch, folder):
        monkeypatch.syspath_prepend(ROOT / "examples")
        self.module, self._monkeypatch = importlib.import_module("train_mtp_head"), monkeypatch
        self.base = with_tokenizer(edited(checkpoint("llama"), folder / "base"))
        self.output, self.head, self.meanwhile = folder / "new" / "output", None, lambda: None
        train = self.module.train

        def train_and_keep(*arguments):
            self.head = train(*arguments)
            self.meanwhile()
            return self.head

        monkeypatch.setattr(self.module, "train", train_and_keep)

    def run(self, device="cpu"):
        given = ["--model", self.base, "--output", self.output, "--minutes", 1e-6]
        self._monkeypatch.setattr(sys, "argv", ["train", *map(str, given), "--device", device])
        with torch.enable_grad():
            self.module.main()

    def check_head(self, folder, **settings):
        decoder = load(folder, **settings)
        [loaded] = decoder.mtp_modules
        expected = {k: v.to("cpu", decoder.model.dtype) for k, v in self.head.state_dict().items()}
        torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
        return decoder


@pytest.fixture
def example(monkeypatch, tmp_path):
    return Example(monkeypatch, tmp_path)


def test_a_16_bit_model_is_saved_as_it_was_stored(example, device):
    edited(example.base, example.base, dtype="bfloat16")
    example.run(device)
    model = example.check_head(example.output).model
    assert model.dtype == torch.bfloat16
    base = load(example.base, drafts=0).model
    torch.testing.assert_close(model.state_dict(), base.state_dict(), rtol=0, atol=0)
    assert all(path.is_file() for path in example.output.iterdir())


def test_a_file_that_appears_beside_the_head(example):
    example.meanwhile = lambda: (example.output / "log.txt").write_text("mine")
    example.run()
    example.check_head(example.output)
    assert (example.output / "log.txt").read_text() == "mine"


def test_an_output_that_vanishes(example):
    example.meanwhile = example.output.rmdir
    example.run()
    example.check_head(example.output)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "."])
def test_a_file_that_appears_in_the_way(example, name, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    theirs = example.output / name

    def intrude():
        if theirs == example.output:
            theirs.rmdir()
        theirs.write_text("mine")

    example.meanwhile = intrude
    with pytest.raises(SystemExit, match="changed during training"):
        example.run()
    [kept] = re.findall("saved to (.*)", capsys.readouterr().out)
    example.check_head(kept)
    assert AutoTokenizer.from_pretrained(kept)("5 7").input_ids == [5, 7]
    assert theirs.read_text() == "mine"


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_the_head_outlives_a_failure_to_save_the_model(example, failure, capsys, monkeypatch):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr(example.module, "save_checkpoint", fail)
    with pytest.raises(type(failure)):
        example.run()
    [kept] = re.findall("The head is kept in (.*);", capsys.readouterr().err)
    example.check_head(example.base, speculative_model=kept)
    assert not (example.output / "config.json").exists()


@pytest.mark.parametrize("under", ["config.json/head", "x" * 300])
def test_an_output_that_cannot_be_made(example, under, capsys):
    example.output = example.base / under
    with pytest.raises(SystemExit):
        example.run()
    assert f"cannot write to --output {example.output}" in capsys.readouterr().err
    assert example.head is None


def test_a_temperature_without_do_sample(example):
    (example.base / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    example.run()
    assert example.check_head(example.output).model.generation_config.temperature == 0.6


def test_a_base_that_declares_two_mtp_layers(example):
    edited(example.base, example.base, num_nextn_predict_layers=2)
    example.run()
    example.check_head(example.output)


def test_mimo_needs_no_remote_code(example):
    remote = {"AutoConfig": "configuration_mimo.MiMoConfig"}
    edited(checkpoint("qwen2"), example.base, model_type="mimo", auto_map=remote)
    example.run()
    tokens = example.check_head(example.output).generate(PROMPTS, 4).tokens
    assert tokens == load(example.base, drafts=0).generate(PROMPTS, 4).tokens


@pytest.mark.parametrize(
    "family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_moe", "qwen3_5_text"]
)
def test_models_with_experts_or_recurrent_layers_are_refused(example, family):
    (example.base / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(SystemExit, match=r"has experts|has recurrent layers"):
        example.run()
