"""FP8, as DeepSeek-V3 stores it, has e4m3 codes and a scale for each block or for the tensor."""

from collections.abc import Mapping
from typing import Any

import torch

from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.float_codes import fp8_matrix, fp8_shape
from mtp_ops.layers.quantization.settings import (
    block_in,
    check_setting,
    lies_in,
    names_in,
)
from mtp_ops.layers.quantization.stored_layer import FLOAT_DTYPES, StoredLayer
from mtp_ops.layers.quantization.window import Window
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.quantize import METHODS, WHOLE, Recipe

_INVERSE = "weight_scale_inv"  # It multiplies, despite its name.


class Fp8(WeightFormat):
    quant_method = "fp8"
    parts = ("weight", _INVERSE, "weight_scale")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        check_setting(settings, "fmt", ["e4m3", "float8_e4m3fn", None])
        check_setting(settings, "expert_dtype", ["fp8", None])
        self._scale_format = check_setting(settings, "scale_fmt", ["float", "ue8m0", None])
        self._skipped = names_in(settings, "modules_to_not_convert", "ignored_layers")
        self._recipe = METHODS["fp8"]
        if settings.get("weight_block_size") is not None:
            self._recipe = self._recipe._replace(block=block_in(settings, "weight_block_size"))
        elif settings:
            self._recipe = self._recipe._replace(block=(WHOLE, WHOLE))

    def recipe(self, module: str) -> Recipe:
        return self._recipe

    def skips(self, module: str) -> bool:
        return lies_in(module, self._skipped)

    def holds(self, layer: StoredLayer) -> bool:
        has_one_scale = "weight_scale" in layer and "weight_scale_2" not in layer
        return _INVERSE in layer or (has_one_scale and "weight" in layer)

    def shape(self, layer: StoredLayer) -> list[int]:
        shape, part = fp8_shape(layer), _scale_part(layer)
        # Only the config can say that plain bytes are exponents.
        as_bytes = [torch.uint8] if self._scale_format == "ue8m0" else []
        layer.check_dtype(part, (*FLOAT_DTYPES, torch.float8_e8m0fnu, *as_bytes))
        layer.check_scales(part, shape, self._recipe.block)
        return shape

    def matrix(self, layer: StoredLayer, window: Window, device: torch.device) -> QuantizedMatrix:
        return fp8_matrix(layer, _scale_part(layer), self._recipe.block, window, device)


def _scale_part(layer: StoredLayer) -> str:
    if _INVERSE in layer and "weight_scale" in layer:
        raise ValueError(f"{layer.module} has both a weight_scale and a {_INVERSE}")
    return _INVERSE if _INVERSE in layer else "weight_scale"


FORMAT = Fp8
