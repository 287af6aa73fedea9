"""Finds, checks, loads and saves the MTP modules of a checkpoint."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from mtp_ops.hf.checkpoint import Checkpoint, check_shape
from mtp_ops.hf.families import Layout, family_of
from mtp_ops.hf.mtp_module import MtpModule

# Copies of the target's tensors, which released checkpoints store again.
_VOCABULARY_COPIES = ("embed_tokens.", "shared_head.head.")
_SHARED = (*_VOCABULARY_COPIES, "self_attn.rotary_emb.")
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_COUNT_SETTINGS = ("num_mtp_layers", "num_nextn_predict_layers")


def count_modules(checkpoint: Checkpoint, config: PreTrainedConfig, layout: Layout) -> int:
    count = 0
    while checkpoint.names_under(layout.module_prefix(config, count)):
        count += 1
    return count


def find_modules(checkpoint: Checkpoint, config: PreTrainedConfig) -> tuple[Layout, int]:
    """The layout of the checkpoint's MTP modules, and how many it should have."""
    layouts = family_of(config).layouts
    declared = [getattr(config, setting, None) or 0 for setting in _COUNT_SETTINGS]
    for layout in layouts:
        if count := count_modules(checkpoint, config, layout):
            return layout, max(count, *declared)
    expected = " or ".join(
        f"{layout.module_prefix(config, 0)}{layout.eh_proj}.weight" for layout in layouts
    )
    raise ValueError(
        f"{checkpoint.source} has no MTP weights: {expected} is missing. Train a head with "
        f"examples/train_mtp_head.py, or name one or an EAGLE drafter in speculative_model"
    )


def load_module(
    checkpoint: Checkpoint, model: PreTrainedModel, layout: Layout, index: int
) -> MtpModule:
    """MTP module ``index``, on the model's device and in its dtype. Every tensor must be there."""
    with torch.device("meta"):
        module = MtpModule(model, layout)
    prefix = layout.module_prefix(model.config, index)
    blanks = module.state_dict()
    pieces = {
        name: _stored_pieces(checkpoint, prefix + module.stored_name(name), blank)
        for name, blank in blanks.items()
    }
    checkpoint.check_names(
        "MTP",
        [piece for names in pieces.values() for piece in names],
        [
            n
            for n in checkpoint.names_under(prefix)
            if not n.removeprefix(prefix).startswith(_SHARED)
        ],
    )
    for name in (f"{prefix}{owner}weight" for owner in _VOCABULARY_COPIES):
        if name in checkpoint.files:
            expected = model.get_input_embeddings().weight.shape
            check_shape(name, checkpoint.shape(name), expected, "sharing the model's vocabulary")

    buffers = dict(module.named_buffers())  # the router's bias, which stays in fp32
    state = {}
    for name, blank in blanks.items():
        dtype = torch.float32 if name in buffers else model.dtype
        state[name] = torch.empty_like(blank, dtype=dtype, device=model.device)
        whole = pieces[name] == [prefix + module.stored_name(name)]
        parts = [state[name]] if whole else state[name].flatten(0, 1).chunk(len(pieces[name]))
        for stored, part in zip(pieces[name], parts, strict=True):
            weight = checkpoint.weight(stored, model.device)
            check_shape(stored, weight.shape, part.shape, "the model's config")
            part.copy_(weight)
    module.load_state_dict(state, assign=True)
    # As the target's, so that its layer and theirs share a compilation.
    return module.eval().requires_grad_(model.get_decoder().norm.weight.requires_grad)


def _stored_pieces(checkpoint: Checkpoint, name: str, blank: Tensor) -> list[str]:
    """transformers stacks the experts' matrices, which released checkpoints keep apart."""
    owner, _, leaf = name.rpartition(".")
    if not owner.endswith(".experts") or name in checkpoint.files:
        return [name]
    experts = range(blank.shape[0])
    return [f"{owner}.{expert}.{part}.weight" for expert in experts for part in _EXPERT_PARTS[leaf]]


def save_with_mtp(model: PreTrainedModel, modules: Sequence[MtpModule], folder: str | Path) -> None:
    """Write a dense model and its MTP modules as one checkpoint that the decoder loads."""
    state = model.state_dict()
    for index, module in enumerate(modules):
        prefix = module.layout.module_prefix(model.config, index)
        for name, tensor in module.state_dict().items():
            state[prefix + module.stored_name(name)] = tensor.to(model.dtype)
    model.save_pretrained(folder, state_dict=state)
    config = copy.deepcopy(model.config)
    config.num_mtp_layers = len(modules)
    config.save_pretrained(folder)
