"""Loads a target model and its drafter, or says why it cannot."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedModel

from mtp_ops.decoding import caller
from mtp_ops.decoding.config import SpeculativeConfig
from mtp_ops.hf.adapter import DrafterModule
from mtp_ops.hf.checkpoint import SCALE_SUFFIX, Checkpoint, check_source, first_few
from mtp_ops.hf.eagle_weights import EagleSource, holds_eagle
from mtp_ops.hf.families import family_of
from mtp_ops.hf.mtp_weights import count_modules, find_modules, load_module
from mtp_ops.hf.sharding import Sharding

HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_REPORT_FAULTS = ("MISSING", "MISMATCH", "CONVERSION")
_FINAL_NORM = "model.norm.weight"


@contextlib.contextmanager
def _without_unused_weights_report() -> Iterator[None]:
    """transformers lists every MTP tensor as unexpected, though those are loaded next."""

    def keep(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        return "LOAD REPORT" not in text or any(fault in text for fault in _REPORT_FAULTS)

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


class DrafterSource:
    """Finds the drafter, which is quick, so that its absence shows before a long load."""

    def __init__(
        self,
        model_config: Any,
        source: str,
        config: SpeculativeConfig,
        hub_options: Mapping[str, Any],
        opened: Checkpoint | None = None,  # the one at ``source``, if the caller has it
    ) -> None:
        self._count, self._is_models_own = 0, not config.speculative_model
        self._eagle: EagleSource | None = None
        if config.max_draft_len == 0:
            return
        if config.speculative_model:
            source, opened = os.path.expanduser(config.speculative_model), None
            hub_options = {
                k: v for k, v in hub_options.items() if k not in ("revision", "subfolder")
            }
        if not source:
            raise ValueError("the model has no checkpoint; name one in speculative_model")
        self._checkpoint = opened or Checkpoint(source, hub_options)
        if holds_eagle(self._checkpoint):
            self._eagle = EagleSource(self._checkpoint, model_config, config)
            return
        if config.decoding_type != "MTP" or config.eagle3_layers_to_capture:
            raise ValueError(f"the config asks for EAGLE, but {source} has no fc.weight")
        self._layout, count = find_modules(self._checkpoint, model_config)
        self._count = min(count, 1 if config.has_trees else config.max_draft_len)

    def warn_if_for_another(self, model: PreTrainedModel) -> None:
        """A model does not remember its ``subfolder``, so its name may lead to other weights."""
        if not (self._count and self._is_models_own and _FINAL_NORM in self._checkpoint.files):
            return
        stored = self._checkpoint.weight(_FINAL_NORM, torch.device("cpu")).float()
        loaded = model.get_decoder().norm.weight.float().cpu()
        rounding = torch.finfo(torch.bfloat16).eps
        if stored.shape != loaded.shape or not torch.allclose(stored, loaded, rounding, rounding):
            caller.warn(
                f"The MTP weights come from {self._checkpoint.source}, whose model is not this "
                f"one, so few drafts may pass. Name their folder in speculative_model."
            )

    def load(self, model: PreTrainedModel) -> Sequence[DrafterModule]:
        """Sharded as the model is."""
        modules: Sequence[DrafterModule] = (
            self._eagle.load(model)
            if self._eagle
            else [load_module(self._checkpoint, model, self._layout, i) for i in range(self._count)]
        )
        Sharding.of(model).shard_drafter(modules, model.config)
        return modules


def _dequantised(
    checkpoint: Checkpoint, config: Any, dtype: torch.dtype | None, device: torch.device
) -> dict[str, Any]:
    """Arguments that load the target from floats.

    transformers' own dequantiser takes the block size from the shapes. That fails, or is silently
    wrong, where the last block is cut short, as in DeepSeek-V3's kv_a_proj_with_mqa.
    """
    dtype = dtype or config.dtype or torch.bfloat16
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    layers = tuple(f"model.layers.{index}." for index in range(config.num_hidden_layers))
    state = {}
    for name in checkpoint.files:
        of_target = name.startswith(layers) or "layers." not in name
        if of_target and not name.endswith(SCALE_SUFFIX):
            weight = checkpoint.weight(name, device)
            state[name] = (
                weight.to("cpu", dtype) if name + SCALE_SUFFIX in checkpoint.files else weight
            )
    arguments = {"pretrained_model_name_or_path": None, "state_dict": state, "dtype": dtype}
    if checkpoint.has_file("generation_config.json"):
        generation = GenerationConfig.from_pretrained(checkpoint.source, **checkpoint.hub_options)
        arguments["generation_config"] = generation
    return arguments


def _check_unused(checkpoint: Checkpoint, config: Any, unexpected: Iterable[str]) -> None:
    """Stands in for transformers' report, without the MTP tensors."""
    of_mtp = tuple(
        prefix
        for layout in family_of(config).layouts
        for index in range(count_modules(checkpoint, config, layout))
        if checkpoint.names_under((prefix := layout.module_prefix(config, index)) + layout.eh_proj)
    )
    unused = sorted(name for name in unexpected if not name.startswith(of_mtp))
    checkpoint.refuse_if_quantised(unused)
    if unused:
        caller.warn(
            f"{checkpoint.source} has weights that its config has no place for, and that are not "
            f"used: {first_few(unused)}"
        )


def load(
    source: str,
    config: SpeculativeConfig,
    dtype: torch.dtype | None,
    device: torch.device,
    hub_options: Mapping[str, Any],
    sharding: Sharding,
) -> tuple[PreTrainedModel, Sequence[DrafterModule]]:
    check_source(source)
    try:
        model_config = AutoConfig.from_pretrained(source, trust_remote_code=False, **hub_options)
    except OSError as error:
        if not os.path.isdir(source):
            error.add_note(f"There is no folder {source}, so it was taken for a hub name.")
        raise
    family_of(model_config)
    sharding.check_model(model_config)
    checkpoint = Checkpoint(source, hub_options)
    drafter = DrafterSource(model_config, source, config, hub_options, checkpoint)
    if checkpoint.is_fp8 or getattr(model_config, "quantization_config", None):
        arguments = _dequantised(checkpoint, model_config, dtype, device)
    else:
        arguments = {
            "pretrained_model_name_or_path": source,
            "dtype": dtype or "auto",
            **hub_options,
        }

    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)]
    with _without_unused_weights_report():
        model, report = model_class.from_pretrained(
            **arguments, config=model_config, use_safetensors=True, output_loading_info=True
        )
    if report["missing_keys"]:
        raise ValueError(f"{source} lacks weights: {', '.join(sorted(report['missing_keys']))}")
    _check_unused(checkpoint, model_config, report["unexpected_keys"])
    if not checkpoint.is_fp8:
        checkpoint.refuse_if_not_floats(sorted(checkpoint.files.keys() & model.state_dict().keys()))
    model.name_or_path = model.config.name_or_path = source
    sharding.shard_model(model)
    model.to(device)
    return model, drafter.load(model)
