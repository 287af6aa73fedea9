"""The decoder, in the roles that transformers' handlers know as manager and engine."""

import asyncio
import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.cli.serving.utils import (
    Detokenizer,
    Modality,
    _StreamError,
    build_response_parser,
    model_owner,
)

from mtp_ops.engine.generation import Generation
from mtp_ops.hf.decoder import SpeculativeDecoder
from mtp_ops.hf.families import text_config
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.hf.requests.prompt_files import context_length, encode
from mtp_ops.hf.serving.fields import ReplySettings
from mtp_ops.hf.serving.step_loop import StepLoop
from mtp_ops.hf.serving.stop_filter import StopFilter


class ServedModel:
    """It has no way to load another model. Its requests start and end on the event loop."""

    modality = Modality.LLM
    use_cb = True  # The handlers then give prompts as lists of ids.
    is_dead = False  # The engine starts again after an error.

    def __init__(self, decoder: SpeculativeDecoder, name: str) -> None:
        self._decoder, self.model_id, self.processor = decoder, name, decoder.tokenizer
        self.model_config = decoder.model.config
        if _parser_echoes(self.processor, self.model_config):
            # transformers picks a parser by these two, so without them no reply is parsed.
            self.processor, self.model_config = map(copy.copy, (self.processor, self.model_config))
            self.processor.response_template, self.model_config.model_type = None, ""
        self.generation_config = decoder.model.generation_config
        context = context_length(text_config(decoder.model))
        self.context_length: int = min(
            context, decoder._engines.settings.max_cache_tokens or context
        )

    def get_engine(self, name: object) -> "ServedModel":
        if name not in (None, self.model_id):
            raise ValueError(f"this server has only the model {self.model_id!r}, not {name!r}")
        return self

    def list_models(self) -> list[dict[str, Any]]:
        name = self.model_id
        return [{"id": name, "object": "model", "created": 0, "owned_by": model_owner(name)}]

    def shutdown(self) -> None:
        if (steps := vars(self).pop("_steps", None)) is not None:
            steps.close()

    async def generate_non_streaming(
        self, inputs: Any, settings: ReplySettings
    ) -> tuple[str, int, list[int]]:
        """Returns the text, the prompt's length and the reply's tokens."""
        prompt, parser = inputs["input_ids"], None
        if settings.is_chat:
            parser = build_response_parser(self.processor, self.model_config, prompt)
        generation = self._start(prompt, settings, parser)
        items: list[Any] = []
        reader, stops = self._reader(settings, parser, items.append)
        await self._read(generation, settings, reader, stops)
        text = "".join(item for item in items if type(item) is str)
        if stops.has_stopped:
            settings.stopped_text = text
        return text, len(prompt), generation.result.tokens[0][: reader.total_tokens]

    def generate_streaming(
        self, inputs: Any, settings: ReplySettings, response_parser: Any = None
    ) -> tuple[asyncio.Queue[Any], Detokenizer]:
        """A bad request raises here, while the response can still have an error's status."""
        generation = self._start(inputs["input_ids"], settings, response_parser)
        items: asyncio.Queue[Any] = asyncio.Queue()
        reader, stops = self._reader(settings, response_parser, items.put_nowait)

        async def read() -> None:
            try:
                await self._read(generation, settings, reader, stops)
            except Exception as error:
                message = str(error)
                fault = {"message": message} if settings.nests_errors else message
                items.put_nowait(_StreamError(fault))

        reader.task = asyncio.create_task(read())
        # The handler cancels it too, but not if the client leaves before the stream's first event.
        if (handling := asyncio.current_task()) is not None:
            handling.add_done_callback(lambda _: reader.cancel())
        return items, reader

    @functools.cached_property
    def _steps(self) -> StepLoop:
        return StepLoop()

    def _start(self, prompt: list[int], settings: ReplySettings, parser: Any) -> Generation:
        if "json_schema" in settings and _is_reasoning(parser):
            raise ValueError(
                "response_format would apply to the reasoning that the chat template begins; turn "
                "that off in chat_template_kwargs"
            )
        # The handler has refused a prompt that leaves no room.
        room = self.context_length - len(prompt)
        settings["max_new_tokens"] = min(settings["max_new_tokens"], room)
        try:
            return self._decoder.stream(with_full_mask([prompt]), stop_strings=[], **settings)
        except (TypeError, ValueError, ImportError) as error:
            raise ValueError(str(error).replace("prompts[0]", "the prompt")) from error

    def _reader(
        self, settings: ReplySettings, parser: Any, put: Callable[[Any], object]
    ) -> tuple[Detokenizer, StopFilter]:
        stops = StopFilter(settings.stop_strings, put)
        reader = Detokenizer(self.processor.backend_tokenizer, stops, parser)
        if not settings.is_chat:
            # A tokenizer may drop a text's first space, so the reply is decoded after a word.
            # After the prompt's own end, a stray byte could make the stream repeat it, or raise.
            word = self.processor.encode("a", add_special_tokens=False)
            reader._decode_stream = DecodeStream(word, skip_special_tokens=True)
        return reader, stops

    async def _read(
        self, generation: Generation, settings: ReplySettings, reader: Any, stops: StopFilter
    ) -> None:
        async with contextlib.aclosing(self._steps.tokens(generation)) as tokens:
            async for token in tokens:
                reader.put_token(token)
                if stops.has_stopped:
                    break
        reader.end()
        settings.finish_reason = (
            "stop" if stops.has_stopped else generation.result.finish_reasons[0]
        )


def _parser_echoes(tokenizer: Any, config: Any) -> bool:
    """A parser for another chat template finds no start of the reply, and gives the prompt too."""
    parser = build_response_parser(tokenizer, config, encode(tokenizer, "a question"))
    events = [] if parser is None else parser.initial_events
    return "a question" in "".join(event.get("text") or "" for event in events)


def _is_reasoning(parser: Any) -> bool:
    """Whether the prompt has opened a part of the reply that is not its content."""
    events = [] if parser is None else parser.initial_events
    return (
        bool(events) and events[-1]["type"] != "region_close" and events[-1]["field"] != "content"
    )
