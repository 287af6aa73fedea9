"""transformers' handlers, with OpenAI's meaning of each field and an error for what they drop."""

import contextlib
import functools
import json
from collections.abc import AsyncGenerator
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler, Modality

from mtp_ops.hf.requests.prompt_files import check_content, renders_alike, room_for_reply
from mtp_ops.hf.serving.fields import ReplySettings, apply_tool_choice, settings_of
from mtp_ops.hf.serving.served_model import ServedModel

_TEXT_PARTS = ("text", "input_text", "output_text")


class _Handler(BaseHandler):
    """The server answers a ValueError with status 400."""

    _unused_fields: frozenset[str] = frozenset()  # Those that matter are applied or refused.

    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request(body)
        apply_tool_choice(body)

    def _build_generation_kwargs(self, body: dict[str, Any], model_config: Any) -> ReplySettings:
        try:
            return settings_of(body, model_config)
        except TypeError as error:
            raise ValueError(str(error)) from error

    def _check_prompt_length(self, engine: ServedModel, inputs: Any) -> None:
        room_for_reply(inputs["input_ids"], engine.context_length, "the prompt")

    @staticmethod
    def _get_finish_reason(settings: ReplySettings, _: int, tool_calls: bool = False) -> str | None:
        reason = settings.finish_reason
        return "tool_calls" if tool_calls and reason != "length" else reason

    def render_messages(self, engine: ServedModel, messages: Any, body: dict[str, Any]) -> Any:
        _check_messages(messages)
        render = functools.partial(super().render_messages, engine, messages)
        try:
            inputs = render(body)
        except Exception as error:  # A template can raise whatever it likes.
            raise ValueError(f"the chat template refused the request: {error!r}") from error
        if body.get("tools") and renders_alike(inputs, lambda: render(body | {"tools": None})):
            raise ValueError(
                "the model's chat template does not use tools; leave them out, or set tool_choice "
                "to 'none'"
            )
        return inputs


class Chat(_Handler, ChatCompletionHandler):
    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request(body)
        if "messages" not in body:
            raise ValueError("the request has no messages")

    async def _non_streaming(
        self, request_id: str, engine: Any, inputs: Any, settings: ReplySettings, **rest: Any
    ) -> JSONResponse:
        response = await super()._non_streaming(request_id, engine, inputs, settings, **rest)
        completion = json.loads(response.body)
        message = completion["choices"][0]["message"]
        message["content"] = _cut(message["content"], settings)
        return JSONResponse(completion)


class Completions(_Handler, CompletionHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        prompt = _one_prompt(body.get("prompt", ""))
        if isinstance(prompt, str):
            return await super().handle_request(body | {"prompt": prompt}, request_id)
        # transformers takes only text, and ids might not survive being decoded and encoded.
        self._validate_request(body)
        engine, inputs = self.model_manager.get_engine(body.get("model")), {"input_ids": prompt}
        settings = self._build_generation_kwargs(body, engine.generation_config)
        self._check_prompt_length(engine, inputs)
        if body.get("stream"):
            options = body.get("stream_options")
            return self._streaming(request_id, engine, inputs, settings, stream_options=options)
        return await self._non_streaming(request_id, engine, inputs, settings, None)

    def _build_generation_kwargs(self, body: dict[str, Any], model_config: Any) -> ReplySettings:
        settings = super()._build_generation_kwargs(body, model_config)
        settings.is_chat = False
        return settings


class Responses(_Handler, ResponseHandler):
    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request(body)
        if "input" not in body:
            raise ValueError("the request has no input")
        if body.get("prompt") is not None:
            raise ValueError("this server does not support a stored prompt")

    @staticmethod
    def _normalize_input(body: dict[str, Any]) -> list[dict[str, Any]]:
        """transformers fills in a missing content, and lets instructions hide a system message."""
        items = body["input"]
        for item in items if isinstance(items, list) else []:
            if not isinstance(item, dict):
                raise ValueError(f"each item of input must be an object, got {item!r:.80}")
            if "role" in item:
                _check_messages([item])
        messages = ResponseHandler._normalize_input({"input": items})
        if not (instructions := body.get("instructions")) or not messages:
            return messages
        if messages[0]["role"] == "system":  # Many templates take only one.
            [first] = BaseHandler.get_processor_inputs_from_messages(messages[:1], Modality.LLM)
            instructions, messages = f"{instructions}\n\n{first['content']}", messages[1:]
        return [{"role": "system", "content": instructions}, *messages]

    def _build_generation_kwargs(self, body: dict[str, Any], model_config: Any) -> ReplySettings:
        settings = super()._build_generation_kwargs(body, model_config)
        settings.nests_errors = False  # This handler makes an event of the message itself.
        return settings

    async def _non_streaming(
        self, request_id: str, engine: Any, body: Any, inputs: Any, settings: ReplySettings
    ) -> JSONResponse:
        response = await super()._non_streaming(request_id, engine, body, inputs, settings)
        reply = json.loads(response.body)
        [[part]] = (item["content"] for item in reply["output"] if item["type"] == "message")
        part["text"] = _cut(part["text"], settings)
        if settings.finish_reason == "length":
            _mark_incomplete(reply)
        return JSONResponse(reply)

    def _streaming(
        self, request_id: str, engine: Any, body: Any, inputs: Any, settings: ReplySettings
    ) -> StreamingResponse:
        response = super()._streaming(request_id, engine, body, inputs, settings)
        response.body_iterator = _with_true_ending(response.body_iterator, settings)
        return response


async def _with_true_ending(chunks: Any, settings: ReplySettings) -> AsyncGenerator[str, None]:
    """transformers calls every reply complete. The reason is known before the last events."""
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            if settings.finish_reason == "length":
                yield "".join(map(_incomplete_event, filter(None, chunk.split("\n\n"))))
            else:
                yield chunk


def _incomplete_event(line: str) -> str:
    match event := json.loads(line.removeprefix("data: ")):
        case {"type": "response.output_item.done", "item": {"type": "message"}}:
            event["item"]["status"] = "incomplete"
        case {"type": "response.completed"}:
            event["type"] = "response.incomplete"
            _mark_incomplete(event["response"])
    return f"data: {json.dumps(event)}\n\n"


def _mark_incomplete(reply: dict[str, Any]) -> None:
    reply.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    for item in reply["output"]:
        if item["type"] == "message":
            item["status"] = "incomplete"


def _one_prompt(given: Any) -> str | list[int]:
    match given:
        case str(text) | [str(text)]:
            return text
        case [[*ids]] | [*ids] if ids and all(type(each) is int for each in ids):
            return ids
    raise ValueError(
        f"prompt must be one string or one list of token ids, so send a request for each prompt; "
        f"got {given!r:.80}"
    )


def _cut(content: str, settings: ReplySettings) -> str:
    """A parser reads whole tokens, so its content has the stop string. It may strip the start."""
    if (text := settings.stopped_text) is None:
        return content
    return text if content[:1].isspace() else text.lstrip()


def _check_messages(messages: object) -> None:
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages must be a list of at least one, got {messages!r}")
    for message in messages:
        if not isinstance(message, dict) or "role" not in message:
            raise ValueError(f"each message must be an object with a role, got {message!r}")
        check_content(message, "the request")
        if not isinstance(content := message.get("content"), str | list | None):
            raise ValueError(f'the request has a message without a "content" of text: {message!r}')
        for part in content if isinstance(content, list) else []:
            if (kind := part.get("type") if isinstance(part, dict) else None) not in _TEXT_PARTS:
                raise ValueError(f"this server reads only text, not a part of type {kind!r}")
