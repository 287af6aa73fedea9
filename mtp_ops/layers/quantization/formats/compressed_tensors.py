"""compressed-tensors stores FP8, packed 4-bit integers and NVFP4, for groups of layers."""

from collections.abc import Mapping
from typing import Any

import torch

from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.float_codes import fp8_matrix, fp8_shape, nvfp4_matrix, nvfp4_shape
from mtp_ops.layers.quantization.settings import (
    block_in,
    check_setting,
    group_size_in,
    mappings_in,
    names_in,
    pattern_of,
)
from mtp_ops.layers.quantization.stored_layer import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    StoredLayer,
    blocks_under,
    in_blocks,
)
from mtp_ops.layers.quantization.window import Window
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.quantize import NVFP4, WHOLE, Recipe
from mtp_ops.runtime.sizes import ceil_div

CODE_TYPES = {("float", 8): "e4m3", ("int", 4): "uint4", ("float", 4): "e2m1"}
# The first of each is the one to write.
PACKINGS = {
    "e4m3": ["float-quantized", "naive-quantized"],
    "uint4": ["pack-quantized"],
    "e2m1": ["nvfp4-pack-quantized"],
}
_PACKED, _SCALE, _GLOBAL_SCALE = "weight_packed", "weight_scale", "weight_global_scale"
_SHAPE, _ZERO_POINT, _GROUPS = "weight_shape", "weight_zero_point", "weight_g_idx"
_FOREIGN_PARTS = {
    "e4m3": [_GLOBAL_SCALE, _ZERO_POINT, _GROUPS],
    "uint4": ["weight", _GLOBAL_SCALE],
    "e2m1": ["weight", _ZERO_POINT, _GROUPS],
}


class CompressedTensors(WeightFormat):
    quant_method = "compressed-tensors"
    parts = ("weight", _PACKED, _SCALE, _GLOBAL_SCALE, _SHAPE, _ZERO_POINT, _GROUPS)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._ignored = names_in(settings, "ignore")
        self._groups: dict[str, Mapping[str, Any]] = {
            target: {"format": settings.get("format")} | {k: v for k, v in group.items() if v}
            for group in mappings_in(settings, "config_groups").values()
            for target in names_in(group, "targets")
            if group.get("weights")
        }
        self._recipes = {target: _recipe_of(group) for target, group in self._groups.items()}
        self._patterns = sorted(target for target in self._groups if target.startswith("re:"))

    def recipe(self, module: str) -> Recipe | None:
        return self._recipes.get(self._target_of(module))

    def skips(self, module: str) -> bool:
        return any(_matches(name, module) for name in self._ignored)

    def holds(self, layer: StoredLayer) -> bool:
        return _PACKED in layer or (_SCALE in layer and "weight_scale_2" not in layer)

    def shape(self, layer: StoredLayer) -> list[int]:
        code_type = _code_type(layer)
        recipe = self.declared(layer, code_type)
        for part in _FOREIGN_PARTS[code_type]:
            if part in layer:
                raise ValueError(f"{layer.name(part)} has no meaning beside {code_type} codes")
        if code_type == "e2m1":
            return nvfp4_shape(layer, _PACKED, _GLOBAL_SCALE)
        shape = fp8_shape(layer) if code_type == "e4m3" else _packed_shape(layer)
        layer.check_dtype(_SCALE, FLOAT_DTYPES)
        block = self._block(layer, shape)
        layer.check_scales(_SCALE, shape, block)
        if code_type == "uint4":
            self._check_integers(layer, shape, block, recipe)
        return shape

    def matrix(self, layer: StoredLayer, window: Window, device: torch.device) -> QuantizedMatrix:
        code_type = _code_type(layer)
        if code_type == "e2m1":
            divisor = layer.read(_GLOBAL_SCALE, device).double()
            return nvfp4_matrix(layer, _PACKED, divisor.reciprocal(), window, device)
        shape = self.shape(layer)
        block = self._block(layer, shape)
        if code_type == "e4m3":
            return fp8_matrix(layer, _SCALE, block, window, device)
        zero_points = groups = None
        if _GROUPS in layer:
            groups = layer.read(_GROUPS, device)
            groups = None if (groups == -1).all() else groups  # The library starts them at -1.
        blocks = blocks_under(window, shape, block, groups is not None)
        if _ZERO_POINT in layer:
            own = blocks._replace(rows=window.rows)
            zero_points = layer.read_nibbles(_ZERO_POINT, device, own, packed=0)
        return in_blocks(
            "uint4",
            layer.read_nibbles(_PACKED, device, window, packed=1),
            layer.read_scales(_SCALE, device, shape, block, blocks),
            block,
            window,
            zero_points=zero_points,
            groups=groups,
        )

    def _target_of(self, module: str) -> str:
        """As in the library, a module's name goes before a pattern, and that before a class."""
        if module in self._groups:
            return module
        return next((each for each in self._patterns if _matches(each, module)), _class_of(module))

    def _block(self, layer: StoredLayer, shape: list[int]) -> tuple[int, int]:
        recipe = self.declared(layer, _code_type(layer))
        return recipe.block if recipe else _evident_block(layer, shape)

    def _check_integers(
        self, layer: StoredLayer, shape: list[int], block: tuple[int, int], recipe: Recipe | None
    ) -> None:
        rows, columns = shape
        if recipe and recipe.has_zero_points != (_ZERO_POINT in layer):
            raise ValueError(
                f"the quantization_config has symmetric={not recipe.has_zero_points}, but "
                f"{layer.module}.{_ZERO_POINT} is {'stored' if _ZERO_POINT in layer else 'missing'}"
            )
        if _ZERO_POINT in layer:
            grid = ceil_div(rows, 8), ceil_div(columns, block[1])
            layer.check(_ZERO_POINT, [torch.int32], grid, "a zero point for each row and group")
        weights: Any = self._groups[self._target_of(layer.module)]["weights"] if recipe else {}
        if _GROUPS in layer or weights.get("actorder") in ("group", "dynamic", True):
            layer.check(_GROUPS, INDEX_DTYPES, [columns], "a group for each column")


def _recipe_of(group: Mapping[str, Any]) -> Recipe:
    if not isinstance(weights := group["weights"], dict):
        raise ValueError(f"weights must be a mapping, got {weights!r}")
    number, bits = check_setting(weights, "type", ["int", "float"], "int"), weights.get("num_bits")
    if not isinstance(bits, int) or (number, bits) not in CODE_TYPES:
        raise ValueError(
            f"weights of type {number!r} with num_bits={bits!r} are not supported; they must be "
            f"FP8, 4-bit integers or NVFP4"
        )
    code_type = CODE_TYPES[number, bits]
    check_setting(group, "format", [*PACKINGS[code_type], "mixed-precision", None])
    allowed = [True, False] if code_type == "uint4" else [True]
    is_symmetric = check_setting(weights, "symmetric", allowed, True)
    if code_type == "e2m1":
        check_setting(weights, "group_size", NVFP4.block[1:])
        return NVFP4
    strategies = ["tensor", "channel", "group", *["block"] * (code_type == "e4m3")]
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = check_setting(weights, "strategy", strategies, implied)
    if strategy == "block":
        return Recipe(code_type, block_in(weights, "block_structure"))
    width = group_size_in(weights) if strategy == "group" else WHOLE
    return Recipe(code_type, (WHOLE if strategy == "tensor" else 1, width), not is_symmetric)


def _matches(target: str, module: str) -> bool:
    if target.startswith("re:"):
        return pattern_of(target.removeprefix("re:")).match(module) is not None
    return target in (module, _class_of(module))


def _class_of(module: str) -> str:
    return "Embedding" if module.endswith("embed_tokens") else "Linear"


def _code_type(layer: StoredLayer) -> str:
    if _PACKED not in layer:
        return "e4m3"
    return "e2m1" if layer.dtype(_PACKED) == torch.uint8 else "uint4"


def _packed_shape(layer: StoredLayer) -> list[int]:
    """The last word of a row may be part empty, so only ``weight_shape`` has the width."""
    layer.check(_SHAPE, INDEX_DTYPES, [2], "a matrix")
    rows, columns = shape = layer.read(_SHAPE, torch.device("cpu")).tolist()
    reason = f"a {_SHAPE} of {shape} in 4 bits"
    layer.check(_PACKED, [torch.int32], [rows, ceil_div(columns, 8)], reason)
    return shape


def _evident_block(layer: StoredLayer, shape: list[int]) -> tuple[int, int]:
    """Without a config, the scales must divide the matrix evenly, into sizes of a power of two."""
    grid = [*layer.shape(_SCALE), 1, 1][:2]
    height, width = (
        WHOLE if count <= 1 else size // count for size, count in zip(shape, grid, strict=True)
    )
    if any(
        step != WHOLE and (step * count != size or step.bit_count() != 1)
        for step, count, size in zip((height, width), grid, shape, strict=True)
    ):
        raise ValueError(
            f"{layer.name(_SCALE)} has shape {layer.shape(_SCALE)}, and no quantization_config "
            f"says how that divides {shape}"
        )
    return height, width


FORMAT = CompressedTensors
