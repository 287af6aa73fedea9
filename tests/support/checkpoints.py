"""Tiny checkpoints with MTP layers, written by transformers alone, and their plain text."""

import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny_tokenizers import byte_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

import mtp_ops

FAMILIES = ["llama", "deepseek_v3", "glm4_moe", "qwen2", "qwen3", "mistral"]
VOCABULARY, WIDTH, DEPTH = 96, 64, 2
MTP = f"model.layers.{DEPTH}."
PROMPTS = [
    [5, 9, 2, 77, 31],
    [8],
    [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4, 6, 2, 6],
]
_COMMON = {
    "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 32, "tie_word_embeddings": False,
    "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0,
}  # fmt: skip
_EXPERTS = {
    "moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1,
}  # fmt: skip
_LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8, "v_head_dim": 16,
}  # fmt: skip
_OWN = {
    "deepseek_v3": _EXPERTS | _LATENT,
    "glm4_moe": _EXPERTS | {"head_dim": 16},
    "qwen3": {"head_dim": 16},
}
_LIMITS = ("max_batch_size", "max_cache_tokens", "enable_prefix_caching")
_ROOT = tempfile.TemporaryDirectory()


@functools.cache
def checkpoint(family, modules=1, **settings):
    """Shared between tests, so not to be changed: see `edited`."""
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    settings = _COMMON | _OWN.get(family, {}) | settings
    deeper = AutoConfig.for_model(family, num_hidden_layers=DEPTH + modules, **settings)
    with torch.random.fork_rng(devices=[]):
        AutoModelForCausalLM.from_config(deeper).save_pretrained(folder)
    shapes = {
        name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()
    }
    width = deeper.hidden_size
    for layer in range(DEPTH, DEPTH + modules):
        shapes[f"model.layers.{layer}.eh_proj.weight"] = (width, 2 * width)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            shapes[f"model.layers.{layer}.{norm}.weight"] = (width,)

    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in sorted(shapes.items()):
        noise = torch.randn(shape, generator=generator)
        scale = 1 if "embed" in name else shape[-1] ** -0.5
        tensors[name] = 1 + noise / 4 if name.endswith("norm.weight") else noise * scale
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = AutoConfig.for_model(
        family, num_hidden_layers=DEPTH, num_mtp_layers=modules, **settings
    )
    config.save_pretrained(folder)
    return folder


def edited(source, folder, edit=lambda tensors: None, **settings):
    """A copy, after `edit` has changed its tensors in place, with other config entries."""
    folder.mkdir(exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def checkpoint_for_json():
    """It has a stop id, and a tokenizer that spells any text."""
    source = checkpoint("llama", vocab_size=260)
    folder = edited(source, Path(tempfile.mkdtemp(dir=_ROOT.name)), eos_token_id=1)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load(folder, device="cpu", drafts=3, *, compile=False, dtype=None, chunk=16, **settings):
    """`settings` are the config's, or the decoder's limits."""
    limits = {name: settings.pop(name) for name in _LIMITS if name in settings}
    config = mtp_ops.SpeculativeConfig(max_draft_len=drafts, **settings)
    return mtp_ops.SpeculativeDecoder.from_pretrained(
        folder, config, dtype, device, compile, prefill_chunk_size=chunk, **limits
    )


def plain(model, prompt, count, **settings):
    ids = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=count, **settings)[
        0, len(prompt) :
    ].tolist()


@functools.cache
def greedy(folder, device, count, prompts=None):
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    return [plain(model, prompt, count) for prompt in prompts or PROMPTS]
