"""Writes replies to the terminal or to a file."""

import random
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tqdm.auto import tqdm

from mtp_ops.cli.reply_file import ReplyFile
from mtp_ops.engine.generation import Generation
from mtp_ops.engine.outputs import text_of
from mtp_ops.hf.decoder import SpeculativeDecoder
from mtp_ops.hf.families import text_config
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.hf.requests.prompt_files import (
    Example,
    context_length,
    encode_example,
    naming_prompts,
    room_for_reply,
)

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Settings(NamedTuple):
    max_new_tokens: int
    temperature: float  # 0 is greedy.
    top_p: float | None
    seed: int | None


def print_reply(
    decoder: SpeculativeDecoder, example: Example, prompt: list[int], settings: Settings
) -> str:
    """Prints the reply as it comes, and returns it."""
    generation, text = _start(decoder, [example], [prompt], settings), ""
    for _ in generation:
        shown, [text] = len(text), generation.result.texts
        print(_for_stdout(text[shown:]), end="", flush=True)
    print()
    if generation.result.finish_reasons == ["length"]:
        limit = f"--max-new-tokens {settings.max_new_tokens}"
        if len(generation.result.tokens[0]) < settings.max_new_tokens:
            limit = "the end of the model's context"
        print(f"The reply was cut at {limit}.", file=sys.stderr)
    return text


def chat(decoder: SpeculativeDecoder, settings: Settings) -> None:
    """Each line of standard input is a turn."""
    if not decoder.tokenizer.chat_template:
        raise ValueError("a chat needs a chat template, and the model's tokenizer has none")
    messages: list[dict[str, str]] = []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            messages.append({"role": "user", "content": line})
            example = Example(messages, "the chat", line=len(messages))
            prompt = encode_example(example, decoder.tokenizer)
            reply = print_reply(decoder, example, prompt, settings)
            messages.append({"role": "assistant", "content": reply})


def save_replies(
    decoder: SpeculativeDecoder,
    examples: Sequence[Example],
    prompts: list[list[int]],
    settings: Settings,
    file: ReplyFile,
) -> None:
    generation = _start(decoder, examples, prompts, settings)
    result = generation.result
    with tqdm(total=len(examples), desc="Generating", unit="prompt", disable=None) as bar:

        def save(index: int) -> None:
            reply, reason = text_of(result, index), result.finish_reasons[index]
            tokens = len(result.tokens[index])
            file.add(examples[index].line, reply=reply, finish_reason=reason, tokens=tokens)
            bar.update()

        generation.finish(save)


def _start(
    decoder: SpeculativeDecoder,
    examples: Sequence[Example],
    prompts: list[list[int]],
    settings: Settings,
) -> Generation:
    context, batch = context_length(text_config(decoder.model)), with_full_mask(prompts)
    limits = [
        min(settings.max_new_tokens, room_for_reply(prompt, context, example.where))
        for example, prompt in zip(examples, prompts, strict=True)
    ]
    with naming_prompts([example.where for example in examples]):
        if not settings.temperature:
            return decoder.stream(batch, limits)
        return decoder.stream(
            batch, limits, do_sample=True, temperature=settings.temperature,
            top_p=settings.top_p, seed=[_seed_of(each, settings.seed) for each in examples],
        )  # fmt: skip


def _seed_of(example: Example, seed: int | None) -> int | None:
    """It follows from the line, so that a resumed run writes what a whole one would."""
    return None if seed is None else random.Random(f"{seed} {example.line}").getrandbits(62)


def _for_stdout(text: str) -> str:
    """A terminal would act on control characters, so there they are spelt out."""
    if not sys.stdout.isatty():
        return text
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], text)
