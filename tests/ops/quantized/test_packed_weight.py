"""Quantised matrices, and their packing."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same, seeds
from quantized import E4M3, KINDS, random_matrix

from mtp_ops import PackedWeight, QuantizedMatrix

sizes = st.sampled_from([64, 0, 1, 17, 128, 200, 384])


def one_group(code_type, codes, scale=1.0, **others):
    codes = torch.tensor([codes], dtype=torch.uint8)
    groups = torch.zeros(codes.shape[1], dtype=torch.int64)
    scales = torch.tensor([[scale]]).to(E4M3 if code_type == "e2m1" else torch.float32)
    return QuantizedMatrix(code_type, codes, scales, groups, **others)


def test_what_the_codes_mean():
    codes = [code for code in range(256) if code % 128 != 127]
    floats = torch.tensor(codes, dtype=torch.uint8).view(E4M3).float()
    assert_same(one_group("e4m3", codes).dequantize()[0], floats)
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    fp4 = one_group("e2m1", range(16), 4.0, global_scale=torch.tensor(0.25))
    assert fp4.dequantize().tolist() == [sizes + [-size for size in sizes]]
    assert one_group("uint4", [0, 8, 15], 0.5).dequantize().tolist() == [[-4, 0, 3.5]]
    shifted = one_group("uint4", [0, 15], zero_points=torch.tensor([[3]], dtype=torch.uint8))
    assert shifted.dequantize().tolist() == [[-3, 12]]


@pytest.mark.parametrize("kind", KINDS)
@given(seed=seeds, rows=sizes, columns=sizes, cut=st.sampled_from([0, 5, 16, 64]))
def test_packing_keeps_every_weight(device, kind, seed, rows, columns, cut):
    torch.manual_seed(seed)
    whole = random_matrix(kind, rows, columns, device)
    packed = PackedWeight.pack(whole.part(slice(cut // 2, None), slice(cut, None)))
    expected = whole.dequantize()[cut // 2 :, cut:]
    assert_same(packed.dequantize(), expected)
    assert_same(packed.unpack().dequantize(), expected)


@pytest.mark.parametrize(
    ("kind", "bits"), [("block fp8", 8.07), ("int4", 4.13), ("shuffled", 4.38), ("nvfp4", 4.57)]
)
def test_bits_for_a_weight(kind, bits):
    packed = PackedWeight.pack(random_matrix(kind, 64, 512))
    assert 8 * packed.records.nbytes / (64 * 512) <= bits
    assert (packed.order is None) == (kind != "shuffled")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"code_type": "int4"}, "code_type must be one of e4m3, uint4, e2m1, got 'int4'"),
        ({"codes": torch.tensor([[16, 0]], dtype=torch.uint8)}, "at most 15, got 16"),
        ({"code_type": "e4m3", "codes": torch.tensor([[255, 0]]).byte()}, "must not be NaN"),
        ({"scales": torch.tensor([[torch.nan]])}, "scales must be finite .* got nan"),
        ({"scales": torch.tensor([[2.0**101]])}, r"at most 2\^100"),
        ({"global_scale": torch.tensor(2.0)}, "only e2m1 codes have a global_scale, not uint4"),
        ({"scales": torch.ones(2, 1)}, r"scales must have shape \[1, 1\] to match codes"),
        ({"groups": torch.tensor([0, 1])}, "groups must lie from 0 to 0"),
        ({"zero_points": torch.tensor([[16]]).byte()}, "zero_points must be at most 15, got 16"),
        ({"code_type": "e4m3", "zero_points": torch.tensor([[1]]).byte()}, "only uint4 codes"),
    ],
)
def test_a_bad_matrix_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(one_group("uint4", [1, 2]), **changes)
