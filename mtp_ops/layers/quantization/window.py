"""Names the rows and columns of a matrix that a rank reads."""

from collections.abc import Sequence
from typing import NamedTuple

from mtp_ops.runtime.sizes import ceil_div


class Window(NamedTuple):
    """Both slices have a start and a stop, which lie within the matrix."""

    rows: slice
    columns: slice

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Window":
        return cls(slice(0, shape[0]), slice(0, shape[1]))

    def blocks(self, block: Sequence[int]) -> "Window":
        """Returns the window, in the grid of such blocks, of those that this one touches."""
        return Window._make(map(units_of, self, block))

    def widened(self, block: Sequence[int], shape: Sequence[int]) -> "Window":
        """Returns the smallest window around this one that cuts no block of a matrix."""
        return Window._make(
            slice(units.start * step, min(units.stop * step, size))
            for units, step, size in zip(self.blocks(block), block, shape, strict=True)
        )


def units_of(span: slice, unit: int) -> slice:
    """Returns the runs of ``unit`` places that the span touches."""
    return slice(span.start // unit, ceil_div(span.stop, unit))


def shifted(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)


def length_of(span: slice) -> int:
    return span.stop - span.start
