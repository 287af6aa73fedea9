"""``mtp-ops train``."""

import os
from pathlib import Path
from typing import Any

import click

from mtp_ops.cli.common import (
    FILE,
    POSITIVE,
    ReportingCommand,
    device_option,
    needing_transformers,
    offering_resume,
)
from mtp_ops.config.speculative import MAX_DRAFT_LEN
from mtp_ops.engine.outputs import Statistics
from mtp_ops.training.settings import DEFAULT_TOKENS, DRAFTERS, TrainingSettings
from mtp_ops.training.workspace import Workspace


def _setting(name: str, kind: Any, help: str) -> Any:
    default = getattr(TrainingSettings, name.replace("-", "_"))
    return click.option(f"--{name}", type=kind, default=default, show_default=True, help=help)


@click.command(cls=ReportingCommand)
@_setting("model", str, "A folder or a hub name.")
@click.option(
    "--output", type=click.Path(path_type=Path), required=True, help="A new or empty folder."
)
@_setting("drafter", click.Choice(DRAFTERS, False), "An MTP head, or a kind of block drafter.")
@_setting(
    "data", FILE, "A .jsonl file, or text with a prompt on each line. Default: built-in prompts."
)
@_setting("held-out", FILE, "Prompts for the report. Default: a few of the data's.")
@_setting("tokens", POSITIVE, f"The budget, in reply tokens trained on. Default: {DEFAULT_TOKENS}.")
@_setting("steps", POSITIVE, "The budget, in updates of the weights.")
@click.option(
    "--resume", is_flag=True, help="Go on with the output's unfinished run, if it has one."
)
@_setting("epochs", POSITIVE, "How often each reply is trained on.")
@_setting("batch-tokens", POSITIVE, "The least reply tokens in a step.")
@_setting("reply-tokens", click.IntRange(2), "The most tokens of a reply.")
@_setting("prompt-tokens", POSITIVE, "A longer document is cut, and a longer chat left out.")
@_setting("learning-rate", click.FloatRange(0, 1, min_open=True), "Default: by the model's width.")
@_setting("layers", POSITIVE, "A block drafter's layers.")
@_setting("block-size", click.IntRange(2, MAX_DRAFT_LEN), "A block drafter's rows.")
@_setting(
    "seed", click.IntRange(0, 2**31 - 1), "It decides the replies, the order and the first weights."
)
@device_option
def train(output: Path, device: str | None, resume: bool, model: str, **options: Any) -> None:
    """Trains a drafter on the model's own replies, and reports its acceptance.

    The output is a checkpoint with the model, its tokenizer and the drafter.
    """
    with needing_transformers():
        from mtp_ops.training import run
    output, model = output.expanduser().absolute(), os.path.expanduser(model)
    model = os.path.abspath(model) if os.path.isdir(model) else model
    with offering_resume():
        settings = TrainingSettings(model, **options)
        workspace = Workspace(output, resume)
        trained = run.train(settings, workspace, device)
        click.echo(
            f"Trained on {trained.trained_tokens} tokens in {trained.steps} steps, from "
            f"{trained.written_tokens} of replies, and saved to {trained.folder}"
        )
        if trained.folder != output:
            workspace.remove()
            raise click.ClickException(f"{output} changed during training, so it was not used")
        results = run.acceptance(output, trained.held_out, settings.reply_tokens, device)
    workspace.remove()
    click.echo(f"\nOn {len(trained.held_out)} held-out prompts, greedy:\n{_table(results)}")


def _table(results: dict[str, Statistics]) -> str:
    lines = [f"{'':<14}{'tokens a step':>14}  drafts accepted, by position"]
    for name, stats in results.items():
        rates = " ".join(f"{rate:4.0%}" for rate in stats.acceptance_by_position)
        lines.append(f"{name:<14}{stats.tokens_per_step:>14.2f}  {rates}")
    return "\n".join(lines)
