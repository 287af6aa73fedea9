"""Gives a module that was built on the meta device its weights, from a checkpoint or at random.

Each tensor is made on its device and filled there, so the host never holds more than one.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mtp_ops.hf.checkpoint import Checkpoint
from mtp_ops.layers.quantization.base import Names, WeightFormat, check_shape, parts_of

_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# Latent attention and the sharded MTP input projection read these linears' weights as floats.
_READ_AS_FLOATS = ("kv_b_proj", "eh_proj")
_RANDOM_STD = 0.02  # This is transformers' initializer_range.

# A fill writes the values of the state_dict entry with that name.
Fill = Callable[[str, Tensor], object]


class _StoredLayer(NamedTuple):
    """A linear or a block of experts is stored in one format, which makes its module."""

    weight_format: WeightFormat
    names: dict[str, Names]  # These are the stored weights of each parameter.

    def load(self, blank: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
        if isinstance(blank, nn.Linear):
            return self.weight_format.load_linear(blank, str(self.names["weight"]), dtype, device)
        return self.weight_format.load_experts(blank, self.names, dtype, device)


class Stored:
    """Fills from a checkpoint. ``stored_name`` maps a ``state_dict`` key to its name there."""

    def __init__(self, checkpoint: Checkpoint, stored_name: Callable[[str], str]) -> None:
        self._checkpoint, self._stored_name = checkpoint, stored_name

    def check(self, kind: str, blanks: dict[str, Tensor], candidates: list[str]) -> None:
        """Checks by the headers that each blank is stored in its shape, and each candidate used."""
        parts = [
            part
            for name, blank in blanks.items()
            for part in parts_of(blank, self._weights_of(name, blank))
        ]
        self._checkpoint.check_names(kind, [stored for stored, _ in parts], candidates)
        for stored, part in parts:
            shape = self._checkpoint.weights.shape(stored)
            check_shape(stored, shape, part.shape, "the model's config")

    def __call__(self, name: str, tensor: Tensor) -> None:
        for stored, part in parts_of(tensor, self._weights_of(name, tensor)):
            part.copy_(self._checkpoint.weights.dequantize(stored, tensor.device))

    def layers_in(self, module: nn.Module, prefix: str) -> dict[str, _StoredLayer]:
        """Returns the linears and experts below the module that a format loads, by their paths."""
        layers = {}
        for path, layer in module.named_modules():
            names, stored = {}, []
            for leaf in _matrices_of(path, layer):
                blank = layer.get_parameter(leaf)
                names[leaf] = self._weights_of(f"{prefix}{path}.{leaf}", blank)
                stored += [name for name, _ in parts_of(blank, names[leaf])]
            if weight_format := self._checkpoint.weights.format_of(stored):
                layers[path] = _StoredLayer(weight_format, names)
        return layers

    def _weights_of(self, name: str, tensor: Tensor) -> Names:
        """transformers stacks the experts' matrices, which released checkpoints keep apart."""
        stored = self._stored_name(name)
        owner, _, leaf = stored.rpartition(".")
        if not owner.endswith(".experts") or stored in self._checkpoint.weights:
            return stored
        experts = range(len(tensor))
        return [f"{owner}.{e}.{part}.weight" for e in experts for part in _EXPERT_PARTS[leaf]]


def _matrices_of(path: str, layer: nn.Module) -> list[str]:
    """Names the parameters that a format may keep quantised. A root, such as the head, has none."""
    if path.endswith(".experts"):
        return list(_EXPERT_PARTS)
    is_linear = type(layer) is nn.Linear and path and not path.endswith(_READ_AS_FLOATS)
    return ["weight"] if is_linear else []


class Random:
    """Fills with the same values in every process, and leaves torch's own generator alone."""

    def __init__(self) -> None:
        self._seeds = itertools.count()

    def __call__(self, name: str, tensor: Tensor) -> None:
        if tensor.dim() > 1:
            generator = torch.Generator(tensor.device).manual_seed(next(self._seeds))
            tensor.normal_(std=_RANDOM_STD, generator=generator)
        else:
            tensor.fill_(name.endswith("weight"))  # A norm's weight is 1, and the rest are 0.


def dtype_of(name: str, tensor: Tensor, model: Any, dtype: torch.dtype) -> torch.dtype:
    """Returns an entry's dtype in a model of ``dtype``. transformers keeps routers in fp32."""
    if not tensor.is_floating_point():
        return tensor.dtype
    in_fp32 = tuple(f".{ending}" for ending in model._keep_in_fp32_modules_strict or ())
    return torch.float32 if name.endswith(in_fp32) else dtype


# Screens need torch to count a weight's writes, which it does not for inference tensors.
@torch.inference_mode(False)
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
    layers = fill.layers_in(module, prefix) if isinstance(fill, Stored) else {}
    of_layers = {f"{path}.{leaf}" for path, layer in layers.items() for leaf in layer.names}
    state = {}
    for name, blank in module.state_dict().items():
        if name in of_layers:
            continue
        own_dtype = dtype_of(prefix + name, blank, model, dtype)
        state[name] = torch.empty(blank.shape, dtype=own_dtype, device=device)
        fill(prefix + name, state[name])
    module.load_state_dict(state, strict=False, assign=True)
    for path, layer in layers.items():
        module.set_submodule(path, layer.load(module.get_submodule(path), dtype, device).eval())


def materialise_drafter(module: nn.Module, fill: Fill, model: Any) -> None:
    """Gives a drafter its weights, on the model's device and in its dtype."""
    materialise(module, fill, model, model.dtype, model.device)
    # Layers share a compilation only if they agree in this.
    module.eval().requires_grad_(model.get_decoder().norm.weight.requires_grad)


def converted(module: nn.Module, model: Any) -> Any:
    """Returns the drafter on the model's device and in its dtype.

    The module may be another decoder's, so it is copied if it has to be moved or cast.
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
