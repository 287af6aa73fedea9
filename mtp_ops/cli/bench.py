"""``mtp-ops bench``."""

import dataclasses
import itertools
import json
import os
from pathlib import Path
from typing import Any

import click
import torch

from mtp_ops.bench import table
from mtp_ops.bench.report import Report
from mtp_ops.bench.workload import random_prompts
from mtp_ops.cli.common import (
    FILE,
    POSITIVE,
    ModelOptions,
    ReportingCommand,
    model_options,
    needing_transformers,
)
from mtp_ops.config.speculative import MAX_DRAFT_LEN
from mtp_ops.runtime.sizes import round_up

_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_BUILT_IN_PROMPTS, _RANDOM_PROMPT_TOKENS = 4, 512


def _new_file(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """A fault must show before the long run, whose figures would otherwise be lost."""
    if path is None:
        return None
    if path == Path("-"):
        raise click.BadParameter("it must be a file, since the table goes to standard output")
    if os.path.lexists(path):
        raise click.BadParameter(f"{path} exists; name a new file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{path.parent} is no folder that can be written")
    return path


def _output_option(*names: str, help: str) -> Any:
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option(*names, type=kind, callback=_new_file, help=help)


@click.command(cls=ReportingCommand)
@model_options
@click.option(
    "--input",
    "source",
    type=FILE,
    help="A .jsonl file, or a prompt on each line. Default: built-in prompts.",
)
@click.option("--dummy", is_flag=True, help="Random weights, from the model's config alone.")
@click.option(
    "--prompt-tokens",
    type=POSITIVE,
    help=f"The length of --dummy's random prompts. Default: {_RANDOM_PROMPT_TOKENS}.",
)
@click.option("--batch-size", type=POSITIVE, default=1, show_default=True, help="Prompts at once.")
@click.option("--max-new-tokens", type=click.IntRange(2), default=128, show_default=True)
@click.option(
    "--max-draft-len",
    type=click.IntRange(1, MAX_DRAFT_LEN),
    help="A fixed number of drafts. Default: adaptive, or the drafter's own with --dummy.",
)
@click.option(
    "--repeats", type=POSITIVE, default=2, show_default=True, help="A time is the best of so many."
)
@_output_option("--json", "json_path", help="A new file for all figures.")
@_output_option("--chart", "chart_path", help="A new .png, .svg or .pdf file.")
def bench(
    model: ModelOptions,
    source: Path | None,
    dummy: bool,
    prompt_tokens: int | None,
    max_draft_len: int | None,
    json_path: Path | None,
    chart_path: Path | None,
    **sizes: int,
) -> None:
    """Times a model with and without drafts, beside transformers, and compares the texts."""
    if prompt_tokens is not None and (source or not dummy):
        raise click.UsageError("--prompt-tokens is for random prompts: --dummy with no --input")
    if chart_path is not None:
        _check_chart(chart_path, json_path)
    with needing_transformers():
        from mtp_ops.bench import comparison
    settings = comparison.Settings(model.model, compile=model.compile, dummy_weights=dummy, **sizes)
    is_random = dummy and source is None
    prompts = {} if is_random else _text_prompts(model.model, source, settings.batch_size)

    lengths: dict[str, Any] = {}
    if max_draft_len is not None:
        lengths["max_draft_len"] = max_draft_len
    elif dummy:  # An adaptive length would fall to 0, since random drafts are wrong.
        lengths["adaptive_draft_len"] = False
    try:
        decoder = model.load(lengths, load_format="dummy" if dummy else "auto")
        if is_random:
            vocabulary = len(decoder.model.get_input_embeddings().weight)
            length = prompt_tokens or _RANDOM_PROMPT_TOKENS
            rows = random_prompts(settings.batch_size, length, vocabulary)
            prompts = {f"random prompt {number}": row for number, row in enumerate(rows, 1)}
        report = comparison.compare(decoder, prompts, settings)
    except torch.OutOfMemoryError as error:
        raise click.ClickException(
            f"{error}\nTry a smaller --batch-size, shorter prompts or --quantization."
        ) from None
    click.echo(table.as_text(report))
    _save(report, json_path, chart_path)


def _check_chart(path: Path, json_path: Path | None) -> None:
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise click.UsageError(f"--chart must end in one of {', '.join(_CHART_SUFFIXES)}: {path}")
    if json_path is not None and json_path.resolve() == path.resolve():
        raise click.UsageError("--json and --chart name the same file")
    try:
        import mtp_ops.bench.chart  # noqa: F401
    except ImportError as error:
        raise click.ClickException(
            f"--chart needs matplotlib ({error}); pip install 'mtp-ops[chart]'"
        ) from error


def _text_prompts(model: str, source: Path | None, batch_size: int) -> dict[str, list[int]]:
    """Returns the ids by where each prompt comes from. A bad one shows before the weights load."""
    from mtp_ops.hf.requests.prompt_files import Example, encode_for, read_prompt_lines
    from mtp_ops.training.prompts import HELD_OUT  # No drafter of ours is trained on these.

    if source is None:
        count = round_up(_BUILT_IN_PROMPTS, batch_size)
        texts = itertools.islice(itertools.cycle(HELD_OUT), count)
        examples = [Example(text, f"built-in prompt {n}") for n, text in enumerate(texts, 1)]
    else:
        examples = read_prompt_lines(source)
    return dict(zip((each.where for each in examples), encode_for(model, examples), strict=True))


def _save(report: Report, json_path: Path | None, chart_path: Path | None) -> None:
    """Neither replaces a file that has appeared during the run."""
    if json_path is not None:
        with json_path.open("x", encoding="utf-8") as file:
            print(json.dumps(dataclasses.asdict(report), indent=1), file=file)
    if chart_path is not None:
        from mtp_ops.bench import chart

        image = chart.as_image(report, chart_path.suffix[1:].lower())
        with chart_path.open("xb") as picture:
            picture.write(image)
