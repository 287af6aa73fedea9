"""Packs a quantised matrix for ``quantized_linear``, and unpacks it again."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.quantized import records
from mtp_ops.ops.quantized.matrix import (
    SYMMETRIC_ZERO_POINT,
    QuantizedMatrix,
    check_float_dtype,
    groups_of,
)
from mtp_ops.ops.quantized.records import COLUMNS, GROUP_SIZES, ROWS, Scheme, Sections


class PackedWeight(NamedTuple):
    """Holds a quantised ``[out_features, in_features]`` matrix, in a layout that may change.

    Where groups are shuffled or of odd sizes, the columns are sorted by group. ``order`` then has
    each packed column's place in the matrix, or -1 for a column of zeros that fills a group up.
    """

    records: Tensor
    order: Tensor | None
    scheme: str
    out_features: int
    in_features: int

    @classmethod
    def pack(cls, matrix: QuantizedMatrix) -> "PackedWeight":
        """Packs on the matrix's device, and shares no memory with it."""
        if not isinstance(matrix, QuantizedMatrix):
            raise TypeError(f"matrix must be a QuantizedMatrix, got {type(matrix).__name__}")
        codes, groups, order = matrix.codes, matrix.groups.long(), None
        if not _group_size(groups):
            order, groups = _sorted_by_group(groups)
            codes = torch.where(order < 0, _zero_codes(matrix, groups), codes[:, order])
        group_size = _group_size(groups)

        # The padding repeats the last scales. Its columns are zeros, since even an activation of
        # zero would make a NaN of a weight that overflows.
        rows = _padded(torch.arange(len(codes), device=codes.device), ROWS)
        groups = _padded(groups, COLUMNS)
        codes = torch.cat([codes, _zero_codes(matrix, groups[codes.shape[1] :])], 1)[rows]
        groups = groups[::group_size]
        scales, zero_points, global_scale = matrix.scales, matrix.zero_points, matrix.global_scale
        if matrix.code_type == "e4m3":  # Beside 8-bit codes, wider scales cost little.
            scales = scales.float()
        scales = scales[rows][:, groups]
        if zero_points is not None and (zero_points != SYMMETRIC_ZERO_POINT).any():
            zero_points = zero_points[rows][:, groups]
        else:
            zero_points = None
        by_tile = scales.float().unflatten(0, (len(rows) // ROWS, ROWS))
        scheme = Scheme(
            matrix.code_type,
            scales.dtype,
            ROWS if (by_tile == by_tile[:, :1]).all() else 1,
            group_size,
            zero_points is not None,
            global_scale is not None,
        )
        packed = records.write(scheme, Sections(codes, scales, zero_points, global_scale))
        return cls(packed, order, scheme.name, *matrix.codes.shape)

    @classmethod
    def stack(cls, weights: Sequence["PackedWeight"]) -> "PackedWeight":
        """Joins experts' weights of one shape and scheme, along a new first dimension."""
        if not all(isinstance(each, PackedWeight) and not each.is_stack for each in weights):
            raise TypeError("weights must each be the PackedWeight of one matrix")
        forms = {(*each[2:], None if each.order is None else len(each.order)) for each in weights}
        if len(forms) != 1:
            found = sorted({each[2:] for each in weights})
            raise ValueError(f"weights must all be packed alike and have one shape, got {found}")
        orders = [each.order for each in weights if each.order is not None]
        return weights[0]._replace(
            records=torch.stack([each.records for each in weights]),
            order=torch.stack(orders) if orders else None,
        )

    @property
    def is_stack(self) -> bool:
        return self.records.dim() > 3

    def _check_single(self) -> None:
        if self.is_stack:
            raise ValueError("this is a stack of experts, which only fused_experts reads")

    def unpack(self) -> QuantizedMatrix:
        """Returns a matrix of the same weights. Its groups may be parts of the original ones."""
        self._check_single()
        scheme, rows = records.scheme_named(self.scheme), self.out_features
        device = self.records.device
        if not self.records.numel():
            codes = self.records.new_zeros(rows, self.in_features)
            scales = torch.zeros(rows, 1, dtype=scheme.scale_dtype, device=device)
            groups = torch.zeros(self.in_features, dtype=torch.int64, device=device)
            return QuantizedMatrix(scheme.code_type, codes, scales, groups)
        codes, scales, zero_points, global_scale = records.read(scheme, self.records)
        columns = self._places()
        return QuantizedMatrix(
            scheme.code_type,
            codes[:rows, columns],
            scales[:rows],
            groups_of(codes.shape[1], scheme.group_size, device)[columns],
            None if zero_points is None else zero_points[:rows],
            None if global_scale is None else global_scale[0, 0],
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns what the matrix's own ``dequantize`` does, without waiting for the device."""
        check_float_dtype(dtype)
        self._check_single()
        padded = records.expand(records.scheme_named(self.scheme), self.records, dtype)
        return padded[: self.out_features, self._places()].contiguous()

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        place = torch.device(device)
        order = None if self.order is None else self.order.to(place)
        return self._replace(records=self.records.to(place), order=order)

    def _places(self) -> Tensor | slice:
        """Returns where each of the matrix's columns lies among the packed ones."""
        if self.order is None:
            return slice(self.in_features)
        return self.order.argsort()[len(self.order) - self.in_features :]


def _padded(values: Tensor, multiple: int) -> Tensor:
    return torch.cat([values, values[-1:].repeat(-len(values) % multiple)])


def _group_size(groups: Tensor) -> int:
    """Returns the largest size of which each run of columns lies in one group, or else 0."""
    for size in GROUP_SIZES:
        runs = _padded(groups, size).view(-1, size)
        if (runs == runs[:, :1]).all():
            return size
    return 0


def _sorted_by_group(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the ``order`` and its columns' groups. Each group is filled up to whole runs."""
    counts = groups.bincount()
    fillers = torch.repeat_interleave(-counts % min(GROUP_SIZES))
    filled, order = torch.cat([groups, fillers]).sort(stable=True)
    return order.masked_fill(order >= len(groups), -1), filled


def _zero_codes(matrix: QuantizedMatrix, groups: Tensor) -> Tensor:
    """Returns the codes that stand for zero, with a column for each of these groups."""
    if matrix.zero_points is not None:
        return matrix.zero_points[:, groups]
    code = SYMMETRIC_ZERO_POINT if matrix.code_type == "uint4" else 0
    return matrix.codes.new_tensor(code).expand(len(matrix.codes), len(groups))
