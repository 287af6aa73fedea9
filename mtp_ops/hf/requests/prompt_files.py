"""Reads a user's file of prompts, and turns them into ids. A fault is named by its line."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mtp_ops.hf.checkpoints.folder import Folder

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
            return _with_system(Example(_chat(value, where), where, record=record))
        if isinstance(value, str) and key in ("prompt", "text"):
            content = value if value.strip() else ""
            return _with_system(Example(content, where, key == "text", record=record))
    kinds = {key: type(value).__name__ for key, value in record.items()}
    raise ValueError(f"{where} must have {_FORMS}; it has {kinds}")


def _with_system(example: Example) -> Example:
    """Data sets fill a column that a line does not use with null or an empty string."""
    system, content, where = example.record.get("system"), example.content, example.where
    if system is not None and not isinstance(system, str):
        raise ValueError(f'{where} must have a string as its "system", got {system!r:.80}')
    if not (system and system.strip() and content):
        return example
    if example.is_document:
        raise ValueError(f'{where} has a "system", but its "text" goes into no chat template')
    chat = _as_chat(content)
    if chat[0]["role"] != "system":
        return example._replace(content=[{"role": "system", "content": system}, *chat])
    if chat[0]["content"] != system:
        raise ValueError(f'{where} has two different system messages: its "system" and its first')
    return example


def _as_chat(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def check_content(message: dict[str, Any], where: str) -> None:
    """A template would write a missing content as nothing, or as "None"."""
    content = message.get("content")
    if content in (None, []) and not (message["role"] == "assistant" and message.get("tool_calls")):
        raise ValueError(f'{where} has a message without a "content": {message!r:.80}')


def _chat(messages: list[Any], where: str) -> list[dict[str, Any]]:
    """The model writes the last reply anew, so one that the file has is dropped."""
    chat = []
    for message in messages:
        if isinstance(message, dict) and isinstance(role := message.get("from"), str):
            message = {"role": _SHAREGPT_ROLES.get(role, role), "content": message.get("value")}
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'{where} has a message without a "role": {message!r:.80}')
        check_content(message, where)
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
    return _render(tokenizer, _as_chat(prompt))


def _render(tokenizer: Any, chat: list[dict[str, Any]], tools: Any = None) -> list[int]:
    return tokenizer.apply_chat_template(
        chat, tools=tools or None, add_generation_prompt=True, return_dict=False
    )


def encode_example(example: Example, tokenizer: Any, limit: int | None = None) -> list[int]:
    """A document is cut at ``limit`` tokens, if there is one."""
    content, where = example.content, example.where
    if not isinstance(content, str) and not tokenizer.chat_template:
        raise ValueError(f"{where} is a chat, but the model's tokenizer has no chat template")
    record = example.record if isinstance(example.record, dict) else {}
    chat, tools = _as_chat(content), record.get("tools")
    try:
        tools = json.loads(tools) if tools and isinstance(tools, str) else tools  # as in ShareGPT
        if example.is_document:
            ids = tokenizer(content, truncation=limit is not None, max_length=limit).input_ids
        elif isinstance(content, str) and not tools:
            ids = encode(tokenizer, content)
        else:
            ids = _render(tokenizer, chat, tools)
    except Exception as error:  # A template can raise whatever it likes.
        raise ValueError(f"the tokenizer refused {where}: {error}") from error
    if tools and example.is_document:
        raise ValueError(f'{where} has tools, but its "text" goes into no chat template')
    if tools and renders_alike(ids, lambda: _render(tokenizer, chat)):
        raise ValueError(f"{where} has tools, but the model's chat template does not use tools")
    if chat[0]["role"] == "system":
        # Leaving it out would be no test, since it may equal the template's default.
        other = [{"role": "system", "content": f"Not {chat[0]['content']}"}, *chat[1:]]
        if renders_alike(ids, lambda: _render(tokenizer, other, tools)):
            raise ValueError(f"{where} has a system message, which the model's chat template drops")
    return ids


def renders_alike(rendered: object, render_changed: Callable[[], object]) -> bool:
    """Whether a chat template ignores a change. One that raises at it has noticed it."""
    try:
        return render_changed() == rendered
    except Exception:
        return False


def context_length(text_config: Any) -> int:
    """The most tokens of a prompt and its reply.

    Users add rotary scaling to a config and leave ``max_position_embeddings`` as it was. Releases
    with another kind of scaling, or with one for each type of layer, give the scaled length there.
    """
    length: int = text_config.max_position_embeddings
    match getattr(text_config, "rope_parameters", None):
        case {"rope_type": "yarn" | "linear" | "dynamic", "factor": factor, **rest} if factor:
            return max(length, int(factor * rest.get("original_max_position_embeddings", length)))
    return length


def room_for_reply(prompt: Sequence[int], context: int, where: str) -> int:
    """Raises if there is none, since a model writes nonsense beyond its context."""
    if len(prompt) >= context:
        raise ValueError(
            f"{where} has {len(prompt)} tokens, and must leave room for the reply in the context "
            f"of {context}"
        )
    return context - len(prompt)


def encode_for(model: str, examples: Sequence[Example]) -> list[list[int]]:
    """Reads no weights of that folder or hub name, so a bad line shows before the long load."""
    folder = Folder(model, {})
    context = context_length(folder.config)  # A missing model shows here.
    if (tokenizer := folder.tokenizer()) is None:
        raise ValueError(f"{model} has no tokenizer for the prompts")
    prompts = [encode_example(example, tokenizer) for example in examples]
    for example, prompt in zip(examples, prompts, strict=True):
        room_for_reply(prompt, context, example.where)
    return prompts
