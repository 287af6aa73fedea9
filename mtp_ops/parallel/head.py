"""Shards a whole MTP head in one call."""

from typing import TypeVar

from torch import nn

from mtp_ops.parallel.cpu_group import cpu_group_of
from mtp_ops.parallel.groups import Ranks, group_of
from mtp_ops.parallel.layers import (
    DataParallelHead,
    InputShardedLinear,
    OutputShardedLinear,
    check_linear,
)
from mtp_ops.runtime.checksum import checksum

Module = TypeVar("Module", bound=nn.Module)
_SPLITS = {"output": OutputShardedLinear, "input": InputShardedLinear}


def shard_head(
    module: Module,
    device_mesh: Ranks,
    *,
    split: str = "output",
    max_rows: int | None = None,
    eh_proj: str | None = "eh_proj",
    lm_head: str | None = "lm_head",
) -> Module:
    """Replaces two linear layers of ``module`` with this rank's parts, and returns it.

    ``eh_proj`` and ``lm_head`` are their dotted names; None leaves one as it is. ``split`` is the
    side by which ``eh_proj`` is cut. With ``max_rows`` the ranks hold different rows, so the LM
    head becomes a :class:`DataParallelHead` and ``eh_proj`` stays whole. Every rank must call this.
    If one has other settings or weights, all raise, and nothing is changed.
    """
    group = group_of(device_mesh)
    cpu_group, parts = cpu_group_of(group), {}
    with cpu_group.sharing_errors():
        if not isinstance(split, str) or split not in _SPLITS:
            raise ValueError(f"split must be 'output' or 'input', got {split!r}")
        if eh_proj is not None and max_rows is None:
            parts[eh_proj] = _SPLITS[split](_find(module, "eh_proj", eh_proj), group)
        if lm_head is not None:
            head = _find(module, "lm_head", lm_head)
            parts[lm_head] = (
                OutputShardedLinear(head, group)
                if max_rows is None
                else DataParallelHead(head, group, max_rows)
            )
        weights = {
            f"the checksum of {name}": checksum(module.get_submodule(name).parameters())
            for name in parts
        }
    layers = {
        f"the shape and dtype of {name}": (part.out_features, part.in_features, part.weight.dtype)
        for name, part in parts.items()
    }
    cpu_group.agree("sharding a head", {"split": split, "max_rows": max_rows, **layers, **weights})
    for name, part in parts.items():
        module.set_submodule(name, part)
    return module


def _find(module: nn.Module, argument: str, name: str) -> nn.Linear:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    layers = dict(module.named_modules(remove_duplicate=False))
    if not name or name not in layers:
        raise ValueError(
            f"{type(module).__name__} has no layer {name!r}; give its dotted name as {argument}=, "
            f"or None to leave it out"
        )
    check_linear(name, layers[name])
    return layers[name]
