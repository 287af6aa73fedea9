"""Finds, checks and loads the MTP modules of a checkpoint."""

import re
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from mtp_ops.hf import weights
from mtp_ops.hf.checkpoint import Checkpoint
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.families import Family, Layout
from mtp_ops.hf.folder import Folder
from mtp_ops.layers.quantization.stored_layer import check_shape

# Checkpoints store these tensors of the target again.
_VOCABULARY_COPIES = ("embed_tokens.weight", "shared_head.head.weight", "lm_head.weight")
_SHARED = (*_VOCABULARY_COPIES, "self_attn.rotary_emb.")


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


class MtpSource:
    """Checks all that the files' headers show, so that a misfit is refused before a long load."""

    def __init__(
        self, checkpoint: Checkpoint, model: PreTrainedModel, stored: list[StoredModule]
    ) -> None:
        self._checkpoint, self._stored = checkpoint, stored
        vocabulary_shape = model.get_input_embeddings().weight.shape
        for layout, prefix in stored:
            blank = blank_module(model, layout)
            names = [name for name in checkpoint.weights if name.startswith(prefix)]
            own = [name for name in names if not name.removeprefix(prefix).startswith(_SHARED)]
            self._fill(blank, prefix).check("MTP", blank.state_dict(), own)
            for name in {prefix + copy for copy in _VOCABULARY_COPIES}.intersection(names):
                reason = "sharing the model's vocabulary"
                check_shape(name, checkpoint.weights.shape(name), vocabulary_shape, reason)

    def load(self, model: PreTrainedModel, quantization: str | None) -> list[MtpModule]:
        """Loads the modules on the model's device, and in its dtype."""
        modules = [blank_module(model, layout) for layout, _ in self._stored]
        for module, (_, prefix) in zip(modules, self._stored, strict=True):
            module.materialise(self._fill(module, prefix), model, quantization)
        return modules

    def _fill(self, module: MtpModule, prefix: str) -> weights.Stored:
        return weights.Stored(self._checkpoint, lambda name: prefix + module.stored_name(name))


def blank_module(model: PreTrainedModel, layout: Layout) -> MtpModule:
    with torch.device("meta"):
        return MtpModule(model, layout)
