"""Finds the drafter that a config asks for. That is quick, so a fault shows before a long load."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf import weights
from mtp_ops.hf.adapter import DrafterModule
from mtp_ops.hf.checkpoint import Checkpoint
from mtp_ops.hf.drafters.eagle_weights import EagleSource, blank_eagle, holds_eagle
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.drafters.mtp_weights import MtpSource, blank_module, declared_count, find_modules
from mtp_ops.hf.families import Family, text_config
from mtp_ops.hf.folder import CONFIG_FILE, Folder
from mtp_ops.layers.quantization.registry import check_declared
from mtp_ops.runtime import caller

# ``save_pretrained`` puts an EAGLE drafter here, within the model's folder.
EAGLE_FOLDER = "eagle"
_FINAL_NORM = "model.norm.weight"

# This gives the drafter's modules, for a model that has its weights and a ``quantization``.
LoadDrafter = Callable[[PreTrainedModel, str | None], Sequence[DrafterModule]]


def stored_drafter(
    open_own: Callable[[], Checkpoint],
    hub_options: Mapping[str, Any],
    model: PreTrainedModel,
    family: Family,
    config: SpeculativeConfig,
) -> LoadDrafter:
    """``open_own`` gives the model's checkpoint. The model may still be on the meta device."""
    if not config.max_draft_len:
        return lambda model, quantization: []
    if config.speculative_model:
        checkpoint, declared = Checkpoint(_named(config.speculative_model, hub_options)), 0
    else:
        checkpoint = open_own()
        declared = declared_count(checkpoint.folder, family)
    stored = find_modules(checkpoint, family)
    if not stored and (saved := _saved_eagle(checkpoint.folder)):
        checkpoint = Checkpoint(saved)
    if not stored and holds_eagle(checkpoint):
        return EagleSource(checkpoint, text_config(model), config).load
    if config.decoding_type != "MTP" or config.eagle3_layers_to_capture:
        raise ValueError(
            f"the config asks for EAGLE, but {checkpoint.source} holds no EAGLE drafter"
        )
    used = _used_modules(max(len(stored), declared, 1), config)
    if len(stored) < used:
        layouts = [stored[0].layout] if stored else family.layouts
        expected = " or ".join(
            f"{layout.module_prefix(model.config, len(stored))}{layout.eh_proj}.weight"
            for layout in layouts
        )
        if stored:
            raise ValueError(
                f"{checkpoint.source} declares {declared} MTP modules, but is missing {expected}"
            )
        raise ValueError(
            f"{checkpoint.source} has no MTP weights: {expected} is missing. Train a head with "
            f"examples/train_mtp_head.py, name one or an EAGLE drafter in speculative_model, or "
            f"set max_draft_len=0"
        )
    if not config.speculative_model and model.device.type != "meta":
        _warn_if_for_another(checkpoint, model)
    return MtpSource(checkpoint, model, stored[:used]).load


def random_drafter(
    own: Folder,
    model: PreTrainedModel,
    family: Family,
    config: SpeculativeConfig,
    fill: weights.Random,
) -> LoadDrafter:
    """Builds the drafter from configs alone. A model that declares no MTP module gets one."""
    blanks: list[DrafterModule] = []
    folder = own
    if config.max_draft_len:
        named = config.speculative_model
        other = _named(named, own.hub_options) if named else _saved_eagle(own)
        folder = other or own
        if config.decoding_type != "MTP" or (other and not declared_count(folder, family)):
            blanks = [blank_eagle(folder.settings, folder.source, model.config, config)]
        else:
            count = _used_modules(declared_count(folder, family) or 1, config)
            blanks = [blank_module(model, family.layouts[0]) for _ in range(count)]
    declared = check_declared(folder.source, folder.quantization)

    def load(model: PreTrainedModel, quantization: str | None) -> list[DrafterModule]:
        for module in blanks:
            spellings = functools.partial(_spellings, module, family, model.config)
            own_fill = fill.for_drafter(declared, spellings)
            weights.materialise_drafter(module, own_fill, model, quantization)
        return blanks

    return load


def _spellings(
    module: DrafterModule, family: Family, config: PreTrainedConfig, name: str
) -> list[str]:
    """Without tensors, nothing shows which of its family's layouts an MTP module would have."""
    if not isinstance(module, MtpModule):
        return [name]
    return [layout.module_prefix(config, 0) + module.stored_name(name) for layout in family.layouts]


def _used_modules(count: int, config: SpeculativeConfig) -> int:
    return min(count, 1 if config.has_trees else config.max_draft_len)


def _named(name: str, hub_options: Mapping[str, Any]) -> Folder:
    """The model's revision and subfolder say nothing of another repository."""
    options = {k: v for k, v in hub_options.items() if k not in ("revision", "subfolder")}
    return Folder(os.path.expanduser(name), options)


def _saved_eagle(folder: Folder) -> Folder | None:
    if not folder.has_file(f"{EAGLE_FOLDER}/{CONFIG_FILE}"):
        return None
    subfolder = "/".join(filter(None, (folder.hub_options.get("subfolder"), EAGLE_FOLDER)))
    return Folder(folder.source, {**folder.hub_options, "subfolder": subfolder})


def _warn_if_for_another(checkpoint: Checkpoint, model: PreTrainedModel) -> None:
    """A model does not remember its ``subfolder``, so its name may lead to other weights."""
    if (name := checkpoint.spelling_of(_FINAL_NORM)) not in checkpoint.files:
        return
    stored = checkpoint.read(name).float()
    loaded = model.get_decoder().norm.weight.float().cpu()
    rounding = torch.finfo(torch.bfloat16).eps
    if stored.shape != loaded.shape or not torch.allclose(stored, loaded, rounding, rounding):
        caller.warn(
            f"The MTP weights come from {checkpoint.source}, whose model is not this one, so few "
            f"drafts may pass. Name their folder in speculative_model."
        )
