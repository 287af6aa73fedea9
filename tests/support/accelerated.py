"""A tiny model under `accelerate`, and a check that its decoder served a call."""

import warnings

import torch
from checkpoints import checkpoint
from transformers import AutoModelForCausalLM

from mtp_ops import SpeculativeConfig, accelerate

COUNT = 10
IDS = torch.tensor([[5, 9, 2, 77, 31]])
OWN_LOOP = "ran transformers' own loop"


def load(device="cpu"):
    return AutoModelForCausalLM.from_pretrained(checkpoint("llama")).to(device)


def fast(model):
    return accelerate(model, SpeculativeConfig(max_draft_len=3), compile=False)


def text(model, **settings):
    ids = IDS.to(model.device)
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": COUNT} | settings
    return model.generate(input_ids=ids, **settings).tolist()


def served(model, call):
    """Returns what the call does, which the model's decoder must have run."""
    decoder = model.generate.decoder
    decoder.last_stats = None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{OWN_LOOP}")
        result = call()
    assert decoder.last_stats.steps
    return result
