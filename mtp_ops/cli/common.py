"""The options and the error reports that commands share."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import torch

from mtp_ops.config.speculative import AUTO, SpeculativeConfig

if TYPE_CHECKING:
    from mtp_ops.hf.decoder import SpeculativeDecoder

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


@contextlib.contextmanager
def offering_resume() -> Iterator[None]:
    """Tells a user who interrupts a long run that its work is not lost."""
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nTo go on, run the same command with --resume.", err=True)
        raise


def _checked_device(context: click.Context, option: click.Parameter, name: str | None) -> Any:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    return click.Choice(known, False).convert(name, option, context) if name else None


device_option = click.option(
    "--device", callback=_checked_device, help="Default: a GPU, if there is one."
)
_MODEL_OPTIONS = (
    click.option("--model", required=True, help="A folder or a hub name."),
    click.option("--speculative-model", help="A drafter. Default: the model's own, or n-grams."),
    click.option(
        "--quantization", type=click.Choice(["fp8", "int4"]), help="This changes the text."
    ),
    click.option(
        "--dtype",
        type=click.Choice(["fp32", "bf16", "fp16"]),
        help="Default: the stored one on a GPU, and fp32 on a CPU.",
    ),
    click.option("--compile/--no-compile", default=None, help="Default: compile on a GPU."),
    device_option,
)


class ModelOptions(NamedTuple):
    model: str
    speculative_model: str | None
    quantization: str | None
    dtype: str
    compile: bool
    device: str | None

    def load(
        self, config_keys: Mapping[str, Any] | None = None, **options: Any
    ) -> "SpeculativeDecoder":
        """``options`` go to ``from_pretrained``."""
        from mtp_ops.hf.decoder import SpeculativeDecoder

        config = SpeculativeConfig(
            decoding_type=AUTO, speculative_model=self.speculative_model, **(config_keys or {})
        )
        options["quantization"] = self.quantization
        return SpeculativeDecoder.from_pretrained(
            self.model, config, self.dtype, self.device, self.compile, **options
        )


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that load a model. The command gets them together, as ``model``."""

    @functools.wraps(command)
    def with_model(**options: Any) -> None:
        own = {name: options.pop(name) for name in ModelOptions._fields}
        on_cpu = own["device"] == "cpu" or not torch.cuda.is_available()
        own["dtype"] = own["dtype"] or ("fp32" if on_cpu else "auto")  # CPUs emulate 16 bits.
        if own["compile"] is None:
            own["compile"] = not on_cpu
        command(model=ModelOptions(**own), **options)

    for option in reversed(_MODEL_OPTIONS):
        option(with_model)
    return with_model
