"""Reads tensors from a safetensors checkpoint, and dequantises block FP8."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from mtp_ops.ops._plan import ceil_div

SCALE_SUFFIX = "_scale_inv"
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_DEFAULT_BLOCK = (128, 128)
_QUANTISED_PARTS = ("qweight", "qzeros", "scale", "g_idx", "packed", "absmax", "quant", "zero")
_PLAIN_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_PLAIN_HEADER_DTYPES = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """The tensors in a folder or hub repository. A shard is fetched when it is first read."""

    def __init__(self, source: str, hub_options: Mapping[str, Any]) -> None:
        check_source(source)
        self.source, self.hub_options = source, hub_options
        self._open_files: dict[str, Any] = {}
        self.settings = self._read_json("config.json") if self.has_file("config.json") else {}
        self._block = self._fp8_block()
        # In transformers' order, so that the target and its head come from the same files.
        if self.has_file(_SINGLE_FILE):
            self.files = dict.fromkeys(self._open(_SINGLE_FILE).keys(), _SINGLE_FILE)
        elif self.has_file(_INDEX_FILE):
            self.files = self._read_json(_INDEX_FILE).get("weight_map", {})
        else:
            where = source if Path(source).is_dir() else f"{source} is no folder, and on the hub"
            raise FileNotFoundError(
                f"{where} has no {_SINGLE_FILE} or {_INDEX_FILE}; weights in other formats, "
                f"such as pickles, are not loaded"
            )

    @property
    def is_fp8(self) -> bool:
        return any(name.endswith(SCALE_SUFFIX) for name in self.files)

    def has_file(self, file: str) -> bool:
        return self._find(file) is not None

    def names_under(self, prefix: str) -> list[str]:
        return [name for name in self.files if name.startswith(prefix)]

    def check_names(self, kind: str, needed: list[str], stored: list[str]) -> None:
        """Every needed tensor must be there, and every one of ``stored`` must be needed."""
        known = {*needed, *(name + SCALE_SUFFIX for name in needed)}
        extra = [name for name in stored if name not in known]
        self.refuse_if_quantised(extra)
        if missing := [name for name in needed if name not in self.files]:
            raise ValueError(f"{kind} weights are missing from {self.source}: {first_few(missing)}")
        if extra:
            raise ValueError(
                f"{self.source} has {kind} weights that the config has no place for: "
                f"{first_few(extra)}"
            )

    def refuse_if_quantised(self, unused: list[str]) -> None:
        """Without such tensors, the weights that they belong to would be wrong."""
        of_linears = [name for name in unused if "_proj" in name or "lm_head" in name]
        names = [name for name in of_linears if any(part in name for part in _QUANTISED_PARTS)]
        if names:
            raise ValueError(
                f"weights in {self.source} are quantised ({first_few(names)}); only block FP8 with "
                f"weight{SCALE_SUFFIX} is supported"
            )

    def refuse_if_not_floats(self, names: Iterable[str]) -> None:
        """Reads only the headers."""
        for name in names:
            with self._file_of(name) as file:
                dtype = file.get_slice(name).get_dtype()
            if dtype not in _PLAIN_HEADER_DTYPES:
                raise ValueError(f"{name} is quantised as {dtype}; only block FP8 is supported")

    def shape(self, name: str) -> list[int]:
        with self._file_of(name) as file:
            return list(file.get_slice(name).get_shape())

    def integers(self, name: str) -> Tensor:
        if (stored := self._read(name)).dtype not in (torch.int16, torch.int32, torch.int64):
            raise ValueError(f"{name} in {self.source} must hold integers, got {stored.dtype}")
        return stored.to(torch.int64, copy=True)

    def weight(self, name: str, device: torch.device) -> Tensor:
        """As it is stored, or, if it has scales, in fp32 on ``device``."""
        weight, scale_name = self._read(name), name + SCALE_SUFFIX
        scaled = scale_name in self.files
        if weight.dtype not in _PLAIN_DTYPES and not (
            weight.dtype == torch.float8_e4m3fn and scaled
        ):
            raise ValueError(
                f"{name} is quantised as {weight.dtype}; only block FP8 (float8_e4m3fn) is "
                f"supported, with its scales in {scale_name}"
            )
        if not scaled:
            return weight

        scale, block = self._read(scale_name).to(device), self._block
        dims = range(-min(weight.dim(), 2), 0)
        grid = (*weight.shape[:-2], *(ceil_div(weight.shape[dim], block[dim]) for dim in dims))
        check_shape(
            scale_name, scale.shape, grid, f"{list(weight.shape)} in blocks of {list(block)}"
        )
        if not scale.is_floating_point():
            raise ValueError(f"{scale_name} must be floating-point, got {scale.dtype}")
        for dim in dims:
            scale = scale.float().repeat_interleave(block[dim], dim)
            scale = scale.narrow(dim, 0, weight.shape[dim])
        return weight.to(device).float() * scale

    def _fp8_block(self) -> Sequence[int]:
        if not (quantisation := self.settings.get("quantization_config")):
            return _DEFAULT_BLOCK
        method, block = quantisation.get("quant_method"), quantisation.get("weight_block_size")
        if method != "fp8" or not block:
            raise ValueError(
                f"{self.source} is quantised with {method!r}; only block FP8 (quant_method 'fp8' "
                f"with a weight_block_size) is supported"
            )
        return block

    def _read(self, name: str) -> Tensor:
        with self._file_of(name) as file:
            return file.get_tensor(name)

    @contextlib.contextmanager
    def _file_of(self, name: str) -> Iterator[Any]:
        try:
            yield self._open(self.files[name])
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {self.files[name]}: {error}") from error

    def _read_json(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(Path(str(self._find(file))).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} in {self.source} is not a JSON object: {error}") from error

    def _find(self, file: str) -> str | None:
        return cached_file(
            self.source, file, _raise_exceptions_for_missing_entries=False, **self.hub_options
        )

    def _open(self, file: str) -> Any:
        if file not in self._open_files:
            if (path := self._find(file)) is None:
                raise FileNotFoundError(f"{self.source} lacks the shard {file}")
            try:
                self._open_files[file] = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
        return self._open_files[file]


def check_source(source: str) -> None:
    """So that a mistyped folder is not reported as a bad hub name."""
    path = Path(source)
    if (path.is_absolute() or source.startswith(".")) and not path.is_dir():
        raise FileNotFoundError(f"{source} is not a folder")


def check_shape(name: str, shape: Sequence[int], expected: Sequence[int], reason: str) -> None:
    if list(shape) != list(expected):
        raise ValueError(f"{name} has shape {list(shape)}, but {reason} needs {list(expected)}")


def first_few(names: list[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
