"""The options and the error reports that commands share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import torch

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
POSITIVE = click.IntRange(1)


class ReportingCommand(click.Command):
    """Bad input ends in a message, and not in a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has had enough.
        except (OSError, ValueError) as error:
            lines = [str(error), *getattr(error, "__notes__", ())]
            raise click.ClickException("\n".join(lines)) from None


@contextlib.contextmanager
def needing_transformers() -> Iterator[None]:
    """Commands import it only when they run, since ``doctor`` and ``--help`` work without it."""
    try:
        yield
    except ImportError as error:
        raise click.ClickException(f"{error}; pip install 'mtp-ops[transformers]'") from error


def _checked_device(context: click.Context, option: click.Parameter, name: str | None) -> Any:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    return click.Choice(known, False).convert(name, option, context) if name else None


device_option = click.option(
    "--device", callback=_checked_device, help="Default: a GPU, if there is one."
)
