"""Reads the prompts to train on, and sets some aside."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mtp_ops.hf.requests.prompt_files import Example, encode_example, read_examples
from mtp_ops.training import prompts as built_in
from mtp_ops.training.settings import TrainingSettings

_HELD_OUT_PROMPTS, _HELD_OUT_SHARE = 32, 0.1


class Prompts(NamedTuple):
    training: list[list[int]]
    held_out: list[list[int]]
    too_long: int  # So many were left out.


def read_prompts(settings: TrainingSettings, tokenizer: Any) -> Prompts:
    """No held-out prompt is trained on. A file with too few to spare any gets built-in ones."""

    def encoded(path: Path | None, texts: Sequence[str]) -> list[tuple[int, ...]]:
        examples = read_examples(path) if path else [Example(text, "a prompt") for text in texts]
        limit = settings.prompt_tokens
        rows = (encode_example(each, tokenizer, limit) for each in examples if each.content)
        return list(dict.fromkeys(map(tuple, rows)))

    def fitting(rows: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return [row for row in rows if 0 < len(row) <= settings.prompt_tokens]

    given = encoded(settings.data, built_in.TRAINING)
    training = fitting(given)
    too_long = len(given) - len(training)
    random.Random(settings.seed).shuffle(training)
    spare = min(int(len(training) * _HELD_OUT_SHARE), _HELD_OUT_PROMPTS)
    if settings.data and spare and not settings.held_out:
        held_out = training[:spare]
    else:
        held_out = fitting(encoded(settings.held_out, built_in.HELD_OUT[:_HELD_OUT_PROMPTS]))
    if settings.data or settings.held_out:
        seen = set(held_out)
        training = [row for row in training if row not in seen]
    for kind, rows in (("training", training), ("held-out", held_out)):
        if not rows:
            raise ValueError(
                f"no {kind} prompt is left: each may have up to {settings.prompt_tokens} tokens "
                f"(--prompt-tokens), and a held-out one is not trained on"
            )
    return Prompts([*map(list, training)], [*map(list, held_out)], too_long)
