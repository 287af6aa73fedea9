"""Refuses YAML that would exhaust the stack or, through aliases, the memory."""

from collections.abc import Iterable
from typing import Any

import yaml

MAX_BYTES, MAX_NESTING, MAX_VALUES = 1 << 20, 64, 100_000
MAX_SIZE = f"{MAX_BYTES >> 20} MiB"


def check(text: str) -> None:
    """Raises ValueError past a limit, and YAMLError for bad syntax."""
    try:
        _count(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except yaml.YAMLError:  # libyaml is many times faster, but refuses a few valid spellings
        _count(yaml.parse(text, yaml.SafeLoader))


def _count(events: Iterable[Any]) -> None:
    values = characters = 0
    started: list[tuple[str | None, int, int]] = []  # each open node's anchor, and the counts then
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in started):
                raise ValueError(f"an alias on line {_line(event)} lies inside its own anchor")
            more_values, more_characters = anchored.get(event.anchor, (0, 0))
            values, characters = values + more_values, characters + more_characters
        elif isinstance(event, yaml.NodeEvent):
            started.append((event.anchor, values, characters))
            values, characters = values + 1, characters + len(getattr(event, "value", ""))
        if len(started) > MAX_NESTING:
            raise ValueError(f"line {_line(event)} is nested more than {MAX_NESTING} deep")
        if values > MAX_VALUES:
            raise ValueError(f"there are more than {MAX_VALUES} values, with aliases written out")
        if characters > MAX_BYTES:
            raise ValueError(f"the file is larger than {MAX_SIZE}, with aliases written out")
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, values_before, characters_before = started.pop()
            anchored[anchor] = values - values_before, characters - characters_before


def _line(event: Any) -> int:
    return event.start_mark.line + 1
