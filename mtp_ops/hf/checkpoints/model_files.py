"""Writes a model, and any MTP modules, as the files of a transformers checkpoint."""

import copy
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.checkpoints.compressing import compress, weights_of
from mtp_ops.hf.checkpoints.folder import GENERATION_FILE
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.families import family_of, text_config


def write_model(model: PreTrainedModel, modules: Sequence[MtpModule], folder: Path) -> None:
    state = weights_of(model)
    for index, module in enumerate(modules):
        for name, each in module.stored_state(model.config, index).items():
            state[name] = each
            if isinstance(each, Tensor):
                state[name] = each.to(weights.dtype_of(name, each, model, model.dtype))
    # transformers stores a multimodal family's text model under the names of the whole model.
    is_renamed = family_of(model.config).multimodal and text_config(model) is model.config
    trunks = ("model.", "model.language_model.") if is_renamed else ("model.",)
    tensors, settings = compress(
        state, model.dtype, lambda name: sorted({name.replace("model.", t, 1) for t in trunks})
    )

    # Saving changes the config, and refuses generation settings that loading accepts.
    twin = copy.copy(model)
    twin.config, twin.generation_config = copy.deepcopy(model.config), GenerationConfig()
    text_config(twin).update(
        dict.fromkeys(family_of(model.config).mtp_count_settings, len(modules))
    )
    twin.config.update(settings)
    # A quantised model's own attribute of this name only raises.
    type(twin).save_pretrained(twin, folder, state_dict=tensors)
    model.generation_config.to_json_file(folder / GENERATION_FILE, use_diff=True)
