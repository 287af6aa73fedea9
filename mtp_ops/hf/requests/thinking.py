"""The ids that open and close a model's think blocks, which relaxed acceptance needs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from mtp_ops.config.speculative import SpeculativeConfig

_MARKERS = {"begin_thinking_phase_token": "<think>", "end_thinking_phase_token": "</think>"}
_DEEPSEEK_VOCABULARY = 129280


def with_think_ids(
    config: SpeculativeConfig, vocabulary: int, find_tokenizer: Callable[[], Any]
) -> SpeculativeConfig:
    """The defaults are DeepSeek's ids, so an id left at its default comes from the tokenizer."""
    if not config.use_relaxed_acceptance_for_thinking:
        return config
    token_ids, ids = functools.cache(lambda: _token_ids(find_tokenizer())), {}
    for name, marker in _MARKERS.items():
        ids[name] = getattr(config, name)
        if ids[name] == getattr(SpeculativeConfig, name):
            if marker in token_ids():
                ids[name] = token_ids()[marker]
            elif vocabulary != _DEEPSEEK_VOCABULARY:
                raise ValueError(
                    f"{name} is {ids[name]}, which is DeepSeek's, and this model comes with no "
                    f"tokenizer that has {marker}; set it to the model's own id"
                )
        if ids[name] >= vocabulary:
            raise ValueError(f"{name} is {ids[name]}, but the model has {vocabulary} tokens")
    return dataclasses.replace(config, **ids)


def _token_ids(tokenizer: Any) -> dict[str, int]:
    return {} if tokenizer is None else tokenizer.get_vocab()
