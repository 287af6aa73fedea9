"""Measures how fast a device reads its memory."""

import statistics
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mtp_ops.runtime import bindings
from mtp_ops.runtime.checksum import queue_sums
from mtp_ops.runtime.memory import available_bytes

Read = Callable[[Tensor], object]

# These sizes are far beyond a device's caches.
_GPU_BYTES, _CPU_BYTES = 4 << 30, 1 << 30
_ROW_VALUES = 4096
_ROUNDS = 3
# A GPU's reads are queued in a row, so that their launches and the wait take none of the time.
_GPU_READS = 8


def time_when_idle(device: torch.device) -> float:
    """Waits for the device's work, and then reads the clock, in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _own_readers(data: Tensor) -> list[Read]:
    """Which of these comes nearest to the memory's limit depends on the device."""
    vector = data.new_ones(_ROW_VALUES)
    readers: list[Read] = [torch.sum, lambda rows: rows @ vector]
    if data.is_cuda and not bindings.why_unusable(data.get_device()):
        readers.append(lambda rows: queue_sums([rows]))
    return readers


def bytes_per_second(
    device: torch.device, readers_of: Callable[[Tensor], Iterable[Read]] = _own_readers
) -> float:
    """Returns the rate of the fastest reader. ``readers_of`` gets the tensor that they read."""
    on_gpu = device.type == "cuda"
    size = min(_GPU_BYTES if on_gpu else _CPU_BYTES, available_bytes(device) // 2)
    row = torch.rand(_ROW_VALUES, dtype=torch.float32, device=device)
    data, reads = row.repeat(max(size // row.nbytes, 1), 1), _GPU_READS if on_gpu else 1

    def seconds(read: Read) -> float:
        start = time_when_idle(device)
        for _ in range(reads):
            read(data)
        return (time_when_idle(device) - start) / reads

    def median_seconds(read: Read) -> float:
        seconds(read)  # The first call loads its kernel.
        return statistics.median(seconds(read) for _ in range(_ROUNDS))

    return data.nbytes / min(map(median_seconds, readers_of(data)))
