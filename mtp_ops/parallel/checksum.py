"""A short digest of weights, by which ranks find out that they hold different ones."""

import hashlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_WORD_BYTES = 8
_ROW_WORDS = 512


def checksum(tensors: Iterable[Tensor]) -> str:
    """Of the tensors' bytes in order, whatever their devices and strides.

    It shows any change to one value, and others but for a chance. Sums are taken where the tensors
    lie, and the host waits once.
    """
    parts = [part for tensor in tensors for part in _summary(tensor)]
    device = parts[0].device if parts else "cpu"
    joined = (
        torch.cat([part.to(device) for part in parts]).cpu().numpy().tobytes() if parts else b""
    )
    return hashlib.sha256(joined).hexdigest()[:16]


def _summary(tensor: Tensor) -> Iterator[Tensor]:
    """Bytes: the wrapping sums of a table's rows and columns, and what does not fill a row."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    size = len(data) - len(data) % (_WORD_BYTES * _ROW_WORDS)
    if size:
        aligned = data.clone() if data.storage_offset() % _WORD_BYTES else data
        table = aligned[:size].view(torch.int64).view(-1, _ROW_WORDS)
        yield table.sum(0).view(torch.uint8)
        yield table.sum(1).view(torch.uint8)
    yield data[size:]
