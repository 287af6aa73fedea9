"""Finds, checks, loads and saves a block drafter's tensors."""

from pathlib import Path

import torch

from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.drafters import block_config
from mtp_ops.hf.drafters.base import DrafterFormat, LoadDrafter, Wanted
from mtp_ops.hf.drafters.block_module import BlockLayout, BlockModule
from mtp_ops.hf.drafters.eagle_weights import has_third_layer
from mtp_ops.hf.drafters.shared_config import SPECULATORS_KEY, Shapes
from mtp_ops.hf.drafters.shared_weights import StoredDrafter, write_drafter
from mtp_ops.hf.families import text_config

_MARK = "hidden_norm.weight"  # EAGLE-3 keeps its own inside the first layer.
_MASK_EMBEDDING_FILE = "mask_embedding.pt"
_UNUSED = ("confidence_head.",)  # The engine judges drafts by their acceptance so far.


def _own_name(stored: str) -> str:
    return stored.removeprefix("model.").replace("_codebook.weight", "_codebook")


def _blank(layout: BlockLayout) -> BlockModule:
    with torch.device("meta"):
        return BlockModule(layout)


def _is_declared_in(folder: Folder) -> bool:
    """speculators' unknown kinds count too, so that they are refused by their name."""
    is_other = folder.settings.get(SPECULATORS_KEY) not in (None, "eagle3")
    return is_other or block_config.is_declared(folder.settings)


def _is_stored_in(checkpoint: Checkpoint) -> bool:
    is_marked = any(_own_name(name) == _MARK for name in checkpoint.weights)
    return (is_marked or _is_declared_in(checkpoint.folder)) and not has_third_layer(checkpoint)


def _layout(folder: Folder, shapes: Shapes, wanted: Wanted) -> BlockLayout:
    if folder.has_file(_MASK_EMBEDDING_FILE):
        raise ValueError(
            f"{folder.source} has a {_MASK_EMBEDDING_FILE}, which replaces the mask token's "
            f"embedding; it is a pickle, and those are not loaded"
        )
    target = text_config(wanted.model)
    layout = block_config.read_layout(folder.settings, shapes, folder.source, target)
    layout.check_config(wanted.config, folder.source)
    return layout


def _declared_blank(folder: Folder, wanted: Wanted) -> BlockModule:
    return _blank(_layout(folder, {}, wanted))


def _open(checkpoint: Checkpoint, wanted: Wanted) -> LoadDrafter:
    stored = StoredDrafter(checkpoint, _own_name, _UNUSED)
    layout = _layout(checkpoint.folder, stored.shapes, wanted)
    reason = f"a drafter that reads {len(layout.aux_layers)} of the model's layers"
    return stored.checked("block drafter", lambda: _blank(layout), reason)


def save_block(module: BlockModule, folder: Path) -> None:
    write_drafter(module, block_config.settings_of(module.layout), folder)


FORMAT = DrafterFormat(
    BlockModule, _is_stored_in, _open, _is_declared_in, _declared_blank, save_block
)
