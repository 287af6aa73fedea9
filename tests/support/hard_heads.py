"""Heads and hidden states built to break a screen's bound."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st
from oracle import Random

import mtp_ops
from mtp_ops.ops.screening import screen_store

NAN, INF = float("nan"), float("inf")


class Case(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    norm_weight: torch.Tensor | None = None

    def to(self, device):
        return Case(*(part if part is None else part.to(device) for part in self))


def copy_of(weight, bits=8):
    screen_store.watch(weight)
    return screen_store.copy_of(weight, bits, lambda: None)


def _some(random, size, count):
    return random.integers(0, size - 1, count, dtype=torch.int64)


def near_ties(random, hidden, weight):
    weight.copy_(weight[0].float() * (1 + random.normal(*weight.shape).float() / 128))


def duplicate_rows(random, hidden, weight):
    weight.copy_(weight[_some(random, min(len(weight), 5), len(weight))])


def outlier_channels(random, hidden, weight):
    hidden[:, _some(random, hidden.shape[1], 2)] *= 300


def outlier_weights(random, hidden, weight):
    weight.view(-1)[_some(random, weight.numel(), 5)] *= 1000


def common_offset(random, hidden, weight):
    weight += random.normal(weight.shape[1], scale=4)


def cancellation(random, hidden, weight):
    """Huge products that cancel, so that the order of summation decides the logits."""
    hidden[:, 0] = hidden[:, -1] = 2.0**12
    weight[:, 0] = random.normal(len(weight), scale=2.0**10)
    weight[:, -1] = -weight[:, 0]


def _rescale(random, rows):
    """By powers of two from underflow to overflow, for all rows together or each apart."""
    limit = 14 if rows.dtype == torch.float16 else 126
    count = len(rows) if random.integers(0, 1) else 1
    rows *= 2.0 ** random.integers(-limit, limit, count, 1, dtype=torch.float64)


def scaled_weights(random, hidden, weight):
    _rescale(random, weight)


def scaled_tokens(random, hidden, weight):
    _rescale(random, hidden)


def zeros(random, hidden, weight):
    hidden[0] = 0
    weight[_some(random, len(weight), 3)] = 0


def not_finite(random, hidden, weight):
    target = weight if random.integers(0, 1) else hidden
    value = (NAN, INF, -INF)[random.integers(0, 2, dtype=torch.int64)]
    target.view(-1)[_some(random, target.numel(), 2)] = value


TWISTS = [
    near_ties, duplicate_rows, outlier_channels, outlier_weights, common_offset, cancellation,
    scaled_weights, scaled_tokens, zeros, not_finite,
]  # fmt: skip


def aligned_with_errors(hidden, weight):
    """Token t points along row t's quantisation error, so that the row looks as bad as it can."""
    copy, rows = copy_of(weight), torch.arange(len(hidden)) % len(weight)
    codes = copy.integers(slice(None))[rows] * copy.row_terms[rows, :1].double()
    scales = copy.column_scales.double()
    errors = (weight[rows].double() - copy.mean.double()) / scales - codes
    return (errors / errors.abs().amax(1, keepdim=True) / scales).to(hidden.dtype)


def levelling_bias(hidden, weight):
    """Makes every row a near tie for the first token."""
    return -(weight.double() @ hidden[0].double()).to(weight.dtype)


def narrow_win(dtype, device="cpu"):
    """Row 0 wins by a tenth of its margin, and its estimate is a whole margin too low."""
    weight = Random(0, dtype, "cpu").normal(300, 256, scale=1 / 16)
    hidden = aligned_with_errors(weight[:1], weight)
    copy = copy_of(weight)
    margin = copy.row_terms[0, 1] * (hidden.float() * copy.column_scales).norm()
    bias = levelling_bias(hidden, weight)
    bias[0] += margin / 10
    case = Case(hidden, weight, bias).to(device)
    assert mtp_ops.lm_head_argmax(case.hidden, case.weight, bias=case.bias).item() == 0
    return case


def coarse_activations(dtype):
    """The weights quantise exactly, and one huge channel leaves the others a step or two."""
    random = Random(0, dtype, "cpu")
    weight, hidden = random.signs(200, 8) / 2, random.normal(64, 8)
    hidden[:, 0] = 3e4
    return Case(hidden, torch.cat([weight, -weight]))


def nearly_equal_rows(dtype):
    """The rows differ by less than the rounding of their sums."""
    random = Random(0, dtype, "cpu")
    row = random.normal(512).bfloat16().to(dtype)
    return Case(random.normal(64, 512), row * (1 + random.normal(400, 512, scale=1e-7)))


@st.composite
def cases(draw, dtypes, tokens=(1, 2, 8, 9, 17, 33, 64)):
    random = Random(draw(st.integers(0, 2**16)), draw(st.sampled_from(dtypes)), "cpu")
    width = draw(st.sampled_from([64, 8, 40, 136, 576, 1032, 7]))
    hidden = random.normal(draw(st.sampled_from(tokens)), width)
    weight = random.normal(draw(st.sampled_from([130, 1, 5, 1057, 2500])), width, scale=width**-0.5)
    for twist in draw(st.lists(st.sampled_from(TWISTS), max_size=3)):
        twist(random, hidden, weight)
    if draw(st.booleans()):
        hidden = aligned_with_errors(hidden, weight)
    bias = draw(st.sampled_from([None, "random", "levelling", "infinite"]))
    if bias == "levelling":
        return Case(hidden, weight, levelling_bias(hidden, weight))
    values = random.normal(len(weight))
    if bias == "infinite":
        values[_some(random, len(weight), 4)] = draw(st.sampled_from([-INF, -INF, INF, NAN]))
    norm_weight = random.normal(width) if draw(st.integers(0, 3)) == 3 else None
    return Case(hidden, weight, bias and values, norm_weight)
