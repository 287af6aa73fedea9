"""Draws the chart of screened heads from the rows of ``head.py --screens``. Needs matplotlib.

python benchmarks/chart.py results/screens.json docs/screens.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

TITLES = {
    "deepseek-v3": "DeepSeek-V3: 129280 x 7168",
    "qwen3.5-0.8b": "Qwen3.5-0.8B: 248320 x 1024",
}
# By the column: its label, colour and line.
LINES = {
    "eager": ("Eager", "#999999", "o-"),
    "stock": ("Inductor", "#e69f00", "o-"),
    "fused": ("Fused", "#56b4e9", "s-"),
    "floor": ("Reading the bf16 weight", "#000000", ":"),
    "int8": ("int8 screen: same token", "#0072b2", "D-"),
    "int4": ("int4 screen: a guess", "#009e73", "^-"),
}


def draw(document: dict[str, Any]) -> Figure:
    shapes = [name for name in TITLES if any(row.get("shape") == name for row in document["rows"])]
    if not shapes or any("int8" not in row for row in document["rows"]):
        raise SystemExit(f"These are not rows of head.py --screens for {' or '.join(TITLES)}.")
    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, shape in zip(figure.subplots(1, len(shapes), squeeze=False)[0], shapes, strict=True):
        rows = [row for row in document["rows"] if row["shape"] == shape]
        rows.sort(key=lambda row: row["tokens"])
        tokens = [row["tokens"] for row in rows]
        rows = [row | {"stock": min(row["inductor"], row["max-autotune"])} for row in rows]
        for column, (label, colour, line) in LINES.items():
            axes.plot(tokens, [row[column] for row in rows], line, color=colour, label=label, ms=4)
        axes.set_xscale("log", base=2)
        axes.set_xticks(tokens, map(str, tokens))
        axes.set(title=TITLES[shape], xlabel="Tokens", ylabel="Microseconds", ylim=(0, None))
        axes.grid(alpha=0.25)
    figure.suptitle(f"Norm, LM head and argmax in bf16 on one {document['gpu']}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def save(figure: Figure, path: Path) -> None:
    # Text as text, and no date or random ids, so that the same rows give the same small file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="the benchmark's JSON")
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    arguments = parser.parse_args()
    save(draw(json.loads(arguments.rows.read_text())), arguments.output)


if __name__ == "__main__":
    main()
