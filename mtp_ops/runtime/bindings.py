"""How tensors, devices and streams are described to the compiled extension."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime.availability import extension, obstacle

PATH_VARIABLE = "MTP_OPS_PATH"
# "portable" makes any GPU take the paths of one older than Hopper, so that tests can reach them.
PATHS = ("auto", "portable", "matmul")
VECTOR_BYTES = 16
_OLDEST_PTX_THAT_WAITS = 90


class Device(NamedTuple):
    ordinal: int
    multiprocessors: int
    shared_bytes: int  # that one block may use
    hopper: bool  # may use wgmma, TMA and clusters
    overlaps_launches: bool


@functools.cache
def why_unusable(ordinal: int) -> str | None:
    """Returns the cause and the remedy if the kernels cannot run on this GPU, and warns once."""
    if reason := obstacle(ordinal):
        message = f"Using slower PyTorch code, because {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reason


def requested_path() -> str:
    path = os.environ.get(PATH_VARIABLE) or "auto"
    if path not in PATHS:
        raise ValueError(f"{PATH_VARIABLE} must be one of {', '.join(PATHS)}, got {path!r}")
    return path


def device_of(tensor: Tensor) -> Device:
    return describe_device(tensor.get_device(), requested_path() == "portable")


@functools.cache
def describe_device(ordinal: int, portable: bool) -> Device:
    properties = torch.cuda.get_device_properties(ordinal)
    capability = (properties.major, properties.minor)
    built_for_hopper = capability == (9, 0) and "90a" in extension.architectures
    with torch.cuda.device(ordinal):
        # Code that was compiled for an older GPU does not wait for the previous launch.
        waits = extension.ptx_version(ordinal) >= _OLDEST_PTX_THAT_WAITS
    return Device(
        ordinal,
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
        hopper=built_for_hopper and not portable,
        overlaps_launches=waits and not portable,
    )


def stream(device: Device) -> Any:
    """Returns the current stream. Launches select its device, so use ``torch.cuda.device``."""
    handle = torch.cuda.current_stream(device.ordinal).cuda_stream
    return extension.CudaStream(device.ordinal, handle, device.overlaps_launches)


def dtype(tensor: Tensor) -> Any:
    return getattr(extension.DType, str(tensor.dtype).removeprefix("torch."))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def matrix(tensor: Tensor) -> Any:
    rows, columns = tensor.shape
    row_stride, column_stride = tensor.stride()
    # The stride of a dimension of size one is arbitrary, and could fail an alignment check.
    return extension.Matrix(
        tensor.data_ptr(),
        rows,
        columns,
        row_stride if rows > 1 else columns,
        column_stride if columns > 1 else 1,
    )


def values(tensor: Tensor | None) -> Any:
    """A vector becomes a column."""
    if tensor is None:
        return extension.Values(extension.DType.float32, extension.Matrix(0, 0, 0, 0, 0))
    return extension.Values(dtype(tensor), _as_matrix(tensor))


def ids(tensor: Tensor | None) -> Any:
    """A vector becomes a column."""
    if tensor is None:
        return extension.Ids(extension.Matrix(0, 0, 0, 0, 0), False)
    return extension.Ids(_as_matrix(tensor), tensor.dtype == torch.int64)


def heads(tensor: Tensor) -> Any:
    """Describes the last three dimensions."""
    return extension.Heads(tensor.data_ptr(), tensor.stride(-3), tensor.stride(-2))


def has_vector_rows(tensor: Tensor) -> bool:
    """Whether its rows are contiguous, and start where a kernel can load 16 bytes."""
    *outer, inner = tensor.stride()
    offsets = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in outer)]
    return inner == 1 and all(offset % VECTOR_BYTES == 0 for offset in offsets)


def with_vector_rows(tensor: Tensor) -> Tensor:
    """Copies it if need be. Its rows must be whole vectors."""
    return tensor if has_vector_rows(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def _as_matrix(tensor: Tensor) -> Any:
    return matrix(tensor[:, None] if tensor.dim() == 1 else tensor)


@contextlib.contextmanager
def launching(tensor: Tensor) -> Iterator[Any]:
    """Makes the tensor's device current, and yields its current stream."""
    device = device_of(tensor)
    with torch.cuda.device(device.ordinal):
        yield stream(device)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
