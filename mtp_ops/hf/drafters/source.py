"""Finds the drafter that a config asks for. That is quick, so a fault shows before a long load."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from mtp_ops.config.speculative import AUTO, SpeculativeConfig
from mtp_ops.hf import weights
from mtp_ops.hf.checkpoint import Checkpoint
from mtp_ops.hf.drafters import assistant, block_weights, draft_model, eagle_weights
from mtp_ops.hf.drafters.base import Drafter, DrafterFormat, LoadDrafter, Wanted
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.drafters.mtp_weights import (
    MtpSource,
    StoredModule,
    blank_module,
    declared_count,
    find_modules,
)
from mtp_ops.hf.families import family_of, text_config
from mtp_ops.hf.folder import CONFIG_FILE, Folder
from mtp_ops.layers.quantization.registry import check_declared
from mtp_ops.runtime import caller

# A folder has the first of these that it fits, so the more particular come first.
FORMATS = (assistant.FORMAT, block_weights.FORMAT, eagle_weights.FORMAT, draft_model.FORMAT)
# ``save_pretrained`` puts such a drafter here, within the model's folder.
DRAFTER_FOLDER = "drafter"
_FINAL_NORM = "model.norm.weight"


def stored_drafter(
    open_own: Callable[[], Checkpoint | None], hub_options: Mapping[str, Any], wanted: Wanted
) -> LoadDrafter:
    """``open_own`` gives the model's checkpoint, or None. ``Auto`` may find no drafter."""
    model, config, _ = wanted
    if not config.needs_weights:
        return _no_drafter
    named, family = config.speculative_model, family_of(model.config)
    checkpoint = Checkpoint(_named(named, hub_options)) if named else open_own()
    if checkpoint is None:
        if config.decoding_type == AUTO:
            return _no_drafter
        raise ValueError("the model has no checkpoint; name one in speculative_model")
    if assistant.FORMAT.is_stored_in(checkpoint):
        return _open_as(assistant.FORMAT, checkpoint, wanted)
    if _asks_for(config, draft_model.FORMAT) or _is_another_model(checkpoint.folder, wanted):
        return draft_model.FORMAT.open(checkpoint, wanted)

    stored = find_modules(checkpoint, family)
    if not stored:
        candidates = _formats_for(config) if named else []
        if saved := _saved_drafter(checkpoint.folder):
            checkpoint, candidates = Checkpoint(saved), list(FORMATS)
        if found := _first(each for each in candidates if each.is_stored_in(checkpoint)):
            return _open_as(found, checkpoint, wanted)
        if config.decoding_type == AUTO and not named:
            return _no_drafter
    return _stored_mtp(checkpoint, stored, wanted)


def random_drafter(own: Folder, wanted: Wanted, fill: weights.Random) -> LoadDrafter:
    """Builds the drafter from configs alone. Asked for MTP, a model that declares none gets one."""
    model, config, _ = wanted
    if not config.needs_weights:
        return _no_drafter
    named, family = config.speculative_model, family_of(model.config)
    other = _named(named, own.hub_options) if named else _saved_drafter(own)
    folder = other or own
    count = 0 if _is_another_model(folder, wanted) else declared_count(folder, family)
    blanks: list[Drafter] = []
    if other and assistant.FORMAT.is_declared_in(folder):
        check_type(assistant.FORMAT.module, folder.source, config)
        blanks = [assistant.FORMAT.blank(folder, wanted)]
    elif other and (config.decoding_type not in ("MTP", AUTO) or not count):
        candidates = _formats_for(config) if named else FORMATS
        asked = _first(each for each in FORMATS if _asks_for(config, each))
        found = asked or _first(each for each in candidates if each.is_declared_in(folder))
        blanks = [(found or eagle_weights.FORMAT).blank(folder, wanted)]
    elif count or family.releases_hide_mtp or config.decoding_type != AUTO:
        _check_has_layout(model)
        blanks = [blank_module(model, family.layouts[0]) for _ in range(_used(count, config))]
    declared = check_declared(folder.source, folder.quantization)

    def load(model: PreTrainedModel, quantization: str | None) -> list[Drafter]:
        for module in blanks:
            spellings = functools.partial(_spellings, module, model.config)
            module.materialise(fill.for_drafter(declared, spellings), model, quantization)
        return blanks

    return load


def save_drafter(module: Drafter, folder: Path) -> None:
    """Writes a folder that ``speculative_model`` can name. MTP modules go with their model."""
    next(each for each in FORMATS if isinstance(module, each.module)).save(module, folder)


def _no_drafter(model: PreTrainedModel, quantization: str | None) -> list[Drafter]:
    return []


def _first(formats: Iterable[DrafterFormat]) -> DrafterFormat | None:
    return next(iter(formats), None)


def _asks_for(config: SpeculativeConfig, candidate: DrafterFormat) -> bool:
    """The default type leaves the choice to the files."""
    return config.decoding_type != "MTP" and config.decoding_type in candidate.module.decoding_types


def _is_another_model(folder: Folder, wanted: Wanted) -> bool:
    """Under ``Auto``, a model of another width is a draft model, even if it has an MTP head."""
    if wanted.config.decoding_type != AUTO or not wanted.config.speculative_model:
        return False
    if not draft_model.FORMAT.is_declared_in(folder) or not declared_count(folder, folder.family):
        return False
    return folder.text_settings.get("hidden_size") != text_config(wanted.model).hidden_size


def _formats_for(config: SpeculativeConfig) -> list[DrafterFormat]:
    """Under the default type, a whole model is more likely a checkpoint that lacks its head."""
    takes_any = config.decoding_type != "MTP"
    return [each for each in FORMATS if takes_any or each is not draft_model.FORMAT]


def _open_as(found: DrafterFormat, checkpoint: Checkpoint, wanted: Wanted) -> LoadDrafter:
    check_type(found.module, checkpoint.source, wanted.config)
    return found.open(checkpoint, wanted)


def check_type(module: type[Drafter], source: str, config: SpeculativeConfig) -> None:
    """Under the default type, the files decide."""
    is_eagle = issubclass(module, eagle_weights.FORMAT.module)
    if config.eagle3_layers_to_capture and not is_eagle:
        raise ValueError(f"the config asks for EAGLE, but {source} holds no EAGLE drafter")
    if config.decoding_type not in ("MTP", AUTO, *module.decoding_types):
        raise _lacks_asked(
            source, config, f"; its {module.kind} needs {module.decoding_types[0]!r}"
        )


def _lacks_asked(source: str, config: SpeculativeConfig, hint: str = "") -> ValueError:
    [kind] = (each.module.kind for each in FORMATS if _asks_for(config, each))
    return ValueError(
        f"decoding_type is {config.decoding_type!r}, but {source} holds no {kind}{hint}"
    )


def _stored_mtp(checkpoint: Checkpoint, stored: list[StoredModule], wanted: Wanted) -> LoadDrafter:
    model, config, _ = wanted
    family, source = family_of(model.config), checkpoint.source
    if config.decoding_type not in ("MTP", AUTO):
        raise _lacks_asked(source, config)
    check_type(MtpModule, source, config)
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
    return MtpSource(checkpoint, model, stored[:used]).load


def _check_has_layout(model: PreTrainedModel) -> None:
    if not family_of(model.config).layouts:
        raise ValueError(
            f"{model.config.model_type} models have no MTP head. Name an assistant or another "
            f"drafter in speculative_model, with decoding_type='DraftTarget' for a draft model, or "
            f"set decoding_type='NGram'"
        )


def _spellings(module: Drafter, config: PreTrainedConfig, name: str) -> list[str]:
    """Without tensors, nothing shows which of its family's layouts an MTP module would have."""
    if not isinstance(module, MtpModule):
        return [name]
    layouts = family_of(config).layouts
    return [layout.module_prefix(config, 0) + module.stored_name(name) for layout in layouts]


def _used(modules: int, config: SpeculativeConfig) -> int:
    """Returns how many MTP modules run, which is at least one."""
    return 1 if config.has_trees else min(max(modules, 1), config.max_draft_len)


def _named(name: str, hub_options: Mapping[str, Any]) -> Folder:
    """The model's revision and subfolder say nothing of another repository."""
    options = {k: v for k, v in hub_options.items() if k not in ("revision", "subfolder")}
    return Folder(os.path.expanduser(name), options)


def _saved_drafter(folder: Folder) -> Folder | None:
    if not folder.has_file(f"{DRAFTER_FOLDER}/{CONFIG_FILE}"):
        return None
    subfolder = "/".join(filter(None, (folder.hub_options.get("subfolder"), DRAFTER_FOLDER)))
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
