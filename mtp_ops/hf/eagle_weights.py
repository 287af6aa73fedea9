"""Finds, checks and loads an EAGLE drafter, as its authors, SpecForge or speculators store it."""

import dataclasses
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN

from mtp_ops.decoding.config import SpeculativeConfig
from mtp_ops.hf.checkpoint import Checkpoint, check_shape
from mtp_ops.hf.eagle_module import EagleLayout, EagleModule
from mtp_ops.hf.families import DENSE_FAMILIES, family_of
from mtp_ops.ops import _checks

_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
# Used only in training, or derived from the config.
_IGNORED = ("t2d", "verifier_", "rotary_emb.")


def _own_name(stored: str) -> str:
    name = stored.removeprefix("model.")
    return name.replace("midlayer.", "layers.0.", 1) if name.startswith("midlayer.") else name


def holds_eagle(checkpoint: Checkpoint) -> bool:
    return any(
        _own_name(name) in ("fc.weight", "layers.0.hidden_norm.weight") for name in checkpoint.files
    )


class EagleSource:
    """Checks all that the files' headers show, so that a misfit is refused before a long load."""

    def __init__(
        self, checkpoint: Checkpoint, target: PreTrainedConfig, config: SpeculativeConfig
    ) -> None:
        self._checkpoint = checkpoint
        self._stored = {_own_name(name): name for name in checkpoint.files}
        self._layout = self._read_layout(target, config)
        self._layout.check_fits(target, checkpoint.source)
        blanks = self._blank(self._layout).state_dict()
        checkpoint.check_names(
            "EAGLE",
            [self._stored.get(name, name) for name in blanks],
            [name for name in checkpoint.files if not any(part in name for part in _IGNORED)],
        )
        if taps := self._layout.taps:
            reason = f"a model of width {target.hidden_size} with the layer taps {list(taps)}"
            self._check_shape("fc.weight", blanks["fc.weight"].shape, reason)
        if "t2d" in self._stored:
            self._check_shape("t2d", [target.vocab_size], "the model's vocabulary")
        for name, blank in blanks.items():
            self._check_shape(name, blank.shape, "the drafter's config")

    def load(self, model: PreTrainedModel) -> list[EagleModule]:
        layout, state = self._layout, {}
        for name in self._blank(layout).state_dict().keys() - {"d2t"}:
            weight = self._checkpoint.weight(self._stored[name], model.device)
            state[name] = weight.to(model.device, model.dtype, copy=True)
        if layout.has_d2t:
            state["d2t"] = self._read_d2t().to(model.device)
        shared = model.get_input_embeddings().weight
        if layout.has_embedding and torch.equal(state["embed_tokens.weight"], shared):
            del state["embed_tokens.weight"]
            layout = dataclasses.replace(layout, has_embedding=False)
        module = self._blank(layout)
        module.load_state_dict(state, assign=True)
        return [module.eval().requires_grad_(shared.requires_grad)]

    @staticmethod
    def _blank(layout: EagleLayout) -> EagleModule:
        with torch.device("meta"):
            return EagleModule(layout)

    def _check_shape(self, name: str, expected: Any, reason: str) -> None:
        stored = self._stored[name]
        where = f"{stored} in {self._checkpoint.source}"
        check_shape(where, self._checkpoint.shape(stored), expected, reason)

    def _read_d2t(self) -> torch.Tensor:
        d2t, vocabulary = (
            self._checkpoint.integers(self._stored["d2t"]),
            self._layout.config.vocab_size,
        )
        ids = d2t + torch.arange(len(d2t), device="cpu")
        if outside := ids[(ids < 0) | (ids >= vocabulary)].tolist():
            raise ValueError(
                f"d2t in {self._checkpoint.source} leads to id {outside[0]}, outside the model's "
                f"vocabulary of {vocabulary}; it must hold offsets, not ids"
            )
        return d2t

    def _read_layout(self, target: PreTrainedConfig, config: SpeculativeConfig) -> EagleLayout:
        source, settings, stored = self._checkpoint.source, self._checkpoint.settings, self._stored
        is_third = "layers.0.hidden_norm.weight" in stored
        if not is_third and (config.decoding_type == "Eagle3" or config.eagle3_layers_to_capture):
            raise ValueError(f"the config asks for EAGLE-3, but {source} holds EAGLE-1 or 2")
        if (kind := settings.get("speculators_model_type", "eagle3")) != "eagle3":
            raise ValueError(f"{source} is speculators' {kind!r}; only its 'eagle3' is supported")
        layers = _layer_config(source, settings.get("transformer_layer_config") or settings)
        head_rows = None
        if "lm_head.weight" in stored:
            head_rows = next(iter(self._checkpoint.shape(stored["lm_head.weight"])), 0) or 1
        elif "d2t" in stored:
            raise ValueError(f"{source} has a d2t, but its lm_head.weight is missing")
        target_width = settings.get("target_hidden_size") or layers.hidden_size
        return EagleLayout(
            layers,
            _whole_number(f"target_hidden_size in {source}", target_width),
            _taps(settings, target.num_hidden_layers, config) if is_third else (),
            head_rows,
            has_embedding="embed_tokens.weight" in stored,
            has_d2t="d2t" in stored,
            fc_bias="fc.bias" in stored,
            **{name: is_third and bool(settings.get(name)) for name in _SWITCHES},
        )


def _whole_number(name: str, value: object, least: int = 0) -> int:
    try:
        return _checks.integer(name, value, least)
    except TypeError as error:  # the fault is a file's, not the caller's
        raise ValueError(str(error)) from None


def _layer_config(source: str, settings: dict[str, Any]) -> PreTrainedConfig:
    if "hidden_size" not in settings:
        raise ValueError(f"{source} needs a config.json that gives the drafter's hidden_size")
    settings = {"model_type": "llama", "num_hidden_layers": 1, **settings, "pad_token_id": None}
    if settings["model_type"] not in DENSE_FAMILIES:
        raise ValueError(
            f"the drafter in {source} has model_type {settings['model_type']!r}; use one of "
            f"{', '.join(DENSE_FAMILIES)}"
        )
    try:
        config = AutoConfig.for_model(**settings)
    except Exception as error:  # transformers has error classes of its own
        raise ValueError(f"config.json in {source} is not valid: {error}") from error
    _whole_number(f"num_hidden_layers in {source}", config.num_hidden_layers, least=1)
    if config.hidden_act not in ACT2FN:
        raise ValueError(f"hidden_act in {source} is unknown: {config.hidden_act!r}")
    family_of(config)
    return config


def _taps(settings: dict[str, Any], layers: int, config: SpeculativeConfig) -> tuple[int, ...]:
    """As inputs of layers. TensorRT-LLM and SGLang count outputs, which are one lower."""
    if not isinstance(nested := settings.get("eagle_config") or {}, dict):
        raise ValueError(f"the drafter's eagle_config must be a mapping, got {nested!r}")
    for ids, shift in (
        (config.eagle3_layers_to_capture, 1),
        (settings.get(_TAPS_KEY), 0),
        (nested.get(_TAPS_KEY), 1),
    ):
        if not isinstance(ids, list | tuple | None):
            raise ValueError(f"{_TAPS_KEY} must be a list of layers, got {ids!r}")
        if ids:
            return tuple(
                _whole_number(f"each of the layer taps {list(ids)}", i) + shift for i in ids
            )
    return 2, layers // 2, layers - 3
