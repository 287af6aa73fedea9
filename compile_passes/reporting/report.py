"""Reports what the backend did with the graphs that ran."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator

from compile_passes.passes import screening
from compile_passes.piecewise.capture import CapturedPiece


@dataclasses.dataclass(eq=False)
class PieceReport:
    calls: int  # in Dynamo's graph
    compiled: bool
    fusions: Counter[str] = dataclasses.field(default_factory=Counter)
    screens: Counter[str] = dataclasses.field(default_factory=Counter)
    misses: list[str] = dataclasses.field(default_factory=list)
    unfused: Counter[str] = dataclasses.field(default_factory=Counter)
    uncaptured_because: str | None = None
    captured: CapturedPiece | None = None

    def runs_as(self) -> str:
        if self.captured and not self.captured.failure:
            limit = ", which is max_captures" if self.captured.is_full else ""
            return f"CUDA graph ({self.captured.captures} captured so far{limit})"
        reason = self.captured.failure if self.captured else self.uncaptured_because
        return f"{'compiled, not captured' if self.compiled else 'eager'}: {reason}"


@dataclasses.dataclass(eq=False)
class GraphReport:
    pieces: list[PieceReport] = dataclasses.field(default_factory=list)
    misses: list[str] = dataclasses.field(default_factory=list)  # of the graph as a whole
    screen: str | None = None  # the option


class Report:
    """Covers each graph that ran while it was recorded, once."""

    def __init__(self) -> None:
        self._graphs: list[GraphReport] = []

    def _pieces(self) -> list[PieceReport]:
        return [piece for graph in self._graphs for piece in graph.pieces]

    @property
    def fusions(self) -> Counter[str]:
        """Counts how often each rewrite fired."""
        return sum((piece.fusions for piece in self._pieces()), Counter())

    @property
    def screens(self) -> Counter[str]:
        """Counts how many of the fused heads have each kind of screen."""
        return sum((piece.screens for piece in self._pieces()), Counter())

    @property
    def misses(self) -> list[str]:
        """Gives a sentence for each near match: where, and why it was not fused."""
        of_graphs = [miss for graph in self._graphs for miss in graph.misses]
        misses = of_graphs + [miss for piece in self._pieces() for miss in piece.misses]
        explained = self.screens or any(miss.startswith(screening.NAME) for miss in misses)
        if any(graph.screen for graph in self._graphs) and not explained:
            misses.append("The screen option is unused: no LM head was fused with an argmax.")
        return misses

    @property
    def unfused(self) -> Counter[str]:
        """Counts the linears, attentions and experts that torch runs, by where and why."""
        return sum((piece.unfused for piece in self._pieces()), Counter())

    @property
    def pieces(self) -> int:
        """Counts the compiled pieces, without the split ops that run eagerly between them."""
        return sum(piece.compiled for piece in self._pieces())

    @property
    def captures(self) -> int:
        """Counts the CUDA graphs that the pieces hold now."""
        return sum(piece.captured.captures for piece in self._pieces() if piece.captured)

    def __repr__(self) -> str:
        if not self._graphs:
            return "No graph ran through the mtp backend."
        rows = [("graph", "piece", "calls", "fused", "runs as")]
        for graph_number, graph in enumerate(self._graphs, 1):
            for number, piece in enumerate(graph.pieces, 1):
                screens = {f"{name} screen": count for name, count in piece.screens.items()}
                fused = ", ".join(
                    f"{name} x{n}" for name, n in {**piece.fusions, **screens}.items()
                )
                rows.append(
                    (
                        str(graph_number),
                        str(number),
                        str(piece.calls),
                        fused or "-",
                        piece.runs_as(),
                    )
                )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if self.misses:
            lines += ["", "Near misses:", *(f"- {miss}" for miss in self.misses)]
        if self.unfused:
            left = (f"- {why} (x{n})" if n > 1 else f"- {why}" for why, n in self.unfused.items())
            lines += ["", "Left to torch:", *left]
        return "\n".join(lines)


_RECORDING: list[Report] = []


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Reports on the ``mtp`` graphs that run inside the block, whenever they were compiled."""
    report = Report()
    _RECORDING.append(report)
    try:
        yield report
    finally:
        _RECORDING.remove(report)


def note_run(graph: GraphReport) -> None:
    for report in _RECORDING:
        if graph not in report._graphs:
            report._graphs.append(graph)
