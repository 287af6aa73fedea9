"""What a drafter learns, the budget, and going on after an interruption."""

import copy
import re
import shutil

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, edited, load, plain
from engines import Script
from releases import release
from training_runs import Run, number_tokenizer

from mtp_ops import SpeculativeDecoder
from mtp_ops.hf.adapting import adapter
from mtp_ops.hf.drafters import untrained
from mtp_ops.spec_decode.models import BlockDraftModule
from mtp_ops.training import losses, replies, saving
from mtp_ops.training import run as training_run
from mtp_ops.training.loop import Trainer
from mtp_ops.training.replies import Text
from mtp_ops.training.settings import DRAFTERS, TrainingSettings
from mtp_ops.training.teacher import Teacher


@pytest.fixture
def run(monkeypatch, tmp_path):
    return Run(monkeypatch, tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("kind", DRAFTERS)
def test_training_sees_the_drafts_that_decoding_makes(family, kind):
    """A row that saw more, or lay one place off, would show only as low acceptance."""
    loaded = load(release(family)[0])
    model, prompt, [module] = loaded.model, PROMPTS[2], loaded.mtp_modules
    if kind != "mtp":
        module = untrained.new_block_module(model, 2, 4, kind == "dspark")
        for weight in module.parameters():
            weight.normal_(float(weight.dim() == 1), weight.shape[-1] ** -0.5)
    decoder = SpeculativeDecoder(model, loaded.config, mtp_modules=[module], compile=False)
    [parts] = adapter.adapt(model, [module])[1]
    reply = plain(model, prompt, 12)
    script = Script(decoder).follow([prompt], [reply], wrong=1)
    stream = decoder.stream([prompt], 12)
    for known, _ in zip(range(1, 10), stream, strict=False):
        drafts = script.real_drafts[0].tolist()
        # Training is given the true earlier tokens, so the text goes on with these drafts.
        text = Text(prompt + reply[:known] + drafts, len(prompt))
        lesson, anchor = Teacher(model, parts.aux_layers, [text]).lesson(0), len(prompt) + known - 1
        if isinstance(parts, BlockDraftModule):
            anchors = torch.tensor([anchor + 1, anchor, anchor - 1])
            guesses = losses.block_guesses(parts, lesson, anchors, torch.arange(96))
        else:
            guesses = losses.mtp_guesses(parts, lesson)
        logits = model.lm_head(guesses.states) + (0 if guesses.bias is None else guesses.bias)
        assert logits[guesses.places - guesses.depths == anchor].argmax(1)[:3].tolist() == drafts


@pytest.mark.parametrize(("kind", "least"), [("dspark", 1.7), ("mtp", 2), ("dflash", 1.2)])
@pytest.mark.many_cases
def test_a_trained_drafter_passes_on_held_out_prompts(run, kind, least, device):
    """An untrained one gives about 1.01 tokens a step."""

    def quieten(tensors):
        """The next token then follows mostly from the last, which is quick to learn."""
        for name, tensor in tensors.items():
            tensor *= 0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1

    edited(checkpoint("llama"), run.base, quieten)
    options = "--reply-tokens", 32, "--batch-tokens", 64, "--learning-rate", 0.01
    options += () if kind == "mtp" else ("--block-size", 4)
    printed = run.run("--drafter", kind, "--steps", 80, "--device", device, *options)
    decoder = run.check_head(run.output)
    [reported] = re.findall(rf"{decoder.mtp_modules[0].kind} +(\S+)", printed)
    assert "On 4 held-out prompts" in printed and "n-grams" in printed
    result = decoder.generate(PROMPTS, 30)
    assert result.tokens == [plain(decoder.model, prompt, 30) for prompt in PROMPTS]
    assert min(float(reported), result.stats.tokens_per_step) > least


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3_5", "mtp"), ("smollm3", "dflash"), ("qwen3_moe", "dspark")]
)
def test_other_families(run, family, kind):
    shutil.rmtree(run.base)
    number_tokenizer().save_pretrained(shutil.copytree(release(family)[0], run.base))
    run.run("--drafter", kind)
    decoder = run.check_head(run.output)
    assert decoder.generate(PROMPTS[:1], 5).tokens == [plain(decoder.model, PROMPTS[0], 5)]


@pytest.mark.parametrize(
    ("budget", "summary"),
    [
        (("--steps", 5), "60 tokens in 5 steps, from 18 of"),
        (("--tokens", 100, "--epochs", 2), "102 tokens in 9 steps, from 54 of"),
    ],
)
def test_the_budget(run, budget, summary):
    assert f"Trained on {summary} replies" in run.run(*budget)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--steps", 1, "--tokens", 1), "not in both"),
        (("--layers", 3), "are for a block drafter"),
        (("--device", "gpu"), "Invalid value for '--device'"),
    ],
)
def test_options_that_are_refused(run, options, message):
    assert message in run.fails(*options)


def test_other_options_can_train_on_the_replies_of_a_failed_run(run, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(losses, "_STATE_LOSS_WEIGHT", float("nan"))
        assert "the gradient of step 1 is not finite" in run.fails()
    monkeypatch.setattr(replies, "_replies", None)
    run.run("--resume", "--learning-rate", 1e-4)


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_model_teaches_a_drafter_of_fp32(device, kind, dtype):
    model = load(release("qwen3_5")[0], device, dtype=dtype).model.requires_grad_(False)
    settings = TrainingSettings(drafter=kind, steps=2, batch_tokens=4)
    module = training_run._new_drafter(model, settings)
    before = copy.deepcopy(module.norm.weight)
    Trainer(model, module, [Text(PROMPTS[2], 9)], settings).step()
    assert module.norm.weight.dtype == torch.float32 and not module.norm.weight.equal(before)


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_an_interrupted_run_goes_on_to_the_same_weights(run, kind, monkeypatch, tmp_path):
    monkeypatch.setitem(replies._ROUND_PROMPTS, "cpu", 2)
    options = "--drafter", kind, "--steps", 6, "--epochs", 2
    run.run(*options)
    whole, run.output, calls = run.head.state_dict(), tmp_path / "interrupted", []

    def interrupt(owner, name, at):
        real = getattr(owner, name)

        def counted(*arguments):
            calls.append(name)
            if calls.count(name) == at:
                raise KeyboardInterrupt
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)

    interrupt(replies, "_replies", at=2)
    interrupt(Trainer, "_loss", at=8)
    interrupt(saving, "save", at=1)
    interrupt(training_run, "acceptance", at=1)
    assert "the same command with --resume" in run.fails(*options)
    assert "pass --resume" in run.fails(*options)
    assert "began with --seed 0, not 3" in run.fails(*options, "--resume", "--seed", 3)
    run.fails(*options, "--resume", "--model", f"{run.base}/")
    assert "began with --epochs 2, not 3" in run.fails(*options, "--resume", "--epochs", 3)
    run.fails(*options, "--resume")
    run.fails(*options, "--resume")
    assert "held-out prompts" in run.run(*options, "--resume")
    torch.testing.assert_close(run.head.state_dict(), whole, rtol=0, atol=0)
    # Only the round and the step that were interrupted ran twice.
    assert (calls.count("_replies"), calls.count("_loss")) == (3 + 1, 12 + 2)
    assert "is in use" in run.fails(*options, "--resume")


def test_a_model_that_ends_every_reply_at_once(run):
    edited(run.base, run.base, eos_token_id=list(range(96)))
    assert "there is nothing to learn" in run.fails()
