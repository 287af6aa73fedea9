"""The work that every contender gets: prompts in batches, and the length of each reply."""

import random
from collections.abc import Sequence
from typing import NamedTuple


class Batch(NamedTuple):
    prompts: list[list[int]]
    lengths: list[int]  # Each reply has exactly so many tokens.


def in_batches(prompts: Sequence[list[int]], lengths: Sequence[int], size: int) -> list[Batch]:
    return [
        Batch(list(prompts[start : start + size]), list(lengths[start : start + size]))
        for start in range(0, len(prompts), size)
    ]


def random_prompts(count: int, length: int, vocabulary: int) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(vocabulary), k=length) for _ in range(count)]
