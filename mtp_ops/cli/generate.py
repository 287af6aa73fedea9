"""``mtp-ops generate``."""

import sys
from pathlib import Path
from typing import Any

import click

from mtp_ops.cli.common import (
    FILE,
    POSITIVE,
    ModelOptions,
    ReportingCommand,
    model_options,
    needing_transformers,
    offering_resume,
)
from mtp_ops.cli.reply_file import ReplyFile


@click.command(cls=ReportingCommand)
@click.argument("prompt", required=False)
@model_options
@click.option("--chat", is_flag=True, help="Chat in the terminal. Ctrl-D ends it.")
@click.option("--input", "source", type=FILE, help="A .jsonl file, or a prompt on each line.")
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), help="A new .jsonl file."
)
@click.option("--resume", is_flag=True, help="Add the replies that the output lacks.")
@click.option("--max-new-tokens", type=POSITIVE, default=512, show_default=True)
@click.option("--temperature", type=click.FloatRange(0), default=0.0, help="Default: 0, greedy.")
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), help="Default: the model's.")
@click.option("--seed", type=int, help="It makes samples repeatable.")
def generate(
    prompt: str | None,
    model: ModelOptions,
    chat: bool,
    source: Path | None,
    output: Path | None,
    resume: bool,
    **options: Any,
) -> None:
    """Replies to PROMPT, to a chat, or to each prompt of a file.

    A PROMPT of - is read from standard input.
    """
    if (prompt is not None) + chat + (source is not None) != 1:
        raise click.UsageError("give one of PROMPT, --chat and --input")
    if (source is None) != (output is None) or (resume and output is None):
        raise click.UsageError("--input and --output go together, and --resume needs both")
    if output == Path("-"):
        raise click.UsageError("--output must be a file, which can then be resumed")
    if options["top_p"] is not None and not options["temperature"]:
        raise click.UsageError("--top-p is for sampling, which needs a --temperature")
    with needing_transformers():
        from mtp_ops.cli import replies
        from mtp_ops.hf.requests.prompt_files import Example, encode_for, read_prompt_lines
    settings = replies.Settings(**options)
    if chat:
        return replies.chat(model.load(), settings)
    if source is None or output is None:
        text = sys.stdin.read() if prompt == "-" else prompt
        if not text or not text.strip():
            raise click.UsageError("the prompt is blank")
        example = Example(text, "the prompt")
        [ids] = encode_for(model.model, [example])
        replies.print_reply(model.load(), example, ids, settings)
        return

    examples = read_prompt_lines(source)
    # These decide the text. A drafter or a device changes no more than a near tie.
    deciding = {name: getattr(model, name) for name in ("model", "quantization", "dtype")}
    deciding |= settings._asdict()
    file = ReplyFile(output, {each.line: each.record for each in examples}, deciding, resume)
    if missing := [example for example in examples if example.line not in file]:
        prompts = encode_for(model.model, missing)
        with offering_resume():
            replies.save_replies(model.load(), missing, prompts, settings, file)
    file.put_in_order()
    click.echo(f"{output} has all {len(examples)} replies; {len(missing)} are new.", err=True)
