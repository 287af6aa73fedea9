"""Checks one call's arguments before any work starts, and makes its requests."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mtp_ops.engine.request import Request, SamplingParams
from mtp_ops.ops.sampling.sampling_settings import check_temperature, check_top_k, check_top_p
from mtp_ops.parallel.cpu_group import CpuGroup
from mtp_ops.runtime import checks

_MAX_SEED = 2**64 - 1
_MAX_REPLIES = 1 << 16  # to one prompt
# Models compute rotary angles from positions in fp32, which cannot count further.
MAX_CONTEXT = 2**24


class SamplingArguments(NamedTuple):
    """As the caller gave them. Each is one value, or has one for each prompt."""

    do_sample: object = False
    temperature: object = 1.0
    top_k: object = 0
    top_p: object = 1.0
    seed: object = None
    n: object = 1

    def checked(self, prompts: int) -> list[list[SamplingParams | None]]:
        """Returns the settings of each prompt's replies."""
        n = checks.integer("n", self.n, 1, _MAX_REPLIES)
        if not checks.flag("do_sample", self.do_sample):
            for name, neutral in (("temperature", 1), ("top_k", 0), ("top_p", 1), ("n", 1)):
                value = getattr(self, name)
                if not isinstance(value, int | float) or value != neutral:
                    raise ValueError(f"{name}={value!r} has no effect without do_sample=True")
            return [[None]] * prompts
        if isinstance(seed := listed(self.seed), list):
            seeds = [(each, 0) for each in _each("seed", seed, prompts, _seed_or_random)]
        else:
            # One seed starts a different stream for each request, so that equal prompts differ.
            shared = _seed_or_random(seed)
            seeds = [(shared, index * n) for index in range(prompts)]
        temperatures = _each("temperature", self.temperature, prompts, check_temperature)
        top_ks = _each("top_k", self.top_k, prompts, check_top_k)
        top_ps = _each("top_p", self.top_p, prompts, check_top_p)
        return [
            [SamplingParams(temperature, top_k, top_p, (seed, first + reply)) for reply in range(n)]
            for temperature, top_k, top_p, (seed, first) in zip(
                temperatures, top_ks, top_ps, seeds, strict=True
            )
        ]


def make_requests(
    prompts: object,
    max_new_tokens: object,
    eos_token_id: object,
    sampling: SamplingArguments,
    vocabulary: int,
) -> list[Request]:
    rows = listed(prompts)
    if not isinstance(rows, list):
        raise TypeError(
            f"prompts must be a list of strings, chats or lists of ids, "
            f"got {type(prompts).__name__}"
        )
    check_limit = functools.partial(checks.integer, "max_new_tokens")
    limits = _each("max_new_tokens", max_new_tokens, len(rows), check_limit)
    texts = [
        _check_prompt(f"prompts[{i}]", row, limits[i], vocabulary) for i, row in enumerate(rows)
    ]
    stops = listed(eos_token_id)
    given = [
        checks.integer("eos_token_id", stop, least=-(2**63))
        for stop in (stops if isinstance(stops, list) else [stops])
    ]
    # A stop id that the model cannot produce, such as -1, never stops it, as in transformers.
    stop_ids = frozenset(stop for stop in given if 0 <= stop < vocabulary)
    replies = [(i, params) for i, own in enumerate(sampling.checked(len(rows))) for params in own]
    return [
        Request(
            list(texts[i]), limits[i], stop_ids, params,
            index=index, prompt_index=i, call_size=len(replies),
        )
        for index, (i, params) in enumerate(replies)
    ]  # fmt: skip


def match_requests(
    requests: list[Request], seed: object, others: dict[str, Any], cpu_group: CpuGroup
) -> None:
    """Raises unless all ranks have the same requests and ``others``. All take rank 0's seeds."""
    stage, sampled = "starting a generation", [r.sampling for r in requests if r.sampling]
    settings: dict[str, Any] = {
        "prompts": [request.tokens for request in requests],
        "max_new_tokens": [request.max_new_tokens for request in requests],
        "eos_token_id": sorted(requests[0].stop_ids) if requests else [],
        "do_sample": bool(sampled),
        **others,
    }
    if sampled:
        for name in ("temperature", "top_k", "top_p"):
            settings[name] = [getattr(params, name) for params in sampled]
        settings["seed"] = listed(seed)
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


def _each(name: str, value: object, requests: int, check: Callable[[object], Any]) -> list[Any]:
    values = listed(value)
    if not isinstance(values, list):
        return [check(values)] * requests
    if len(values) != requests:
        raise ValueError(
            f"{name} must be one value or one for each of the {requests} prompts, got {len(values)}"
        )
    return [check(each) for each in values]


def _seed_or_random(seed: object) -> int:
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return checks.integer("seed", seed, most=_MAX_SEED)


def _check_prompt(name: str, prompt: object, limit: int, vocabulary: int) -> list[int]:
    ids = listed(prompt)
    if not isinstance(ids, list):
        raise TypeError(
            f"{name} must be a string, a chat or a list of token ids, got "
            f"{type(prompt).__name__}; pass a single prompt's ids as [ids]"
        )
    if not ids:
        raise ValueError(f"{name} is empty; a prompt needs at least one token")
    if len(ids) + limit > MAX_CONTEXT:
        raise ValueError(
            f"{name} has {len(ids)} tokens and max_new_tokens is {limit}, but together they may "
            f"come to at most {MAX_CONTEXT}"
        )
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
        return ids
    return [checks.integer(f"each id in {name}", token, most=vocabulary - 1) for token in ids]
