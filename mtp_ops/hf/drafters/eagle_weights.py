"""Finds, checks, loads and saves an EAGLE drafter's tensors."""

from pathlib import Path

import torch

from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.drafters import block_config
from mtp_ops.hf.drafters.base import DrafterFormat, LoadDrafter, Wanted
from mtp_ops.hf.drafters.eagle_config import EAGLE3_MARK, implied_shapes, read_layout, settings_of
from mtp_ops.hf.drafters.eagle_module import EagleLayout, EagleModule
from mtp_ops.hf.drafters.shared_weights import StoredDrafter, write_drafter
from mtp_ops.hf.families import text_config

_OWN_PARTS = {
    "midlayer": "layers.0",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}


def _own_name(stored: str) -> str:
    part, dot, rest = stored.removeprefix("model.").partition(".")
    return _OWN_PARTS.get(part, part) + dot + rest


def _blank(layout: EagleLayout) -> EagleModule:
    with torch.device("meta"):
        return EagleModule(layout)


def _is_stored_in(checkpoint: Checkpoint) -> bool:
    return any(_own_name(name) in ("fc.weight", EAGLE3_MARK) for name in checkpoint.weights)


def _is_declared_in(folder: Folder) -> bool:
    return "eagle" in str(folder.settings).lower() or "draft_vocab_size" in folder.settings


def _declared_blank(folder: Folder, wanted: Wanted) -> EagleModule:
    """Zeros are a valid ``d2t``."""
    if block_config.is_declared(folder.settings):
        raise ValueError(f"the config asks for EAGLE, but {folder.source} holds a block drafter")
    settings, arguments = folder.settings, (folder.source, text_config(wanted.model), wanted.config)
    return _blank(read_layout(settings, implied_shapes(settings, *arguments), *arguments))


def save_eagle(module: EagleModule, folder: Path) -> None:
    write_drafter(module, settings_of(module.layout), folder)


def has_third_layer(checkpoint: Checkpoint) -> bool:
    """Only EAGLE-3 has this tensor. Block drafters too have an ``fc.weight``."""
    return any(_own_name(name) == EAGLE3_MARK for name in checkpoint.weights)


def _open(checkpoint: Checkpoint, wanted: Wanted) -> LoadDrafter:
    stored, target = StoredDrafter(checkpoint, _own_name), text_config(wanted.model)
    settings = checkpoint.folder.settings
    layout = read_layout(settings, stored.shapes, checkpoint.source, target, wanted.config)
    reason = f"a model of width {target.hidden_size} with the aux layers {list(layout.aux_layers)}"
    return stored.checked("EAGLE", lambda: _blank(layout), reason if layout.aux_layers else None)


FORMAT = DrafterFormat(
    EagleModule, _is_stored_in, _open, _is_declared_in, _declared_blank, save_eagle
)
