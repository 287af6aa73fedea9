"""The README's code, and the examples that it points to."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import VOCABULARY, checkpoint, checkpoint_for_json, edited
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import compile_passes
import mtp_ops

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


GENERATING, ONE_LINE = blocks_in("README.md")
COMPILING = blocks_in("docs/backend.md")[0]


def run(code):
    names = {"__name__": __name__}
    exec(compile(code, "README.md", "exec"), names)
    return names


def run_example(monkeypatch, name, *arguments):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--device", "cpu"])
    with torch.enable_grad():
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.fixture
def folder(tmp_path):
    """A tiny checkpoint with a tokenizer."""
    words = ["<pad>", "?", "The", "sea", "bake", *map(str, range(VOCABULARY - 5))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = edited(checkpoint("llama"), tmp_path / "model")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    return folder


def test_the_backend_example_fuses_and_gives_eagers_tokens(capsys):
    names = run(COMPILING)
    assert torch.equal(names["tokens"], names["head"](names["ids"], names["hidden"]))
    assert "eh_proj x1, lm_head_argmax x1" in capsys.readouterr().out


def test_the_one_line_use():
    """On a head. test_whole_model.py also runs the line after it."""
    names = run(COMPILING + "model = head\n" + ONE_LINE.splitlines()[1])
    with compile_passes.record() as report:
        assert torch.equal(names["model"](names["ids"], names["hidden"]), names["tokens"])
    assert report.fusions == {"eh_proj": 1, "lm_head_argmax": 1}


def test_the_decoder_example_gives_transformers_tokens(folder):
    with torch.compiler.set_stance("force_eager"):
        names = run(GENERATING.replace(MODEL, str(folder)))
    expected = names["decoder"].model.generate(**names["inputs"], max_new_tokens=32)
    assert torch.equal(names["sequences"], expected)
    assert names["result"].tokens == expected[:, -32:].tolist()


@pytest.mark.slow
def test_rollouts_follow_the_weights_as_they_are_trained(monkeypatch, capsys):
    options = "--updates", 8, "--learning-rate", 0.01
    run_example(monkeypatch, "rl_rollouts.py", checkpoint_for_json(), *options)
    _, *lines = capsys.readouterr().out.splitlines()
    _, rewards, _, gaps = zip(*(map(float, line.split()) for line in lines), strict=True)
    assert max(gaps) < 1e-3
    assert rewards[-1] > rewards[0] + 0.1


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        (["--eagle-choices", "[[0], [1], [0, 0]]"], 4),
        (["--use-dynamic-tree", "--dynamic-tree-max-topk", 3, "--max-total-draft-tokens", 8], 9),
    ],
)
def test_the_example_prints_a_tree(monkeypatch, capsys, folder, options, nodes):
    run_example(
        monkeypatch, "generate.py", folder, "--max-new-tokens", 9, *options, "--show-tree", 2
    )
    summary, tree = capsys.readouterr().out.split("Step 2, with a star on the accepted path:\n")
    assert "Both gave the same 9 tokens" in summary
    assert (len(tree.splitlines()), tree[0]) == (nodes, "*")


def test_the_demo_needs_no_drafter(monkeypatch, capsys, caplog, folder):
    edited(checkpoint("llama", 0), folder)
    caplog.set_level("INFO", "mtp_ops")  # This puts the level back afterwards.
    run_example(monkeypatch, "generate.py", folder, "--edit", "--max-new-tokens", 9)
    printed = capsys.readouterr().out
    assert printed.startswith("> Fix the punctuation") and "Both gave the same 9 tokens" in printed
    assert "Drafting with n-gram lookup" in caplog.text


def test_a_head_is_trained_and_then_generates(monkeypatch, capsys, folder, tmp_path):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "trained"
    prompts.write_bytes(b"\xef\xbb\xbfThe sea\r\n\r\nbake 1 2\r\n")
    training = ("--model", folder, "--output", output, "--prompts", prompts, "--minutes", 0.01)
    run_example(monkeypatch, "train_mtp_head.py", *training)
    run_example(monkeypatch, "generate.py", output, "--max-new-tokens", 9)
    assert "Both gave the same 9 tokens" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        run_example(monkeypatch, "train_mtp_head.py", *training)
    assert "is in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        pytest.param(["--device", "cpu"], 6, marks=pytest.mark.slow),
        pytest.param(["--device", "cpu", "--data-parallel"], 3, marks=pytest.mark.slow),
        pytest.param(["--device", "cuda"], 6, marks=pytest.mark.cuda),
    ],
)
def test_the_parallel_example_gives_one_devices_text(options, texts):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--standalone", "--local-addr", "127.0.0.1"]
    process = subprocess.run(
        [*torchrun, *loopback, ROOT / "examples" / "tensor_parallel.py", *options],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "Rank 1 holds 500 of the LM head's 1001 rows" in process.stdout
    assert process.stdout.count("(as on one device)") == texts


def test_the_documented_loop_grows_a_tree():
    code = blocks_in("docs/tree-ops.md")[-1]
    logits = -4.0 * (torch.arange(9.0) > 0)  # token 0 is far the best, so the tree is a chain
    names = {"torch": torch, "mtp_ops": mtp_ops, "batch": 2, "depth": 4, "k": 8, "num_nodes": 5}
    names |= {
        "roots": torch.tensor([7, 8]),
        "drafter": lambda tokens, *_: logits.expand(*tokens.shape, 9),
    }
    exec(code, names)
    assert names["tokens"].tolist() == [[7, 0, 0, 0, 0], [8, 0, 0, 0, 0]]
    assert names["parents"].tolist() == [[-1, 0, 1, 2, 3]] * 2
