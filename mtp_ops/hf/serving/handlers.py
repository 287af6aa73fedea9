"""transformers' handlers, with OpenAI's meaning of each field and an error for what they drop."""

import json
from typing import Any

from fastapi.responses import JSONResponse
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler

from mtp_ops.hf.serving.fields import ReplySettings, settings_of
from mtp_ops.hf.serving.served_model import ServedModel

_TEXT_PARTS = ("text", "input_text", "output_text")


class _Handler(BaseHandler):
    """The server answers a ValueError with status 400."""

    _unused_fields: frozenset[str] = frozenset()  # Those that matter are applied or refused.

    def _build_generation_kwargs(self, body: dict[str, Any], model_config: Any) -> ReplySettings:
        try:
            return settings_of(body, model_config)
        except TypeError as error:
            raise ValueError(str(error)) from error

    def _check_prompt_length(self, engine: ServedModel, inputs: Any) -> None:
        length, context = len(inputs["input_ids"]), engine.context_length
        if length >= context:
            raise ValueError(
                f"the prompt has {length} tokens, and must leave room for the reply in the context "
                f"of {context}"
            )

    @staticmethod
    def _get_finish_reason(settings: ReplySettings, _: int, tool_calls: bool = False) -> str | None:
        return "tool_calls" if tool_calls else settings.finish_reason

    def render_messages(self, engine: ServedModel, messages: Any, body: dict[str, Any]) -> Any:
        _check_messages(messages)
        try:
            return super().render_messages(engine, messages, body)
        except Exception as error:  # A template can raise whatever it likes.
            raise ValueError(f"the chat template refused the request: {error!r}") from error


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
        return JSONResponse(reply)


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
        content = message.get("content")
        for part in content if isinstance(content, list) else []:
            if (kind := part.get("type") if isinstance(part, dict) else None) not in _TEXT_PARTS:
                raise ValueError(f"this server reads only text, not a part of type {kind!r}")
