"""Reads a user's file of prompts, and turns them into ids. A fault is named by its line."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\{\s*"\w+"\s*:')
_PROMPT_INDEX = re.compile(r"prompts\[(\d+)\]")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = '"messages" or "conversations" with a chat, "prompt" with a question, or "text"'


class Example(NamedTuple):
    """``content`` is a chat, a user's message, or a document for the model to go on with."""

    content: str | list[dict[str, Any]]
    where: str  # for messages
    is_document: bool = False
    line: int = 0
    record: Any = None  # the line's object, or its text


def read_examples(path: Path) -> list[Example]:
    """Reads JSON Lines, or from a file with another suffix, a user's message on each line.

    Blank lines are skipped. An object with a blank prompt gives an example with no content.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path} must be saved as UTF-8, and line {number} is not") from None
    parse = _from_json if path.suffix.lower() in _JSON_SUFFIXES else _from_text
    examples = [
        parse(text, f"line {number} of {path}")._replace(line=number)
        for number, line in enumerate(lines, 1)
        if (text := line.strip())
    ]
    if not any(example.content for example in examples):
        raise ValueError(f"{path} has no prompts")
    if parse is _from_text and _JSON_START.match(str(examples[0].content)):
        raise ValueError(f"{path} holds JSON, which is read only from a name that ends in .jsonl")
    return examples


def read_prompt_lines(path: Path) -> list[Example]:
    """As :func:`read_examples`, for a caller that replies to every line."""
    examples = read_examples(path)
    for blank in (example for example in examples if not example.content):
        raise ValueError(f"{blank.where} has a blank prompt")
    return examples


@contextlib.contextmanager
def naming_prompts(names: Sequence[str]) -> Iterator[None]:
    """Puts the names in a decoder's error, where it gives a prompt's index in the call."""
    try:
        yield
    except ValueError as error:
        message = _PROMPT_INDEX.sub(lambda found: names[int(found[1])], str(error))
        raise ValueError(message) from error


def _from_text(line: str, where: str) -> Example:
    return Example(line, where, record=line)


def _from_json(line: str, where: str) -> Example:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON; each line must be one object: {error}") from None
    if not isinstance(record, dict):
        raise ValueError(f"{where} must be an object that has {_FORMS}")
    for key in ("messages", "conversations", "prompt", "text"):
        if isinstance(value := record.get(key), list) and key != "text":
            return Example(_chat(value, where), where, record=record)
        if isinstance(value, str) and key in ("prompt", "text"):
            return Example(value if value.strip() else "", where, key == "text", record=record)
    kinds = {key: type(value).__name__ for key, value in record.items()}
    raise ValueError(f"{where} must have {_FORMS}; it has {kinds}")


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


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """In the model's chat template, if it has one."""
    if not tokenizer.chat_template:
        return tokenizer(prompt).input_ids
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def encode_example(example: Example, tokenizer: Any, limit: int | None = None) -> list[int]:
    """A document is cut at ``limit`` tokens, if there is one."""
    content, where = example.content, example.where
    if not isinstance(content, str) and not tokenizer.chat_template:
        raise ValueError(f"{where} is a chat, but the model's tokenizer has no chat template")
    try:
        if example.is_document:
            return tokenizer(content, truncation=limit is not None, max_length=limit).input_ids
        tools = example.record.get("tools") if isinstance(example.record, dict) else None
        tools = json.loads(tools) if tools and isinstance(tools, str) else tools  # as in ShareGPT
        if isinstance(content, str):
            if not tools:
                return encode(tokenizer, content)
            content = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(
            content, tools=tools or None, add_generation_prompt=True, return_dict=False
        )
    except Exception as error:  # A template can raise whatever it likes.
        raise ValueError(f"the tokenizer refused {where}: {error}") from error
