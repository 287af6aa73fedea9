"""Reads tensors from a safetensors checkpoint, and dequantises block FP8."""

import concurrent.futures
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mtp_ops.hf.folder import Folder
from mtp_ops.runtime.sizes import ceil_div

SCALE_SUFFIX = "_scale_inv"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_SETTING = "transformers_weights"  # a config may name another file than those two
_DEFAULT_BLOCK = (128, 128)
_QUANTISED_PARTS = ("qweight", "qzeros", "scale", "g_idx", "packed", "absmax", "quant", "zero")
_PLAIN_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_LFS_POINTER_START = b"version https://git-lfs"
_DOWNLOADS_AT_ONCE = 8


class Checkpoint(Folder):
    """The tensors in a folder or hub repository. A shard is fetched when it is first read."""

    def __init__(self, source: str, hub_options: Mapping[str, Any]) -> None:
        super().__init__(source, hub_options)
        self._open_files: dict[str, Any] = {}
        self._block = fp8_block(self)
        # In transformers' order, so that the target and its head come from the same files.
        named = self.settings.get(WEIGHTS_SETTING)
        candidates = [named] if named else [SINGLE_FILE, INDEX_FILE]
        self.main_file: str = next(filter(self.has_file, candidates), "")
        if not self.main_file:
            raise self.lacks(
                f"{' or '.join(candidates)}; weights in other formats, such as pickles, are not "
                f"loaded"
            )
        if self.main_file.endswith(".json"):
            self.files = self._read_index()
        else:
            self.files = dict.fromkeys(self._open(self.main_file).keys(), self.main_file)

    def open_shards(self) -> None:
        """Fetches and checks them all, so that a damaged one shows before a long load."""
        shards = sorted(set(self.files.values()))
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            opened = list(pool.map(self._open, shards))
        # transformers also loads the tensors of a shard that the index leaves out.
        for shard, file in zip(shards, opened, strict=True):
            self.files = dict.fromkeys(file.keys(), shard) | self.files

    def names_under(self, prefix: str) -> list[str]:
        return [name for name in self.files if name.startswith(prefix)]

    def check_names(self, kind: str, needed: list[str], stored: list[str]) -> None:
        """Every needed tensor must be there, and every one of ``stored`` must be needed."""
        known = {*needed, *(name + SCALE_SUFFIX for name in needed)}
        extra = [name for name in stored if name not in known]
        self._refuse_if_quantised(extra)
        if missing := [name for name in needed if name not in self.files]:
            raise ValueError(f"{kind} weights are missing from {self.source}: {first_few(missing)}")
        if extra:
            raise ValueError(
                f"{self.source} has {kind} weights that the config has no place for: "
                f"{first_few(extra)}"
            )

    def _refuse_if_quantised(self, unused: list[str]) -> None:
        """Without such tensors, the weights that they belong to would be wrong."""
        of_linears = [name for name in unused if "_proj" in name or "lm_head" in name]
        names = [name for name in of_linears if any(part in name for part in _QUANTISED_PARTS)]
        if names:
            raise ValueError(
                f"weights in {self.source} are quantised ({first_few(names)}); only block FP8 with "
                f"weight{SCALE_SUFFIX} is supported"
            )

    def shape(self, name: str) -> list[int]:
        with self._file_of(name) as file:
            return list(file.get_slice(name).get_shape())

    def stored_dtype(self, name: str) -> torch.dtype:
        with self._file_of(name) as file:
            return file.get_slice(name)[:1].dtype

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

    def _read_index(self) -> dict[str, str]:
        files = self.read_json(self.main_file).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise ValueError(
                f"{self.main_file} in {self.source} needs a weight_map, from tensors to files"
            )
        return files

    def _read(self, name: str) -> Tensor:
        with self._file_of(name) as file:
            return file.get_tensor(name)

    @contextlib.contextmanager
    def _file_of(self, name: str) -> Iterator[Any]:
        try:
            yield self._open(self.files[name])
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {self.files[name]}: {error}") from error

    def _open(self, file: str) -> Any:
        if file not in self._open_files:
            if (path := self.find(file)) is None:
                raise FileNotFoundError(f"{self.source} lacks the shard {file}")
            try:
                # The pages of a mapped file would stay in this process, as a second copy.
                self._open_files[file] = safe_open(path, framework="pt", backend="pread")
            except SafetensorError as error:
                raise ValueError(f"{path} {_damage(path, error)}") from error
        return self._open_files[file]


def _damage(path: str, error: Exception) -> str:
    with open(path, "rb") as file:
        if file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
            return "is a git-lfs pointer, and not the weights; run `git lfs pull` in its folder"
    return f"is not a whole safetensors file, so download it again: {error}"


def fp8_block(folder: Folder) -> Sequence[int]:
    """The rows and columns that share a scale. Raises ValueError for any other quantisation."""
    if not (quantisation := folder.settings.get("quantization_config")):
        return _DEFAULT_BLOCK
    if not is_block_fp8(quantisation):
        raise refuse_quantised(folder.source, repr(quantisation.get("quant_method")))
    return quantisation["weight_block_size"]


def is_block_fp8(quantisation: Mapping[str, Any]) -> bool:
    return quantisation.get("quant_method") == "fp8" and bool(quantisation.get("weight_block_size"))


def refuse_quantised(what: str, method: str) -> ValueError:
    return ValueError(
        f"{what} is quantised with {method}, which the decoder cannot run; use the model's 16-bit "
        f"checkpoint without quantising it, or one in block FP8"
    )


def check_shape(name: str, shape: Sequence[int], expected: Sequence[int], reason: str) -> None:
    if list(shape) != list(expected):
        raise ValueError(f"{name} has shape {list(shape)}, but {reason} needs {list(expected)}")


def first_few(names: list[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
