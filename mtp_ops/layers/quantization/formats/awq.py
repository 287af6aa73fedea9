"""AWQ packs the 4-bit codes of eight outputs into a word, with zero points for groups of inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.settings import check_setting, group_size_in, names_in
from mtp_ops.layers.quantization.stored_layer import FLOAT_DTYPES, StoredLayer, in_blocks, nibbles
from mtp_ops.layers.quantization.window import Window, shifted, units_of
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.quantize import Recipe
from mtp_ops.runtime.sizes import ceil_div

_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class Awq(WeightFormat):
    quant_method = "awq"
    parts = ("qweight", "qzeros", "scales")
    settings_files = ("quant_config.json", "quantize_config.json")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        check_setting(settings, "bits", [4], 4)
        for key in ("version", "format", "checkpoint_format"):
            check_setting(settings, key, ["gemm", None])
        if settings.get("backend") == "llm-awq":
            raise ValueError("the backend 'llm-awq' has a packing of its own")
        self._skipped = names_in(settings, "modules_to_not_convert")
        self._recipe = Recipe("uint4", (1, group_size_in(settings, 128)), True, torch.float16)

    @classmethod
    def settings_from(cls, file: Mapping[str, Any]) -> dict[str, Any] | None:
        if file.get("quant_method") != cls.quant_method and "w_bit" not in file:
            return None
        return {_OLD_KEYS.get(key, key): value for key, value in file.items()}

    def recipe(self, module: str) -> Recipe:
        return self._recipe

    def skips(self, module: str) -> bool:
        return any(name in module for name in self._skipped)

    def holds(self, layer: StoredLayer) -> bool:
        """Other packings have the same names, so only a config can tell them apart."""
        return bool(self.settings) and "qweight" in layer

    def shape(self, layer: StoredLayer) -> list[int]:
        columns, words = layer.matrix_shape("qweight", [torch.int32])
        groups = ceil_div(columns, self._recipe.block[1])
        reason = f"AWQ's qweight of {[columns, words]}, with the config's group_size,"
        layer.check("scales", FLOAT_DTYPES, [groups, 8 * words], reason)
        layer.check("qzeros", [torch.int32], [groups, words], reason)
        return [8 * words, columns]

    def matrix(self, layer: StoredLayer, window: Window, device: torch.device) -> QuantizedMatrix:
        (rows, columns), block = window, self._recipe.block
        groups = window.blocks(block).columns
        codes = _by_output(layer, "qweight", columns, rows, device)
        zero_points = _by_output(layer, "qzeros", groups, rows, device)
        scales = layer.read("scales", device, groups, rows).T
        return in_blocks("uint4", codes, scales, block, window, zero_points=zero_points)


def _by_output(
    layer: StoredLayer, part: str, inputs: slice, outputs: slice, device: torch.device
) -> Tensor:
    """A word holds its four even outputs, and then the odd ones."""
    words = units_of(outputs, 8)
    codes = nibbles(layer.read(part, device, inputs, words)).unflatten(1, (-1, 2, 4))
    return codes.mT.flatten(1).T[shifted(outputs, -8 * words.start)]


FORMAT = Awq
