"""Loads a target model and its drafter, or says why it cannot."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from mtp_ops.config.speculative import AUTO, SpeculativeConfig
from mtp_ops.hf.checkpoints import target, weights
from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import ADAPTER_FILE, Folder
from mtp_ops.hf.drafters.base import Drafter, Wanted
from mtp_ops.hf.drafters.source import random_drafter, stored_drafter
from mtp_ops.hf.sharding import Sharding
from mtp_ops.ops.quantized.quantize import METHODS

HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
LOAD_FORMATS = ("auto", "dummy")
QUANTIZATIONS = (None, *METHODS, weights.EXPAND)
_DEFAULT_DTYPE = torch.bfloat16
_CPU = torch.device("cpu")


def load(
    folder: Folder,
    config: SpeculativeConfig,
    dtype: torch.dtype | None,
    device: torch.device,
    group: ProcessGroup | None = None,
    load_format: str = "auto",
    quantization: str | None = None,
) -> tuple[PreTrainedModel, Sequence[Drafter]]:
    """All that the configs and the files' headers can show is checked before a weight is read."""
    family = target.family_in(folder)
    dtype = dtype or folder.config.dtype
    fill: weights.Fill
    if load_format == "dummy":
        model = target.blank_model(folder, dtype or _DEFAULT_DTYPE)
        fill = target.random_weights(folder)
        load_drafter = random_drafter(folder, Wanted(model, config, folder.tokenizer), fill)
    else:
        checkpoint = Checkpoint(folder)
        dtype = dtype or target.stored_dtype(checkpoint)
        model = target.blank_model(folder, dtype or _DEFAULT_DTYPE)
        wanted = Wanted(model, config, folder.tokenizer)
        load_drafter = stored_drafter(lambda: checkpoint, folder.hub_options, wanted)
        fill = target.stored_weights(checkpoint, model, family)
    if quantization in METHODS and fill.has_codes(model.state_dict()):
        raise ValueError(
            f"quantization={quantization!r} needs a checkpoint of floats, but {folder.source} is "
            f"already quantised; load it as it is stored with quantization=None, or use the "
            f"model's 16-bit checkpoint"
        )
    sharding = Sharding.asked_for(config, group, model)
    sharding.cutter(model.config).check(list(model.get_decoder().layers))
    # transformers applies an adapter that lies beside the weights, so we do too.
    has_adapter = load_format != "dummy" and folder.has_file(ADAPTER_FILE)
    if has_adapter and folder.multimodal and not folder.multimodal.renames_adapters:
        raise ValueError(
            f"{folder.source} holds a peft adapter for the whole {folder.multimodal.model_type} "
            f"model, but only the text model would be loaded; load the model with transformers, "
            f"and pass it to SpeculativeDecoder(model, config)"
        )
    sharding.check_adapters({folder.source: folder.read_json(ADAPTER_FILE)} if has_adapter else {})
    target.materialise(model, fill, device, sharding, quantization)
    if has_adapter:
        model.load_adapter(folder.source, adapter_kwargs=dict(folder.hub_options))
    modules = load_drafter(model, quantization)
    sharding.finish_drafter(modules)
    return model, modules


def load_model(
    source: str, dtype: torch.dtype | None = None, device: torch.device = _CPU
) -> PreTrainedModel:
    """Loads the target without a drafter."""
    without_drafts = SpeculativeConfig(max_draft_len=0)
    return load(Folder(source, {}), without_drafts, dtype, device)[0]


def load_drafter(
    model: PreTrainedModel, config: SpeculativeConfig, find_tokenizer: Callable[[], Any]
) -> Sequence[Drafter]:
    """Loads the drafter of a model that is already loaded, and shards it as that model is."""
    options = _hub_options_of(model)
    open_own = functools.partial(_own_checkpoint, model.name_or_path, options, config)
    load_modules = stored_drafter(open_own, options, Wanted(model, config, find_tokenizer))
    modules = load_modules(model, None)
    Sharding.of(model).finish_drafter(modules)
    return modules


def folder_opener(model: PreTrainedModel) -> Callable[[], Folder | None]:
    """The result opens the folder that the model came from, if any, and does not hold the model."""
    return opener_of(model.name_or_path, _hub_options_of(model))


def opener_of(source: str, hub_options: Mapping[str, Any]) -> Callable[[], Folder | None]:
    """The result finds a local folder also after the working directory has changed."""
    source = os.path.abspath(source) if os.path.isdir(source) else source
    return functools.partial(_open_folder, source, hub_options)


def _open_folder(source: str, hub_options: Mapping[str, Any]) -> Folder | None:
    return Folder(source, hub_options) if source else None


def _hub_options_of(model: PreTrainedModel) -> dict[str, Any]:
    """A model remembers only the commit at which it was fetched."""
    return {"revision": getattr(model.config, "_commit_hash", None)}


def _own_checkpoint(
    source: str, hub_options: Mapping[str, Any], config: SpeculativeConfig
) -> Checkpoint | None:
    """A model from pickles, or from a folder that is gone, can still use n-grams."""
    try:
        return Checkpoint(Folder(source, hub_options)) if source else None
    except OSError:
        if config.decoding_type == AUTO:
            return None
        raise
