"""Turns the fields of a request into the decoder's keywords, with OpenAI's meanings.

transformers' own handlers ignore some of them, and read ``frequency_penalty`` as another penalty.
"""

import json
from typing import Any

from mtp_ops.engine.request import FILTERS
from mtp_ops.hf.requests.stop_strings import check_stop_strings
from mtp_ops.runtime import checks

_DEFAULT_NEW_TOKENS = 1024
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_SAME_NAME = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")
# These would change the answer. Each has the value, besides None, that asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    "n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False, "suffix": "",
    "tool_choice": "auto", "parallel_tool_calls": True, "max_tool_calls": None, "functions": [],
    "function_call": "auto", "reasoning_effort": None, "reasoning": {}, "audio": None,
    "modalities": ["text"], "web_search_options": None, "background": False, "include": [],
    "previous_response_id": None, "conversation": None, "truncation": "disabled",
    "text": {"format": {"type": "text"}},
}  # fmt: skip
_ONLY_WITH_TOOLS = frozenset({"parallel_tool_calls", "max_tool_calls"})
# transformers' clients send further settings as a generation_config in JSON.
_CONFIG_KEYS = frozenset({
    *FILTERS, "do_sample", "max_new_tokens", "min_new_tokens", "eos_token_id", "stop_strings",
    "repetition_penalty", "no_repeat_ngram_size", "suppress_tokens",
})  # fmt: skip
_IDLE_CONFIG_KEYS = frozenset(
    {"transformers_version", "_from_model_config", "bos_token_id", "pad_token_id", "use_cache"}
)


class ReplySettings(dict[str, Any]):
    """Keywords for ``decoder.stream``. Handlers pass it on, and get it back when the reply ends."""

    stop_strings: tuple[str, ...] = ()
    is_chat = True  # Otherwise the reply goes on from the prompt, and is not parsed.
    finish_reason: str | None = None
    stopped_text: str | None = None  # The content before a stop string, as a stream gives it.
    nests_errors = True  # A stream's error is then an object with a message, and not a string.


def apply_tool_choice(body: dict[str, Any]) -> None:
    """A model that is told of no tools calls none."""
    if body.get("tool_choice") == "none":
        body.update(tool_choice=None, tools=None)
    if body.get("function_call") == "none":  # These are the older names.
        body.update(function_call=None, functions=None)


def settings_of(body: dict[str, Any], model_config: Any) -> ReplySettings:
    """``model_config`` is the model's generation config. The decoder checks most of the values."""
    given = {name: value for name, value in body.items() if value is not None}
    idle = frozenset() if given.get("tools") else _ONLY_WITH_TOOLS
    for name in (_UNSUPPORTED.keys() & given.keys()) - idle:
        value, neutral = given[name], _UNSUPPORTED[name]
        # In /v1/completions, logprobs=0 asks for those of the chosen tokens.
        if type(value) is not type(neutral) or value != neutral:
            raise ValueError(f"this server does not support {name}={value!r}")
    settings = ReplySettings(_from_config(given.get("generation_config", "{}")))
    settings.update({name: given[name] for name in _SAME_NAME if name in given})
    settings.update(_grammar(given.get("response_format", {"type": "text"})))
    limit = settings.get("max_new_tokens", model_config.max_new_tokens or _DEFAULT_NEW_TOKENS)
    settings["max_new_tokens"] = checks.integer("max_new_tokens", limit, 1)
    for name in (name for name in _LIMITS if name in given):
        settings["max_new_tokens"] = checks.integer(name, given[name], 1)
    if "logit_bias" in given:
        settings["logit_bias"] = _biases(given["logit_bias"])
    if type(settings.get("seed")) is int:
        settings["seed"] %= 2**64  # OpenAI's may be negative.
    stop = given.get("stop", settings.pop("stop_strings", model_config.stop_strings))
    settings.stop_strings = check_stop_strings(stop)
    _choose_sampling(settings, given, bool(model_config.do_sample))
    return settings


def _choose_sampling(settings: ReplySettings, given: dict[str, Any], by_default: bool) -> None:
    """OpenAI's fields overrule a generation_config in the request, and that the model's."""
    if "temperature" in given or "top_p" in given:
        settings["do_sample"] = True
    settings.setdefault("do_sample", by_default or any(name in settings for name in FILTERS))
    if settings.get("temperature") == 0 or settings["do_sample"] is False:
        settings["do_sample"] = False
        for name in (*FILTERS, "seed"):
            settings.pop(name, None)


def _from_config(text: object) -> dict[str, Any]:
    try:
        config = json.loads(text) if isinstance(text, str) else None
    except json.JSONDecodeError as error:
        raise ValueError(f"generation_config is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError("generation_config must be a string that holds a JSON object")
    config = {k: v for k, v in config.items() if v is not None and k not in _IDLE_CONFIG_KEYS}
    for name in config.keys() - _CONFIG_KEYS:
        raise ValueError(f"this server does not support {name} in generation_config")
    return config


def _grammar(response_format: object) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise ValueError(
        f"response_format must be of type text, json_object, or json_schema with a schema; "
        f"got {response_format!r}"
    )


def _biases(biases: object) -> dict[int, Any]:
    if not isinstance(biases, dict) or not all(token.isdecimal() for token in biases):
        raise ValueError(f"logit_bias must be an object from token id to number, got {biases!r}")
    return {int(token): bias for token, bias in biases.items()}
