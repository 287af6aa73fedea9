"""Gives a module that was built on the meta device its weights, from a checkpoint or at random.

Each tensor is made on its device and filled there, so the host never holds more than one. Weights
are quantised and packed one at a time, so no device ever holds a quantised model as floats.
"""

import abc
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mtp_ops.hf.checkpoint import Checkpoint
from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.experts import quantized_experts
from mtp_ops.layers.quantization.linear import QuantizedLinear
from mtp_ops.layers.quantization.stored_layer import check_shape
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantize import METHODS, Recipe, quantize_as

EXPAND = "none"  # With this ``quantization``, stored codes become floats.
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_ALWAYS_FLOATS = (
    # Latent attention, the sharded MTP input projection and the heads read these as floats.
    *("kv_b_proj", "eh_proj", "lm_head"),
    # Routers and gates have so few rows that they would save nothing, and are sensitive.
    *("gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba"),
)
_RANDOM_STD = 0.02  # This is transformers' initializer_range.


class Fill(abc.ABC):
    """Gives the values of the entries of a ``state_dict``."""

    @abc.abstractmethod
    def __call__(self, name: str, tensor: Tensor) -> None:
        """Writes the entry into the tensor."""

    def matrices(
        self, name: str, blank: Tensor, device: torch.device
    ) -> Iterator[QuantizedMatrix] | None:
        """Returns a quantised entry's matrices, as ``_row_parts`` cuts it, and None for floats.

        Nothing is read before the result is iterated.
        """
        return None

    def has_codes(self, blanks: Mapping[str, Tensor]) -> bool:
        """Says whether any of these entries is quantised, without reading one."""
        return False

    def rounded(
        self, name: str, blank: Tensor, device: torch.device, recipe: Recipe
    ) -> Iterator[QuantizedMatrix]:
        """Yields the matrices of an entry of floats, quantised."""
        self(name, floats := torch.empty_like(blank, device=device))
        try:
            yield from (quantize_as(part, recipe) for part in _row_parts(name, floats))
        except ValueError as error:
            raise ValueError(f"cannot quantise {name}: {error}") from error


class Stored(Fill):
    """Fills from a checkpoint. ``stored_name`` maps a ``state_dict`` key to its name there."""

    def __init__(self, checkpoint: Checkpoint, stored_name: Callable[[str], str]) -> None:
        self._checkpoint, self._stored_name = checkpoint, stored_name

    def check(self, kind: str, blanks: dict[str, Tensor], candidates: list[str]) -> None:
        """Checks by the headers that each blank is stored in its shape, and each candidate used."""
        parts = [part for name, blank in blanks.items() for part in self._parts(name, blank)]
        self._checkpoint.check_names(kind, [stored for stored, _ in parts], candidates)
        for stored, part in parts:
            self._checkpoint.weights.check_floats(stored)
            shape = self._checkpoint.weights.shape(stored)
            check_shape(stored, shape, part.shape, "the model's config")

    def __call__(self, name: str, tensor: Tensor) -> None:
        if not tensor.is_floating_point():
            tensor.copy_(self._checkpoint.integers(self._stored_name(name)))
            return
        for stored, part in self._parts(name, tensor):
            self._checkpoint.weights.read_into(stored, part)

    def matrices(
        self, name: str, blank: Tensor, device: torch.device
    ) -> Iterator[QuantizedMatrix] | None:
        weights, names = self._checkpoint.weights, [each for each, _ in self._parts(name, blank)]
        if not all(map(weights.is_quantized, names)):
            return None
        matrices = (matrix for each in names for matrix in weights.matrices(each, device))
        is_fused = len(names) == 1 and name.endswith(".experts.gate_up_proj")
        return _halves(matrices) if is_fused else matrices

    def has_codes(self, blanks: Mapping[str, Tensor]) -> bool:
        names = (each for name, blank in blanks.items() for each, _ in self._parts(name, blank))
        return any(map(self._checkpoint.weights.is_quantized, names))

    def _parts(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Pairs each stored weight with its view of the entry."""
        stored = self._stored_name(name)
        if stored in self._checkpoint.weights:
            return [(stored, tensor)]
        return list(zip(_names_apart(stored, tensor), _row_parts(stored, tensor), strict=True))


class Random(Fill):
    """Fills with the same values in every process, and leaves torch's own generator alone.

    Layers are quantised as the ``declared`` format's config says. ``spellings`` gives the names
    that a ``state_dict`` key may have in a checkpoint, and a config skips a layer by any of them.
    """

    def __init__(
        self,
        declared: WeightFormat | None = None,
        spellings: Callable[[str], list[str]] = lambda name: [name],
    ) -> None:
        self._declared, self._spellings = declared, spellings
        self._seeds = itertools.count()

    def __call__(self, name: str, tensor: Tensor) -> None:
        if tensor.dim() > 1:
            generator = torch.Generator(tensor.device).manual_seed(next(self._seeds))
            tensor.normal_(std=_RANDOM_STD, generator=generator)
        else:
            tensor.fill_(name.endswith("weight"))  # A norm's weight is 1, and the rest are 0.

    def matrices(
        self, name: str, blank: Tensor, device: torch.device
    ) -> Iterator[QuantizedMatrix] | None:
        stored = (_names_apart(each, blank)[0] for each in self._spellings(name))
        modules = [each.removesuffix(".weight") for each in stored]
        if self._declared is None or any(map(self._declared.skips, modules)):
            return None
        recipe = next(filter(None, map(self._declared.recipe, modules)), None)
        return None if recipe is None else self.rounded(name, blank, device, recipe)

    def has_codes(self, blanks: Mapping[str, Tensor]) -> bool:
        return self._declared is not None

    def for_drafter(
        self, declared: WeightFormat | None, spellings: Callable[[str], list[str]]
    ) -> "Random":
        """Returns a fill for a drafter, which goes on with this one's seeds."""
        other = Random(declared, spellings)
        other._seeds = self._seeds
        return other


class _Copied(Fill):
    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._state = state

    def __call__(self, name: str, tensor: Tensor) -> None:
        tensor.copy_(self._state[name])


def _expert_parts(name: str) -> tuple[str, ...]:
    owner, _, leaf = name.rpartition(".")
    return _EXPERT_PARTS[leaf] if owner.endswith(".experts") else ()


def _names_apart(name: str, tensor: Tensor) -> list[str]:
    """transformers stacks the experts' matrices, which released checkpoints keep apart."""
    if not (parts := _expert_parts(name)):
        return [name]
    owner = name.rpartition(".")[0]
    return [f"{owner}.{expert}.{part}.weight" for expert in range(len(tensor)) for part in parts]


def _row_parts(name: str, tensor: Tensor) -> list[Tensor]:
    """Cuts a stack expert by expert, with the gate and then the up projection of each."""
    if not (parts := _expert_parts(name)):
        return [tensor]
    return list(tensor.flatten(0, 1).chunk(len(tensor) * len(parts)))


def _halves(matrices: Iterable[QuantizedMatrix]) -> Iterator[QuantizedMatrix]:
    for matrix in matrices:
        half = len(matrix.codes) // 2
        yield from (matrix.part(rows, slice(None)) for rows in (slice(half), slice(half, None)))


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
    quantization: str | None = None,
) -> None:
    """Replaces the module's ``state_dict`` with new tensors. ``model`` is its family's model."""

    def matrices(key: str) -> Iterator[QuantizedMatrix] | None:
        name, blank = prefix + key, module.get_parameter(key).to(dtype)
        found = None if quantization == EXPAND else fill.matrices(name, blank, device)
        if found is None and quantization in METHODS:
            return fill.rounded(name, blank, device, METHODS[quantization])
        return found

    packed: dict[str, list[PackedWeight]] = {}
    layers = {path: _matrix_keys(path, layer) for path, layer in module.named_modules()}
    for keys in layers.values():
        found = {key: each for key in keys if (each := matrices(key))}
        if len(found) == len(keys):
            packed |= {key: list(map(PackedWeight.pack, each)) for key, each in found.items()}
    state = {}
    for name, blank in module.state_dict().items():
        if name not in packed:
            own_dtype = dtype_of(prefix + name, blank, model, dtype)
            state[name] = torch.empty(blank.shape, dtype=own_dtype, device=device)
            fill(prefix + name, state[name])
    module.load_state_dict(state, strict=False, assign=True)
    for path, keys in layers.items():
        if keys and keys[0] in packed:
            layer = _quantized(module.get_submodule(path), dtype, *map(packed.__getitem__, keys))
            module.set_submodule(path, layer.eval())


def _matrix_keys(path: str, layer: nn.Module) -> list[str]:
    """Names the layer's parameters that may be quantised. A root, such as the head, has none."""
    leaf = path.rpartition(".")[2]
    if leaf == "experts":
        own = dict(layer.named_parameters(recurse=False))
        return [f"{path}.{stack}" for stack in _EXPERT_PARTS if stack in own]
    is_linear = type(layer) is nn.Linear and path and leaf not in _ALWAYS_FLOATS
    return [f"{path}.weight"] if is_linear else []


def _quantized(blank: nn.Module, dtype: torch.dtype, *weights: list[PackedWeight]) -> nn.Module:
    if isinstance(blank, nn.Linear):
        return QuantizedLinear(weights[0][0], blank.bias, dtype)
    gate_up, down = weights
    return quantized_experts(blank, gate_up[::2], gate_up[1::2], down)


def materialise_drafter(
    module: nn.Module, fill: Fill, model: Any, quantization: str | None = None
) -> None:
    """Gives a drafter its weights, on the model's device and in its dtype."""
    materialise(module, fill, model, model.dtype, model.device, quantization=quantization)
    # Layers share a compilation only if they agree in this.
    module.eval().requires_grad_(model.get_decoder().norm.weight.requires_grad)


def converted(module: nn.Module, model: Any) -> Any:
    """Returns the drafter on the model's device and in its dtype. Packed weights are only moved.

    The module may be another decoder's, so it is copied if it has to be moved or cast.
    """
    first = next(module.parameters())
    if (first.device, first.dtype) == (model.device, model.dtype):
        return module
    state = module.state_dict(keep_vars=True)
    # With these for its tensors, the copy takes no memory of its own.
    blanks = {id(tensor): _on_meta(tensor) for tensor in state.values()}
    duplicate = copy.deepcopy(module, blanks)
    materialise_drafter(duplicate, _Copied(state), model)
    return duplicate


def _on_meta(tensor: Tensor) -> Tensor:
    blank = torch.empty_like(tensor, device="meta")
    return nn.Parameter(blank) if isinstance(tensor, nn.Parameter) else blank
