"""Every kernel with no other work on the GPU, against the CPU's results. For racecheck."""

import pytest
import torch
from oracle import DTYPES, Random, assert_same
from quantized import random_matrix

import mtp_ops
from mtp_ops.ops.gemm import planning, rms_norm
from mtp_ops.runtime import bindings

pytestmark = [pytest.mark.cuda, pytest.mark.kernels]

CASES = [(dtype, tokens) for dtype in DTYPES[1:] for tokens in (3, 17, 64)]


def assert_as_on_cpu(op, *tensors, needs_hopper=True):
    if needs_hopper and not bindings.device_of(torch.empty(0, device="cuda")).hopper:
        pytest.skip("needs Hopper")
    results = op(*(tensor.cuda() for tensor in tensors))
    exact = op(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors))
    for result, expected in zip(results, exact, strict=True):
        assert_same(result.cpu(), expected.to(result.dtype))


# One short step, and a K large enough to split eight ways and go round the pipeline.
@pytest.mark.parametrize(("rows", "width"), [(9, 8), (2111, 72), (70, 7168)])
@pytest.mark.parametrize(("dtype", "tokens"), CASES)
def test_projection(dtype, tokens, rows, width):
    random = Random(0, dtype, "cpu")

    def op(ids, bias, *tensors):
        *inputs, weight = tensors
        sums = torch.ops.mtp.eh_proj_partial(
            *inputs, weight[:, 8:], ids, first_column=8, enorm_eps=0.0, hnorm_eps=0.0
        )
        return mtp_ops.eh_proj(*tensors, eps=0.0, bias=bias, ids=ids), sums

    assert_as_on_cpu(
        op,
        random.integers(0, 10, tokens, dtype=torch.int32), random.integers(-1, 1, rows),
        random.signs(11, width), random.signs(tokens, width),
        *random.integers(-1, 1, 2, width), random.integers(-1, 1, rows, 2 * width),
    )  # fmt: skip


# One short step, a K that is split and goes round the pipeline, and several tiles a block.
@pytest.mark.parametrize(("rows", "width"), [(9, 64), (70, 16384), (9000, 256)])
@pytest.mark.parametrize("tokens", [3, 16, 30, 100])
@pytest.mark.parametrize("path", ["auto", "portable"])
def test_register_stream(monkeypatch, path, tokens, rows, width):
    monkeypatch.setenv(bindings.PATH_VARIABLE, path)
    random, kind = Random(0, torch.bfloat16, "cpu"), "zero points" if tokens % 3 else "block fp8"
    packed = mtp_ops.PackedWeight.pack(random_matrix(kind, rows, width, exact=True))

    def op(input, records, floats):
        result = mtp_ops.quantized_linear(input, packed._replace(records=records))
        return result, *torch.ops.mtp.linear(input[:16], [floats], [])

    assert_as_on_cpu(
        op,
        random.integers(-1, 1, tokens, width),
        packed.records,
        packed.dequantize(torch.bfloat16),
        needs_hopper=False,
    )


# One tile, a K large enough to go round the pipeline, and several tiles a block.
@pytest.mark.parametrize(("rows", "width"), [(7, 8), (130, 2048), (34001, 8)])
@pytest.mark.parametrize(("dtype", "tokens"), [*CASES, (torch.bfloat16, 100)])
def test_head(dtype, tokens, rows, width):
    random = Random(0, dtype, "cpu")

    def op(hidden, norm_weight, weight):
        return mtp_ops.lm_head_outputs(
            hidden, weight, norm_weight=norm_weight, eps=0.0, values=True, logits=True, normed=True
        )

    assert_as_on_cpu(
        op,
        random.signs(tokens, width), random.integers(-1, 1, width),
        random.integers(-1, 1, rows, width),
    )  # fmt: skip


@pytest.mark.parametrize("form", ["three weights", "gate and residual"])
@pytest.mark.parametrize(("dtype", "tokens"), CASES)
def test_linear(dtype, tokens, form):
    random = Random(0, dtype, "cpu")

    def op(rows, norm_weight, gate, residual, *weights):
        if form == "three weights":
            return torch.ops.mtp.linear(rows, weights, [], norm_weight, eps=0.0)
        return torch.ops.mtp.linear(rows, weights[:1], [], None, gate, residual)

    # silu gives exactly 0 and 32 for these gates.
    assert_as_on_cpu(
        op,
        random.signs(tokens, 2120) / 64, random.integers(-1, 1, 2120),
        random.integers(0, 1, tokens, 2120) * 32, random.integers(-1, 1, tokens, 132),
        *(random.integers(-1, 1, rows, 2120) for rows in (132, 70, 9)),
    )  # fmt: skip


@pytest.mark.parametrize("width", [7, 128, 8200])
@pytest.mark.parametrize("dtype", DTYPES)
def test_norm(dtype, width):
    random = Random(0, dtype, "cpu")
    table, weight = random.signs(11, width), random.integers(-1, 1, width)
    ids = random.integers(0, 10, 131, dtype=torch.int64)
    norm = rms_norm.Norm(table.cuda(), weight.cuda(), 0.0, rms_norm.DEFAULT_STYLE, ids.cuda())
    output = norm.input.new_empty(131, 2 * width)
    rms_norm.launch(
        bindings.stream(bindings.device_of(output)), [norm, norm._replace(weight=None)], output
    )
    assert_same(output.cpu(), torch.cat([table[ids] / 2 * weight, table[ids]], -1))


@pytest.mark.parametrize("width", [33, 40001])
@pytest.mark.parametrize("dtype", DTYPES)
def test_argmax(dtype, width):
    logits = Random(0, dtype, "cpu").normal(3, width)
    assert_same(mtp_ops.argmax(logits.cuda()).cpu(), logits.argmax(-1))


# One tile, a K large enough to go round the pipelines, and several tiles a block.
@pytest.mark.parametrize(("rows", "width"), [(7, 8), (130, 3080), (34001, 8)])
@pytest.mark.parametrize(("dtype", "tokens"), CASES[2:])
def test_screen(monkeypatch, dtype, tokens, rows, width):
    random = Random(0, dtype, "cpu")

    def op(hidden, weight):
        weight = torch.nn.Parameter(weight)
        tokens, values, _, counts = torch.ops.mtp.screened_argmax(
            hidden, weight, values=True, survivors=True
        )
        _, guessed, *_ = torch.ops.mtp.screened_argmax(hidden[1:20], weight, bits=4, values=True)
        return tokens, values, counts[0], guessed

    monkeypatch.setattr(planning, "_LARGE_HEAD_BYTES", 0)  # for the widest token tile
    hidden = random.signs(tokens, width)
    hidden[0, 0] = torch.nan  # so that every row survives
    assert_as_on_cpu(op, hidden, random.integers(-1, 1, rows, width))
