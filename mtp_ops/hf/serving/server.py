"""Assembles transformers' server around a decoder."""

import socket

import uvicorn
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState

from mtp_ops.hf.decoder import SpeculativeDecoder
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.hf.serving import handlers
from mtp_ops.hf.serving.served_model import ServedModel

# The others load and unload models, or need another kind of model.
_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")


def make_server(decoder: SpeculativeDecoder, name: str) -> uvicorn.Server:
    """Returns a server to ``run`` on given sockets. Requests know the model by that ``name``."""
    model, state = ServedModel(decoder, name), GenerationState()
    # A model that cannot generate fails now, and the first client does not wait for the engine.
    decoder.generate(with_full_mask([[0]]), 2, eos_token_id=[])
    app = build_server(
        model,
        handlers.Chat(model, state),
        completion_handler=handlers.Completions(model, state),
        response_handler=handlers.Responses(model, state),
        transcription_handler=None,
        systemone_handler=None,
    )
    app.router.routes[:] = [route for route in app.router.routes if route.path in _PATHS]
    for kind in (ValueError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return _Server(uvicorn.Config(app, lifespan="off"), model)


class _Server(uvicorn.Server):
    """A forced exit would skip the app's own shutdown, and end the process within a step."""

    def __init__(self, config: uvicorn.Config, model: ServedModel) -> None:
        super().__init__(config)
        self._model = model

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().shutdown(sockets)
        finally:
            self._model.shutdown()


async def _error_response(_: object, error: Exception) -> JSONResponse:
    """In OpenAI's form, since its client shows no message of another."""
    status, message = (400 if isinstance(error, ValueError) else 500), str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind}}, status)
