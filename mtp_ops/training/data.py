"""Reads the prompts to train on, and sets some aside."""

import json
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mtp_ops.training import prompts as built_in
from mtp_ops.training.settings import TrainingSettings

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\{\s*"\w+"\s*:')
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = '"messages" or "conversations" with a chat, "prompt" with a question, or "text"'
_HELD_OUT_PROMPTS, _HELD_OUT_SHARE = 32, 0.1


class Example(NamedTuple):
    """``content`` is a chat, a user's message, or a document for the model to go on with."""

    content: str | list[dict[str, Any]]
    where: str  # for messages
    is_document: bool = False


class Prompts(NamedTuple):
    training: list[list[int]]
    held_out: list[list[int]]
    too_long: int  # So many were left out.


def read_examples(path: Path) -> list[Example]:
    """Reads JSON Lines, or from a file with another suffix, a user's message on each line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8: {error}") from None
    parse = _from_json if path.suffix.lower() in _JSON_SUFFIXES else Example
    numbered = ((number, line.strip()) for number, line in enumerate(lines, 1))
    parsed = (parse(line, f"line {number} of {path}") for number, line in numbered if line)
    examples = [example for example in parsed if example.content]
    if not examples:
        raise ValueError(f"{path} has no prompts")
    if parse is Example and _JSON_START.match(str(examples[0].content)):
        raise ValueError(f"{path} holds JSON, which is read only from a name that ends in .jsonl")
    return examples


def _from_json(line: str, where: str) -> Example:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON; each line must be one object: {error}") from None
    if not isinstance(record, dict):
        raise ValueError(f"{where} must be an object that has {_FORMS}")
    for key in ("messages", "conversations", "prompt", "text"):
        if isinstance(value := record.get(key), list) and key != "text":
            return Example(_chat(value, where), where)
        if isinstance(value, str) and key in ("prompt", "text"):
            return Example(value if value.strip() else "", where, is_document=key == "text")
    raise ValueError(f"{where} must have {_FORMS}; it has {list(record)}")


def _chat(messages: list[Any], where: str) -> list[dict[str, Any]]:
    """The model writes the last reply anew, so one that the file has is dropped."""
    chat = []
    for message in messages:
        if isinstance(message, dict) and isinstance(role := message.get("from"), str):
            message = {"role": _SHAREGPT_ROLES.get(role, role), "content": message.get("value")}
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'{where} has a message without a "role": {message!r:.80}')
        if message.get("content") is None and "tool_calls" not in message:
            raise ValueError(f'{where} has a message without a "content": {message!r:.80}')
        chat.append(message)
    while chat and chat[-1]["role"] == "assistant":
        chat.pop()
    if not chat:
        raise ValueError(f"{where} has no message to reply to")
    return chat


def read_prompts(settings: TrainingSettings, tokenizer: Any) -> Prompts:
    """No held-out prompt is trained on. A file with too few to spare any gets built-in ones."""

    def encoded(path: Path | None, texts: Sequence[str]) -> list[tuple[int, ...]]:
        examples = read_examples(path) if path else [Example(text, "a prompt") for text in texts]
        rows = (_encode(example, tokenizer, settings.prompt_tokens) for example in examples)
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


def _encode(example: Example, tokenizer: Any, limit: int) -> list[int]:
    content, where, is_document = example
    if not isinstance(content, str) and not tokenizer.chat_template:
        raise ValueError(f"{where} is a chat, but the model's tokenizer has no chat template")
    try:
        if is_document:
            return tokenizer(content, truncation=True, max_length=limit).input_ids
        if isinstance(content, str):
            return built_in.encode(tokenizer, content)
        return tokenizer.apply_chat_template(content, add_generation_prompt=True, return_dict=False)
    except Exception as error:  # A template can raise whatever it likes.
        raise ValueError(f"the tokenizer refused {where}: {error}") from error
