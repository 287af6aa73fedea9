"""Reads the tensors of a safetensors checkpoint."""

import concurrent.futures
import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mtp_ops.hf.checkpoints.folder import WEIGHTS_SETTING, Folder
from mtp_ops.hf.checkpoints.tensor_file import TensorFile
from mtp_ops.layers.quantization import registry
from mtp_ops.layers.quantization.stored_weights import StoredWeights, in_unknown_formats

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_LFS_POINTER_START = b"version https://git-lfs"
_DOWNLOADS_AT_ONCE = 8
_SHA256 = re.compile("[0-9a-f]{64}")
_TRUNK_PREFIXES = ("model.", "", "model.model.", "model.language_model.", "language_model.model.")
_HEAD_PREFIXES = ("", "model.", "language_model.")
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


class Checkpoint:
    """Gives a folder's tensors, and as ``weights`` what they stand for in any format.

    A hub's shard is fetched when it is first read.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder, self.source = folder, folder.source
        self._open_files: dict[str, Any] = {}
        self._paths: dict[str, str] = {}
        self._tensor_files: dict[str, TensorFile] = {}
        registry.check_declared(self.source, folder.quantization)
        # In transformers' order, so that the target and its head come from the same files.
        named = folder.settings.get(WEIGHTS_SETTING)
        candidates = [named] if named else [SINGLE_FILE, INDEX_FILE]
        self.main_file: str = next(filter(folder.has_file, candidates), "")
        if not self.main_file:
            raise folder.lacks(
                f"{' or '.join(candidates)}; weights in other formats, such as pickles, are not "
                f"loaded"
            )
        if self.main_file.endswith(".json"):
            self.files = self._read_index()
        else:
            self.files = dict.fromkeys(self._open(self.main_file).keys(), self.main_file)
        self.weights = StoredWeights(self, self.files, folder.quantization)

    def open_shards(self) -> None:
        """Fetches and checks every shard, so that a damaged one shows before a long load."""
        shards = sorted(set(self.files.values()))
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            opened = list(pool.map(self._open, shards))
        # transformers also loads the tensors of a shard that the index leaves out.
        for shard, file in zip(shards, opened, strict=True):
            self.files = dict.fromkeys(file.keys(), shard) | self.files
        self.weights = StoredWeights(self, self.files, self.folder.quantization)

    def check_names(self, kind: str, needed: list[str], stored: list[str]) -> None:
        """Every needed weight must be there, and every one of ``stored`` must be needed."""
        known = set(needed)
        extra = [name for name in stored if name not in known and not self._is_idle_bias(name)]
        if quantised := in_unknown_formats(extra):
            raise ValueError(
                f"weights in {self.source} are quantised ({first_few(quantised)}); they must be "
                f"{registry.supported()}"
            )
        if missing := [name for name in needed if name not in self.weights]:
            raise ValueError(f"{kind} weights are missing from {self.source}: {first_few(missing)}")
        if extra:
            raise ValueError(
                f"{self.source} has {kind} weights that the config has no place for: "
                f"{first_few(extra)}"
            )

    def spelling_of(self, name: str) -> str:
        """Returns the name that a causal LM's tensor has here, or would have.

        A model that was saved without its head lacks ``model.``, and one in a wrapper has more.
        """
        if not name.startswith("model."):
            return next((p + name for p in _HEAD_PREFIXES if p + name in self.weights), name)
        within = name.removeprefix("model.").removeprefix("language_model.")
        spellings = [prefix + within for prefix in _TRUNK_PREFIXES]
        found = [each for each in spellings if each in self.weights]
        # Experts may be stored one by one, under no such name, and then lie beside the final norm.
        beside_norm = (
            each
            for each, prefix in zip(spellings, _TRUNK_PREFIXES, strict=True)
            if f"{prefix}norm.weight" in self.weights
        )
        return found[0] if found else next(beside_norm, name)

    def shape(self, name: str) -> list[int]:
        with self._file_of(name) as file:
            return list(file.get_slice(name).get_shape())

    def stored_dtype(self, name: str) -> torch.dtype:
        with self._file_of(name) as file:
            label = file.get_slice(name).get_dtype()
        if label not in _DTYPES:
            raise ValueError(f"{name} in {self.source} has the unsupported dtype {label}")
        return _DTYPES[label]

    def integers(self, name: str) -> Tensor:
        if (stored := self.read(name)).dtype not in (torch.int16, torch.int32, torch.int64):
            raise ValueError(f"{name} in {self.source} must hold integers, got {stored.dtype}")
        return stored.to(torch.int64, copy=True)

    def read(self, name: str, *index: slice) -> Tensor:
        """``index`` has a start and a stop for each of the first dimensions."""
        if all(span == slice(0, size) for span, size in zip(index, self.shape(name), strict=False)):
            with self._file_of(name) as file:
                return file.get_tensor(name)
        return self._tensor_file(self.files[name]).read(name, self.stored_dtype(name), index)

    def _tensor_file(self, shard: str) -> TensorFile:
        if shard not in self._tensor_files:
            self._tensor_files[shard] = TensorFile(self._paths[shard])
        return self._tensor_files[shard]

    def sample_digest(self) -> str:
        """Returns a digest of a few bytes of each tensor in the open shards."""
        samples = (self._tensor_file(shard).samples().items() for shard in self._paths)
        return _digest(itertools.chain.from_iterable(samples))

    def header_digest(self) -> str:
        """Returns a digest of the names, shapes and dtypes of the tensors in the open shards."""
        slices = ((name, f.get_slice(name)) for f in self._open_files.values() for name in f.keys())  # noqa: SIM118
        return _digest((name, each.get_shape(), each.get_dtype()) for name, each in slices)

    def content_hashes(self) -> list[str] | None:
        """Returns the open shards' SHA-256 if they lie in a hub cache, which names them by it."""
        names = [os.path.basename(os.path.realpath(path)) for path in self._paths.values()]
        return sorted(names) if all(map(_SHA256.fullmatch, names)) else None

    def _is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ gave every quantised linear a bias, of zeros if the model has none."""
        module, _, part = name.rpartition(".")
        is_packed = part == "bias" and self.weights.is_quantized(f"{module}.weight")
        return is_packed and not self.read(name).any()

    def _read_index(self) -> dict[str, str]:
        files = self.folder.read_json(self.main_file).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise ValueError(
                f"{self.main_file} in {self.source} needs a weight_map, from tensors to files"
            )
        return files

    @contextlib.contextmanager
    def _file_of(self, name: str) -> Iterator[Any]:
        try:
            yield self._open(self.files[name])
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {self.files[name]}: {error}") from error

    def _open(self, file: str) -> Any:
        if file not in self._open_files:
            if (path := self.folder.find(file)) is None:
                raise FileNotFoundError(f"{self.source} lacks the shard {file}")
            try:
                # The pages of a mapped file would stay in this process, as a second copy.
                self._open_files[file] = safe_open(path, framework="pt", backend="pread")
            except SafetensorError as error:
                raise ValueError(f"{path} {_damage(path, error)}") from error
            self._paths[file] = path
        return self._open_files[file]


def _damage(path: str, error: Exception) -> str:
    with open(path, "rb") as file:
        if file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
            return "is a git-lfs pointer, and not the weights; run `git lfs pull` in its folder"
    return f"is not a whole safetensors file, so download it again: {error}"


def first_few(names: list[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _digest(items: Iterable[tuple[Any, ...]]) -> str:
    return hashlib.sha256(repr(sorted(items)).encode()).hexdigest()[:16]
