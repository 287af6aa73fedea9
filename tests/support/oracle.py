"""Float64 results, the rounding bounds of docs/ops.md, and inputs that are awkward for kernels."""

import torch
from hypothesis import strategies as st

from mtp_ops.ops.gemm.rms_norm import STYLES

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
dtypes = st.sampled_from(DTYPES)
styles = st.sampled_from(sorted(STYLES))
layouts = st.sampled_from(["dense", "dense", "padded", "unaligned", "transposed", "stepped"])
# Most draws must be streamable, or the fused kernels would seldom run.
weight_layouts = st.sampled_from(["dense"] * 5 + ["padded"] * 2 + ["unaligned", "transposed"])
widths = st.sampled_from([8, 16, 40, 64, 72, 128, 200, 576, 1032, 1, 7, 33])
leading_shapes = st.sampled_from(
    [(1,), (), (0,), (3,), (2, 0), (2, 4), (16,), (17,), (3, 11), (64,), (65,), (128,), (131,)]
)
seeds = st.integers(0, 2**16)


def lay_out(tensor, layout):
    """The same values with other strides, and NaN in the gaps so that a stray read shows."""
    if layout == "dense" or tensor.dim() == 0:
        return tensor
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    *leading, width = tensor.shape
    start, step = {"padded": (8, 1), "unaligned": (1, 1), "stepped": (0, 2)}[layout]
    filler = float("nan") if tensor.is_floating_point() else -7
    room = tensor.new_full((*leading, width * step + 2 * start), filler)
    return room[..., start : start + width * step : step].copy_(tensor)


class Random:
    """The same numbers on every device."""

    def __init__(self, seed, dtype, device):
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype, self.device = dtype, device

    def normal(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, self.dtype)

    def integers(self, low, high, *shape, dtype=None):
        drawn = torch.randint(low, high + 1, shape, generator=self.generator)
        return drawn.to(self.device, dtype or self.dtype)

    def signs(self, *shape):
        """Rows whose root mean square is exactly 2."""
        return self.integers(0, 1, *shape) * 4 - 2


def roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def underflow(dtype):
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps


def norm64(x, weight, eps, style):
    x, scale = x.double(), weight.double() + STYLES[style].unit_offset
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * scale


def norm_bound(normed64, dtype):
    """Three roundings to the dtype, and the fp32 sum of squares."""
    relative = 3 * roundoff(dtype) + (normed64.shape[-1] + 8) * 2**-24
    return relative * normed64.abs() + 8 * underflow(dtype)


def linear64(x, weight, bias, x_bound=0.0):
    """The float64 product, and how far from it a computed element may lie."""
    dtype = weight.dtype
    x, weight = x.double(), weight.double()
    product = x @ weight.T
    exact = product if bias is None else product + bias.double()
    summing = (x_bound + x.shape[-1] * 2**-23 * x.abs()) @ weight.abs().T
    rounding = roundoff(dtype) * (product.abs() + exact.abs() + 2 * summing)
    return exact, summing + rounding + 2 * underflow(dtype)


def assert_within(actual, exact, bound):
    assert actual.shape == exact.shape
    excess = (actual.double() - exact).abs() - bound
    assert bool((excess <= 0).all()), f"over the bound by {excess.max()}"


def assert_could_win(tokens, exact, bound):
    """Each token's logit is within rounding of the best."""
    assert tokens.dtype == torch.int64
    assert tokens.shape == exact.shape[:-1]
    reach = (exact + bound).gather(-1, tokens.unsqueeze(-1))
    assert bool((reach >= exact - bound).all())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
