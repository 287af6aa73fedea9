"""EAGLE-3 against speculators' own checkpoints and forward pass.

speculators installs only beside older versions of torch, so its results are also kept in a file.
`python tests/hf/drafters/test_eagle_speculators.py` writes that again.
"""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from checkpoints import load
from eagles import LAYERS, random_tensors
from repository import ROOT
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

STORED = ROOT / "tests" / "stored"
RECORDED, TARGET = STORED / "speculators.json", STORED / "v1" / "head"
PROMPT, TAPS, ROWS, DEPTH = [3, 9, 12, 16, 3, 5, 31, 19, 3, 29, 20, 24], [0, 1, 2], 12, 3
CASES = {
    "plain": ("llama", 1, {}),
    "two layers": ("llama", 2, {"norm_before_residual": True, "norm_before_fc": True}),
    "qwen3": ("qwen3", 1, {"fc_norm": True, "norm_output": True}),
}


def tensors_of(shapes):
    """Row i of the head stands for token 2i."""
    tensors, _ = random_tensors(shapes, seed=0)
    return tensors | {"d2t": torch.arange(ROWS), "t2d": tensors["t2d"] > 0}


def our_pass(folder):
    """The model, the text up to the first drafts' end, and each draft's logits."""
    decoder = load(TARGET, drafts=DEPTH, dtype=torch.float32, speculative_model=folder, chunk=64)
    logits = []
    decoder.mtp_modules[0].lm_head.register_forward_hook(lambda _, x, y: logits.append(y[0, 0]))
    [[step, *_]] = decoder.generate([PROMPT], 2, [], record_trees=True).trees
    return decoder.model, PROMPT + step.tokens, torch.stack(logits[:DEPTH])


def their_pass(case, folder):
    """Their model writes the checkpoint, and scores each draft along our chain."""
    eagle3 = pytest.importorskip("speculators.models.eagle3", reason="pip install speculators")
    family, layers, switches = CASES[case]
    sizes = {"hidden_size": 32, "vocab_size": 32, "num_hidden_layers": layers, "head_dim": 16}
    settings = LAYERS | sizes | {"model_type": family, "attn_implementation": "eager"}
    config = eagle3.Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(**settings),
        draft_vocab_size=ROWS,
        eagle_aux_hidden_state_layer_ids=TAPS,
        **switches,
    )
    theirs = eagle3.Eagle3DraftModel(config).eval()
    theirs.save_pretrained(folder)
    shapes = {name: list(t.shape) for name, t in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors_of(shapes).items():
        theirs.state_dict()[name].copy_(tensor)
    theirs.save_pretrained(folder)

    model, text, _ = our_pass(folder)
    text, inputs, logits = torch.tensor([text]), {}, []
    for i, part in enumerate([*model.model.layers, model.model.norm]):
        part.register_forward_pre_hook(lambda _, args, i=i: inputs.update({i: args[0]}))
    model.model(text[:, :-1])
    theirs.lm_head.register_forward_hook(lambda _, x, y: logits.append(y[0, len(PROMPT) - 1]))
    with torch.compiler.set_stance("force_eager"):
        states = torch.cat([inputs[tap] for tap in TAPS], -1)
        theirs(states, text[:, 1:], torch.zeros_like(text[:, 1:]), ttt_steps=DEPTH)
    return {
        "config": json.loads((folder / "config.json").read_text()),
        "shapes": shapes,
        "logits": [[round(logit, 6) for logit in row.tolist()] for row in logits],
    }


def check_ours(folder, theirs):
    _, text, logits = our_pass(folder)
    expected = torch.tensor(theirs["logits"])
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    assert text[-DEPTH:] == (2 * expected.argmax(1)).tolist()


@pytest.mark.parametrize("case", CASES)
def test_against_what_speculators_gave(tmp_path, case):
    recorded = json.loads(RECORDED.read_text())[case]
    (tmp_path / "config.json").write_text(json.dumps(recorded["config"]))
    save_file(tensors_of(recorded["shapes"]), tmp_path / "model.safetensors")
    check_ours(tmp_path, recorded)


@pytest.mark.parametrize("case", CASES)
def test_against_speculators(tmp_path, case):
    check_ours(tmp_path, their_pass(case, tmp_path))


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        lines = [f'"{case}": {json.dumps(their_pass(case, Path(scratch, case)))}' for case in CASES]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
