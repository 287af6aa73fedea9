"""`mtp-ops train` refuses before it trains, and never loses a trained drafter."""

import json
import re
import shutil
import tempfile

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, edited, load
from quantized_models import load_as, texts_of, tokens_of
from training_runs import Run
from transformers import AutoTokenizer

from mtp_ops.training import saving


@pytest.fixture
def example(monkeypatch, tmp_path):
    return Run(monkeypatch, tmp_path)


def test_a_16_bit_model_is_saved_as_it_was_stored(example, device):
    edited(example.base, example.base, dtype="bfloat16")
    example.run("--device", device)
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
    example.meanwhile = lambda: shutil.rmtree(example.output)
    example.run()
    example.check_head(example.output)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "."])
def test_a_file_that_appears_in_the_way(example, name, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    theirs = example.output / name

    def intrude():
        if theirs == example.output:
            shutil.rmtree(theirs)
        theirs.write_text("mine")

    example.meanwhile = intrude
    printed = example.fails()
    assert "changed during training" in printed
    [kept] = re.findall("saved to (.*)", printed)
    example.check_head(kept)
    assert AutoTokenizer.from_pretrained(kept)("5 7").input_ids == [5, 7]
    assert theirs.read_text() == "mine"


@pytest.mark.parametrize(
    ("drafter", "failure"), [("mtp", OSError("No space left")), ("dspark", KeyboardInterrupt())]
)
def test_the_drafter_outlives_a_failure_to_save_the_model(example, drafter, failure, monkeypatch):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr(saving, "save_checkpoint", fail)
    [kept] = re.findall("The drafter is kept in (.*);", example.fails("--drafter", drafter))
    example.check_head(example.base, speculative_model=kept)
    assert not (example.output / "config.json").exists()


@pytest.mark.parametrize("under", ["config.json/head", "x" * 300])
def test_an_output_that_cannot_be_made(example, under):
    example.output = example.base / under
    assert f"cannot write to --output {example.output}" in example.fails()
    assert example.head is None


def test_generation_settings_that_do_not_suit_training(example):
    (example.base / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "num_beams": 4})
    )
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


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_moe"])
def test_an_mtp_head_with_experts_is_refused(example, family):
    (example.base / "config.json").write_text(json.dumps({"model_type": family}))
    assert "has experts" in example.fails()
    assert not example.output.exists()


def test_gemma_is_refused(example):
    (example.base / "config.json").write_text(json.dumps({"model_type": "gemma4_text"}))
    assert "drafters for gemma4_text are not trained" in example.fails()


@pytest.mark.slow
def test_the_model_is_saved_quantised_beside_its_head(example, device):
    base = load_as("int4", checkpoint("llama"), dtype="bf16")
    base.save_pretrained(example.base)
    example.run("--device", device)
    decoder = example.check_head(example.output)
    torch.testing.assert_close(decoder.model.state_dict(), base.model.state_dict(), rtol=0, atol=0)
    decoder.model.float()
    assert tokens_of(decoder) == texts_of(decoder.model)
