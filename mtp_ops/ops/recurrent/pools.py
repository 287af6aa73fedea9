"""Holds what the Gated DeltaNet ops share: the pools that have a row for each state slot."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime import bindings, checks
from mtp_ops.runtime.signature import Layout

# These mirror csrc/recurrent/recurrent.h.
HEAD_SIZE = 128
TAPS = 4
MAX_TOKENS = 256
_LANE_CHANNELS = 4


class Float32(Layout):
    """Declares an fp32 tensor."""

    def dtypes(self, anchor: Tensor) -> tuple[torch.dtype, ...]:
        return (torch.float32,)


class Pools(NamedTuple):
    """Holds one layer's tensors."""

    state: Tensor  # [S, Hv, Dk, Dv]
    conv_state: Tensor  # [S, W - 1, C]
    updates: Tensor  # [S, records, Hv, Dk + Dv + 1]
    conv_inputs: Tensor  # [S, records, C]

    def check_record_size(self, name: str) -> None:
        shape = (*self.updates.shape[:3], sum(self.state.shape[2:]) + 1)
        checks.shape(name, self.updates, shape, "to hold a key, a value and a decay")

    def fit_the_kernels(self) -> bool:
        return (
            states_fit_the_kernels(self.state, self.conv_state)
            and has_dense_rows(self.updates)
            and has_aligned_rows(self.conv_inputs)
        )

    def native(self) -> Any:
        return bindings.extension.DeltaPools(*map(stack, self))

    def native_sizes(self) -> Any:
        return bindings.extension.DeltaSizes(*self.updates.shape[:3], self.conv_inputs.shape[2])


def states_fit_the_kernels(state: Tensor, conv_state: Tensor) -> bool:
    _, past, channels = conv_state.shape
    return (
        state.shape[2:] == (HEAD_SIZE, HEAD_SIZE)
        and past == TAPS - 1
        and channels > 0
        and channels % HEAD_SIZE == 0
        and has_dense_rows(state)
        and has_aligned_rows(conv_state)
    )


def has_dense_rows(tensor: Tensor) -> bool:
    """Tells whether the tensor is contiguous after its first two dimensions."""
    return tensor[:1, :1].is_contiguous()


def has_aligned_rows(tensor: Tensor) -> bool:
    """Tells whether a lane can take its adjacent channels of any row with one load."""
    *outer, inner = tensor.stride()
    offsets = (tensor.data_ptr() // tensor.element_size(), *outer)
    return inner == 1 and all(offset % _LANE_CHANNELS == 0 for offset in offsets)


def _aligned(tensor: Tensor) -> Tensor:
    if has_aligned_rows(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def readable(
    qkv: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, a_log: Tensor, dt_bias: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the three inputs and the three parameters, copied if a kernel cannot read them."""
    a, b = (each if has_dense_rows(each) else each.contiguous() for each in (a, b))
    parameters = [_aligned(conv_weight.contiguous()), a_log.contiguous(), dt_bias.contiguous()]
    return [_aligned(qkv), a, b], parameters


def stack(tensor: Tensor) -> Any:
    return bindings.extension.Stack(tensor.data_ptr(), *tensor.stride()[:2])


def writers(is_live: Tensor) -> Tensor:
    """Returns, for each request, the one whose rows it writes.

    Dropping the skipped requests would sync with the host, so they repeat the first live one.
    """
    requests = torch.arange(len(is_live), device=is_live.device)
    return requests.where(is_live, is_live.byte().argmax())


def sums_after(values: Tensor) -> Tensor:
    """Returns the sum of the later values along the last dimension.

    A difference of running sums would lose the small decays that follow a large one.
    """
    return torch.nn.functional.pad(values[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1)
