"""The ``speculative_config`` block of a YAML options file, and a few keys beside it."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

BLOCK = "speculative_config"
# YAML 1.2 reads 6e-1 as a number; PyYAML wants a decimal point and a sign.
_EXPONENT = (
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"),
    "-+.0123456789",
)


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)


def read(path: str | os.PathLike[str], outside: Sequence[str]) -> dict[str, Any]:
    """The block's keys, and those of ``outside`` that stand at the top level.

    Other keys are only parsed, so their tags and values cannot get in the way.
    """
    try:
        loader = _Loader(Path(path).read_bytes())  # as bytes, it finds the encoding from a BOM
        found = _top_level(loader, [BLOCK, *outside])
        blocks = found.pop(BLOCK)
        if len(blocks) != 1:
            raise ValueError(f"there must be one top-level {BLOCK} block, found {len(blocks)}")
        if not isinstance(blocks[0], yaml.MappingNode):
            raise ValueError(f"{BLOCK} must be a block of keys, indented below it")
        for key, count in Counter(str(key.value) for key, _ in blocks[0].value).items():
            if count > 1:
                raise ValueError(f"{key} is given {count} times in {BLOCK}")
        settings = loader.construct_document(blocks[0])
        for key, nodes in found.items():
            if (count := len(nodes) + (key in settings)) > 1:
                raise ValueError(f"{key} is given {count} times")
            if nodes:
                settings[key] = loader.construct_document(nodes[0])
        return settings
    except yaml.YAMLError as error:
        raise ValueError(f"this is not valid YAML: {error}") from None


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
