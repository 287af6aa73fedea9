"""Reads FP8 and NVFP4, which several formats store alike under different names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtp_ops.layers.quantization.stored_layer import FLOAT_DTYPES, StoredLayer, in_blocks
from mtp_ops.layers.quantization.window import Window
from mtp_ops.ops.quantized.matrix import QuantizedMatrix
from mtp_ops.ops.quantized.quantize import NVFP4, WHOLE

# Scaled codes reach up to 448, and the weights of a trained layer stay far below this.
_LARGE_CODE = 100


def fp8_shape(layer: StoredLayer) -> list[int]:
    """A tool that casts a whole file leaves the codes in wider floats."""
    return layer.matrix_shape("weight", (torch.float8_e4m3fn, *FLOAT_DTYPES))


def fp8_matrix(
    layer: StoredLayer, scale: str, block: Sequence[int], window: Window, device: torch.device
) -> QuantizedMatrix:
    """``scale`` names the part with the scales. Those of one byte are exponents."""
    stored = layer.read("weight", device, *window)
    scales = layer.read_scales(scale, device, layer.shape("weight"), block, window.blocks(block))
    if scales.element_size() == 1:
        scales = scales.view(torch.float8_e8m0fnu).float()
    if stored.dtype != torch.float8_e4m3fn and not _fits_fp8(stored):
        raise ValueError(
            f"it has scales, but its {stored.dtype} values are not FP8 codes; if they are already "
            f"scaled, remove the scales"
        )
    return in_blocks(
        "e4m3", stored.to(torch.float8_e4m3fn).view(torch.uint8), scales, block, window
    )


def are_fp8_codes(floats: Tensor) -> bool:
    """Says whether a matrix holds codes without their scales. One row rules most out."""
    if not floats.numel() or not _fits_fp8(floats.flatten(0, -2)[0]):
        return False
    low, high = floats.aminmax()
    return bool(max(-low, high) >= _LARGE_CODE) and _fits_fp8(floats)


def _fits_fp8(floats: Tensor) -> bool:
    return torch.equal(floats.to(torch.float8_e4m3fn).to(floats.dtype), floats)


def nvfp4_shape(layer: StoredLayer, codes: str, global_scale: str) -> list[int]:
    rows, pairs = layer.matrix_shape(codes, (torch.uint8,))
    shape = [rows, 2 * pairs]
    layer.check_dtype("weight_scale", (torch.float8_e4m3fn, *FLOAT_DTYPES))
    layer.check_scales("weight_scale", shape, NVFP4.block)
    layer.check_dtype(global_scale, FLOAT_DTYPES)
    layer.check_scales(global_scale, shape, (WHOLE, WHOLE))
    return shape


def nvfp4_matrix(
    layer: StoredLayer, codes: str, global_scale: Tensor, window: Window, device: torch.device
) -> QuantizedMatrix:
    (rows, pairs), block = layer.shape(codes), NVFP4.block
    unpacked = layer.read_nibbles(codes, device, window, packed=1)
    scales = layer.read_scales(
        "weight_scale", device, (rows, 2 * pairs), block, window.blocks(block)
    )
    if scales.dtype != torch.float8_e4m3fn and not _fits_fp8(scales):
        raise ValueError(f"its weight_scale has {scales.dtype} values that are not FP8")
    scales = scales.to(torch.float8_e4m3fn)
    return in_blocks("e2m1", unpacked, scales, block, window, global_scale=global_scale)
