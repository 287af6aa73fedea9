"""Gives a module that was built on the meta device its weights, from a checkpoint or at random.

Each tensor is made on its device and filled there, so the host never holds more than one. Weights
are quantised and packed one at a time, so no device ever holds a quantised model as floats.
"""

import abc
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.parts import STACKS, Entry, Part, Piece
from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.experts import quantized_experts
from mtp_ops.layers.quantization.linear import QuantizedLinear
from mtp_ops.layers.quantization.stored_layer import check_shape
from mtp_ops.layers.quantization.window import Window, shifted
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantize import METHODS, NVFP4, WHOLE, Recipe, quantize_as

EXPAND = "none"  # With this ``quantization``, stored codes become floats.
_ALWAYS_FLOATS = (
    # Latent attention, the sharded MTP input projection and the heads read these as floats.
    *("kv_b_proj", "eh_proj", "lm_head"),
    # Routers and gates have so few rows that they would save nothing, and are sensitive.
    *("gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "weights_proj"),
    *("proj", "centroids"),  # These route Gemma's tokens, and pick an assistant's clusters.
)
_FACTORS = ("weight", "scale", "scalar")
_RANDOM_STD = 0.02  # This is transformers' initializer_range.
_MAX_ENTRIES = 1 << 16  # The CPU's generator takes only the low 32 bits of a seed.


class Fill(abc.ABC):
    """Gives the values of the entries of a ``state_dict``, piece by piece."""

    checkpoint: Checkpoint | None = None  # It reads these files, if any.

    @abc.abstractmethod
    def __call__(self, piece: Piece, tensor: Tensor) -> None:
        """Writes the piece into a tensor of its own shape."""

    def matrices(
        self, pieces: list[Piece], dtype: torch.dtype, device: torch.device
    ) -> Iterator[QuantizedMatrix] | None:
        """Returns the matrices of a quantised entry's pieces, and None for floats.

        Nothing is read before the result is iterated.
        """
        return None

    def has_codes(self, blanks: Mapping[str, Tensor]) -> bool:
        """Says whether any of these entries is quantised, without reading one."""
        return False

    def rounded(
        self, pieces: list[Piece], dtype: torch.dtype, device: torch.device, recipe: Recipe
    ) -> Iterator[QuantizedMatrix]:
        """Yields the pieces of an entry of floats, with the codes that they have in the whole."""
        # NVFP4 also has a scale for the whole matrix.
        block = (WHOLE, WHOLE) if recipe.code_type == NVFP4.code_type else recipe.block
        for piece in pieces:
            wide = piece._replace(spans=Window._make(piece.spans).widened(block, piece.shape))
            self(wide, floats := torch.empty(wide.own_shape, dtype=dtype, device=device))
            try:
                matrix = quantize_as(floats, recipe)
            except ValueError as error:
                raise ValueError(f"cannot quantise {piece.name}: {error}") from error
            pairs = zip(piece.spans, wide.spans, strict=True)
            rows, columns = (shifted(own, -around.start) for own, around in pairs)
            yield matrix if wide == piece else matrix.part(rows, columns)


class Stored(Fill):
    """Fills from a checkpoint. ``stored_name`` maps a ``state_dict`` key to its name there."""

    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, stored_name: Callable[[str], str]) -> None:
        self.checkpoint, self._stored_name = checkpoint, stored_name

    def check(self, kind: str, blanks: dict[str, Tensor], candidates: list[str]) -> None:
        """Checks by the headers that each blank is stored in its shape, and each candidate used."""
        shapes = self._stored_shapes(blanks)
        self.checkpoint.check_names(kind, [stored for stored, _ in shapes], candidates)
        for stored, shape in shapes:
            self.checkpoint.weights.check_floats(stored)
            check_shape(stored, self.checkpoint.weights.shape(stored), shape, "the model's config")

    def __call__(self, piece: Piece, tensor: Tensor) -> None:
        stored, index, expert = self._place_of(piece)
        if tensor.is_floating_point():
            self.checkpoint.weights.read_into(stored, tensor, *index, expert=expert)
        else:
            tensor.copy_(self.checkpoint.integers(stored)[index])

    def matrices(
        self, pieces: list[Piece], dtype: torch.dtype, device: torch.device
    ) -> Iterator[QuantizedMatrix] | None:
        weights, places = self.checkpoint.weights, list(map(self._place_of, pieces))
        if not all(weights.is_quantized(stored) for stored, _, _ in places):
            return None
        return (weights.matrix(name, device, *index, expert=e) for name, index, e in places)

    def has_codes(self, blanks: Mapping[str, Tensor]) -> bool:
        names = (stored for stored, _ in self._stored_shapes(blanks))
        return any(map(self.checkpoint.weights.is_quantized, names))

    def _place_of(self, piece: Piece) -> tuple[str, tuple[slice, ...], int | None]:
        """Returns the stored weight, the index within it, and the expert if that is a stack."""
        stored = self._stored_name(piece.name)
        if piece.expert is not None and stored in self.checkpoint.weights:
            return stored, piece.spans_in_expert, piece.expert
        return piece.name_apart(stored), piece.spans, None

    def _stored_shapes(self, blanks: Mapping[str, Tensor]) -> list[tuple[str, Sequence[int]]]:
        shapes: list[tuple[str, Sequence[int]]] = []
        for name, blank in blanks.items():
            if (stored := self._stored_name(name)) in self.checkpoint.weights:
                shapes.append((stored, blank.shape))
            else:
                pieces = Entry.of(name, blank.shape).pieces
                shapes += [(piece.name_apart(stored), piece.shape) for piece in pieces]
        return shapes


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
        self._next_seed = itertools.count().__next__
        self._seeds: dict[str, int] = {}  # by entry

    def __call__(self, piece: Piece, tensor: Tensor) -> None:
        if tensor.dim() < 2:
            tensor.fill_(piece.name.endswith(_FACTORS))  # They are 1, and the rest are 0.
            return
        if piece.name not in self._seeds:
            self._seeds[piece.name] = self._next_seed()
        # Each matrix of a stack has a seed of its own, so that no rank draws another's experts.
        place = 2 * (piece.expert or 0) + piece.projection
        seed = self._seeds[piece.name] + place * _MAX_ENTRIES
        whole = tensor if tensor.shape == piece.shape else tensor.new_empty(piece.shape)
        whole.normal_(std=_RANDOM_STD, generator=torch.Generator(tensor.device).manual_seed(seed))
        if whole is not tensor:
            tensor.copy_(whole[piece.spans])

    def matrices(
        self, pieces: list[Piece], dtype: torch.dtype, device: torch.device
    ) -> Iterator[QuantizedMatrix] | None:
        # The first expert stands for all, on every rank.
        first = pieces[0] if pieces[0].expert is None else pieces[0]._replace(expert=0)
        stored = map(first.name_apart, self._spellings(first.name))
        modules = [each.removesuffix(".weight") for each in stored]
        if self._declared is None or any(map(self._declared.skips, modules)):
            return None
        recipe = next(filter(None, map(self._declared.recipe, modules)), None)
        return None if recipe is None else self.rounded(pieces, dtype, device, recipe)

    def has_codes(self, blanks: Mapping[str, Tensor]) -> bool:
        return self._declared is not None

    def for_drafter(
        self, declared: WeightFormat | None, spellings: Callable[[str], list[str]]
    ) -> "Random":
        """Returns a fill for a drafter, which goes on with this one's seeds."""
        other = Random(declared, spellings)
        other._next_seed = self._next_seed
        return other


class _Copied(Fill):
    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._state = state

    def __call__(self, piece: Piece, tensor: Tensor) -> None:
        whole = self._state[piece.name]
        if piece.expert is None:
            tensor.copy_(whole[piece.spans])
        else:
            tensor.copy_(whole[piece.expert][piece.spans_in_expert])


def dtype_of(name: str, tensor: Tensor, model: Any, dtype: torch.dtype) -> torch.dtype:
    """Returns an entry's dtype in a model of ``dtype``. transformers keeps routers in fp32."""
    if not tensor.is_floating_point():
        return tensor.dtype
    in_fp32 = tuple(f".{ending}" for ending in model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        in_fp32 += tuple(f".{module}.weight" for module in model._keep_in_fp32_modules or ())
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
    parts: Mapping[str, Part] | None = None,
) -> None:
    """Replaces the module's ``state_dict`` with new tensors. ``model`` is its family's model.

    Of the parameters that ``parts`` names, only those parts are read and kept.
    """
    parts = parts or {}
    entries = {
        key: Entry.of(prefix + key, blank.shape, parts.get(key))
        for key, blank in module.state_dict().items()
    }
    for key in parts:
        owner, _, leaf = key.rpartition(".")
        blank = module.get_parameter(key).new_empty(entries[key].shape)
        setattr(module.get_submodule(owner), leaf, nn.Parameter(blank))

    def matrices(key: str) -> Iterator[QuantizedMatrix] | None:
        pieces = entries[key].pieces
        found = None if quantization == EXPAND else fill.matrices(pieces, dtype, device)
        if found is None and quantization in METHODS:
            found = fill.rounded(pieces, dtype, device, METHODS[quantization])
        return _joined(found) if found and len(pieces) > 1 and pieces[0].expert is None else found

    packed: dict[str, list[PackedWeight]] = {}
    layers = {path: _matrix_keys(path, layer) for path, layer in module.named_modules()}
    for keys in layers.values():
        found = {key: each for key in keys if (each := matrices(key))}
        if len(found) == len(keys):
            packed |= {key: list(map(PackedWeight.pack, each)) for key, each in found.items()}
    state = {}
    for key, blank in module.state_dict().items():
        if key not in packed:
            own_dtype = dtype_of(prefix + key, blank, model, dtype)
            state[key] = torch.empty(blank.shape, dtype=own_dtype, device=device)
            for piece, view in entries[key].views(state[key]):
                fill(piece, view)
    module.load_state_dict(state, strict=False, assign=True)
    for path, keys in layers.items():
        if keys and keys[0] in packed:
            layer = _quantized(module.get_submodule(path), dtype, *map(packed.__getitem__, keys))
            module.set_submodule(path, layer.eval())


def packs_any(module: nn.Module, fill: Fill, prefix: str, quantization: str | None) -> bool:
    """Says whether :func:`materialise` would leave the module with quantised weights."""
    if quantization is not None:
        return quantization in METHODS
    return fill.has_codes(module.state_dict(prefix=prefix))


def _joined(ranges: Iterator[QuantizedMatrix]) -> Iterator[QuantizedMatrix]:
    """Yields one matrix with the rows of all. They come from one weight, and so agree otherwise."""
    matrices = list(ranges)
    rows: dict[str, Any] = {
        field: torch.cat([getattr(matrix, field) for matrix in matrices])
        for field in ("codes", "scales", "zero_points")
        if getattr(matrices[0], field) is not None
    }
    yield dataclasses.replace(matrices[0], **rows)


def _matrix_keys(path: str, layer: nn.Module) -> list[str]:
    """Names the layer's parameters that may be quantised. A root, such as the head, has none."""
    leaf = path.rpartition(".")[2]
    if leaf == "experts":
        own = dict(layer.named_parameters(recurse=False))
        return [f"{path}.{stack}" for stack in STACKS if stack in own]
    is_linear = type(layer) is nn.Linear and path and leaf not in _ALWAYS_FLOATS
    return [f"{path}.weight"] if is_linear else []


def _quantized(blank: nn.Module, dtype: torch.dtype, *weights: list[PackedWeight]) -> nn.Module:
    if isinstance(blank, nn.Linear):
        return QuantizedLinear(weights[0][0], blank.bias, dtype)
    gate_up, down = weights
    return quantized_experts(blank, gate_up[::2], gate_up[1::2], down)


def materialise_drafter(
    module: nn.Module,
    fill: Fill,
    model: Any,
    quantization: str | None = None,
    parts: Mapping[str, Part] | None = None,
) -> None:
    """Gives a drafter its weights, on the model's device and in its dtype."""
    materialise(module, fill, model, model.dtype, model.device, "", quantization, parts)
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
    blanks: dict[int, Any] = {id(tensor): _on_meta(tensor) for tensor in state.values()}
    # A process group cannot be copied.
    blanks |= {id(part.group): part.group for part in module.modules() if hasattr(part, "group")}
    duplicate = copy.deepcopy(module, blanks)
    materialise_drafter(duplicate, _Copied(state), model)
    return duplicate


def _on_meta(tensor: Tensor) -> Tensor:
    blank = torch.empty_like(tensor, device="meta")
    return nn.Parameter(blank) if isinstance(tensor, nn.Parameter) else blank
