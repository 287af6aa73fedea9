"""A report as a picture."""

import io
import textwrap
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mtp_ops.bench.report import DRAFTING, PLAIN, Acceptance, Report

_COLOURS = {PLAIN: "#56b4e9", DRAFTING: "#0072b2"}
_GREY = "#999999"
_TITLE_CHARACTERS_AN_INCH = 9
# A name with dollar signs is no formula, and an SVG file keeps its text as text.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def as_image(report: Report, file_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        inches = 12 if report.acceptance else 8
        figure = Figure(figsize=(inches, 3.6), layout="constrained")
        title = f"{report.title()}, batch {report.batch_size}"
        figure.suptitle(textwrap.fill(title, inches * _TITLE_CHARACTERS_AN_INCH))
        if report.acceptance:
            speeds, steps, accepted = figure.subplots(1, 3)
            _draw_speeds(speeds, report)
            _draw_acceptance(accepted, report.acceptance)
            steps.tick_params(labelleft=False)
        else:
            steps = figure.subplots()
        _draw_steps(steps, report)
        image = io.BytesIO()
        figure.savefig(image, format=file_format, dpi=150)
    return image.getvalue()


def _draw_bars(axes: Axes, report: Report, values: list[float], labels: list[str]) -> None:
    names = [row.name for row in report.rows]
    bars = axes.barh(names, values, color=[_COLOURS.get(name, _GREY) for name in names])
    axes.bar_label(bars, labels, padding=3)
    axes.set_xlim(0, 1.4 * max(values))  # The labels need room.
    axes.invert_yaxis()


def _draw_speeds(axes: Axes, report: Report) -> None:
    labels = [f"{row.tokens_per_second:.1f}\n{row.speedup:.2f}x" for row in report.rows]
    _draw_bars(axes, report, [row.tokens_per_second or 0 for row in report.rows], labels)
    axes.set(title="Speed, with prefill", xlabel="Tokens a second")


def _draw_steps(axes: Axes, report: Report) -> None:
    times = [row.step_ms for row in report.rows]
    _draw_bars(axes, report, times, [f"{time:.2f}" for time in times])
    if floors := {row.name: row.floor_ms for row in report.rows if row.floor_ms}:
        axes.barh(list(floors), list(floors.values()), height=0.2, color="black", label="Floor")
        axes.legend(loc="upper right", frameon=False)
    axes.set(title="One step", xlabel="Milliseconds")


def _draw_acceptance(axes: Axes, acceptance: Acceptance) -> None:
    rates = acceptance.by_position
    axes.bar(range(1, len(rates) + 1), rates, color=_COLOURS[DRAFTING])
    axes.set(title=f"Acceptance: {acceptance.tokens_per_step:.2f} tokens a step", ylim=(0, 1))
    axes.set(xlabel="Position of the draft", ylabel="Share of steps", xlim=(0.4, len(rates) + 0.6))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
