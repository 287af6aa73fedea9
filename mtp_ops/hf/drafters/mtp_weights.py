"""Finds, checks and loads the MTP modules of a checkpoint."""

import re
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.drafters.base import LoadDrafter, Wanted
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.families import Family, Layout, family_of
from mtp_ops.layers.quantization.stored_layer import check_shape
from mtp_ops.runtime import caller

# Checkpoints store these tensors of the target again.
_VOCABULARY_COPIES = ("embed_tokens.weight", "shared_head.head.weight", "lm_head.weight")
_SHARED = (*_VOCABULARY_COPIES, "self_attn.rotary_emb.")
_FINAL_NORM = "model.norm.weight"


class StoredModule(NamedTuple):
    layout: Layout
    prefix: str


def find_modules(checkpoint: Checkpoint, family: Family) -> list[StoredModule]:
    """Returns the modules in order. Their projections show them, since layer numbers vary."""
    for layout in family.layouts:
        # A fixed prefix must be there, since an EAGLE drafter also calls its projection fc.
        fixed = "" if layout.is_numbered else re.escape(layout.prefix)
        projection = re.compile(rf"((?:.*\.)?{fixed}){layout.eh_proj}\.weight")
        prefixes = {match[1] for match in map(projection.fullmatch, checkpoint.weights) if match}
        if prefixes:
            in_order = sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
            return [StoredModule(layout, prefix) for prefix in in_order]
    return []


def declared_count(folder: Folder, family: Family) -> int:
    """Returns the number of MTP modules that the folder's config declares."""
    return next(filter(None, map(folder.text_settings.get, family.mtp_count_settings)), 0)


def open_modules(checkpoint: Checkpoint, stored: list[StoredModule], wanted: Wanted) -> LoadDrafter:
    """Takes what :func:`find_modules` has found. Raises ValueError if the config needs more."""
    model, config, _ = wanted
    family, source = family_of(model.config), checkpoint.source
    _check_has_layout(model)
    declared = 0 if config.speculative_model else declared_count(checkpoint.folder, family)
    used = _used(max(len(stored), declared), config)
    if len(stored) < used:
        layouts = [stored[0].layout] if stored else family.layouts
        expected = " or ".join(
            f"{layout.module_prefix(model.config, len(stored))}{layout.eh_proj}.weight"
            for layout in layouts
        )
        if stored:
            raise ValueError(f"{source} declares {declared} MTP modules, but is missing {expected}")
        remedy = "Set decoding_type='NGram', name a drafter in speculative_model"
        if config.speculative_model:
            remedy = "For a draft model, set decoding_type='DraftTarget'. Or name a drafter"
        raise ValueError(
            f"{source} has no MTP weights: {expected} is missing. {remedy}, train one with "
            f"`mtp-ops train`, or set max_draft_len=0"
        )
    if not config.speculative_model and model.device.type != "meta":
        _warn_if_for_another(checkpoint, model)
    return _loader(checkpoint, model, stored[:used])


def blank_modules(declared: int, wanted: Wanted) -> list[MtpModule]:
    """Returns those that would run, on the meta device."""
    _check_has_layout(wanted.model)
    return [_blank(wanted.model) for _ in range(_used(declared, wanted.config))]


def _blank(model: PreTrainedModel, layout: Layout | None = None) -> MtpModule:
    with torch.device("meta"):
        return MtpModule(model, layout)


def _loader(
    checkpoint: Checkpoint, model: PreTrainedModel, stored: list[StoredModule]
) -> LoadDrafter:
    """Checks all that the files' headers show, so that a misfit is refused before a long load."""

    def fill(module: MtpModule, prefix: str) -> weights.Stored:
        return weights.Stored(checkpoint, lambda name: prefix + module.stored_name(name))

    vocabulary_shape = model.get_input_embeddings().weight.shape
    for layout, prefix in stored:
        blank = _blank(model, layout)
        names = [name for name in checkpoint.weights if name.startswith(prefix)]
        own = [name for name in names if not name.removeprefix(prefix).startswith(_SHARED)]
        fill(blank, prefix).check("MTP", blank.state_dict(), own)
        for name in {prefix + copy for copy in _VOCABULARY_COPIES}.intersection(names):
            reason = "sharing the model's vocabulary"
            check_shape(name, checkpoint.weights.shape(name), vocabulary_shape, reason)

    def load(model: PreTrainedModel, quantization: str | None) -> list[MtpModule]:
        modules = [_blank(model, layout) for layout, _ in stored]
        for module, (_, prefix) in zip(modules, stored, strict=True):
            module.materialise(fill(module, prefix), model, quantization)
        return modules

    return load


def _check_has_layout(model: PreTrainedModel) -> None:
    if not family_of(model.config).layouts:
        raise ValueError(
            f"{model.config.model_type} models have no MTP head. Name an assistant or another "
            f"drafter in speculative_model, with decoding_type='DraftTarget' for a draft model, or "
            f"set decoding_type='NGram'"
        )


def _used(modules: int, config: SpeculativeConfig) -> int:
    """Returns how many MTP modules run, which is at least one."""
    return 1 if config.has_trees else min(max(modules, 1), config.max_draft_len)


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
