"""Checks of what the decoder is given, with the remedy for each usual mistake."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from mtp_ops.config.speculative import AUTO, SpeculativeConfig
from mtp_ops.engine.request import Request
from mtp_ops.engine.settings import EngineSettings
from mtp_ops.hf.checkpoints.loading import LOAD_FORMATS, QUANTIZATIONS
from mtp_ops.hf.families import length_limits, text_config
from mtp_ops.runtime import checks

_OWN_WAY = "to load a model your own way, pass it to SpeculativeDecoder(model, config)"
_REMEDIES = {
    "torch_dtype": "use dtype",
    "quantization_config": "use quantization='fp8' or 'int4'",
    "device_map": "use device, or device_mesh for several",
    **{field.name: "set it in the config" for field in dataclasses.fields(SpeculativeConfig)},
}
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ONE_GRAPH = 'since a step is captured whole; "cudagraphs": False turns that off'
_REFUSED_OPTIONS = {
    "screen": "which would apply to drafts and verification alike; use the config's draft_screen "
    "and verify_screen",
    **dict.fromkeys(("split_ops", "max_captures", "triton.cudagraphs"), _ONE_GRAPH),
}


def check_loading(name_or_folder: object, options: Mapping[str, Any]) -> None:
    if not isinstance(name_or_folder, str | os.PathLike):
        kind = type(name_or_folder).__name__
        raise TypeError(f"name_or_folder must be a folder or a hub name, got {kind}; {_OWN_WAY}")
    known = {
        "compile_options",
        "tokenizer",
        *(field.name for field in dataclasses.fields(EngineSettings)),
    }
    if unknown := sorted(options.keys() - known):
        remedies = dict.fromkeys(_REMEDIES.get(name, _OWN_WAY) for name in unknown)
        raise TypeError(
            f"from_pretrained does not take {', '.join(unknown)}; {'; '.join(remedies)}"
        )


def check_names(name: str, settings: Mapping[str, Any], function: Callable[..., Any]) -> None:
    if unknown := sorted(settings.keys() - inspect.signature(function).parameters.keys()):
        raise TypeError(
            f"{name} does not take {', '.join(unknown)}; transformers' other settings go to "
            f"model.generate(..., custom_generate=decoder)"
        )


def check_dtype(dtype: object) -> torch.dtype | None:
    """None stands for the stored one."""
    if dtype is None or dtype == "auto":
        return None
    found = dtype
    if isinstance(dtype, str):
        found = getattr(torch, _SHORT_DTYPES.get(dtype, dtype), None)
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ValueError(
            f"dtype must be a float type, such as torch.float32, 'bfloat16' or 'fp16', "
            f"or 'auto' for the stored one, got {dtype!r}"
        )
    return found


def check_load_format(load_format: object) -> None:
    if load_format not in LOAD_FORMATS:
        raise ValueError(
            f"load_format must be {' or '.join(map(repr, LOAD_FORMATS))}, got {load_format!r}"
        )


def check_quantization(quantization: object) -> None:
    if quantization not in QUANTIZATIONS:
        raise ValueError(
            f"quantization must be one of {', '.join(map(repr, QUANTIZATIONS))}, got "
            f"{quantization!r}; a quantised checkpoint loads as it is stored with None"
        )


def check_config(config: object) -> SpeculativeConfig:
    if not isinstance(config, SpeculativeConfig | None):
        raise TypeError(
            f"config must be a SpeculativeConfig, got {type(config).__name__}; make one with "
            f"SpeculativeConfig(...), its from_dict or its from_yaml"
        )
    return config or SpeculativeConfig(decoding_type=AUTO)


def check_options(compile: object, options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"compile_options must be a dict, got {options!r}")
    given = dict(options or {})
    for name, reason in _REFUSED_OPTIONS.items():
        if given.get(name) is not None:
            raise ValueError(f"compile_options cannot set {name}, {reason}")
    checks.flag("cudagraphs", given.get("cudagraphs", True))
    return given if checks.flag("compile", compile) else None


def check_requests(
    requests: Sequence[Request], model: PreTrainedModel, config: SpeculativeConfig
) -> None:
    longest = max((request.max_length for request in requests), default=0)
    for name, window in length_limits(text_config(model)).items():
        if longest - 1 > window:
            raise ValueError(
                f"a prompt and its max_new_tokens come to {longest} tokens, but the decoder does "
                f"not go past the config's {name} of {window}, which {model.config.model_type} "
                f"models apply to their cache and not to their mask; remove it from the config"
            )
    if config.use_relaxed_acceptance_for_thinking and any(r.sampling for r in requests):
        raise ValueError(
            "do_sample=True cannot be combined with use_relaxed_acceptance_for_thinking, "
            "which is a form of greedy decoding"
        )
    if config.use_relaxed_acceptance_for_thinking and any(r.processor for r in requests):
        raise ValueError(
            "use_relaxed_acceptance_for_thinking cannot be combined with output_scores, "
            "output_logits or a logits processor that runs on the host, as no_repeat_ngram_size's"
        )
