"""Finds, checks, loads and saves an EAGLE drafter's tensors."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf import weights
from mtp_ops.hf.checkpoint import Checkpoint
from mtp_ops.hf.compressing import compress, weights_of
from mtp_ops.hf.drafters.eagle_config import EAGLE3_MARK, implied_shapes, read_layout, settings_of
from mtp_ops.hf.drafters.eagle_module import EagleLayout, EagleModule
from mtp_ops.layers.quantization.stored_layer import check_shape

# These are used only in training, or are derived from the config.
_IGNORED = ("t2d", "verifier_", "rotary_emb.")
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


def holds_eagle(checkpoint: Checkpoint) -> bool:
    return any(_own_name(name) in ("fc.weight", EAGLE3_MARK) for name in checkpoint.weights)


def blank_eagle(
    settings: dict[str, Any],
    source: str,
    target_config: PreTrainedConfig,
    speculative_config: SpeculativeConfig,
) -> EagleModule:
    """Builds the drafter on the meta device, from config.json alone. Zeros are a valid ``d2t``."""
    arguments = source, target_config, speculative_config
    return _blank(read_layout(settings, implied_shapes(settings, *arguments), *arguments))


def save_eagle(module: EagleModule, folder: Path) -> None:
    """Writes config.json and model.safetensors, which load as an equal module."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors, settings = compress(weights_of(module), next(module.parameters()).dtype)
    state = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    settings = settings_of(module.layout) | settings
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


class EagleSource:
    """Checks all that the files' headers show, so that a misfit is refused before a long load."""

    def __init__(
        self, checkpoint: Checkpoint, target: PreTrainedConfig, config: SpeculativeConfig
    ) -> None:
        self._checkpoint = checkpoint
        self._stored = {_own_name(name): name for name in checkpoint.weights}
        shapes = {name: checkpoint.weights.shape(stored) for name, stored in self._stored.items()}
        settings = checkpoint.folder.settings
        self._layout = read_layout(settings, shapes, checkpoint.source, target, config)
        blanks = _blank(self._layout).state_dict()
        checkpoint.check_names(
            "EAGLE",
            [self._stored.get(name, name) for name in blanks],
            [name for name in checkpoint.weights if not any(part in name for part in _IGNORED)],
        )
        if aux_layers := list(self._layout.aux_layers):
            reason = f"a model of width {target.hidden_size} with the aux layers {aux_layers}"
            self._check_shape("fc.weight", blanks["fc.weight"].shape, reason)
        if "t2d" in self._stored:
            self._check_shape("t2d", [target.vocab_size], "the model's vocabulary")
        for name, blank in blanks.items():
            self._check_shape(name, blank.shape, "the drafter's config")
        if self._layout.has_d2t:
            self._check_d2t()

    def load(self, model: PreTrainedModel, quantization: str | None) -> list[EagleModule]:
        module = _blank(self._layout)
        fill = weights.Stored(self._checkpoint, self._stored.__getitem__)
        weights.materialise_drafter(module, fill, model, quantization)
        own, shared = module.embed_tokens, model.get_input_embeddings()
        if own is not None and torch.equal(own.weight, shared.weight):
            module.embed_tokens = None
            module.layout = dataclasses.replace(module.layout, has_embedding=False)
        return [module]

    def _check_shape(self, name: str, expected: Any, reason: str) -> None:
        stored = self._stored[name]
        where = f"{stored} in {self._checkpoint.source}"
        check_shape(where, self._checkpoint.weights.shape(stored), expected, reason)

    def _check_d2t(self) -> None:
        d2t = self._checkpoint.integers(self._stored["d2t"])
        vocabulary = self._layout.config.vocab_size
        ids = d2t + torch.arange(len(d2t), device="cpu")
        if outside := ids[(ids < 0) | (ids >= vocabulary)].tolist():
            raise ValueError(
                f"d2t in {self._checkpoint.source} leads to id {outside[0]}, outside the model's "
                f"vocabulary of {vocabulary}; it must hold offsets, not ids"
            )
