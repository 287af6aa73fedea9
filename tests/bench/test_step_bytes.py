"""The floor's bytes, against counts from the tiny checkpoints' shapes. Floats take 4 bytes."""

import dataclasses
import functools

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, edited, load
from quantized_models import load_as

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.bench import step_bytes
from mtp_ops.bench.step_bytes import bytes_in_a_step
from mtp_ops.bench.workload import Batch

ATTENTION = 64 * 64 + 2 * 32 * 64 + 64 * 64
MLP, EXPERT, ROUTER, NORM, HEAD = 3 * 96 * 64, 3 * 32 * 64, 4 * 64, 64, 96 * 64
LAYER = ATTENTION + MLP + 2 * NORM
MODEL = 2 * LAYER + NORM + HEAD
MTP_MODULE = LAYER + 64 * 128 + 3 * NORM
KV = 2 * 32  # for one token in one layer
NO_DRAFTS = SpeculativeConfig(max_draft_len=0)


def counted(decoder, config, prompts=PROMPTS[:1], lengths=(2,)):
    modules = decoder.mtp_modules if config.needs_weights else ()
    batches = [Batch(prompts, list(lengths))]
    return bytes_in_a_step(decoder.model, modules, config, batches, len(prompts))


@pytest.mark.parametrize("tied", [False, True])
def test_a_batch_reads_the_weights_once_and_each_running_cache(device, tied):
    decoder = load(checkpoint("llama"), device)
    if tied:
        decoder.model.lm_head.weight = decoder.model.model.embed_tokens.weight
    # The prompts have 5 tokens and 1. The first step sees 6 and 2, and the second only 7.
    size = counted(decoder, NO_DRAFTS, PROMPTS[:2], (3, 2))
    assert size == (4 * MODEL, 4 * 2 * KV * (6 + 2 + 7) / 2, 0)
    assert not any(part._forward_pre_hooks for part in decoder.model.modules())


def test_a_batch_that_runs_in_turns_is_refused(monkeypatch):
    small = functools.partial(SpeculativeDecoder, max_cache_tokens=48)
    monkeypatch.setattr(step_bytes, "SpeculativeDecoder", small)
    with pytest.raises(ValueError, match="cannot hold a whole batch"):
        counted(load(checkpoint("llama")), NO_DRAFTS, [[3] * 20, [4] * 20], (3, 3))


def test_each_draft_reads_the_module_and_the_head_or_its_screen(device):
    decoder = load(checkpoint("llama"), device)
    size = counted(decoder, dataclasses.replace(decoder.config, draft_screen="int4"))
    assert size == (4 * (MODEL + 3 * (MTP_MODULE + HEAD)), 4 * (2 + 3) * KV * 6, 4 * 3 * HEAD)
    assert size.total() - size.total("int4") == 4 * 3 * HEAD * 3 / 4


def test_a_sliding_layer_reads_only_its_window(device, tmp_path):
    decoder = load(edited(checkpoint("mistral"), tmp_path, sliding_window=8), device)
    assert counted(decoder, NO_DRAFTS, PROMPTS[2:]).caches == 4 * 2 * KV * 8


def test_a_token_reads_only_the_experts_that_it_chooses(device):
    decoder = load(checkpoint("glm4_moe"), device)
    # The second layer has a shared expert, and two of four others, in place of its MLP.
    assert counted(decoder, NO_DRAFTS).weights == 4 * (MODEL - MLP + ROUTER + 3 * EXPERT)


def test_quantised_weights_count_as_they_are_stored(device):
    decoder = load_as("int4", checkpoint("glm4_moe"), device)
    packed = {n: t.nbytes for n, t in decoder.model.state_dict().items() if n.endswith("records")}
    routed = sum(size for name, size in packed.items() if ".experts." in name)
    floats = (5 * NORM + ROUTER + HEAD) * torch.finfo(decoder.model.dtype).bits // 8
    assert 0 < routed < 4 * 4 * EXPERT / 2
    assert counted(decoder, NO_DRAFTS).weights == floats + sum(packed.values()) - routed / 2
