"""Reads and writes the ``speculative_config`` block of a YAML options file, and keys beside it."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from mtp_ops.config.other_engines import ALIASES

_BLOCK = "speculative_config"
# TensorRT-LLM has these at the top level.
_BESIDE_BLOCK = ("enable_attention_dp", "enable_lm_head_tp_in_adp", "enable_lm_tp_in_adp")
# These mean something else at the top level of vLLM's files.
_GENERIC = ("model", "method")
_MAX_BYTES, _MAX_VALUES = 1 << 20, 100_000
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "none": None}


class _Loader(yaml.SafeLoader):
    """This is the pure Python loader, since deep nesting overflows the stack of libyaml's."""

    def scan_to_next_token(self) -> None:
        # JSON may be indented with tabs. As in libyaml, only YAML's indentation refuses them.
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        # PyYAML would take 010 for octal.
        return int(node.value) if _INTEGER.fullmatch(node.value) else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    pass


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
for _kind in (_Loader, _Dumper):  # A folder that is called None or 08 is written in quotes.
    _kind.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"[Nn]one$"), "Nn")
    _kind.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0[0-9]+$"), "0")


def read(path: str | os.PathLike[str], fields: Collection[str]) -> dict[str, Any]:
    """Returns the block's settings and those beside it. ``fields`` must not stand outside it.

    The rest of the file is only parsed, so its tags and values cannot get in the way.
    """
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError("the file is larger than 1 MiB, so is no options file")
    try:
        loader = _Loader(data)
        root = loader.get_single_node()
        _check_size(root)
        nodes = _our_nodes(loader, root, fields)
    except yaml.YAMLError as error:
        raise ValueError(f"this is not valid YAML in UTF-8 or UTF-16: {error}") from None
    return {key: _value(loader, key, node) for key, node in nodes.items()}


def format_text(settings: dict[str, Any]) -> str:
    document = {key: value for key, value in settings.items() if key in _BESIDE_BLOCK}
    document[_BLOCK] = {key: value for key, value in settings.items() if key not in _BESIDE_BLOCK}
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False)


def _check_size(root: yaml.Node | None) -> None:
    """A node counts each time that an alias leads to it, as it would in a merge or a message."""
    nodes, characters = [root], 0
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += itertools.chain.from_iterable(node.value)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif node:
            characters += len(node.value)
        if len(nodes) > _MAX_VALUES or characters > _MAX_BYTES:
            raise ValueError(
                f"with aliases written out, the file has more than {_MAX_VALUES} values or 1 MiB"
            )


def _our_nodes(loader: _Loader, root: Any, fields: Collection[str]) -> dict[str, yaml.Node]:
    top = _entries(loader, root, (_BLOCK, *_BESIDE_BLOCK))
    if (block := top.get(_BLOCK)) is None:
        raise ValueError(f"there is no top-level {_BLOCK} block")
    if not isinstance(block, yaml.MappingNode):
        raise ValueError(
            f"{_BLOCK} must be a block of keys, each indented with plain spaces and with one after "
            f"its colon; see line {block.start_mark.line + 1}. For no drafts, give max_draft_len: 0"
        )
    for start, _ in root.value:
        # YAML takes these for part of the next key, which would then be passed over.
        if str(start.value).startswith(("//", "/*", "\ufeff")) and not start.style:
            line = start.start_mark.line + 1
            raise ValueError(f"line {line} has a stray BOM, or a comment that needs a #")
    nodes = _entries(loader, block)
    for key, node in top.items():
        if key in _BESIDE_BLOCK:
            if key in nodes:
                raise ValueError(f"{key} is given 2 times")
            nodes[key] = node
        elif key not in _GENERIC and ALIASES.get(key, key) in fields:
            raise ValueError(f"{key} stands outside {_BLOCK}; indent it")
    return nodes


def _entries(loader: _Loader, node: Any, unique: Collection[str] | None = None) -> dict[str, Any]:
    """Returns a mapping's nodes by key. No key may repeat or, given ``unique``, none of those."""
    if not isinstance(node, yaml.MappingNode):
        return {}
    for key, count in Counter(str(key.value) for key, _ in node.value).items():
        if count > 1 and (unique is None or key in unique):
            raise ValueError(f"{key} is given {count} times")
    loader.flatten_mapping(node)
    return {str(key.value): value for key, value in node.value}


def _value(loader: _Loader, key: str, node: yaml.Node) -> Any:
    try:
        value = loader.construct_document(node)
    except Exception as error:  # PyYAML lets Python's own errors through.
        raise ValueError(f"the value of {key} is not valid YAML: {error}") from None
    if isinstance(value, dict) and value and all(each is None for each in value.values()):
        return list(value)  # YAML reads Python's set {1, 2} as keys without values.
    if not isinstance(value, str):
        return value
    if ALIASES.get(key, key) == "speculative_model":
        # JSON escapes some characters as two surrogates, which PyYAML leaves apart.
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    # Templates put every value in quotes, and PyYAML takes 6e-1 for text.
    if _INTEGER.fullmatch(value):
        return int(value)
    return float(value) if _FLOAT.fullmatch(value) else _WORDS.get(value.lower(), value)
