"""Translates the keys of TensorRT-LLM and vLLM into the config's fields."""

import difflib
import itertools
from collections.abc import Mapping
from typing import Any

from mtp_ops.config.fields import Check

_LAYER_COUNT = "num_nextn_predict_layers"
ALIASES = {
    _LAYER_COUNT: "max_draft_len",
    "num_speculative_tokens": "max_draft_len",
    "speculative_model_dir": "speculative_model",
    "model": "speculative_model",
    "method": "decoding_type",
    "prompt_lookup_max": "max_matching_ngram_size",
    "prompt_lookup_min": "min_matching_ngram_size",
    "enable_adaptive_verification": "adaptive_draft_len",
    "enable_lm_tp_in_adp": "enable_lm_head_tp_in_adp",
}
# None leaves any other key at its default.
_NONE_MEANS_OFF = ("draft_screen",)
_SCHEDULES = (
    "draft_len_schedule", "max_concurrency", "acceptance_rate_window_size",
    "acceptance_rate_threshold", "num_speculative_tokens_per_batch_size",
)  # fmt: skip
# Under these values, those engines give our results.
WITHOUT_EFFECT: dict[str, tuple[object, ...]] = {
    "mtp_eagle_one_model": (True, False),
    "eagle3_one_model": (True, False),
    "use_rejection_sampling": (True, False),
    "allow_advanced_sampling": (True, False),
    "use_local_argmax_reduction": (True, False),
    "is_keep_all": (True, False),
    "is_use_oldest": (True, False),
    "is_public_pool": (True, False),
    "eagle3_model_arch": ("llama3",),
    "draft_tensor_parallel_size": (1,),
    "draft_sample_method": ("greedy",),
    "rejection_sample_method": ("standard",),
}


def to_fields(settings: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Returns the checked values by field. An error names the key as it was written."""
    for key in settings:
        _check_known(key, list(checks))
    given = {k: v for k, v in settings.items() if v is not None or k in _NONE_MEANS_OFF}
    _spell_out_ngrams(given)
    draft_len_keys = [key for key in given if ALIASES.get(key, key) == "max_draft_len"]
    # Beside a draft length, this key counts the checkpoint's layers, which its tensors show.
    if len(draft_len_keys) > 1 and type(given.get(_LAYER_COUNT)) is int:
        del given[_LAYER_COUNT]

    values: dict[str, Any] = {}
    first_keys: dict[str, str] = {}
    for key, value in given.items():
        if key in WITHOUT_EFFECT:
            _check_without_effect(key, value)
            continue
        name = ALIASES.get(key, key)
        first, checked = first_keys.setdefault(name, key), checks[name](key, value)
        if values.setdefault(name, checked) != checked:
            raise ValueError(
                f"{first} and {key} are the same setting, but are {given[first]!r} and {value!r}"
            )
    return values


def _spell_out_ngrams(given: dict[str, Any]) -> None:
    """vLLM takes ``ngram`` for a model's name, and either end of the range for both."""
    if given.get("model") in ("ngram", "[ngram]"):
        given.setdefault("method", given.pop("model"))
    for key, other in itertools.permutations(("prompt_lookup_min", "prompt_lookup_max")):
        if key in given and ALIASES[other] not in given:
            given.setdefault(other, given[key])


def _check_known(key: str, fields: list[str]) -> None:
    known = [*fields, *ALIASES, *WITHOUT_EFFECT]
    if key in _SCHEDULES:
        raise ValueError(f"{key} is not supported; set adaptive_draft_len, which needs no schedule")
    if key not in known:
        close = difflib.get_close_matches(str(key), known, n=1, cutoff=0.75)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(fields)}"
        raise ValueError(f"unknown or unsupported key {key!r}; {hint}")


def _check_without_effect(key: str, value: object) -> None:
    allowed = WITHOUT_EFFECT[key]
    if not any(type(value) is type(each) and value == each for each in allowed):
        raise ValueError(f"{key} must be {' or '.join(map(repr, allowed))}, got {value!r}")
