"""The indexer's top-k against torch.topk, FlashInfer and one read of the scores, with a cold L2.

python benchmarks/topk.py --json results/topk.json
python benchmarks/topk.py --parts hard --rows 64 --widths 32768 --ks 2048 --dtypes bfloat16
"""

import argparse
import functools
import itertools
import os
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import timing
import topk_rows
import torch
from torch import Tensor

import mtp_ops
from mtp_ops.ops.topk import topk_plan
from mtp_ops.runtime import bindings

PARTS = ("cells", "hard", "rewrite")
MOST_CALLS = 96  # in one graph; L2 is flushed between replays
FLASHINFER_BACK_ENDS = ("filtered", "multi_cta", "cub")


class Cell(NamedTuple):
    dtype: str
    rows: int
    n: int
    k: int


class Inputs(NamedTuple):
    scores: Tensor
    lengths: Tensor
    k: int


Contender = Callable[[Inputs], Any]


def copies_of(cell: Cell, law: str) -> list[Inputs]:
    dtype = getattr(torch, cell.dtype)
    count = min(timing.copies_past_l2(cell.rows * cell.n * dtype.itemsize), MOST_CALLS)
    scores = topk_rows.draw(law, count * cell.rows, cell.n, dtype, "cuda")
    lengths = torch.full((cell.rows,), cell.n, dtype=torch.int32, device="cuda")
    return [Inputs(each, lengths, cell.k) for each in scores.split(cell.rows)]


def with_variable(name: str, value: str, contender: Contender) -> Contender:
    def run(x: Inputs) -> Any:
        with mock.patch.dict(os.environ, {name: value}):
            return contender(x)

    return run


def ours(x: Inputs, **settings: Any) -> Tensor:
    return mtp_ops.indexer_topk(x.scores, x.lengths, x.k, **settings)


def without_overlap(x: Inputs) -> Tensor:
    """Otherwise each call begins while the one before it ends."""
    device = bindings.device_of(x.scores)._replace(overlaps_launches=False)
    with mock.patch.object(bindings, "device_of", lambda _: device):
        return ours(x)


def torch_topk(x: Inputs, sorted: bool = False) -> Tensor:
    return x.scores.topk(x.k, sorted=sorted).indices


def rewritten(x: Inputs, sorted: bool) -> Tensor:
    return torch.ops.mtp.topk(x.scores, x.k, sorted)[1]


def flashinfer_contenders(x: Inputs) -> dict[str, Contender]:
    """Each back end's entry points. The ragged ones take lengths and write int32, as ours does."""
    from flashinfer import topk

    offsets = torch.zeros_like(x.lengths)

    def clusters(x: Inputs, ragged: bool, pdl: bool) -> Tensor:
        if ragged:
            return topk.topk_clusters_ragged_transform(x.scores, x.lengths, offsets, x.k, pdl=pdl)
        return topk.topk_clusters_exact(x.scores, x.k, pdl=pdl)[0]

    entries: dict[str, Contender] = {
        "plain": lambda x: topk.top_k(x.scores, x.k)[1],
        "ragged": lambda x: topk.top_k_ragged_transform(x.scores, offsets, x.lengths, x.k),
    }
    contenders = {
        f"{back_end} {name}": with_variable("FLASHINFER_TOPK_ALGO", back_end, entry)
        for back_end in FLASHINFER_BACK_ENDS
        for name, entry in entries.items()
    }
    # FlashInfer picks its cluster kernels only on Blackwell, but they run on Hopper too.
    if torch.cuda.get_device_capability() >= (9, 0):
        for ragged, pdl in itertools.product((False, True), repeat=2):
            name = f"clusters {'ragged' if ragged else 'plain'}{', overlapped' * pdl}"
            contenders[name] = functools.partial(clusters, ragged=ragged, pdl=pdl)
    return contenders


def measure(
    contenders: Mapping[str, Contender], copies: list[Inputs], rounds: int = 3, floor: bool = False
) -> dict[str, float]:
    for contender in contenders.values():
        topk_rows.check(copies[0].scores, contender(copies[0]))
    if floor:
        read = timing.fastest_read([x.scores for x in copies], flushed=True)
        contenders = {**contenders, "floor": lambda x: read(x.scores)}
    calls = {name: timing.bound(each, [(x,) for x in copies]) for name, each in contenders.items()}
    return timing.graph_microseconds(calls, rounds, flushed=True)


def path_of(x: Inputs) -> str:
    rows, width = x.scores.shape
    device = bindings.device_of(x.scores)
    return topk_plan.for_rows(device, rows, width, x.k, x.scores.element_size()).path


def scratch_bytes(x: Inputs) -> int:
    """The most that any of our calls holds beside its result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = [ours(x, deterministic=each).nbytes for each in (False, True)]
    return torch.cuda.max_memory_allocated() - before - max(results)


def measure_cells(results: timing.Results, cells: list[Cell], law: str, has_peer: bool) -> None:
    own: dict[str, Contender] = {
        "mtp": ours,
        "radix": with_variable(topk_plan.ROWS_VARIABLE, "1", ours),
        "deterministic": functools.partial(ours, deterministic=True),
        "no overlap": without_overlap,
    }
    measured = []
    for cell in cells:
        copies = copies_of(cell, law)
        peers = flashinfer_contenders(copies[0]) if has_peer else {}
        times = measure({"torch": torch_topk, **peers, **own}, copies, floor=True)
        row = {"floor": times["floor"], "torch": times["torch"]}
        if peers:
            row["FlashInfer"] = min(times[name] for name in peers)
        row |= {name: times[name] for name in own}
        row |= {
            f"{name} / mtp": row[name] / row["mtp"]
            for name in ("torch", "FlashInfer")
            if name in row
        }
        measured.append(row)
        results.add(
            {
                **cell._asdict(),
                **row,
                "its back end": min(peers, key=times.__getitem__, default=""),
                "path": path_of(copies[0]),
                "scratch bytes": scratch_bytes(copies[0]),
            }
        )
    for name, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        results.add(
            {"of": name, **{key: summary(row[key] for row in measured) for key in measured[0]}}
        )


def measure_hard(results: timing.Results, cells: list[Cell]) -> None:
    """Gives each cell's worst case, which is the one with the least speed-up."""
    for cell in cells:
        times = {
            law: measure({"torch": torch_topk, "mtp": ours}, copies_of(cell, law)[:16], 1)
            for law in topk_rows.HARD
        }
        gains = {name: each["torch"] / each["mtp"] for name, each in times.items()}
        worst = min(gains, key=gains.__getitem__)
        results.add(
            {
                **cell._asdict(),
                "worst case": worst,
                **times[worst],
                "torch / mtp": gains[worst],
                "median": statistics.median(gains.values()),
            }
        )


def measure_rewrite(results: timing.Results, cells: list[Cell], law: str) -> None:
    contenders = {
        f"{name}{', sorted' * is_sorted}": functools.partial(function, sorted=is_sorted)
        for is_sorted in (False, True)
        for name, function in (("torch", torch_topk), ("mtp", rewritten))
    }
    for cell in cells:
        results.add({**cell._asdict(), **measure(contenders, copies_of(cell, law))})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:1])
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes[:2])
    parser.add_argument("--rows", nargs="+", type=timing.positive, default=[1, 64, 1024])
    parser.add_argument("--widths", nargs="+", type=timing.positive, default=[4096, 32768, 131072])
    parser.add_argument("--ks", nargs="+", type=timing.positive, default=[512, 1024, 2048])
    parser.add_argument("--law", choices=topk_rows.REALISTIC, default="gaussian")
    parser.add_argument("--flashinfer", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    shapes = itertools.product(arguments.dtypes, arguments.widths, arguments.rows, arguments.ks)
    cells = [Cell(dtype, rows, n, k) for dtype, n, rows, k in shapes if k <= n]
    if not cells:
        parser.error("every k is above every width")
    results = timing.Results(arguments.json)
    torch.manual_seed(0)
    timing.wait_for_turn()
    if "cells" in arguments.parts:
        measure_cells(results, cells, arguments.law, arguments.flashinfer)
    if "hard" in arguments.parts:
        measure_hard(results, cells)
    if "rewrite" in arguments.parts:
        measure_rewrite(results, cells, arguments.law)


if __name__ == "__main__":
    main()
