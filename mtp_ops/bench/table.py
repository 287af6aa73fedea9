"""A report as text for the terminal."""

import textwrap
from collections.abc import Callable, Iterable, Iterator

from mtp_ops.bench.report import COMPILED, DRAFTING, EAGER, PLAIN, Report, Row
from mtp_ops.runtime.printable import printable

_WIDTH = 100


def as_text(report: Report) -> str:
    findings = _step_findings(report) if report.dummy_weights else _findings(report)
    sections = [
        [report.title(), *_wrapped([_work(report)])],
        _table(report),
        _wrapped([*findings, *(f"Not measured: {k} ({v})" for k, v in report.failures.items())]),
        _wrapped(_method(report)),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _wrapped(paragraphs: Iterable[str]) -> list[str]:
    return [textwrap.fill(printable(each), _WIDTH, break_on_hyphens=False) for each in paragraphs]


def _work(report: Report) -> str:
    length = f"{'0 to ' * report.adaptive_draft_len}{report.max_draft_len}"
    return (
        f"Prompts: {report.prompts}, with {report.prompt_tokens} tokens in and {report.new_tokens} "
        f"out, {report.batch_size} at a time. Drafts: {length}, by {report.drafter}."
    )


def _table(report: Report) -> list[str]:
    """A column with no figures is left out."""

    def figure(field: str, form: str) -> Callable[[Row], str]:
        return lambda row: "" if (value := getattr(row, field)) is None else form.format(value)

    def same_text(row: Row) -> str:
        if row.differences is None:
            return ""
        return f"{report.prompts - len(row.differences)} of {report.prompts}"

    cells_by_heading = {
        "tokens/s": figure("tokens_per_second", "{:.1f}"),
        "speedup": figure("speedup", "{:.2f}x"),
        "prefill ms": figure("prefill_ms", "{:.1f}"),
        "step ms": figure("step_ms", "{:.2f}"),
        "floor ms": figure("floor_ms", "{:.2f}"),
        "floor/step": figure("floor_share", "{:.0%}"),
        "same text": same_text,
    }
    width = max(len(row.name) for row in report.rows)
    lines = ["".ljust(width), *(row.name.ljust(width) for row in report.rows)]
    for heading, cell_of in cells_by_heading.items():
        if any(cells := [cell_of(row) for row in report.rows]):
            width = 2 + max(map(len, [heading, *cells]))
            lines = [a + b.rjust(width) for a, b in zip(lines, [heading, *cells], strict=True)]
    return [line.rstrip() for line in lines]


def _findings(report: Report) -> Iterator[str]:
    drafting, plain = report.row(DRAFTING), report.row(PLAIN)
    assert drafting.speedup and plain.speedup and report.acceptance
    gain = f"{drafting.speedup / plain.speedup:.2f} times its speed without drafts"
    if report.baseline != PLAIN:
        rival = "compiled transformers" if report.baseline == COMPILED else EAGER
        gain = f"{drafting.speedup:.2f} times the speed of {rival}, and {gain}"
    yield f"With drafts, mtp-ops runs at {gain}."
    accepted = report.acceptance
    rates = " ".join(f"{rate:.0%}" for rate in accepted.by_position if rate) or "none"
    yield (
        f"On average a step checks {accepted.drafts_per_step:.2f} drafts and gives "
        f"{accepted.tokens_per_step:.2f} tokens."
    )
    yield f"Drafts accepted, by position: {rates}"
    if all(row.differences == [] for row in report.rows if row.name != report.reference):
        yield "All rows give the same text, token for token."
    differing = [row for row in report.rows if row.differences]
    for row in differing:
        widest = max(row.differences or (), key=lambda difference: difference.logit_gap)
        yield (
            f'"{row.name}" gives other text than "{report.reference}". Where replies part, the two '
            f"tokens' logits are at most {widest.logit_gap:.3g} apart ({widest.prompt}, token "
            f"{widest.token})."
        )
    if differing:
        yield "Rounding can decide a near tie either way. It cannot explain a wide gap."


def _step_findings(report: Report) -> Iterator[str]:
    yield "With dummy weights, acceptance and the text mean nothing, so only times are given."
    cost = report.row(DRAFTING).step_ms / report.row(PLAIN).step_ms
    yield f"Drafts pay if a step then gives more than {max(cost, 1):.2f} tokens on average."


def _method(report: Report) -> Iterator[str]:
    yield (
        f"Decoding is greedy. Times are the best of {report.repeats} after a warm-up, with no "
        f"prefix reuse. mtp-ops is {'' if report.compiled else 'not '}compiled."
    )
    setting = f"transformers runs generate with {report.attention} attention and its default cache"
    if any(row.name == COMPILED for row in report.rows):
        setting += "; compiled, it has a static cache and torch.compile's reduce-overhead mode"
    if report.quantized:
        setting += ". It shares our quantised layers and their kernels"
    yield f"{setting}."
    yield (
        f"The floor is the time to read a step's bytes at the {report.bytes_per_second / 1e9:.1f} "
        f"GB/s measured here."
    )
