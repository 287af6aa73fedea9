"""The interface of a weight format.

A format reads one ``quant_method``'s config, and turns a layer's tensors into a QuantizedMatrix.
It makes no modules, since the same ones multiply by, shard and save every such matrix.
"""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from mtp_ops.layers.quantization.stored_layer import StoredLayer
from mtp_ops.layers.quantization.window import Window
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.quantize import Recipe


class WeightFormat(abc.ABC):
    """``settings`` is the ``quantization_config`` if that names this format, and is else empty.

    The format may still hold layers then, since formats mix in a file and a drafter's folder may
    have no config. The constructor raises ValueError, by name, for a setting that it cannot honour.
    """

    quant_method: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]  # These are all the tensors of a layer that it may read.
    settings_files: ClassVar[tuple[str, ...]] = ()  # Its tools write these beside config.json.
    fp8_cache_is_optional: ClassVar[bool] = False  # Otherwise a config with one is refused.

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    @classmethod
    def settings_from(cls, file: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns the settings in one of ``settings_files``, or None if they are another's."""
        return None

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
    def matrix(self, layer: StoredLayer, window: Window, device: torch.device) -> QuantizedMatrix:
        """Reads what the window needs, and unpacks it on the device. ``shape`` has checked it."""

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
