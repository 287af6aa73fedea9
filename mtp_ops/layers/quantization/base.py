"""The interface of a weight format.

A format reads one ``quant_method``'s config, and turns a layer's tensors into a QuantizedMatrix.
It makes no modules, since the same ones multiply by, shard and save every such matrix.
"""

import abc
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch

from mtp_ops.layers.quantization.stored_layer import StoredLayer
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.quantize import WHOLE, Recipe


class WeightFormat(abc.ABC):
    """``settings`` is the ``quantization_config`` if that names this format, and is else empty.

    The format may still hold layers then, since formats mix in a file and a drafter's folder may
    have no config. The constructor raises ValueError, by name, for a setting that it cannot honour.
    """

    quant_method: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]  # These are all the tensors of a layer that it may read.

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    @abc.abstractmethod
    def recipe(self, module: str) -> Recipe | None:
        """Says how the config would quantise the module with this stored name, unless skipped."""

    @abc.abstractmethod
    def skips(self, module: str) -> bool:
        """Says whether the config lists the module as unquantised. Such lists can be wrong."""

    @abc.abstractmethod
    def holds(self, layer: StoredLayer) -> bool:
        """Says whether the names of the layer's parts show this format."""

    @abc.abstractmethod
    def shape(self, layer: StoredLayer) -> list[int]:
        """Returns ``[N, K]``. Raises ValueError if the parts disagree, or the config with them."""

    @abc.abstractmethod
    def matrix(self, layer: StoredLayer, device: torch.device) -> QuantizedMatrix:
        """Moves the parts to the device and unpacks them there. ``shape`` has checked them."""

    def declared(self, layer: StoredLayer, code_type: str) -> Recipe | None:
        """Returns the config's recipe, if any, for a layer that is stored with such codes."""
        recipe = self.recipe(layer.module)
        if recipe is None or recipe.code_type == code_type:
            return recipe
        if self.skips(layer.module):
            return None
        raise ValueError(
            f"{layer.module} is stored with {code_type} codes, but the quantization_config gives "
            f"it {recipe.code_type}"
        )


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
