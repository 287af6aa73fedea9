"""Screens of SmolLM2's and GPT-2's heads, on those models' own hidden states."""

import functools
import runpy

import pytest
import torch
from repository import ROOT

import mtp_ops

pytestmark = pytest.mark.slow

TOKENS, BATCH = 256, 32


@functools.cache
def real_head(name):
    load = runpy.run_path(str(ROOT / "benchmarks/real_heads.py"))["load"]
    try:
        return load(name, TOKENS)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_few_rows_survive_and_guesses_are_right(device, name):
    head = real_head(name).to(device, torch.bfloat16)
    settings, batches = {"norm_weight": head.norm_weight, "eps": head.eps}, head.hidden.split(BATCH)
    expected = torch.cat([mtp_ops.lm_head_argmax(x, head.weight, **settings) for x in batches])

    guess = mtp_ops.ScreenedHead(head.weight, bits=4, **settings)
    assert (torch.cat([guess.argmax(x) for x in batches]) != expected).sum() <= TOKENS // 200
    certain = mtp_ops.ScreenedHead(head.weight, **settings)
    assert torch.equal(torch.cat([certain.argmax(x) for x in head.hidden.split(64)]), expected)
    assert certain.survivors(head.hidden[:64]).per_token.median() < len(head.weight) / 1000
