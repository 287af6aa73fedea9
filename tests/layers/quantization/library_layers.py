"""Tiny checkpoints, made of the layers that each format's own library wrote."""

import copy
import functools
import itertools
import json
from pathlib import Path

import torch
from checkpoints import checkpoint, edited
from safetensors.torch import load_file

from mtp_ops.layers.quantization.stored_weights import StoredWeights

_FOLDER = Path(__file__).parents[2] / "stored" / "quantized"
CASES = json.loads((_FOLDER / "cases.json").read_text())["cases"]
TENSORS = load_file(_FOLDER / "layers.safetensors")
UP = "model.layers.0.mlp.up_proj"
_SQUARE = {
    "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16,
    "moe_intermediate_size": 32,
}  # fmt: skip


def settings_of(case, weights=None, **changes):
    """`weights` changes the arguments of compressed-tensors' group."""
    settings = copy.deepcopy(CASES[case]["settings"]) | changes
    if weights:
        settings["config_groups"]["group_0"]["weights"] |= weights
    return settings


def parts_of(case, layer):
    prefix = f"{case}/{layer}/"
    parts = {n.removeprefix(prefix): t.clone() for n, t in TENSORS.items() if n.startswith(prefix)}
    del parts["product"]
    return parts


class InMemory:
    source = "memory"

    def __init__(self, tensors):
        self._tensors = tensors

    def read(self, name, *index):
        return self._tensors[name][index]

    def shape(self, name):
        return list(self._tensors[name].shape)

    def stored_dtype(self, name):
        return self._tensors[name].dtype


def matrix_of(parts, settings, device="cpu"):
    tensors = {f"{UP}.{part}": tensor for part, tensor in parts.items()}
    weights = StoredWeights(InMemory(tensors), tensors, settings)
    matrix = weights.matrix(f"{UP}.weight", torch.device(device))
    assert weights.shape(f"{UP}.weight") == list(matrix.codes.shape)
    assert list(weights) == [f"{UP}.weight"]
    return matrix


@functools.cache
def floats_of(case, layer):
    return matrix_of(parts_of(case, layer), settings_of(case)).dequantize().contiguous()


def square_model():
    """All of its layers' linears and experts have the stored layers' shape."""
    return checkpoint("glm4_moe", **_SQUARE)


def written(folder, case_of, settings=None, as_floats=False):
    """`case_of` gives the case of each module, or None to leave it as it is."""

    def edit(tensors):
        names = [name for name in sorted(tensors) if tensors[name].shape == (32, 32)]
        for name, layer in zip(names, itertools.cycle("abcab")):
            module = name.removesuffix(".weight")
            if case := case_of(module):
                del tensors[name]
                floats = {"weight": floats_of(case, layer).clone()}
                parts = floats if as_floats else parts_of(case, layer)
                tensors.update({f"{module}.{part}": each for part, each in parts.items()})

    return edited(square_model(), folder, edit, quantization_config=settings)
