"""Presents a checkpoint's tensors as weights, each in the format that its tensors show.

A weight is what a checkpoint of floats would name: a linear's matrix, one expert's, a stack of
experts, a norm's scale.
"""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.quantization import registry
from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.float_codes import are_fp8_codes
from mtp_ops.layers.quantization.stored_layer import FLOAT_DTYPES, StoredLayer, Tensors
from mtp_ops.layers.quantization.window import Window
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.runtime.sizes import ceil_div

# Formats that we do not read have these in the names of their tensors.
_QUANTISED_PARTS = ("qweight", "qzeros", "scale", "g_idx", "packed", "absmax", "quant", "zero")
# These serve engines that round activations or the cache, which we keep in the model's dtype.
_ACTIVATION_SCALES = re.compile(
    r".*[._](input_(global_scale|scale|zero_point)|activation_scale)"
    r"|.*_attn\.(.*\.)?(q|k|v|kv|prob)_(scale|zero_point)"
)
_STACK = re.compile(r"(.*\.experts\.[a-z_]+_proj)(_.+)?")
# Expanding takes 9 bytes a weight for a moment, which is too much for a whole LM head.
_WEIGHTS_PER_BAND = 1 << 22


class StoredWeights:
    """Iterates over the weights' names.

    ``names`` are the stored tensors', and ``settings`` is the ``quantization_config``. Its lists
    of unquantised layers can be wrong, so each layer's tensors say whether it is quantised.
    """

    def __init__(
        self, tensors: Tensors, names: Collection[str], settings: Mapping[str, Any]
    ) -> None:
        self._tensors = tensors
        self._declared = declared = registry.check_declared(tensors.source, settings)
        # Formats share some names. The one that reads the most wins, or else the declared one.
        formats = [declared] if declared else []
        formats += [k({}) for k in registry.weight_formats().values() if k is not type(declared)]
        self._names = dict.fromkeys(n for n in names if not _ACTIVATION_SCALES.fullmatch(n))
        self._quantized: dict[str, tuple[WeightFormat, StoredLayer]] = {}
        for name, layer in _layers(tensors, self._names).items():
            if holders := [each for each in formats if each.holds(layer)]:
                found = max(holders, key=lambda each: len(layer.names.keys() & each.parts))
                for part in set(found.parts).intersection(layer.names):
                    del self._names[layer.name(part)]
                if name in self._names:
                    raise ValueError(f"{tensors.source} holds {name} in two formats")
                self._names[name], self._quantized[name] = None, (found, layer)
            elif "qweight" in layer:
                raise ValueError(
                    f"weights in {tensors.source} are quantised ({layer.name('qweight')}), but no "
                    f"quantization_config says whether with 'awq' or 'gptq', which pack differently"
                )

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized

    def shape(self, name: str) -> list[int]:
        """Reads no weights. Raises ValueError if the weight's tensors do not fit together."""
        if name not in self._quantized:
            return self._tensors.shape(name)
        weight_format, layer = self._quantized[name]
        if not _STACK.fullmatch(name):
            return weight_format.shape(layer)
        stack = _Stack(layer)
        return [stack.count, *weight_format.shape(stack.expert(0))]

    def check_floats(self, name: str) -> None:
        """Raises ValueError if the weight has neither floats nor the tensors of a format."""
        if name in self._quantized:
            return
        if (dtype := self._tensors.stored_dtype(name)) not in FLOAT_DTYPES:
            raise ValueError(
                f"{name} is quantised as {dtype}, but has no weight_scale or weight_scale_inv; "
                f"weights must be {registry.supported()}"
            )

    def matrix(
        self, name: str, device: torch.device, *index: slice, expert: int | None = None
    ) -> QuantizedMatrix:
        """Reads these rows and columns of a quantised weight, or of one ``expert`` in a stack."""
        window = Window._make(index) if index else Window.whole(self.shape(name)[-2:])
        weight_format, layer = self._quantized[name]
        layer = layer if expert is None else _Stack(layer).expert(expert)
        weight_format.shape(layer)
        try:
            return weight_format.matrix(layer, window, device)
        except ValueError as error:
            raise ValueError(f"{name} in {self._tensors.source} is not valid: {error}") from error

    def read_into(
        self, name: str, tensor: Tensor, *index: slice, expert: int | None = None
    ) -> None:
        """Writes what :meth:`matrix` would read as floats. Codes are expanded on their device."""
        if name not in self._quantized:
            tensors = self._tensors if expert is None else _Expert(self._tensors, expert)
            tensor.copy_(self._floats(name, tensors, index))
            return
        matrix = self.matrix(name, tensor.device, *index, expert=expert)
        height = ceil_div(_WEIGHTS_PER_BAND, tensor.shape[1])
        for start in range(0, len(tensor), height):
            rows = slice(start, start + height)
            tensor[rows] = matrix.part(rows, slice(None)).dequantize()

    def _floats(self, name: str, tensors: Tensors, index: Sequence[slice]) -> Tensor:
        """A tool that casts a whole file may drop the scales, which no header shows."""
        self.check_floats(name)
        floats, module = tensors.read(name, *index), name.removesuffix(".weight")
        declared = self._declared
        is_declared = declared and declared.recipe(module) and not declared.skips(module)
        if is_declared and floats.dim() > 1 and are_fp8_codes(floats):
            raise ValueError(
                f"{name} in {self._tensors.source} holds FP8 codes as {floats.dtype}, but has no "
                f"weight_scale or weight_scale_inv; use a checkpoint that still has its scales"
            )
        return floats


class _Stack:
    """Shows each expert of a stack as a layer. The first dimension of every part counts them."""

    def __init__(self, layer: StoredLayer) -> None:
        self._layer = layer
        counts = {tuple(layer.shape(part)[:1]) for part in layer.names}
        if len(counts) > 1 or counts == {()}:
            shapes = ", ".join(f"{name} {layer.shape(part)}" for part, name in layer.names.items())
            raise ValueError(f"the tensors of a stack must count the same experts, got {shapes}")
        [(self.count,)] = counts

    def expert(self, index: int) -> StoredLayer:
        tensors = _Expert(self._layer.tensors, index)
        return StoredLayer(tensors, self._layer.module, self._layer.names)


class _Expert:
    def __init__(self, tensors: Tensors, expert: int) -> None:
        self._tensors, self._own = tensors, slice(expert, expert + 1)
        self.source = tensors.source

    def shape(self, name: str) -> list[int]:
        return self._tensors.shape(name)[1:]

    def stored_dtype(self, name: str) -> torch.dtype:
        return self._tensors.stored_dtype(name)

    def read(self, name: str, *index: slice) -> Tensor:
        return self._tensors.read(name, self._own, *index)[0]


def _layers(tensors: Tensors, names: Iterable[str]) -> dict[str, StoredLayer]:
    """Groups the tensors by the weight that they would be parts of."""
    parts: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        if stack := _STACK.fullmatch(name):
            parts[stack[1]][f"weight{stack[2] or ''}"] = name
        else:
            module, _, part = name.rpartition(".")
            parts[f"{module}.weight"][part] = name
    return {
        weight: StoredLayer(tensors, weight.removesuffix(".weight"), stored)
        for weight, stored in parts.items()
    }


def in_unknown_formats(unused: Iterable[str]) -> list[str]:
    """Returns those unused names that look like the parts of a quantised linear."""
    of_linears = [name for name in unused if "_proj" in name or "lm_head" in name]
    return [name for name in of_linears if any(part in name for part in _QUANTISED_PARTS)]
