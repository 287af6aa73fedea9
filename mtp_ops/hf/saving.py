"""Writes a model and its drafter as one folder, which ``from_pretrained`` loads."""

import copy
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel

from mtp_ops.hf import weights
from mtp_ops.hf.adapter import DrafterModule
from mtp_ops.hf.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint, first_few
from mtp_ops.hf.drafters.eagle_module import EagleModule
from mtp_ops.hf.drafters.eagle_weights import save_eagle
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.drafters.mtp_weights import find_modules
from mtp_ops.hf.drafters.source import EAGLE_FOLDER
from mtp_ops.hf.families import family_of, text_config
from mtp_ops.hf.folder import ADAPTER_FILE, GENERATION_FILE, Folder
from mtp_ops.hf.sharding import Mode, Sharding, refuse_to_save


def save_checkpoint(
    model: PreTrainedModel, modules: Sequence[DrafterModule], folder: str | os.PathLike[str]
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
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _write(model, mtp_modules, Path(scratch))
        for module in modules:
            if isinstance(module, EagleModule):
                save_eagle(module, Path(scratch, EAGLE_FOLDER))
        files = [path.relative_to(scratch) for path in Path(scratch).rglob("*") if path.is_file()]
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            Path(scratch, file).replace(folder / file)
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
    old = Checkpoint(Folder(str(folder), {}))
    if (count := len(find_modules(old, family_of(model.config)))) > new_modules:
        raise FileExistsError(
            f"{folder} holds {count} MTP modules and this decoder {new_modules}, so saving there "
            f"would lose some; choose another folder"
        )
    files = {old.main_file, *old.files.values()}
    # Only plain names count, since an index could name any path.
    return {Path(file) for file in files if Path(file).name == file}


def _write(model: PreTrainedModel, modules: Sequence[MtpModule], folder: Path) -> None:
    state = model.state_dict()
    for index, module in enumerate(modules):
        for name, tensor in module.stored_state(model.config, index).items():
            state[name] = tensor.to(weights.dtype_of(name, tensor, model, model.dtype))

    # Saving changes the config, and refuses generation settings that loading accepts.
    twin = copy.copy(model)
    twin.config, twin.generation_config = copy.deepcopy(model.config), GenerationConfig()
    text_config(twin).update(
        dict.fromkeys(family_of(model.config).mtp_count_settings, len(modules))
    )
    twin.save_pretrained(folder, state_dict=state)
    model.generation_config.to_json_file(folder / GENERATION_FILE, use_diff=True)


def _check_model(model: PreTrainedModel) -> None:
    """A folder with other tensors than its config implies would not load."""
    if Sharding.of(model).mode is not Mode.INDEPENDENT:
        refuse_to_save()
    model_class = family_of(model.config).plain_classes(model.config)[""]
    with torch.device("meta"):
        blank = model_class(copy.deepcopy(model.config))
    if others := sorted(model.state_dict().keys() ^ blank.state_dict().keys()):
        raise ValueError(
            f"the model's tensors are not those of its config ({first_few(others)}); merge its "
            f"adapters before saving, as with peft's merge_and_unload()"
        )
