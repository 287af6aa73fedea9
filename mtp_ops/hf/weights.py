"""Gives a module that was built on the meta device its weights, from a checkpoint or at random.

Each tensor is made on its device and filled there, so the host never holds more than one.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mtp_ops.hf.checkpoint import Checkpoint, check_shape

_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_RANDOM_STD = 0.02  # transformers' initializer_range

# Writes the values of the state_dict entry with that name.
Fill = Callable[[str, Tensor], object]


class Stored:
    """Fills from a checkpoint. ``stored_name`` maps a ``state_dict`` key to its name there."""

    def __init__(self, checkpoint: Checkpoint, stored_name: Callable[[str], str]) -> None:
        self._checkpoint, self._stored_name = checkpoint, stored_name

    def check(self, kind: str, blanks: dict[str, Tensor], candidates: list[str]) -> None:
        """By the headers: each blank is there in its shape, and each of ``candidates`` is used."""
        parts = [part for name, blank in blanks.items() for part in self._parts(name, blank)]
        self._checkpoint.check_names(kind, [stored for stored, _ in parts], candidates)
        for stored, part in parts:
            check_shape(stored, self._checkpoint.shape(stored), part.shape, "the model's config")

    def __call__(self, name: str, tensor: Tensor) -> None:
        for stored, part in self._parts(name, tensor):
            part.copy_(self._checkpoint.weight(stored, tensor.device))

    def _parts(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """transformers stacks the experts' matrices, which released checkpoints keep apart."""
        stored = self._stored_name(name)
        owner, _, leaf = stored.rpartition(".")
        if not owner.endswith(".experts") or stored in self._checkpoint.files:
            return [(stored, tensor)]
        experts = range(len(tensor))
        names = [f"{owner}.{e}.{part}.weight" for e in experts for part in _EXPERT_PARTS[leaf]]
        return list(zip(names, tensor.flatten(0, 1).chunk(len(names)), strict=True))


class Random:
    """Fills with the same values in every process, and leaves torch's own generator alone."""

    def __init__(self) -> None:
        self._seeds = itertools.count()

    def __call__(self, name: str, tensor: Tensor) -> None:
        if tensor.dim() > 1:
            generator = torch.Generator(tensor.device).manual_seed(next(self._seeds))
            tensor.normal_(std=_RANDOM_STD, generator=generator)
        else:
            tensor.fill_(name.endswith("weight"))  # a norm's scale is 1, and a bias is 0


def dtype_of(name: str, tensor: Tensor, model: Any, dtype: torch.dtype) -> torch.dtype:
    """Of a ``state_dict`` entry, in a model of ``dtype``. transformers keeps routers in fp32."""
    if not tensor.is_floating_point():
        return tensor.dtype
    in_fp32 = tuple(f".{ending}" for ending in model._keep_in_fp32_modules_strict or ())
    return torch.float32 if name.endswith(in_fp32) else dtype


@torch.inference_mode(False)  # torch counts no writes to inference tensors, and screens need that
@torch.no_grad()
def materialise(
    module: nn.Module,
    fill: Fill,
    model: Any,
    dtype: torch.dtype,
    device: torch.device,
    prefix: str = "",
) -> None:
    """Replaces the module's ``state_dict`` with new tensors. ``model`` is its family's model."""
    state = {}
    for name, blank in module.state_dict().items():
        own_dtype = dtype_of(prefix + name, blank, model, dtype)
        state[name] = torch.empty(blank.shape, dtype=own_dtype, device=device)
        fill(prefix + name, state[name])
    module.load_state_dict(state, assign=True)


def materialise_drafter(module: nn.Module, fill: Fill, model: Any) -> None:
    """On the model's device, and in its dtype."""
    materialise(module, fill, model, model.dtype, model.device)
    # Layers share a compilation only if they agree in this.
    module.eval().requires_grad_(model.get_decoder().norm.weight.requires_grad)


def converted(module: nn.Module, model: Any) -> Any:
    """A drafter on the model's device and in its dtype: a copy, if it has to be moved or cast.

    The module may be another decoder's, so it is never changed.
    """
    first = next(module.parameters())
    if (first.device, first.dtype) == (model.device, model.dtype):
        return module
    state = module.state_dict(keep_vars=True)
    # With these for its tensors, the copy takes no memory of its own.
    blanks = {id(tensor): _on_meta(tensor) for tensor in state.values()}
    duplicate = copy.deepcopy(module, blanks)
    materialise_drafter(duplicate, lambda name, tensor: tensor.copy_(state[name]), model)
    return duplicate


def _on_meta(tensor: Tensor) -> Tensor:
    blank = torch.empty_like(tensor, device="meta")
    return nn.Parameter(blank) if isinstance(tensor, nn.Parameter) else blank
