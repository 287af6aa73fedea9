"""Keeps each weight's low-bit copies for as long as its memory lives, and keeps them current."""

import contextlib
import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from mtp_ops.ops.screening.row_hashes import row_hashes
from mtp_ops.ops.screening.screen_copy import LowBitCopy
from mtp_ops.runtime import torch_compat

UNWATCHABLE = (
    "the weight was made under torch.inference_mode(), so torch would not notice a write to it; "
    "make it outside"
)
_NOT_READY = "its copy cannot be built during a CUDA graph capture; call the head once beforehand"
_NOT_WATCHED = "its weight is neither a parameter nor the weight of a ScreenedHead"
_MAX_WATCHED_TENSORS = 16  # A storage's list is capped, since each call may bring a new alias.
_LOCK = threading.RLock()
_SERIAL_NUMBERS = itertools.count()


@contextlib.contextmanager
def _building() -> Iterator[None]:
    """Takes the locks for a build, whose device sync would spoil another thread's capture.

    Captures hold the first lock while they take the second. So never enter this with the second.
    """
    with torch_compat.compile_lock(), _LOCK:
        yield


class _Place(NamedTuple):
    """Records where a weight lies in its storage."""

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
    """Holds the copies of one storage's weights, but no reference to that storage."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.serial_number = next(_SERIAL_NUMBERS)
        self.storage_bytes = storage.nbytes()
        self.copies: dict[tuple[_Place, int], LowBitCopy] = {}
        self.stale = False
        # torch counts writes by tensor, and tensors that share memory may each have a count.
        self._watched: dict[int, tuple[Tensor, int]] = {}
        self._wrapper_versions: dict[int, int] = {}

    def watch(self, weight: Tensor) -> None:
        self.notice_writes()
        if weight.is_inference():
            return
        key, version = torch_compat.version_key(weight), torch_compat.version(weight)
        if key in self._watched and self._watched[key][1] == version:
            return
        self.stale |= version not in (0, *(seen for _, seen in self._watched.values()))
        if len(self._watched) >= _MAX_WATCHED_TENSORS:
            self._watched.popitem()
        self._watched[key] = torch_compat.version_proxy(weight), version

    def watch_wrapper(self, wrapper: Tensor) -> None:
        """A write through a DTensor is counted on it, and not on the tensor that it holds."""
        key, version = torch_compat.version_key(wrapper), torch_compat.version(wrapper)
        if self._wrapper_versions.get(key, 0) != version:
            if len(self._wrapper_versions) >= _MAX_WATCHED_TENSORS:
                self._wrapper_versions.popitem()
            self.stale, self._wrapper_versions[key] = True, version

    def notice_writes(self) -> None:
        for key, (proxy, seen) in self._watched.items():
            if (version := torch_compat.version(proxy)) != seen:
                self.stale, self._watched[key] = True, (proxy, version)

    def compare_hashes(self, storage: UntypedStorage) -> None:
        """Reads the whole of each weight that has a copy, and waits for the result."""
        if self.stale or self._is_offloaded(storage):
            return
        places = {place for place, _ in self.copies}
        hashes = {place: row_hashes(place.weight_in(storage)) for place in places}
        self.stale = not all(
            torch.equal(copy.hashes, hashes[place]) for (place, _), copy in self.copies.items()
        )

    def catch_up(self, storage: UntypedStorage) -> None:
        with _LOCK:
            if not self._needs_rebuild(storage):
                return
        with _building():
            if not self._needs_rebuild(storage):
                return
            self.stale = True  # It stays stale if the rebuild fails half-way.
            if storage.device.type == "cuda":
                torch.cuda.synchronize(storage.device)  # Another stream may still read the copies.
            for (place, _), copy in self.copies.items():
                _fill(copy, place.weight_in(storage))
            self.stale = False

    def _needs_rebuild(self, storage: UntypedStorage) -> bool:
        self.stale &= bool(self.copies)
        if not self.stale and not any(copy.stale_on_host for copy in self.copies.values()):
            return False
        return not _is_capturing(storage.device) and not self._is_offloaded(storage)

    def _is_offloaded(self, storage: UntypedStorage) -> bool:
        """Offloading may free a weight's memory by resizing it."""
        return storage.nbytes() < self.storage_bytes


_ENTRIES: weakref.WeakKeyDictionary[UntypedStorage, _Entry] = weakref.WeakKeyDictionary()


def watch(weight: Tensor) -> int | None:
    """Lets the weight have copies, and brings them up to date, as a replay of a graph needs.

    Returns a number that tells this memory apart from any other that had the same address, or None
    if the weight cannot be watched.
    """
    with _LOCK:
        local = torch_compat.local_part(weight)
        storage = local.untyped_storage()
        if local is not weight and weight.is_inference():
            return None
        if storage not in _ENTRIES:
            if weight.is_inference():
                return None
            _ENTRIES[storage] = _Entry(storage)
        entry = _ENTRIES[storage]
        entry.watch(local)
        if local is not weight:
            entry.watch_wrapper(weight)
    entry.catch_up(storage)
    return entry.serial_number


def verify(weight: Tensor) -> int | None:
    """Calls :func:`watch` after reading the whole weight to find the writes that torch missed."""
    storage = _storage_of(weight)
    with _LOCK:
        if entry := _ENTRIES.get(storage):
            entry.compare_hashes(storage)
    return watch(weight)


def copy_of(weight: Tensor, bits: int, hint: Callable[[], Tensor | None]) -> LowBitCopy | None:
    """Returns the copy, built at first with ``hint()``. Warns and gives None if it could be stale.

    Unless it is a parameter, the weight must lie in memory that is watched. That rules out the
    buffers of compiled code, which are written again without a trace.
    """
    if isinstance(weight, torch.nn.Parameter):
        watch(weight)
    storage, key = weight.untyped_storage(), (_Place.of(weight), bits)
    with _LOCK:
        if entry := _ENTRIES.get(storage):
            entry.notice_writes()
    if entry:
        entry.catch_up(storage)
        if key not in entry.copies and not _is_capturing(weight.device):
            with _building():
                if key not in entry.copies:
                    entry.copies[key] = _build(weight, bits, hint())
                    entry.storage_bytes = storage.nbytes()
        with _LOCK:
            if key in entry.copies and not entry.stale:
                return entry.copies[key]
    reason = _NOT_READY if entry else UNWATCHABLE if weight.is_inference() else _NOT_WATCHED
    warnings.warn(f"A head is not screened, because {reason}.", RuntimeWarning, stacklevel=2)
    return None


def refresh(weight: Tensor | None) -> None:
    """Rebuilds the copies in this weight's memory, or all."""
    with _building():
        for storage, entry in list(_ENTRIES.items()):
            if weight is None or storage is _storage_of(weight):
                entry.stale = True
                entry.catch_up(storage)


def _storage_of(weight: Tensor) -> UntypedStorage:
    return torch_compat.local_part(weight).untyped_storage()


@functools.cache
def _watch_optimisers() -> None:
    """torch does not count the writes of a fused optimiser, unless it is compiled."""

    def mark_stale(optimiser: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        with _LOCK:
            for group in optimiser.param_groups if _ENTRIES else ():
                for weight in group["params"]:
                    stepped = weight.grad is not None and weight.layout == torch.strided
                    if stepped and (entry := _ENTRIES.get(_storage_of(weight))):
                        entry.stale = True

    register_optimizer_step_post_hook(mark_stale)


def _build(weight: Tensor, bits: int, hint: Tensor | None) -> LowBitCopy:
    _watch_optimisers()
    with torch.inference_mode(False):
        copy = LowBitCopy.empty(weight, bits)
    if hint is not None:
        copy.hint.copy_(hint.detach())
    _fill(copy, weight)
    return copy


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@torch.no_grad()
def _fill(copy: LowBitCopy, weight: Tensor) -> None:
    copy.fill(weight)
    if weight.is_cuda:
        torch.cuda.current_stream(weight.device).synchronize()  # Any stream may read it afterwards.
