"""Writes a model and its drafter as one folder, which ``from_pretrained`` loads."""

import copy
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedModel

from mtp_ops.hf.checkpoints.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint, first_few
from mtp_ops.hf.checkpoints.compressing import weights_of
from mtp_ops.hf.checkpoints.folder import ADAPTER_FILE, CONFIG_FILE, Folder
from mtp_ops.hf.checkpoints.model_files import write_model
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.drafters.mtp_weights import find_modules
from mtp_ops.hf.drafters.source import DRAFTER_FOLDER, save_drafter
from mtp_ops.hf.families import family_of
from mtp_ops.hf.sharding import Mode, Sharding, refuse_to_save
from mtp_ops.layers.quantization.linear import is_quantized
from mtp_ops.layers.quantization.registry import settings_files

# Experts are stacked as floats, and lie apart when they are quantised.
_OF_EXPERTS = re.compile(r"(?<=\.experts)\.(\d+\.)?\w+_proj(\.weight)?$")


def save_checkpoint(
    model: PreTrainedModel, modules: Sequence[Drafter], folder: str | os.PathLike[str]
) -> None:
    """A checkpoint that the folder already holds is replaced only when the new one is whole.

    As in transformers, only rank 0 of a distributed job writes.
    """
    _check_model(model)
    if not model.should_save_on_this_rank(True):
        return
    folder = Path(folder).expanduser()
    mtp_modules = [module for module in modules if isinstance(module, MtpModule)]
    old_files = _replaced_files(folder, model, len(mtp_modules))
    if not modules and (folder / DRAFTER_FOLDER / CONFIG_FILE).exists():
        raise FileExistsError(
            f"{folder} holds a drafter and this decoder none, so the saved model would load with "
            f"that one; choose another folder"
        )
    if len(mtp_modules) < len(modules):
        old_drafter = _replaced_files(folder / DRAFTER_FOLDER, model, 0)
        old_files |= {DRAFTER_FOLDER / file for file in old_drafter}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_model(model, mtp_modules, Path(scratch))
        for module in modules:
            if module not in mtp_modules:
                save_drafter(module, Path(scratch, DRAFTER_FOLDER))
        files = [path.relative_to(scratch) for path in Path(scratch).rglob("*") if path.is_file()]
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            Path(scratch, file).replace(folder / file)
    # The old settings would be read as those of the new weights.
    configs = [file for file in files if file.name == CONFIG_FILE]
    old_files |= {config.with_name(name) for config in configs for name in settings_files()}
    for file in old_files.difference(files):
        (folder / file).unlink(missing_ok=True)


def _replaced_files(folder: Path, model: PreTrainedModel, new_modules: int) -> set[Path]:
    """Returns the folder's files of weights, which would be read in place of the new ones."""
    if (folder / ADAPTER_FILE).exists():
        raise FileExistsError(
            f"{folder} holds a peft adapter, which loading would apply to the saved model; choose "
            f"another folder"
        )
    if not any((folder / file).exists() for file in (SINGLE_FILE, INDEX_FILE)):
        return set()
    old = Checkpoint(Folder(folder, {}))
    if (count := len(find_modules(old, family_of(model.config)))) > new_modules:
        raise FileExistsError(
            f"{folder} holds {count} MTP modules and this decoder {new_modules}, so saving there "
            f"would lose some; choose another folder"
        )
    files = {old.main_file, *old.files.values()}
    # Only plain names count, since an index could name any path.
    return {Path(file) for file in files if Path(file).name == file}


def _check_model(model: PreTrainedModel) -> None:
    """A folder with other tensors than its config implies would not load."""
    if Sharding.of(model).mode is not Mode.INDEPENDENT:
        refuse_to_save()
    model_class = family_of(model.config).plain_classes(model.config)[""]
    with torch.device("meta"):
        blank = model_class(copy.deepcopy(model.config))
    own, expected = ({_OF_EXPERTS.sub("", n) for n in weights_of(each)} for each in (model, blank))
    if others := sorted(own ^ expected):
        remedy = "merge its adapters before saving, as with peft's merge_and_unload()"
        if is_quantized(model):
            remedy = (
                "save its adapters apart and take them off, as with peft's unload(), or load it "
                'with quantization="none" to merge them'
            )
        raise ValueError(
            f"the model's tensors are not those of its config ({first_few(others)}); {remedy}"
        )
