"""Tiny checkpoints with indexers, and what transformers makes of them."""

import functools
import tempfile
from pathlib import Path

import releases
import torch
from checkpoints import PROMPTS, plain
from transformers import AutoModelForCausalLM

FAMILIES = ["deepseek_v32", "glm_moe_dsa"]
LONG = PROMPTS[2] * 2 + PROMPTS[2][::-1]
# Picks pass through a layer that has no indexer, and later picks take their place.
_DEEPER = {
    "num_hidden_layers": 5,
    "indexer_types": ["full", "shared", "shared", "full", "shared"],
    "mlp_layer_types": ["dense"] + ["sparse"] * 4,
}
_ROOT = tempfile.TemporaryDirectory()


def config_of(family, **changes):
    return releases.CONFIGS[family] | (_DEEPER if family == "glm_moe_dsa" else {}) | changes


@functools.cache
def release(family, **changes):
    """The folder and its tensors. They are shared between tests, so not to be changed."""
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    return folder, releases.write(config_of(family, **changes), folder)


def folder_of(family, **changes):
    return release(family, **changes)[0]


@functools.cache
def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@functools.cache
def _text(folder, prompt, count):
    return plain(plain_model(folder), prompt, count)


def texts(folder, prompts, count):
    return [_text(folder, tuple(prompt), count) for prompt in prompts]


def logprob_errors(folder, prompts, result):
    """How far each reported log-probability lies from that of transformers' forward pass."""
    errors = []
    for prompt, tokens, tops in zip(prompts, result.tokens, result.top_logprobs, strict=True):
        logits = plain_model(folder)(torch.tensor([prompt + tokens[:-1]])).logits
        for row, top in zip(logits[0, len(prompt) - 1 :].log_softmax(1), tops, strict=True):
            errors.append(row[list(top)] - torch.tensor(list(top.values())))
    return torch.cat(errors).abs()
