"""The interface of a way to cut decoder layers, and what those ways share."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from mtp_ops.hf.checkpoints.parts import Part
from mtp_ops.runtime.sizes import ceil_div

Module = TypeVar("Module", bound=nn.Module)
# The attribute that marks a module whose own weights have been cut.
_IS_CUT = "_is_cut"


class Cutter:
    """A layer is loaded in its ``parts``, and then finished. This base class keeps it whole."""

    def __init__(self, config: Any, group: ProcessGroup) -> None:
        self.config, self.group = config, group

    def check(self, layers: list[Any]) -> None:
        """Raises ValueError if some rank would get nothing of these blank layers."""

    def parts(self, layer: Any, quantized: bool) -> dict[str, Part]:
        """Returns this rank's parts of a blank layer's parameters. The others stay whole."""
        return {}

    def finish(self, layer: Any) -> None:
        """Gives a layer that holds those parts its sizes and its collectives."""

    def share(self, size: int, unit: int = 1) -> slice:
        """Returns this rank's range, which is as even as whole units allow."""
        rank, ranks, units = dist.get_rank(self.group), self.group.size(), ceil_div(size, unit)
        return slice(units * rank // ranks * unit, min(units * (rank + 1) // ranks * unit, size))


def mark_cut(module: Module, recurse: bool = True) -> Module:
    for part in module.modules() if recurse else [module]:
        setattr(part, _IS_CUT, True)
    return module


def whole_weights(owner: nn.Module) -> list[Tensor]:
    """Returns the tensors of the ``state_dict`` that have not been cut."""
    cut = {path for path, part in owner.named_modules() if _IS_CUT in vars(part)}
    return [each for key, each in owner.state_dict().items() if key.rpartition(".")[0] not in cut]
