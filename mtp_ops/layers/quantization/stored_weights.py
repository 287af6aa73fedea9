"""Presents a checkpoint's tensors as weights, each in the format that its tensors show."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mtp_ops.layers.quantization import registry
from mtp_ops.layers.quantization.base import Tensors, WeightFormat

# Formats that we do not read have these in the names of their tensors.
_QUANTISED_PARTS = ("qweight", "qzeros", "scale", "g_idx", "packed", "absmax", "quant", "zero")


class StoredWeights:
    """Iterates over the weights' names, which are those that a checkpoint of floats would have.

    ``names`` are the stored tensors', and ``settings`` is the ``quantization_config``. Its lists
    of unquantised layers can be wrong, so they play no part.
    """

    def __init__(
        self, tensors: Tensors, names: Collection[str], settings: Mapping[str, Any]
    ) -> None:
        self._source = tensors.source
        self._formats: dict[str, WeightFormat] = {}
        self._missing: dict[str, list[str]] = {}
        unclaimed = dict.fromkeys(names)
        for kind in registry.weight_formats().values():
            weight_format = kind(tensors, settings if kind.is_declared_by(settings) else {})
            for name, parts in weight_format.find(unclaimed).items():
                if name in self._formats:
                    raise ValueError(f"{tensors.source} holds {name} in two formats")
                self._formats[name] = weight_format
                self._missing[name] = [part for part in parts if part not in names]
                for part in parts:
                    unclaimed.pop(part, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._formats)

    def __contains__(self, name: str) -> bool:
        return name in self._formats

    def shape(self, name: str) -> list[int]:
        """Reads only headers. Raises ValueError if the weight's tensors do not fit together."""
        if missing := self._missing[name]:
            raise ValueError(f"weights are missing from {self._source}: {missing[0]}")
        return self._formats[name].shape(name)

    def format_of(self, names: Iterable[str]) -> WeightFormat | None:
        """Returns the format that these weights share, or None if they mix formats."""
        formats = {self._formats[name] for name in names}
        return formats.pop() if len(formats) == 1 else None

    def dequantize(self, name: str, device: torch.device) -> Tensor:
        """Returns the weight as floats, on the CPU or on ``device``."""
        self.shape(name)
        return self._formats[name].dequantize(name, device)


def in_unknown_formats(unused: Iterable[str]) -> list[str]:
    """Returns those unused names that look like the parts of a quantised linear."""
    of_linears = [name for name in unused if "_proj" in name or "lm_head" in name]
    return [name for name in of_linears if any(part in name for part in _QUANTISED_PARTS)]
