"""One call's prompts and settings, checked before any work starts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mtp_ops.ops.sampling.sampling_settings import check_temperature, check_top_k, check_top_p
from mtp_ops.parallel.cpu_group import CpuGroup
from mtp_ops.runtime import checks

_MAX_SEED = 2**64 - 1
# Models compute rotary angles from positions in fp32, which cannot count further.
MAX_CONTEXT = 2**24
# The caller's number, and which of its independent streams.
Seed = tuple[int, int]


class Sampling(NamedTuple):
    """A value for each request."""

    temperatures: list[float]
    top_ks: list[int]
    top_ps: list[float]
    seeds: list[Seed]

    @classmethod
    def checked(
        cls, requests: int, temperature: object, top_k: object, top_p: object, seed: object
    ) -> "Sampling":
        if isinstance(seed := listed(seed), list):
            seeds = [(each, 0) for each in _each("seed", seed, requests, _seed_or_random)]
        else:
            # One seed starts a different stream for each request, so that equal prompts differ.
            shared = _seed_or_random(seed)
            seeds = [(shared, request) for request in range(requests)]
        return cls(
            _each("temperature", temperature, requests, check_temperature),
            _each("top_k", top_k, requests, check_top_k),
            _each("top_p", top_p, requests, check_top_p),
            seeds,
        )

    @classmethod
    def greedy(cls, requests: int) -> "Sampling":
        return cls([0.0] * requests, [0] * requests, [1.0] * requests, [(0, 0)] * requests)

    @property
    def filters(self) -> bool:
        return any(self.top_ks) or any(top_p < 1 for top_p in self.top_ps)


@dataclasses.dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    budgets: list[int]  # the most new tokens of each
    stop_ids: list[int]
    sampling: Sampling | None = None

    @classmethod
    def checked(
        cls, prompts: object, max_new_tokens: object, eos_token_id: object, vocabulary: int
    ) -> "Job":
        rows = listed(prompts)
        if not isinstance(rows, list):
            raise TypeError(
                f"prompts must be a list of lists of ids, such as tokenizer(texts).input_ids, "
                f"got {type(prompts).__name__}"
            )
        check_budget = functools.partial(checks.integer, "max_new_tokens")
        budgets = _each("max_new_tokens", max_new_tokens, len(rows), check_budget)
        checked = [
            _check_prompt(f"prompts[{i}]", row, budgets[i], vocabulary)
            for i, row in enumerate(rows)
        ]
        stops = listed(eos_token_id)
        stop_ids = [
            checks.integer("eos_token_id", stop, least=-(2**63))
            for stop in (stops if isinstance(stops, list) else [stops])
        ]
        # A stop id that the model cannot produce, such as -1, never stops it, as in transformers.
        return cls(checked, budgets, [stop for stop in stop_ids if 0 <= stop < vocabulary])

    @property
    def longest_total(self) -> int:
        pairs = zip(self.prompts, self.budgets, strict=True)
        return max((len(prompt) + budget for prompt, budget in pairs), default=0)

    def matched(self, cpu_group: CpuGroup, seed: object) -> "Job":
        """For ranks that must have the same requests. Seeds that were drawn are rank 0's."""
        stage, sampling = "starting a generation", self.sampling
        settings = {
            "prompts": self.prompts,
            "max_new_tokens": self.budgets,
            "eos_token_id": sorted(set(self.stop_ids)),
            "do_sample": sampling is not None,
        }
        if sampling is not None:
            names = ("temperature", "top_k", "top_p", "seed")
            settings |= zip(names, (*sampling[:3], listed(seed)), strict=True)
        cpu_group.agree(stage, settings)
        if sampling is None:
            return self
        seeds = [tuple(each) for each in cpu_group.exchange(stage, sampling.seeds)[0]]
        return dataclasses.replace(self, sampling=sampling._replace(seeds=seeds))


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


def _check_prompt(name: str, prompt: object, budget: int, vocabulary: int) -> list[int]:
    ids = listed(prompt)
    if not isinstance(ids, list):
        raise TypeError(
            f"{name} must be a list of token ids, got {type(prompt).__name__}; "
            f"tokenize text first, and pass a single prompt as [prompt]"
        )
    if not ids:
        raise ValueError(f"{name} is empty; a prompt needs at least one token")
    if len(ids) + budget > MAX_CONTEXT:
        raise ValueError(
            f"{name} has {len(ids)} tokens and max_new_tokens is {budget}, but together they may "
            f"come to at most {MAX_CONTEXT}"
        )
    if all(type(token) is int and 0 <= token < vocabulary for token in ids):
        return ids
    return [checks.integer(f"each id in {name}", token, most=vocabulary - 1) for token in ids]
