"""Says which part of a weight a rank holds, and lists the pieces in which that is loaded."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mtp_ops.layers.quantization.window import length_of, shifted

EVERY = slice(None)
# transformers stacks these matrices of all experts, which most checkpoints keep apart.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Part(NamedTuple):
    """In a stack of experts, the rows and columns are those of each expert's matrices."""

    rows: tuple[slice, ...] = (EVERY,)  # These ranges follow one another.
    columns: slice = EVERY
    experts: slice = EVERY


class Piece(NamedTuple):
    """A range of a weight, or of one matrix in a stack of experts."""

    name: str  # of the entry in a ``state_dict``
    shape: tuple[int, ...]  # of that whole weight or matrix
    spans: tuple[slice, ...]  # They bound up to two dimensions, each with a start and a stop.
    expert: int | None = None
    projection: int = 0  # This counts an expert's matrices within the stack.

    @property
    def own_shape(self) -> tuple[int, ...]:
        return *map(length_of, self.spans), *self.shape[len(self.spans) :]

    @property
    def spans_in_expert(self) -> tuple[slice, ...]:
        """A stack has an expert's gate and up projections one after the other."""
        rows, columns = self.spans
        return shifted(rows, self.projection * self.shape[0]), columns

    def name_apart(self, name: str) -> str:
        """Returns the name that it has where experts are not stacked, for this one of its entry."""
        if self.expert is None:
            return name
        owner, _, stack = name.rpartition(".")
        return f"{owner}.{self.expert}.{STACKS[stack][self.projection]}.weight"


class Entry(NamedTuple):
    """A rank's part of an entry in a ``state_dict``."""

    shape: tuple[int, ...]
    pieces: list[Piece]  # They lie in this order.

    @classmethod
    def of(cls, name: str, shape: Sequence[int], part: Part | None = None) -> "Entry":
        rows, columns, experts = part or Part()
        owner, _, leaf = name.rpartition(".")
        if not owner.endswith(".experts"):
            pieces = [_piece(name, shape, each, columns) for each in rows]
            if len(pieces) == 1:
                return cls(pieces[0].own_shape, pieces)
            height = sum(piece.own_shape[0] for piece in pieces)
            return cls((height, *pieces[0].own_shape[1:]), pieces)
        count, own = len(STACKS[leaf]), range(shape[0])[experts]
        [piece] = (_piece(name, (shape[1] // count, shape[2]), each, columns) for each in rows)
        pieces = [piece._replace(expert=e, projection=p) for e in own for p in range(count)]
        return cls((len(own), count * piece.own_shape[0], piece.own_shape[1]), pieces)

    def views(self, tensor: Tensor) -> list[tuple[Piece, Tensor]]:
        """Pairs each piece with its place in a contiguous tensor of the entry's shape."""
        if not self.shape:
            return [(self.pieces[0], tensor)]
        rows = tensor if self.pieces[0].expert is None else tensor.flatten(0, 1)
        heights = [piece.own_shape[0] for piece in self.pieces]
        return list(zip(self.pieces, rows.split(heights), strict=True))


def _piece(name: str, shape: Sequence[int], *spans: slice) -> Piece:
    index = (slice(*span.indices(size)[:2]) for span, size in zip(spans, shape, strict=False))
    return Piece(name, tuple(shape), tuple(index))
