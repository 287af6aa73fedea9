"""The ``speculative_config`` block of a YAML options file, and a few keys beside it."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

BLOCK = "speculative_config"
MAX_BYTES, MAX_NESTING, MAX_VALUES = 1 << 20, 64, 100_000
# YAML 1.2 reads 6e-1 as a number; PyYAML wants a decimal point and a sign.
_EXPONENT = (
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"),
    "-+.0123456789",
)
_NUMBER_OR_FLAG = re.compile(r"-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?|true|false", re.IGNORECASE)


class _Loader(yaml.SafeLoader):
    """Refuses what would exhaust the stack or, through aliases, the memory."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ValueError(f"line {self.line + 1} is nested more than {MAX_NESTING} deep")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and node not in self._sizes:
            raise ValueError(f"an alias on line {self.line + 1} lies inside its own anchor")
        self._values += self._sizes[node] if is_alias else 1
        self._sizes[node] = self._values - before
        if self._values > MAX_VALUES:
            raise ValueError(f"there are more than {MAX_VALUES} values, with aliases written out")
        return node


class _Dumper(yaml.SafeDumper):
    pass


_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)


def read(
    path: str | os.PathLike[str],
    outside: Sequence[str],
    inside: Sequence[str],
    text_keys: Sequence[str],
) -> dict[str, Any]:
    """The block's keys, and those of ``outside`` that stand at the top level.

    Other keys are only parsed, so their tags and values cannot get in the way. Keys of
    ``inside`` are refused there. Quoted values of ``text_keys`` stay text.
    """
    try:
        loader = _Loader(_text_of(path))
        found = _top_level(loader, [BLOCK, *outside, *inside])
        blocks = found.pop(BLOCK)
        if len(blocks) != 1:
            raise ValueError(f"there must be one top-level {BLOCK} block, found {len(blocks)}")
        if not isinstance(blocks[0], yaml.MappingNode):
            raise ValueError(
                f"{BLOCK} must be a block of keys, each indented with plain spaces and with one "
                f"after its colon; see line {blocks[0].start_mark.line + 1}"
            )
        for key in inside:
            if found[key]:
                raise ValueError(f"{key} stands outside {BLOCK}; indent it")
        for key, count in Counter(str(key.value) for key, _ in blocks[0].value).items():
            if count > 1:
                raise ValueError(f"{key} is given {count} times in {BLOCK}")
        settings = loader.construct_document(blocks[0])
        for key, nodes in found.items():
            if (count := len(nodes) + (key in settings)) > 1:
                raise ValueError(f"{key} is given {count} times")
            if nodes:
                settings[key] = loader.construct_document(nodes[0])
    except yaml.YAMLError as error:
        raise ValueError(f"this is not valid YAML: {error}") from None
    return {
        key: _checked_text(key, value) if key in text_keys else _unquoted(value)
        for key, value in settings.items()
    }


def _text_of(path: str | os.PathLike[str]) -> str:
    """Bytes in another encoding, and tabs that do not indent, should harm only what they are in."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES >> 20} MiB, so is no options file")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    return re.sub(r"[^\r\n]+", lambda line: _without_inner_tabs(line[0]), text)


def _without_inner_tabs(line: str) -> str:
    """YAML allows them as spaces, but PyYAML does not."""
    content = line.lstrip(" \t")
    indented = len(line) - len(content) if content and content[0] != "#" else 0
    return line[:indented] + line[indented:].replace("\t", " ")


def _checked_text(key: str, value: object) -> object:
    if isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value:
        raise ValueError(f"{key} has bytes that are not UTF-8; save the file as UTF-8")
    return value


def _unquoted(value: object) -> object:
    """Templates put numbers and flags in quotes, and Python's users write None."""
    if value in ("None", "none"):
        return None
    if isinstance(value, str) and _NUMBER_OR_FLAG.fullmatch(value):
        return _Loader(value.lower()).get_single_data()
    return value


def _top_level(loader: _Loader, names: list[str]) -> dict[str, list[yaml.Node]]:
    """Each name's values, over all documents. One that is merged in yields to a document's own."""

    def values(root: yaml.MappingNode, name: str) -> list[yaml.Node]:
        return [value for key, value in root.value if key.value == name]

    found: dict[str, list[yaml.Node]] = {name: [] for name in names}
    while loader.check_node():
        root = loader.get_node()
        if isinstance(root, yaml.MappingNode):
            own = {name: values(root, name) for name in names}
            loader.flatten_mapping(root)
            for name in names:
                found[name] += own[name] or values(root, name)[-1:]
    return found


def format_text(settings: dict[str, Any], outside: Sequence[str]) -> str:
    document = {key: value for key, value in settings.items() if key in outside}
    document[BLOCK] = {key: value for key, value in settings.items() if key not in outside}
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False)
