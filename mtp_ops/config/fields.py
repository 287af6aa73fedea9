"""Declares dataclass fields that carry their own check, and the checks for a config."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Collection
from typing import Any

from mtp_ops.ops.tree.draft_tree import DraftTree
from mtp_ops.ops.tree.tree_arguments import MAX_BRANCHING
from mtp_ops.runtime import checks

# A check takes the name for its errors and a value, and returns the value in its normal form.
Check = Callable[[str, Any], Any]

# vLLM has a name for each family's MTP layers, such as deepseek_mtp. Ours follow from the model.
_FAMILYS_MTP = re.compile(r"\w+_mtp", re.IGNORECASE)
_OTHER_TYPE_NAMES = {
    "ngram_gpu": "NGram", "[ngram]": "NGram", "draft_model": "DraftTarget",
    "draft_target": "DraftTarget", "dspark": "DFlash", "dflash2": "DFlash",
}  # fmt: skip


def field(default: Any, check: Callable[..., Any], **arguments: Any) -> Any:
    """Declares a field. If its default is None, then None passes without the check."""

    def bound(name: str, value: Any) -> Any:
        return None if value is None and default is None else check(name, value, **arguments)

    return dataclasses.field(default=default, metadata={"check": bound})


@functools.cache
def checks_of(kind: Any) -> dict[str, Check]:
    return {each.name: each.metadata["check"] for each in dataclasses.fields(kind)}


def one_of(name: str, value: object, options: Collection[str], reason: str = "") -> str:
    """Returns the option that the value spells, in any letter case."""
    for option in options:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    message = f"{name} must be {' or '.join(map(repr, options))}, or left out, got {value!r}"
    raise ValueError(f"{message}: {reason}" if reason else message)


def one_of_or_off(name: str, value: object, options: Collection[str]) -> str | None:
    """YAML reads ``off`` as False."""
    is_off = value is None or value is False
    return None if is_off else one_of(name, value, options, "None turns it off")


def drafter_type(name: str, value: object, options: Collection[str]) -> str:
    is_mtp = isinstance(value, str) and _FAMILYS_MTP.fullmatch(value)
    other = _OTHER_TYPE_NAMES.get(value.lower(), value) if isinstance(value, str) else value
    return "MTP" if is_mtp else one_of(name, other, options)


def probability_gap(name: str, value: object) -> float:
    gap = checks.number(name, value)
    if not 0 <= gap <= 1:
        raise ValueError(f"{name} is a gap in probability, so must be from 0 to 1, got {value}")
    return gap


def folder_or_hub_name(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be a folder or a hub name, got {value!r}")
    return os.fspath(value)


def layer_set(name: str, value: object) -> tuple[int, ...]:
    """Returns the layers in rising order, since the order in which they stand means nothing."""
    if not isinstance(value, list | tuple | set) or not value:
        raise TypeError(f"{name} must be a list of layers, got {value!r}")
    layers = sorted(checks.integer(name, layer) for layer in value)
    if len(set(layers)) < len(layers):
        raise ValueError(f"{name} must name each layer once, got {layers}")
    return tuple(layers)


def tree_choices(name: str, value: Any, max_depth: int) -> tuple[tuple[int, ...], ...]:
    """Returns the choices in node order. Command lines and some files give them as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
        tree = DraftTree.from_choices(value.choices if isinstance(value, DraftTree) else value)
    except (TypeError, ValueError, RecursionError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be a tree such as [[0], [0, 0], [1]]: {error}") from None
    if not 1 <= tree.max_depth <= max_depth:
        raise ValueError(f"{name} must be from 1 to {max_depth} deep, got {tree.max_depth}")
    if max(tree.ranks) >= MAX_BRANCHING:
        raise ValueError(f"{name} must have ranks below {MAX_BRANCHING}, got {max(tree.ranks)}")
    return tuple(map(tuple, tree.choices))
