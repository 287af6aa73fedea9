"""Reads part of a tensor from a safetensors file.

The library's own slices either read the whole tensor, or keep the file's pages mapped for good.
"""

import json
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mtp_ops.layers.quantization.window import length_of

_LENGTH_BYTES, _SAMPLE_BYTES = 8, 32


class TensorFile:
    """The library must have opened the file before, since that checks its header."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        self._path = path
        self._places = {
            name: (_LENGTH_BYTES + length + entry["data_offsets"][0], entry["shape"])
            for name, entry in header.items()
        }
        self._ends = {
            name: _LENGTH_BYTES + length + entry["data_offsets"][1]
            for name, entry in header.items()
        }

    def samples(self) -> dict[str, bytes]:
        """Returns the last few bytes of each tensor. Training changes those as it does all."""
        samples = {}
        with open(self._path, "rb", buffering=0) as file:
            for name, end in self._ends.items():
                start = file.seek(max(end - _SAMPLE_BYTES, self._places[name][0]))
                samples[name] = file.read(end - start)
        return samples

    def read(self, name: str, dtype: torch.dtype, index: Sequence[slice]) -> Tensor:
        """``index`` has a start and a stop for each of the tensor's first dimensions."""
        start, shape = self._places[name]
        spans = [*index, *(slice(0, size) for size in shape[len(index) :])]
        sizes = list(map(length_of, spans))
        if not math.prod(sizes):
            return torch.empty(sizes, dtype=dtype, device="cpu")
        strides = [math.prod(shape[place + 1 :]) * dtype.itemsize for place in range(len(shape))]
        start += sum(span.start * stride for span, stride in zip(spans, strides, strict=True))
        extent = dtype.itemsize + int(np.dot(np.subtract(sizes, 1), strides))
        if extent == math.prod(sizes) * dtype.itemsize:
            octets = self._run_of_bytes(start, extent)
        else:
            # A read for each row's few columns would take several times as long as a mapping.
            mapped = np.memmap(self._path, np.uint8, "r", start, extent)
            own = np.ndarray((*sizes, dtype.itemsize), np.uint8, mapped, strides=(*strides, 1))
            octets = own.copy().ravel()
        return torch.from_numpy(octets).view(dtype).view(sizes)

    def _run_of_bytes(self, start: int, size: int) -> np.ndarray:
        """A single read may stop short, as Linux's does at 2 GB."""
        octets, done = np.empty(size, np.uint8), 0
        with open(self._path, "rb", buffering=0) as file:
            file.seek(start)
            while done < size:
                if not (count := file.readinto(octets.data[done:])):
                    raise ValueError(f"{self._path} has been cut short since it was opened")
                done += count
        return octets
