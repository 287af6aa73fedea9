"""NVIDIA's ModelOpt stores NVFP4 and FP8, and may choose between them for each layer."""

import fnmatch
from collections.abc import Mapping
from typing import Any

import torch

from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.float_codes import fp8_matrix, fp8_shape, nvfp4_matrix, nvfp4_shape
from mtp_ops.layers.quantization.settings import check_setting, lies_in, mappings_in, names_in
from mtp_ops.layers.quantization.stored_layer import FLOAT_DTYPES, StoredLayer
from mtp_ops.layers.quantization.window import Window
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.quantize import METHODS, NVFP4, WHOLE, Recipe

_TENSOR_FP8 = METHODS["fp8"]._replace(block=(WHOLE, WHOLE))
_RECIPES = {
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
    "fp8": _TENSOR_FP8,
    "fp8_per_channel_per_token": _TENSOR_FP8._replace(block=(1, WHOLE)),
    "fp8_pb_wo": METHODS["fp8"],
}
_MIXED = "mixed_precision"
_SCALE, _GLOBAL_SCALE = "weight_scale", "weight_scale_2"


class ModelOpt(WeightFormat):
    quant_method = "modelopt"
    parts = ("weight", _SCALE, _GLOBAL_SCALE)
    settings_files = ("hf_quant_config.json",)
    fp8_cache_is_optional = True  # Most releases add its scales, for engines that want one.

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._skipped = names_in(settings, "exclude_modules", "ignore")
        layers = mappings_in(settings, "quantized_layers")
        self._by_layer = {name: _recipe_of(each) for name, each in layers.items()}
        is_mixed = check_setting(settings, "quant_algo", [*_RECIPES, _MIXED, None]) == _MIXED
        self._recipe = None if is_mixed else _recipe_of(settings)

    @classmethod
    def settings_from(cls, file: Mapping[str, Any]) -> dict[str, Any] | None:
        own = file.get("quantization", file)
        return dict(own) if isinstance(own, dict) and "quant_algo" in own else None

    def recipe(self, module: str) -> Recipe | None:
        """A block of experts may be listed as a whole."""
        block = module.partition(".experts.")[0] + ".experts"
        return self._by_layer.get(module) or self._by_layer.get(block) or self._recipe

    def skips(self, module: str) -> bool:
        patterns = self._skipped
        return lies_in(module, patterns) or any(fnmatch.fnmatchcase(module, p) for p in patterns)

    def holds(self, layer: StoredLayer) -> bool:
        return _GLOBAL_SCALE in layer or (bool(self.settings) and _SCALE in layer)

    def shape(self, layer: StoredLayer) -> list[int]:
        if _is_nvfp4(layer):
            self.declared(layer, "e2m1")
            return nvfp4_shape(layer, "weight", _GLOBAL_SCALE)
        shape = fp8_shape(layer)
        layer.check_dtype(_SCALE, FLOAT_DTYPES)
        layer.check_scales(_SCALE, shape, self._fp8_block(layer))
        return shape

    def matrix(self, layer: StoredLayer, window: Window, device: torch.device) -> QuantizedMatrix:
        if _is_nvfp4(layer):
            return nvfp4_matrix(layer, "weight", layer.read(_GLOBAL_SCALE, device), window, device)
        return fp8_matrix(layer, _SCALE, self._fp8_block(layer), window, device)

    def _fp8_block(self, layer: StoredLayer) -> tuple[int, int]:
        return (self.declared(layer, "e4m3") or _TENSOR_FP8).block


def _is_nvfp4(layer: StoredLayer) -> bool:
    return _GLOBAL_SCALE in layer or layer.dtype("weight") == torch.uint8


def _recipe_of(settings: Mapping[str, Any]) -> Recipe | None:
    check_setting(settings, "pre_quant_scale", [False, None])
    check_setting(settings, "has_zero_point", [False, None])
    recipe = _RECIPES.get(check_setting(settings, "quant_algo", [*_RECIPES, None]))
    if recipe and recipe.block[1] != WHOLE:
        check_setting(settings, "group_size", [recipe.block[1], None])
    return recipe


FORMAT = ModelOpt
