"""Turns packed weights into the tensors and the config of a compressed-tensors checkpoint.

Our own layout may change between releases, so it is never written to a file.
"""

import collections
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtp_ops.layers.quantization.experts import QuantizedExperts
from mtp_ops.layers.quantization.formats.compressed_tensors import CODE_TYPES, PACKINGS
from mtp_ops.layers.quantization.linear import QuantizedLinear
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.packed_weight import PackedWeight
from mtp_ops.ops.quantized.quantize import NVFP4

Weights = dict[str, Tensor | PackedWeight]
# A layer has tensors, by their names within it, and the ``weights`` entry of its config group.
_Layer = tuple[dict[str, Tensor], dict[str, Any]]
_MIN_GROUP_SIZE = 16  # The scales of smaller groups would take much of what the codes save.


def weights_of(module: nn.Module) -> Weights:
    """Returns the ``state_dict``, with each packed matrix under the name that floats would have."""
    weights: Weights = dict(module.state_dict())
    for path, part in module.named_modules():
        if isinstance(part, QuantizedLinear):
            packed = {f"{path}.weight": part.packed}
        elif isinstance(part, QuantizedExperts):
            packed = {f"{path}.{name}.weight": each for name, each in part.packed_weights().items()}
        else:
            continue
        for name, _ in part.named_buffers(path, remove_duplicate=False):
            del weights[name]
        weights |= packed
    return weights


def compress(
    weights: Weights,
    dtype: torch.dtype,
    spellings: Callable[[str], list[str]] = lambda name: [name],
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors to store and the entries that config.json needs, if it needs any.

    A matrix that the layout cannot express becomes floats of ``dtype``. The config names each
    module in all of its ``spellings``.
    """
    tensors, floats, groups = {}, [], collections.defaultdict(list)
    for name, weight in weights.items():
        module = name.rpartition(".")[0]
        if isinstance(weight, Tensor):
            tensors[name] = weight
        elif layer := _layer(weight.unpack()):
            # The device may have no room for a second copy of the model.
            tensors |= {f"{module}.{key}": t.cpu().contiguous() for key, t in layer[0].items()}
            groups[tuple(layer[1].items())].extend(spellings(module))
            continue
        else:
            tensors[name] = weight.dequantize(dtype).cpu()
        if module.endswith(".experts"):
            floats += [rf"re:{re.escape(each)}($|\.)" for each in spellings(module)]
        elif tensors[name].dim() == 2:
            floats += spellings(module)
    return tensors, {"quantization_config": _config(groups, floats)} if groups else {}


def _config(groups: Mapping[Any, list[str]], floats: list[str]) -> dict[str, Any]:
    entries: list[dict[str, Any]] = []
    for items in sorted(groups, key=lambda items: -len(groups[items])):
        settings = dict(items)
        # The largest group goes by its class, since there may be tens of thousands of experts.
        targets = groups[items] if entries else ["Linear"]
        packing = PACKINGS[CODE_TYPES[settings["type"], settings["num_bits"]]][0]
        entries.append({"targets": targets, "weights": settings, "format": packing})
    packings = {entry["format"] for entry in entries}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": entry for index, entry in enumerate(entries)},
        "ignore": sorted(set(floats)),
    }


def _layer(matrix: QuantizedMatrix) -> _Layer | None:
    # Packing has cut the original groups up, so their bounds show only where these values change.
    values = matrix.scales.float()
    if matrix.zero_points is not None:
        values = torch.cat([values, matrix.zero_points.float()])
    groups = values.T.unique(dim=0, return_inverse=True)[1][matrix.groups]
    if matrix.code_type == "uint4":
        return _integers(matrix, groups)
    width = _period(groups[:, None])
    return _fp8(matrix, width) if matrix.code_type == "e4m3" else _nvfp4(matrix, width)


def _fp8(matrix: QuantizedMatrix, width: int) -> _Layer:
    rows, columns = matrix.codes.shape
    scales = matrix.scales[:, matrix.groups[:: width or columns]]
    height = _period(scales)
    if not width:
        height = min(height, 1)
        strategy: dict[str, Any] = {"strategy": "channel" if height else "tensor"}
    elif height == 1:
        width = _dividing(width, columns)
        scales = matrix.scales[:, matrix.groups[::width]]
        strategy = {"strategy": "group", "group_size": width}
    else:
        height = height or math.ceil(rows / width) * width
        strategy = {"strategy": "block", "block_structure": (height, width)}
    tensors = {
        "weight": matrix.codes.view(torch.float8_e4m3fn),
        "weight_scale": scales[::height] if height else scales[0],
    }
    return tensors, {"type": "float", "num_bits": 8, "symmetric": True, **strategy}


def _integers(matrix: QuantizedMatrix, groups: Tensor) -> _Layer | None:
    columns = len(groups)
    width = _dividing(_period(groups[:, None]), columns)
    settings: dict[str, Any] = {
        "type": "int",
        "num_bits": 4,
        "symmetric": matrix.zero_points is None,
    }
    tensors = {"weight_packed": _words(matrix.codes)}
    tensors["weight_shape"] = torch.tensor(matrix.codes.shape)
    sizes = groups.bincount()
    if len(groups.unique_consecutive()) > len(sizes) == math.ceil(columns / int(sizes.max())):
        # The groups are shuffled, so any one column of each stands for it.
        width, firsts = int(sizes.max()), groups.argsort()[sizes.cumsum(0) - 1]
        settings["actorder"], tensors["weight_g_idx"] = "group", groups.int()
    elif width == 1:
        return None
    else:
        firsts = torch.arange(0, columns, width or columns, device=groups.device)
    tensors["weight_scale"] = matrix.scales[:, matrix.groups[firsts]]
    if matrix.zero_points is not None:
        tensors["weight_zero_point"] = _words(matrix.zero_points[:, matrix.groups[firsts]].T).T
    strategy = {"strategy": "group", "group_size": width} if width else {"strategy": "channel"}
    return tensors, settings | strategy


def _nvfp4(matrix: QuantizedMatrix, width: int) -> _Layer | None:
    size = NVFP4.block[1]
    if width % size or matrix.codes.shape[1] % 2:
        return None
    scale = torch.ones(1) if matrix.global_scale is None else matrix.global_scale.cpu()[None]
    # The layout divides by this. Some fp32 values are not the reciprocal of any other.
    divisor = scale.reciprocal()
    if divisor.reciprocal() != scale:
        divisor = scale.double().reciprocal()
    tensors = {
        "weight_packed": _octets(matrix.codes),
        "weight_scale": matrix.scales[:, matrix.groups[::size]],
        "weight_global_scale": divisor,
    }
    strategy = {"strategy": "tensor_group", "group_size": size}
    return tensors, {"type": "float", "num_bits": 4, "symmetric": True, **strategy}


def _period(rows: Tensor) -> int:
    """Returns the largest size of which each run of rows is equal, or 0 if all of them are."""
    changes = (rows[1:] != rows[:-1]).any(1).nonzero()[:, 0] + 1
    return math.gcd(*changes.tolist())


def _dividing(width: int, columns: int) -> int:
    """The library runs only whole groups. Smaller ones repeat their scales, and so lose nothing."""
    divisor = math.gcd(width, columns)
    return divisor if width and divisor >= _MIN_GROUP_SIZE else width


def _octets(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4


def _words(codes: Tensor) -> Tensor:
    octets = _octets(F.pad(codes, [0, -codes.shape[1] % 8]))
    return octets.contiguous().view(-1).view(torch.int32).view(len(codes), -1)
