"""GPTQ packs the 4-bit codes of eight inputs into a word. Its groups of inputs may be shuffled."""

from collections.abc import Mapping
from typing import Any

import torch

from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.settings import (
    check_setting,
    group_size_in,
    mappings_in,
    pattern_of,
)
from mtp_ops.layers.quantization.stored_layer import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    StoredLayer,
    blocks_under,
    in_blocks,
    nibbles,
)
from mtp_ops.layers.quantization.window import Window, shifted, units_of
from mtp_ops.ops.quantized.matrix import SYMMETRIC_ZERO_POINT, QuantizedMatrix, groups_of
from mtp_ops.ops.quantized.quantize import Recipe
from mtp_ops.runtime.sizes import ceil_div

# The first version subtracts this from each word of zero points, so that a 0 borrows from the next.
_ONES = 0x11111111
_MIN_AVERAGED_WEIGHTS, _AVERAGE_TOLERANCE = 1 << 16, 0.1
_SKIP, _OVERRIDE = "-:", "+:"


class Gptq(WeightFormat):
    quant_method = "gptq"
    parts = ("qweight", "qzeros", "scales", "g_idx")
    settings_files = ("quantize_config.json", "quant_config.json")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        versions = {
            check_setting(settings, key, ["gptq", "gptq_v2", None])
            for key in ("checkpoint_format", "format")
        }
        if versions == {"gptq", "gptq_v2"}:
            raise ValueError("checkpoint_format and format name different versions")
        self._version = "gptq_v2" if "gptq_v2" in versions else "gptq"
        check_setting(settings, "is_marlin_format", [False, None])
        check_setting(settings, "pack_dtype", ["int32", None])
        check_setting(settings, "adapter", [None])
        self._dynamic = [
            (pattern_of(text.removeprefix(_SKIP).removeprefix(_OVERRIDE)), text, overrides)
            for text, overrides in mappings_in(settings, "dynamic").items()
        ]
        for overrides in ({}, *(each for _, _, each in self._dynamic)):
            _recipe_of({**settings, **overrides})

    @classmethod
    def settings_from(cls, file: Mapping[str, Any]) -> dict[str, Any] | None:
        is_own = file.get("quant_method", cls.quant_method) == cls.quant_method and "bits" in file
        return dict(file) if is_own else None

    def recipe(self, module: str) -> Recipe:
        return _recipe_of(self._settings_of(module))

    def skips(self, module: str) -> bool:
        return self._rule_of(module)[0].startswith(_SKIP)

    def holds(self, layer: StoredLayer) -> bool:
        """Only a config says which version the zero points have."""
        return bool(self.settings) and "qweight" in layer

    def shape(self, layer: StoredLayer) -> list[int]:
        words, rows = layer.matrix_shape("qweight", [torch.int32])
        columns = 8 * words
        reason = f"GPTQ's qweight of {[words, rows]}, with the config's bits and group_size,"
        if "g_idx" in layer or self._settings_of(layer.module).get("desc_act"):
            if [ceil_div(size, 8) for size in layer.shape("g_idx")] == [words]:
                [columns] = layer.shape("g_idx")  # The last word may be part empty.
            layer.check("g_idx", INDEX_DTYPES, [columns], reason)
        groups = ceil_div(columns, self.recipe(layer.module).block[1])
        layer.check("scales", FLOAT_DTYPES, [groups, rows], reason)
        layer.check("qzeros", [torch.int32], [groups, ceil_div(rows, 8)], reason)
        return [rows, columns]

    def matrix(self, layer: StoredLayer, window: Window, device: torch.device) -> QuantizedMatrix:
        (rows, columns), recipe = window, self.recipe(layer.module)
        groups = _shuffled_groups(layer, recipe.block[1], device)
        blocks = blocks_under(window, self.shape(layer), recipe.block, groups is not None)
        own_groups, own_words = blocks.columns, units_of(rows, 8)
        words = layer.read("qzeros", device, own_groups, own_words)
        zero_points = nibbles(words + _ONES if self._version == "gptq" else words).T
        zero_points = zero_points[shifted(rows, -8 * own_words.start)]
        if not recipe.has_zero_points and (zero_points != SYMMETRIC_ZERO_POINT).any():
            raise ValueError(
                f"the config has sym=True, but read with checkpoint_format={self._version!r} its "
                f"qzeros are not all {SYMMETRIC_ZERO_POINT}; one of those settings is wrong"
            )
        matrix = in_blocks(
            "uint4",
            layer.read_nibbles("qweight", device, Window(columns, rows), packed=0).T,
            layer.read("scales", device, own_groups, rows).T,
            recipe.block,
            window,
            zero_points=zero_points,
            groups=groups,
        )
        if recipe.has_zero_points:
            self._check_version(matrix, zero_points)
        return matrix

    def _check_version(self, matrix: QuantizedMatrix, zero_points: torch.Tensor) -> None:
        """A large layer's weights average near zero, and under the wrong version one step off."""
        if matrix.codes.numel() < _MIN_AVERAGED_WEIGHTS:
            return
        own_zero = zero_points.float().mean(0)[matrix.groups].mean()
        average = float(matrix.codes.mean(dtype=torch.float32) - own_zero)
        if abs(average - (-1 if self._version == "gptq" else 1)) < _AVERAGE_TOLERANCE:
            raise ValueError(
                f"read with checkpoint_format={self._version!r}, its weights average "
                f"{average:.2f} steps, so its qzeros must have the other version"
            )

    def _rule_of(self, module: str) -> tuple[str, dict[str, Any]]:
        """The first pattern of ``dynamic`` that matches counts."""
        rules = ((text, each) for pattern, text, each in self._dynamic if pattern.match(module))
        return next(rules, ("", {}))

    def _settings_of(self, module: str) -> dict[str, Any]:
        return {**self.settings, **self._rule_of(module)[1]}


def _shuffled_groups(layer: StoredLayer, size: int, device: torch.device) -> torch.Tensor | None:
    """Returns None for groups in order, of which a window needs only its own."""
    if "g_idx" not in layer:
        return None
    groups = layer.read("g_idx", device).long()
    return None if groups.equal(groups_of(len(groups), size, device)) else groups


def _recipe_of(settings: Mapping[str, Any]) -> Recipe:
    check_setting(settings, "bits", [4], 4)
    is_symmetric = check_setting(settings, "sym", [True, False], True)
    return Recipe("uint4", (1, group_size_in(settings, 128)), not is_symmetric, torch.float16)


FORMAT = Gptq
