"""Finds the token that completes a stop string, as transformers' ``generate`` does."""

import copy
from typing import Any

import torch
from transformers import StopStringCriteria

from mtp_ops.engine.arguments import listed
from mtp_ops.engine.outputs import BROKEN_CHARACTER


def check_stop_strings(value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else [] if value is None else listed(value)
    if not isinstance(strings, list) or not all(isinstance(each, str) for each in strings):
        raise TypeError(f"stop_strings must be a string or a list of strings, got {value!r}")
    if "" in strings:
        raise ValueError("stop_strings has an empty string, which would stop every reply at once")
    return tuple(sorted(set(strings)))


class StopStrings:
    """A string may begin in the prompt, and the token in which it ends may go on past it."""

    def __init__(self, tokenizer: Any, strings: tuple[str, ...]) -> None:
        self.strings, self._tokenizer = strings, tokenizer
        self._criteria = StopStringCriteria(tokenizer, list(strings))
        # A token has at least one byte. The first is spare, since it may lose its space.
        self._window = max(len(string.encode()) for string in strings) + 1

    def criteria_copy(self) -> Any:
        """Criteria move their tables to their input's device, so another caller needs its own."""
        return copy.copy(self._criteria)

    def __call__(self, earlier: list[int], new: list[int]) -> int | None:
        """Returns how many of the new tokens come up to the first stop, if there is one."""
        tokens = earlier[-self._window :] + new
        # Decoding is far quicker than the criteria, and rules out most steps.
        text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        if not any(string in text for string in (*self.strings, BROKEN_CHARACTER)):
            return None
        ids, first = torch.tensor([tokens], device="cpu"), len(tokens) - len(new)
        counts = range(1, len(new) + 1)
        return next((n for n in counts if self._criteria(ids[:, : first + n], None)), None)
