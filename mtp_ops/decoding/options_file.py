"""The ``speculative_config`` block of a YAML options file."""

import os
import re
from collections import Counter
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


def read_block(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Other keys are only parsed, so their tags and values cannot get in the way."""
    try:
        loader = _Loader(Path(path).read_bytes())  # as bytes, it finds the encoding from a BOM
        blocks = []
        while loader.check_node():
            root = loader.get_node()
            if isinstance(root, yaml.MappingNode):
                own = [value for key, value in root.value if key.value == BLOCK]
                loader.flatten_mapping(root)
                blocks += own or [value for key, value in root.value if key.value == BLOCK][-1:]
        if len(blocks) != 1:
            raise ValueError(f"there must be one top-level {BLOCK} block, found {len(blocks)}")
        if not isinstance(blocks[0], yaml.MappingNode):
            raise ValueError(f"{BLOCK} must be a block of keys, indented below it")
        for key, count in Counter(str(key.value) for key, _ in blocks[0].value).items():
            if count > 1:
                raise ValueError(f"{key} is given {count} times in {BLOCK}")
        return loader.construct_document(blocks[0])
    except yaml.YAMLError as error:
        raise ValueError(f"this is not valid YAML: {error}") from None


def format_block(settings: dict[str, Any]) -> str:
    return yaml.dump({BLOCK: settings}, Dumper=_Dumper, sort_keys=False)
