"""Keeps each weight's low-bit copies for as long as its memory lives, and keeps them current."""

import itertools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from mtp_ops import _torch_compat
from mtp_ops.ops._screen_copy import LowBitCopy

UNWATCHABLE = (
    "the weight was made under torch.inference_mode(), so torch would not notice a write to it; "
    "make it outside"
)
_NOT_READY = "its copy cannot be built during a CUDA graph capture; call the head once beforehand"
_LOCK = threading.RLock()
_SERIAL_NUMBERS = itertools.count()


class _Place(NamedTuple):
    """Where a weight lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, weight: Tensor) -> "_Place":
        return cls(weight.dtype, int(weight.storage_offset()), weight.shape, weight.stride())

    def weight_in(self, storage: UntypedStorage) -> Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.strides)


class _Entry:
    """Of one storage, to which it holds no reference."""

    def __init__(self) -> None:
        self.serial_number = next(_SERIAL_NUMBERS)
        self.copies: dict[tuple[_Place, int], LowBitCopy] = {}
        self.stale = False
        # Writes are counted by tensor, and compiled code passes aliases that count from zero. So
        # every tensor through which the memory has been seen is watched.
        self.versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def notice_writes(self, weight: Tensor) -> None:
        watched = [(reference(), version) for reference, version in self.versions.values()]
        alive = [(tensor, version) for tensor, version in watched if tensor is not None]
        tensors = [tensor for tensor, _ in alive]
        self.stale |= not alive or any(_torch_compat.version(t) != seen for t, seen in alive)
        if not weight.is_inference():
            tensors.append(_torch_compat.base_of(weight))
            self.stale |= _torch_compat.version(weight) not in (0, *(seen for _, seen in alive))
        self.versions = {id(t): (weakref.ref(t), _torch_compat.version(t)) for t in tensors}

    def catch_up(self, storage: UntypedStorage) -> None:
        if not self.stale or (self.copies and _is_capturing(storage.device)):
            return
        if self.copies and storage.device.type == "cuda":
            torch.cuda.synchronize(storage.device)  # another stream may still read the old copies
        for (place, _), copy in self.copies.items():
            _fill(copy, place.weight_in(storage))
        self.stale = False


_ENTRIES: weakref.WeakKeyDictionary[UntypedStorage, _Entry] = weakref.WeakKeyDictionary()


def watch(weight: Tensor) -> int:
    """Brings the copies up to date, as is needed before a graph that reads them is replayed.

    Returns a number that tells this memory apart from any other that had the same address.
    """
    with _LOCK:
        return _current_entry(weight).serial_number


def copy_of(weight: Tensor, bits: int, hint: Callable[[], Tensor | None]) -> LowBitCopy | None:
    """Built at the first call, with ``hint()``. Warns and gives None if it could be stale."""
    with _LOCK:
        entry, key = _current_entry(weight), (_Place.of(weight), bits)
        if entry.versions and key not in entry.copies and not _is_capturing(weight.device):
            with torch.inference_mode(False):
                copy = LowBitCopy.empty(weight, bits)
            _fill(copy, weight, hint())
            entry.copies[key] = copy
        if entry.versions and key in entry.copies and not entry.stale:
            return entry.copies[key]
    reason = _NOT_READY if entry.versions else UNWATCHABLE
    warnings.warn(f"A head is not screened, because {reason}.", RuntimeWarning, stacklevel=2)
    return None


def recondition(weight: Tensor, bits: int, hint: Tensor) -> None:
    """Gives the copy, if there is one yet, another hint."""
    with _LOCK:
        entry = _current_entry(weight)
        if copy := entry.copies.get((_Place.of(weight), bits)):
            copy.hint.copy_(hint)
            refresh(weight)


def refresh(weight: Tensor | None) -> None:
    """Rebuilds the copies in this weight's memory, or all."""
    with _LOCK:
        for storage, entry in list(_ENTRIES.items()):
            if weight is None or storage is weight.untyped_storage():
                entry.stale = True
                entry.catch_up(storage)


def _current_entry(weight: Tensor) -> _Entry:
    storage = weight.untyped_storage()
    entry = _ENTRIES.get(storage) or _ENTRIES.setdefault(storage, _Entry())
    entry.notice_writes(weight)
    entry.catch_up(storage)
    return entry


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@torch.no_grad()
def _fill(copy: LowBitCopy, weight: Tensor, hint: Tensor | None = None) -> None:
    if hint is not None:
        copy.hint.copy_(hint)
    copy.fill(weight)
    if weight.is_cuda:
        torch.cuda.current_stream(weight.device).synchronize()  # so that any stream may read it
