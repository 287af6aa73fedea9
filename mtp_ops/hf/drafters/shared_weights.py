"""Checks, loads and saves the tensors of an EAGLE or a block drafter."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.checkpoints.checkpoint import SINGLE_FILE, Checkpoint
from mtp_ops.hf.checkpoints.compressing import compress, weights_of
from mtp_ops.hf.checkpoints.folder import CONFIG_FILE
from mtp_ops.hf.drafters.base import Drafter, LoadDrafter
from mtp_ops.hf.families import family_of
from mtp_ops.layers.quantization.stored_layer import check_shape

# These are used only in training, or are derived from the config.
_IGNORED = ("t2d", "verifier_", "rotary_emb.")


class StoredDrafter:
    """``own_name`` maps a stored name to the module's. Names with an ``unused`` part may remain."""

    def __init__(
        self, checkpoint: Checkpoint, own_name: Callable[[str], str], unused: Sequence[str] = ()
    ) -> None:
        self._checkpoint, self._ignored = checkpoint, (*_IGNORED, *unused)
        self._stored = {own_name(name): name for name in checkpoint.weights}
        self.shapes = {own: checkpoint.weights.shape(name) for own, name in self._stored.items()}

    def checked(self, kind: str, blank: Callable[[], Any], fc_reason: str | None) -> LoadDrafter:
        """Checks all that the files' headers show, so that a misfit is refused before a long load.

        ``blank`` builds the module on the meta device. ``fc_reason`` says what decides fc's shape.
        """
        checkpoint, module = self._checkpoint, blank()
        blanks, vocabulary = module.state_dict(), module.layout.config.vocab_size
        checkpoint.check_names(
            kind,
            [self._stored.get(name, name) for name in blanks],
            [name for name in checkpoint.weights if not any(p in name for p in self._ignored)],
        )
        if fc_reason:
            self._check_shape("fc.weight", blanks["fc.weight"].shape, fc_reason)
        if "t2d" in self._stored:
            self._check_shape("t2d", [vocabulary], "the model's vocabulary")
        for name, tensor in blanks.items():
            self._check_shape(name, tensor.shape, "the drafter's config")
            if tensor.is_floating_point():
                checkpoint.weights.check_floats(self._stored[name])
        if module.layout.has_d2t:
            self._check_d2t(vocabulary)

        def load(model: PreTrainedModel, quantization: str | None) -> list[Drafter]:
            module = blank()
            fill = weights.Stored(checkpoint, self._stored.__getitem__)
            module.materialise(fill, model, quantization)
            _drop_copies(module, model)
            return [module]

        return load

    def _check_shape(self, name: str, expected: Any, reason: str) -> None:
        where = f"{self._stored[name]} in {self._checkpoint.source}"
        check_shape(where, self.shapes[name], expected, reason)

    def _check_d2t(self, vocabulary: int) -> None:
        d2t = self._checkpoint.integers(self._stored["d2t"])
        ids = d2t + torch.arange(len(d2t), device="cpu")
        if outside := ids[(ids < 0) | (ids >= vocabulary)].tolist():
            raise ValueError(
                f"d2t in {self._checkpoint.source} leads to id {outside[0]}, outside the model's "
                f"vocabulary of {vocabulary}; it must hold offsets, not ids"
            )


def _drop_copies(module: Any, model: PreTrainedModel) -> None:
    """The drafter then runs the model's own, so they must not scale or cap, as Gemma's do.

    A sharded head is not compared, since the ranks could come to different results.
    """
    own, shared = module.embed_tokens, model.get_input_embeddings()
    if own is not None and type(shared) is nn.Embedding and torch.equal(own.weight, shared.weight):
        module.embed_tokens = None
        module.layout = dataclasses.replace(module.layout, has_embedding=False)
    own, shared = module.lm_head, model.get_output_embeddings()
    is_comparable = own is not None and module.d2t is None and type(shared) is nn.Linear
    is_capped = family_of(model.config).parts(model).logit_cap is not None
    if is_comparable and not is_capped and torch.equal(own.weight, shared.weight):
        module.lm_head = None
        module.layout = dataclasses.replace(module.layout, head_rows=None)


def write_drafter(
    module: Drafter,
    settings: Mapping[str, Any],
    folder: Path,
    stored_name: Callable[[str], str] = lambda name: name,
) -> None:
    """Writes config.json and model.safetensors, which load as an equal module."""
    folder.mkdir(parents=True, exist_ok=True)
    dtype = next(module.parameters()).dtype
    tensors, quantization = compress(weights_of(module), dtype)
    state = {stored_name(name): tensor.contiguous() for name, tensor in tensors.items()}
    save_file(state, folder / SINGLE_FILE, metadata={"format": "pt"})
    settings = {**settings, "dtype": str(dtype).removeprefix("torch."), **quantization}
    (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")
