"""How much memory a device has left, and copies to it that do not wait."""

import numpy as np
import psutil
import torch


def available_bytes(device: torch.device) -> int:
    """What new tensors could take, counting the memory that torch holds but does not use."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    ours = min(free + torch.cuda.memory_reserved(device), allowed)
    return max(ours - torch.cuda.memory_allocated(device), 0)


def pinned(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy to a GPU from memory that is not pinned would wait for the work before it."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return pinned(values, device).to(device, non_blocking=True)
