"""Which ranks take part, and which share of a dimension each one holds."""

from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from mtp_ops.parallel.cpu_group import cpu_group_of
from mtp_ops.runtime.sizes import ceil_div

Ranks: TypeAlias = DeviceMesh | ProcessGroup


def group_of(ranks: object, name: str = "device_mesh") -> ProcessGroup:
    if isinstance(ranks, ProcessGroup):
        return ranks
    if not isinstance(ranks, DeviceMesh):
        raise TypeError(
            f"{name} must be a DeviceMesh or a process group that holds this rank, got {ranks!r}"
        )
    if ranks.ndim != 1:
        raise ValueError(
            f"{name} must have one dimension, got the shape {list(ranks.shape)}; "
            f"pick one, as in mesh['tp']"
        )
    return ranks.get_group()


def device_for(device_mesh: Ranks | None, device: torch.device | str | int | None) -> torch.device:
    """Where a model goes: by default the mesh's kind of device, or else a GPU if there is one.

    A GPU without an index is the one that the group is bound to, if any, or else the current one.
    """
    bound = None if device_mesh is None else group_of(device_mesh).bound_device_id
    if device is None:
        usual = "cuda" if torch.cuda.is_available() else "cpu"
        device = getattr(device_mesh, "device_type", bound or usual)
    device = torch.device(device)
    return bound if bound and bound.type == device.type and device.index is None else device


def uses_nccl(group: ProcessGroup) -> bool:
    """Whether a CUDA graph can hold the group's collectives."""
    return "nccl" in dist.get_backend_config(group)


def check_own_gpus(group: ProcessGroup, device: torch.device) -> None:
    """Raises ValueError on every rank if two would run NCCL on one GPU. All must call this."""
    if not uses_nccl(group):
        return
    # An index names a GPU only within one process's CUDA_VISIBLE_DEVICES.
    own = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    gpus = cpu_group_of(group).exchange("comparing GPUs", own)
    for rank, gpu in enumerate(gpus):
        if gpu is not None and gpus.index(gpu) < rank:
            raise ValueError(
                f"ranks {gpus.index(gpu)} and {rank} are on the same GPU, but NCCL needs one for "
                f"each; call torch.cuda.set_device(local_rank) first, or pass device_id to "
                f"init_process_group"
            )


class Shard(NamedTuple):
    """One rank's part of ``total`` rows or columns."""

    start: int
    size: int
    pitch: int  # from one rank's start to the next
    total: int

    @classmethod
    def of(cls, total: int, rank: int, ranks: int, multiple: int = 1) -> "Shard":
        """As ``torch.chunk`` and DTensor cut: the last parts may be short or empty."""
        pitch = ceil_div(total, ranks * multiple) * multiple
        start = min(rank * pitch, total)
        return cls(start, min(pitch, total - start), pitch, total)

    @property
    def indices(self) -> slice:
        return slice(self.start, self.start + self.size)
