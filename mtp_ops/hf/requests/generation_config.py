"""Fills in what a caller leaves out from the model's ``generation_config``."""

import copy
import gc
import types
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp_ops.engine.arguments import CallArguments, listed
from mtp_ops.engine.request import FILTERS, GREEDY, Penalties, Request
from mtp_ops.hf.adapting.adapter import head_width
from mtp_ops.hf.requests.logits_processors import HostProcessors, for_prompt, works_by_row
from mtp_ops.parallel.cpu_group import CpuGroup
from mtp_ops.runtime import checks

_DEFAULT_NEW_TOKENS = 64
_NEVER_COPIED = type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType
# Each table has settings with the value that turns them off, besides None and an empty list.
_SEARCHES: dict[str, Any] = {
    "num_beams": 1,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
}
_AROUND_THE_LOOP: dict[str, Any] = {"token_healing": False, "max_time": None}
# transformers makes logits processors of these, as it does of those that are our own arguments.
_PROCESSORS: dict[str, Any] = {
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "sequence_bias": None,
    "bad_words_ids": None,
    "min_length": 0,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "remove_invalid_values": False,
    "watermarking_config": None,
}
_OTHER_FILTERS: dict[str, Any] = {
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


def turned_on(config: Any, off_values: dict[str, Any]) -> dict[str, Any]:
    values = {name: getattr(config, name, None) for name in off_values}
    return {
        name: value
        for name, value in values.items()
        if (len(value) if isinstance(value, Sized) else value not in (None, off_values[name]))
    }


def searches(config: Any, samples: bool) -> dict[str, Any]:
    """Contrastive search is greedy, and needs several candidates; transformers' default is 50."""
    return _SEARCHES if samples or config.top_k in (0, 1) else _SEARCHES | {"penalty_alpha": 0}


def with_defaults(given: CallArguments, config: Any) -> CallArguments:
    """Raises ValueError if the model's settings ask for another kind of generation."""
    samples = given.sampling.do_sample is True
    if found := turned_on(config, searches(config, samples) | _AROUND_THE_LOOP):
        settings = ", ".join(f"{name}={value!r}" for name, value in found.items())
        remedy = " and ".join(f"decoder.model.generation_config.{name} = None" for name in found)
        raise ValueError(
            f"the model's generation_config has {settings}, which the decoder does not apply; to "
            f"generate without that, set {remedy}"
        )

    def filled(arguments: Any, *names: str) -> Any:
        unset = (name for name in names if getattr(arguments, name) is None)
        return arguments._replace(**{name: getattr(config, name) for name in unset})

    given = filled(given, "max_new_tokens", "max_length", "eos_token_id", "stop_strings")
    if given.max_new_tokens is None and given.max_length is None:
        given = given._replace(max_new_tokens=_DEFAULT_NEW_TOKENS)
    return given._replace(
        sampling=filled(given.sampling, *(FILTERS if samples else ())),
        penalties=filled(given.penalties, "repetition_penalty", "min_new_tokens"),
    )


class ConfiguredProcessors:
    """Gives each request the processors that ``generate`` would make for its prompt alone."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: Any,
        logits_processor: object,
        prefix_allowed_tokens_fn: Callable[..., list[int]] | None,
        twins: CpuGroup,
        **overrides: object,
    ) -> None:
        """``overrides`` take the place of the config's settings, unless they are None."""
        if prefix_allowed_tokens_fn is not None and not callable(prefix_allowed_tokens_fn):
            got = type(prefix_allowed_tokens_fn).__name__
            raise TypeError(f"prefix_allowed_tokens_fn must be a function, got {got}")
        if (size := overrides.get("no_repeat_ngram_size")) is not None:
            overrides["no_repeat_ngram_size"] = checks.integer("no_repeat_ngram_size", size)
        if (ids := listed(overrides.get("suppress_tokens"))) is not None:
            if not isinstance(ids, list):
                raise TypeError(f"suppress_tokens must be a list of ids, got {ids!r}")
            overrides["suppress_tokens"] = [
                checks.integer("each id in suppress_tokens", i) for i in ids
            ]
        self._model, self._twins, self._allowed = model, twins, prefix_allowed_tokens_fn
        self._given, self._config = logits_processor, copy.copy(config)
        vars(self._config).update({k: listed(v) for k, v in overrides.items() if v is not None})
        self._settings = turned_on(self._config, _PROCESSORS)

    def __call__(self, requests: list[Request]) -> None:
        samples = any(request.sampling for request in requests)
        settings = self._settings | turned_on(self._config, _OTHER_FILTERS if samples else {})
        device, vocabulary = self._model.device, head_width(self._model)
        for request, given in zip(requests, _for_each(self._given, requests), strict=True):
            if settings or given or self._allowed:
                processors = self._model._get_logits_processor(
                    self._config_for(request, settings),
                    input_ids_seq_length=request.prompt_length,
                    encoder_input_ids=torch.tensor([request.tokens], device=device),
                    prefix_allowed_tokens_fn=self._allowed
                    and for_prompt(self._allowed, request.prompt_index),
                    logits_processor=given,
                    device=device,
                )
                HostProcessors(processors, device, twins=self._twins).give_to(request, vocabulary)

    def _config_for(self, request: Request, settings: dict[str, Any]) -> Any:
        sampling, penalties = request.sampling or GREEDY, request.penalties or Penalties()
        own = dict.fromkeys(_PROCESSORS | _OTHER_FILTERS) | settings
        own |= {name: getattr(sampling, name) for name in FILTERS}
        own |= {
            "do_sample": sampling.temperature > 0,
            "repetition_penalty": penalties.repetition,
            "min_new_tokens": penalties.min_new_tokens,
            "max_length": request.max_length,
            "num_beams": 1,
            "num_return_sequences": 1,
            "use_cache": True,
            "_eos_token_tensor": torch.tensor(sorted(request.stop_ids), device=self._model.device)
            if request.stop_ids
            else None,
        }
        config = copy.copy(self._config)
        vars(config).update(own)
        return config


def _for_each(given: object, requests: list[Request]) -> list[list[Any]]:
    """A processor may keep state, so each reply after the first that it serves gets a copy."""
    prompts = 1 + max((request.prompt_index for request in requests), default=-1)
    lists = listed(given) if given is not None else []
    if not isinstance(lists, list):
        lists = [lists]
    if not lists or not all(isinstance(each, list | tuple | None) for each in lists):
        lists = [lists] * prompts
    if len(lists) != prompts:
        raise ValueError(
            f"logits_processor must be one list or one for each of the {prompts} prompts, "
            f"got {len(lists)}"
        )
    results, taken = [], set[int]()
    for request in requests:
        own = lists[request.prompt_index] or []
        if not all(map(callable, own)):
            raise TypeError(f"logits_processor must be a list of callables, got {own!r}")
        results.append([_copied(each) if id(each) in taken else each for each in own])
        taken.update(map(id, own))
    return results


def _copied(processor: Any) -> Any:
    if works_by_row(processor):
        return processor
    try:
        return copy.deepcopy(processor, _models_and_tokenizers_in(processor))
    except Exception as error:  # An object can refuse in any way that it likes.
        raise ValueError(
            f"each reply needs its own {type(processor).__name__}, and copying it failed: {error}. "
            f"Pass logits_processor a list for each prompt, with n=1"
        ) from error


def _models_and_tokenizers_in(processor: object) -> dict[int, object]:
    """Returns them by their ids. Copies share them, since they are large."""
    found: dict[int, object] = {}
    seen, waiting = {id(processor)}, gc.get_referents(processor)
    while waiting:
        if isinstance(part := waiting.pop(), nn.Module | PreTrainedTokenizerBase):
            found[id(part)] = part
        elif id(part) not in seen and not isinstance(part, _NEVER_COPIED):
            seen.add(id(part))
            waiting += gc.get_referents(part)
    return found
