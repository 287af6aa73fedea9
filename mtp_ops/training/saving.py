"""Writes a trained drafter beside its model. Whatever fails, the drafter is not lost."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from mtp_ops.hf.checkpoints.checkpoint import SINGLE_FILE
from mtp_ops.hf.checkpoints.folder import CONFIG_FILE
from mtp_ops.hf.checkpoints.saving import save_checkpoint
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.drafters.source import save_drafter


def save(
    module: Drafter, config: Any, load_model: Callable[[], Any], tokenizer: Any, folder: Path
) -> Path:
    """Returns the checkpoint's place: not ``folder``, if that would overwrite a file.

    The drafter is small, so it is written first and outlives any failure to write the rest.
    """
    spare = _save_alone(module, config, folder)
    whole = spare / "checkpoint"
    try:
        model = load_model()
        save_checkpoint(model, [module.to(model.device, model.dtype)], whole)
        tokenizer.save_pretrained(whole)
        # With config.json last, an interrupted run leaves nothing that passes for a checkpoint.
        names = sorted((file.name for file in whole.iterdir()), key=CONFIG_FILE.__eq__)
        if spare.parent != folder or any((folder / name).exists() for name in names):
            return whole
        for name in names:
            (whole / name).rename(folder / name)
    except BaseException:
        print(f"The drafter is kept in {spare}; name that in speculative_model.", file=sys.stderr)
        raise
    shutil.rmtree(spare)
    return folder


def _save_alone(module: Drafter, config: Any, folder: Path) -> Path:
    """Makes a new folder under ``folder``, or among the temporary files if that fails."""
    for parent in (folder, Path(tempfile.gettempdir())):
        try:
            parent.mkdir(parents=True, exist_ok=True)
            spare = Path(tempfile.mkdtemp(prefix="drafter-", dir=parent))
            if isinstance(module, MtpModule):
                save_file(module.stored_state(config), spare / SINGLE_FILE)
            else:
                save_drafter(module, spare)
            return spare
        except (OSError, SafetensorError) as error:
            print(f"Cannot write to {parent}: {error}", file=sys.stderr)
    raise OSError("there is nowhere to save the drafter")
