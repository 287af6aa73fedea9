"""Holds what the Gated DeltaNet ops share: the pools that have a row for each state slot."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime import checks
from mtp_ops.runtime.signature import Layout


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
