"""A short digest of tensors, which tells whether weights have changed or differ between ranks.

A tensor's bytes, padded with zeros, form rows of 64-bit words. Each word is multiplied by a factor
for its row and one for its column, and the products are summed modulo 2^64. The order of the sum
does not matter, so csrc/checksum/checksum.cu and the PyTorch code here give the same digest.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from mtp_ops.runtime import bindings
from mtp_ops.runtime.sizes import ceil_div

# These mirror csrc/checksum/checksum.cu.
_WORD_BYTES = 8
_ROW_WORDS = 512
_ROW_BYTES = _ROW_WORDS * _WORD_BYTES
_FOLD_BITS = 29
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)

# A CPU's chunk should stay in its cache, and a GPU's should take longer than its launches.
_CPU_CHUNK_ROWS = 1 << 10
_GPU_CHUNK_ROWS = 1 << 13


def checksum(tensors: Iterable[Tensor]) -> str:
    """Returns a digest of the tensors' bytes in order, whatever their devices and strides.

    A change to values or to their order is missed less than once in 10^8 times, unless it was
    chosen to be. Each tensor is read once, where it lies, and the host waits once for each GPU.
    """
    tensors = [tensor for tensor in tensors if tensor.numel()]
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device].append(index)
    # Every device gets its work before the host waits for any of them.
    pending = [queue_sums([tensors[index] for index in indices]) for indices in by_device.values()]
    sums: dict[int, int] = {}
    for indices, on_device in zip(by_device.values(), pending, strict=True):
        sums.update(zip(indices, on_device.tolist(), strict=True))
    summary = [(tensor.nbytes, sums[index]) for index, tensor in enumerate(tensors)]
    return hashlib.sha256(repr(summary).encode()).hexdigest()[:16]


def queue_sums(tensors: Sequence[Tensor]) -> Tensor:
    """Returns an int64 for each tensor. They share a device, and none is empty."""
    first = tensors[0]
    if first.is_cuda and not bindings.why_unusable(first.get_device()):
        return _kernel(tensors)
    return _reference(tensors)


def _kernel(tensors: Sequence[Tensor]) -> Tensor:
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=tensors[0].device)
    addresses = [tensor.data_ptr() for tensor in tensors]
    sizes = [tensor.nbytes if tensor.is_contiguous() else 0 for tensor in tensors]
    with bindings.launching(sums) as stream:
        bindings.extension.checksum(stream, addresses, sizes, sums.data_ptr())
        # Strided tensors are copied one at a time, so that each copy can reuse the same memory.
        for index in (index for index, size in enumerate(sizes) if not size):
            copy = tensors[index].detach().contiguous()
            target = sums[index].data_ptr()
            bindings.extension.checksum(stream, [copy.data_ptr()], [copy.nbytes], target)
            del copy
    return sums


def _reference(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device
    chunk_rows = _CPU_CHUNK_ROWS if device.type == "cpu" else _GPU_CHUNK_ROWS
    most_rows = ceil_div(max(tensor.nbytes for tensor in tensors), _ROW_BYTES)
    factors = _factors(_ROW_WORDS + most_rows, device)
    column_factors, row_factors = factors[:_ROW_WORDS], factors[_ROW_WORDS:]
    scratch = factors.new_empty(min(chunk_rows, most_rows), _ROW_WORDS)
    sums = []
    for tensor in tensors:
        row_sums = []
        for words in _chunks(tensor.detach(), chunk_rows):
            # A product carries a change only upwards, so two flipped top bits would cancel. Adding
            # the shifted word brings each change into the lower bits too.
            folded = torch.bitwise_right_shift(words, _FOLD_BITS, out=scratch[: len(words)])
            row_sums.append(folded.add_(words).mul_(column_factors).sum(1))
        joined = torch.cat(row_sums)
        sums.append(joined.mul_(row_factors[: len(joined)]).sum())
    return torch.stack(sums)


def _factors(count: int, device: torch.device) -> Tensor:
    """Returns odd numbers that look random, first for the columns and then for the rows."""
    mixed = torch.arange(1, count + 1, device=device)
    for mixer in _MIXERS:
        mixed *= mixer
        mixed ^= mixed >> 32
    return mixed | 1


def _chunks(tensor: Tensor, chunk_rows: int) -> Iterator[Tensor]:
    """Yields the words as int64 ``[rows, _ROW_WORDS]``, and copies only what cannot be viewed."""
    for part in _contiguous_parts(tensor, chunk_rows * _ROW_BYTES):
        data = part.as_strided((part.numel(),), (1,)).view(torch.uint8)
        for chunk in data.split(chunk_rows * _ROW_BYTES):
            if len(chunk) % _ROW_BYTES or (chunk.data_ptr() | chunk.storage_offset()) % _WORD_BYTES:
                chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % _ROW_BYTES)])
            yield chunk.view(torch.int64).view(-1, _ROW_WORDS)


def _contiguous_parts(tensor: Tensor, wanted_bytes: int) -> Iterable[Tensor]:
    """Splits a strided tensor where a row of words ends, so that it is never copied whole."""
    if tensor.is_contiguous():
        return [tensor]
    slice_bytes = tensor.nbytes // len(tensor)
    multiple = _ROW_BYTES // math.gcd(_ROW_BYTES, slice_bytes)
    slices = multiple * ceil_div(wanted_bytes, multiple * slice_bytes)
    return (part.contiguous() for part in tensor.split(slices))
