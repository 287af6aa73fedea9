"""Reads the entries of a ``quantization_config``. A wrong one raises ValueError, by its name."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from mtp_ops.ops.quantized.quantize import WHOLE

_UNSUPPORTED = {
    "transform_config": "rotations",
    "rotation": "rotations",
    "sparsity_config": "sparse weights",
}
_CACHE_SETTINGS = ("kv_cache_scheme", "kv_cache_quant_algo")


def check_only_weights_change(settings: Mapping[str, Any], fp8_cache_is_optional: bool) -> None:
    """Tools copy one another's keys, so these are refused under every ``quant_method``."""
    for key, what in _UNSUPPORTED.items():
        if settings.get(key):
            raise ValueError(f"it has a {key}, and {what} are not supported")
    for key in _CACHE_SETTINGS:
        if (scheme := settings.get(key)) and not (fp8_cache_is_optional and _is_fp8(scheme)):
            raise ValueError(
                f"its {key} is {scheme!r}, which rounds keys and values; to keep them in the "
                f"model's dtype instead, remove that setting"
            )


def _is_fp8(scheme: object) -> bool:
    if isinstance(scheme, dict):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme).lower() == "fp8"


def check_setting(
    settings: Mapping[str, Any], key: str, allowed: Collection[Any], default: Any = None
) -> Any:
    """Returns the setting, or the default if it is absent or null. Text is put in lower case."""
    given = default if settings.get(key) is None else settings[key]
    value = given.lower() if isinstance(given, str) else given
    if value not in tuple(allowed):
        expected = " or ".join(repr(each) for each in allowed if each is not None)
        raise ValueError(f"{key} must be {expected or 'absent'}, got {given!r}")
    return value


def group_size_in(settings: Mapping[str, Any], default: int | None = None) -> int:
    size = settings.get("group_size", default)
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise ValueError(f"group_size must be a positive integer or -1, got {size!r}")
    return WHOLE if size == -1 else size


def block_in(settings: Mapping[str, Any], key: str) -> tuple[int, int]:
    match block := settings.get(key):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise ValueError(f"{key} must be two positive integers, got {block!r}")


def names_in(settings: Mapping[str, Any], *keys: str) -> list[str]:
    """Joins the lists of modules under these keys."""
    names = []
    for key in keys:
        given = settings.get(key) or []
        if not isinstance(given, list) or not all(isinstance(name, str) for name in given):
            raise ValueError(f"{key} must be a list of names, got {given!r}")
        names += given
    return names


def mappings_in(settings: Mapping[str, Any], key: str) -> dict[str, dict[str, Any]]:
    given = settings.get(key) or {}
    if not isinstance(given, dict) or not all(isinstance(each, dict) for each in given.values()):
        raise ValueError(f"{key} must map names to mappings, got {given!r}")
    return given


def pattern_of(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from error


def lies_in(module: str, names: Collection[str]) -> bool:
    """A name stands for each module that has it as whole parts of its path."""
    return any(f".{name.strip('.')}." in f".{module}." for name in names)
