"""The ``speculative_config`` block of a YAML options file, and a few keys beside it."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mtp_ops.config import yaml_limits

BLOCK = "speculative_config"
# YAML 1.2 reads 6e-1 as a number; PyYAML wants a decimal point and a sign.
_EXPONENT = (
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+$"),
    "-+.0123456789",
)
# YAML 1.2 reads 010 as ten; PyYAML takes it for octal.
_ZERO_PADDED = ("tag:yaml.org,2002:int", re.compile(r"^[-+]?0[0-9_]+$"), "-+0")
# As Python's users write it. In quotes it can still be a folder's name.
_NONE = ("tag:yaml.org,2002:null", re.compile(r"^[Nn]one$"), "Nn")
_NUMBER_OR_FLAG = re.compile(r"-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?|true|false", re.IGNORECASE)


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, ValueError):  # from text that does not fit its tag
            kind, line = node.tag.rpartition(":")[2], node.start_mark.line + 1
            raise yaml.YAMLError(f"the value on line {line} is no valid {kind}") from None

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        if _ZERO_PADDED[1].match(node.value):
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    pass


_Loader.add_constructor(_ZERO_PADDED[0], _Loader.construct_integer)
for _resolver in (_EXPONENT, _ZERO_PADDED, _NONE):
    _Loader.add_implicit_resolver(*_resolver)
    _Dumper.add_implicit_resolver(*_resolver)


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
        text = _text_of(path)
        yaml_limits.check(text)
        loader = _Loader(text)
        found = _top_level(loader, [BLOCK, *outside, *inside])
        blocks = found.pop(BLOCK)
        if len(blocks) != 1:
            raise ValueError(f"there must be one top-level {BLOCK} block, found {len(blocks)}")
        if blocks[0].tag == _NONE[0] and blocks[0].value:
            raise ValueError(f"{BLOCK} is {blocks[0].value}; for no drafts, give max_draft_len: 0")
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
        key: _checked_text(key, value) if key in text_keys else _as_meant(value)
        for key, value in settings.items()
    }


def _text_of(path: str | os.PathLike[str]) -> str:
    """Bytes in another encoding, and tabs that do not indent, should harm only what they are in."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(yaml_limits.MAX_BYTES + 1)
    if len(data) > yaml_limits.MAX_BYTES:
        raise ValueError(f"the file is larger than {yaml_limits.MAX_SIZE}, so is no options file")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8", "replace")
    text = re.sub(r"(?<![^\r\n])\ufeff+", "", text)  # joined files have a BOM for each part
    if text.lstrip().startswith("{"):  # JSON, where nothing depends on indentation
        return text.replace("\t", " ")
    return re.sub(r"[^\r\n]+", lambda line: _without_inner_tabs(line[0]), text)


def _without_inner_tabs(line: str) -> str:
    """YAML allows them as spaces, but PyYAML does not."""
    content = line.lstrip(" \t")
    indented = len(line) - len(content) if content and content[0] != "#" else 0
    return line[:indented] + line[indented:].replace("\t", " ")


def _checked_text(key: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    if "\N{REPLACEMENT CHARACTER}" in value:
        raise ValueError(f"{key} has bytes that are not UTF-8; save the file as UTF-8")
    # JSON escapes some characters as two surrogates, which PyYAML leaves apart.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _as_meant(value: object) -> object:
    """Templates put every value in quotes, and YAML reads Python's {1, 2} as keys alone."""
    if value in ("None", "none"):
        return None
    if isinstance(value, dict) and value and all(each is None for each in value.values()):
        return list(value)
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
            _refuse_foreign_comments(root)
            own = {name: values(root, name) for name in names}
            loader.flatten_mapping(root)
            for name in names:
                found[name] += own[name] or values(root, name)[-1:]
    return found


def _refuse_foreign_comments(root: yaml.MappingNode) -> None:
    """YAML takes one for the start of the next key, which would then be passed over."""
    for key, _ in root.value:
        if isinstance(key, yaml.ScalarNode) and not key.style and key.value[:2] in ("//", "/*"):
            line = key.start_mark.line + 1
            raise ValueError(f"line {line} has a comment with {key.value[:2]}; start it with #")


def format_text(settings: dict[str, Any], outside: Sequence[str]) -> str:
    document = {key: value for key, value in settings.items() if key in outside}
    document[BLOCK] = {key: value for key, value in settings.items() if key not in outside}
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False)
