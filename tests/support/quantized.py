"""Random quantised matrices, for the tests of the ops."""

import torch

from mtp_ops import QuantizedMatrix

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
# Each has its code type, the dtype of its scales, and what differs from a scale for 128 columns.
KINDS = {
    "block fp8": ("e4m3", FP32, {"group_rows": 32}),
    "channel fp8": ("e4m3", BF16, {"group_size": 1 << 20}),
    "odd blocks": ("e4m3", FP32, {"group_rows": 24, "group_size": 40}),
    "int4": ("uint4", BF16, {}),
    "zero points": ("uint4", FP16, {"group_size": 32, "zero_points": True}),
    "fp32 scales": ("uint4", FP32, {"group_size": 16, "zero_points": True}),
    "shared scales": ("uint4", BF16, {"group_rows": 16, "group_size": 64, "zero_points": True}),
    "shuffled": ("uint4", FP16, {"group_size": 64, "zero_points": True, "shuffled": True}),
    "nvfp4": ("e2m1", E4M3, {"group_size": 16, "global_scale": 0.0173}),
    "small groups": ("uint4", BF16, {"group_size": 32}),
    "fp16 scales": ("uint4", FP16, {"zero_points": True}),
}


def random_matrix(kind, rows, columns, device="cpu", exponents=(-7, -4), exact=False):
    """Scales lie between two powers of two. With `exact`, sums of small integers are exact."""
    code_type, scale_dtype, settings = KINDS[kind]
    group_rows, group_size = settings.get("group_rows", 1), settings.get("group_size", 128)
    codes = torch.randint(256 if code_type == "e4m3" else 16, (rows, columns), dtype=torch.uint8)
    if code_type == "e4m3":
        integers = torch.randint(-8, 9, (rows, columns)).to(E4M3).view(torch.uint8)
        codes = integers if exact else codes.masked_fill(codes & 127 == 127, 0)
    powers = torch.empty(-(-rows // group_rows), -(-columns // group_size)).uniform_(*exponents)
    if code_type == "e4m3" and not exact:
        powers -= 4
    scales = 2 ** (powers.round() if exact else powers)
    scales = scales.repeat_interleave(group_rows, 0)[:rows].clamp(max=torch.finfo(scale_dtype).max)
    groups = torch.arange(columns) // group_size
    zero_points = global_scale = None
    if settings.get("zero_points"):
        zero_points = torch.randint(16, scales.shape, dtype=torch.uint8).to(device)
    if "global_scale" in settings:
        global_scale = torch.tensor(0.5 if exact else settings["global_scale"], device=device)
        global_scale *= 1 if exact else 1 - torch.rand(()).item() / 2  # Experts must differ in it.
    if settings.get("shuffled"):
        groups = groups[torch.randperm(columns)]
    tensors = (each.to(device) for each in (codes, scales.to(scale_dtype), groups))
    return QuantizedMatrix(code_type, *tensors, zero_points, global_scale)
