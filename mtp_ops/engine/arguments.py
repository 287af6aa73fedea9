"""Checks one call's arguments before any work starts, and makes its requests."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mtp_ops.engine.request import FILTERS, MAX_LOGPROBS, Penalties, Request, SamplingParams
from mtp_ops.ops.sampling.sampling_settings import check_temperature, check_top_k, check_top_p
from mtp_ops.parallel.cpu_group import CpuGroup
from mtp_ops.runtime import checks

_MAX_SEED = 2**64 - 1
_MAX_REPLIES = 1 << 16  # to one prompt
_MAX_PENALTY = 1e30  # The engine computes in fp32.
# Models compute rotary angles from positions in fp32, which cannot count further.
MAX_CONTEXT = 2**24


class SamplingArguments(NamedTuple):
    """As the caller gave them. Each is one value, or has one for each prompt. None is neutral."""

    do_sample: object = False
    temperature: object = None
    top_k: object = None
    top_p: object = None
    min_p: object = None
    seed: object = None
    n: object = 1

    def checked(self, prompts: int) -> list[list[SamplingParams | None]]:
        """Returns the settings of each prompt's replies."""
        n = checks.integer("n", self.n, 1, _MAX_REPLIES)
        if not checks.flag("do_sample", self.do_sample):
            neutrals = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "n": 1}
            for name, neutral in neutrals.items():
                value = getattr(self, name)
                if not isinstance(value, int | float | None) or value not in (None, neutral):
                    raise ValueError(f"{name}={value!r} has no effect without do_sample=True")
            return [[None]] * prompts
        if isinstance(seed := listed(self.seed), list):
            seeds = [(each, 0) for each in for_each("seed", seed, prompts, _seed_or_random)]
        else:
            # One seed starts a different stream for each request, so that equal prompts differ.
            shared = _seed_or_random(seed)
            seeds = [(shared, index * n) for index in range(prompts)]
        filters = zip(
            for_each("temperature", self.temperature, prompts, check_temperature, 1.0),
            for_each("top_k", self.top_k, prompts, check_top_k, 0),
            for_each("top_p", self.top_p, prompts, check_top_p, 1.0),
            for_each("min_p", self.min_p, prompts, _within("min_p", 0, 1), 0.0),
            strict=True,
        )
        return [
            [SamplingParams(*own, (seed, first + reply)) for reply in range(n)]
            for own, (seed, first) in zip(filters, seeds, strict=True)
        ]


class PenaltyArguments(NamedTuple):
    """As for :class:`SamplingArguments`."""

    repetition_penalty: object = None
    frequency_penalty: object = None
    presence_penalty: object = None
    min_new_tokens: object = None
    logit_bias: object = None

    def checked(
        self, prompts: int, vocabulary: int, stop_ids: frozenset[int]
    ) -> list[Penalties | None]:
        def penalty(name: str, least: float, neutral: float) -> list[float]:
            check = _within(name, least, _MAX_PENALTY)
            return for_each(name, getattr(self, name), prompts, check, neutral)

        check_bias = functools.partial(_check_bias, vocabulary)
        check_least = functools.partial(checks.integer, "min_new_tokens", most=MAX_CONTEXT)
        rows = zip(
            for_each("logit_bias", self.logit_bias, prompts, check_bias),
            penalty("repetition_penalty", 1 / _MAX_PENALTY, 1.0),
            penalty("frequency_penalty", -_MAX_PENALTY, 0.0),
            penalty("presence_penalty", -_MAX_PENALTY, 0.0),
            for_each("min_new_tokens", self.min_new_tokens, prompts, check_least, 0),
            strict=True,
        )
        early_ids = tuple(sorted(stop_ids))
        penalties = (Penalties(*row) for row in rows)
        return [
            None if own == Penalties() else own._replace(early_ids=early_ids) for own in penalties
        ]


class CallArguments(NamedTuple):
    """All that a call says about its replies, as the caller gave it."""

    max_new_tokens: object
    eos_token_id: object
    sampling: SamplingArguments
    penalties: PenaltyArguments
    max_length: object = None  # This counts the prompt, and serves without max_new_tokens.
    logprobs: object = None
    stop_strings: object = None
    json_schema: object = None
    regex: object = None
    record_trees: object = False


def make_requests(prompts: object, given: CallArguments, vocabulary: int) -> list[Request]:
    """What needs a tokenizer is left to the caller."""
    rows = listed(prompts)
    if not isinstance(rows, list):
        raise TypeError(
            f"prompts must be a list of strings, chats or lists of ids, "
            f"got {type(prompts).__name__}"
        )
    texts = [_check_prompt(f"prompts[{i}]", row, vocabulary) for i, row in enumerate(rows)]
    limits, stop_ids = _limits(texts, given), _stop_ids(given.eos_token_id, vocabulary)
    penalties = given.penalties.checked(len(rows), vocabulary, stop_ids)
    if (logprobs := given.logprobs) is not None:
        logprobs = checks.integer("logprobs", logprobs, most=min(MAX_LOGPROBS, vocabulary))
    sampling = given.sampling.checked(len(rows))
    replies = [(i, params) for i, own in enumerate(sampling) for params in own]
    return [
        Request(
            list(texts[i]), limits[i], stop_ids, params, index=index, prompt_index=i,
            call_size=len(replies), penalties=penalties[i], logprobs=logprobs,
        )
        for index, (i, params) in enumerate(replies)
    ]  # fmt: skip


def match_requests(requests: list[Request], given: CallArguments, cpu_group: CpuGroup) -> None:
    """Raises unless all ranks have the same requests. All take rank 0's seeds."""
    stage, sampled = "starting a generation", [r.sampling for r in requests if r.sampling]
    settings: dict[str, Any] = {
        "prompts": [request.tokens for request in requests],
        "max_new_tokens": [request.max_new_tokens for request in requests],
        "eos_token_id": sorted(requests[0].stop_ids) if requests else [],
        "do_sample": bool(sampled),
        "each prompt's penalties": [request.penalties for request in requests],
        "logits_processor": [request.processor is not None for request in requests],
    }
    for name in ("logprobs", "stop_strings", "json_schema", "regex"):
        settings[name] = listed(getattr(given, name))
    if sampled:
        for name in FILTERS:
            settings[name] = [getattr(params, name) for params in sampled]
        settings["seed"] = listed(given.sampling.seed)
    cpu_group.agree(stage, settings)
    if sampled:
        seeds = cpu_group.exchange(stage, [params.seed for params in sampled])[0]
        for request, params, (number, stream) in zip(requests, sampled, seeds, strict=True):
            request.sampling = params._replace(seed=(number, stream))


def listed(value: Any) -> Any:
    """Tensors, arrays and sequences as lists; anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    is_collection = isinstance(value, Sequence | set) and not isinstance(value, str | bytes)
    return list(value) if is_collection else value


def for_each(
    name: str, value: object, prompts: int, check: Callable[[object], Any], unset: object = None
) -> list[Any]:
    """Takes one value or one for each prompt, and returns the latter. None means ``unset``."""
    values = listed(value)
    if not isinstance(values, list):
        return [check(unset if values is None else values)] * prompts
    if len(values) != prompts:
        raise ValueError(
            f"{name} must be one value or one for each of the {prompts} prompts, got {len(values)}"
        )
    return [check(each) for each in values]


def _within(name: str, least: float, most: float) -> Callable[[object], float]:
    def check(value: object) -> float:
        if not least <= (number := checks.number(name, value)) <= most:
            raise ValueError(f"{name} must be from {least:g} to {most:g}, got {value}")
        return number

    return check


def _check_bias(vocabulary: int, bias: object) -> tuple[tuple[int, float], ...]:
    if not isinstance(bias, Mapping | None):
        raise TypeError(f"logit_bias must be a dict from token id to number, got {bias!r}")
    check = _within("each value in logit_bias", -torch.inf, _MAX_PENALTY)
    return tuple(
        (checks.integer("each id in logit_bias", token, most=vocabulary - 1), check(listed(value)))
        for token, value in (bias or {}).items()
    )


def _limits(texts: list[list[int]], given: CallArguments) -> list[int]:
    if given.max_new_tokens is None:
        max_length = checks.integer("max_length", given.max_length)
        limits = [max_length - len(text) for text in texts]
    else:
        check = functools.partial(checks.integer, "max_new_tokens")
        limits = for_each("max_new_tokens", given.max_new_tokens, len(texts), check)
    for index, (text, limit) in enumerate(zip(texts, limits, strict=True)):
        if given.max_new_tokens is None and limit <= 0:
            raise ValueError(
                f"prompts[{index}] has {len(text)} tokens, but the model's generation_config has "
                f"max_length={given.max_length}; pass max_new_tokens"
            )
        if len(text) + limit > MAX_CONTEXT:
            raise ValueError(
                f"prompts[{index}] has {len(text)} tokens and max_new_tokens is {limit}, but "
                f"together they may come to at most {MAX_CONTEXT}"
            )
    return limits


def _stop_ids(eos_token_id: object, vocabulary: int) -> frozenset[int]:
    stops = [] if eos_token_id is None else listed(eos_token_id)
    given = [
        checks.integer("eos_token_id", stop, least=-(2**63))
        for stop in (stops if isinstance(stops, list) else [stops])
    ]
    # A stop id that the model cannot produce, such as -1, never stops it, as in transformers.
    return frozenset(stop for stop in given if 0 <= stop < vocabulary)


def _seed_or_random(seed: object) -> int:
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return checks.integer("seed", seed, most=_MAX_SEED)


def _check_prompt(name: str, prompt: object, vocabulary: int) -> list[int]:
    ids = listed(prompt)
    if not isinstance(ids, list):
        raise TypeError(
            f"{name} must be a string, a chat or a list of token ids, got "
            f"{type(prompt).__name__}; pass a single prompt's ids as [ids]"
        )
    if not ids:
        raise ValueError(f"{name} is empty; a prompt needs at least one token")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
        return ids
    return [checks.integer(f"each id in {name}", token, most=vocabulary - 1) for token in ids]
