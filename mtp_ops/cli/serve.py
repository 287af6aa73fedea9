"""``mtp-ops serve``."""

import contextlib
import importlib.util
import socket

import click

from mtp_ops.cli.common import POSITIVE, ModelOptions, ReportingCommand, model_options

_PACKAGES = ("fastapi", "openai", "pydantic", "uvicorn")


@click.command(cls=ReportingCommand)
@model_options
@click.option("--host", default="127.0.0.1", show_default=True, help="Clients need no key.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks one."
)
@click.option("--max-batch-size", type=POSITIVE, help="Requests that run at once; others wait.")
@click.option("--max-cache-tokens", type=POSITIVE, help="Default: what the free memory holds.")
def serve(model: ModelOptions, host: str, port: int, **limits: int | None) -> None:
    """Serves a model over OpenAI's API."""
    try:
        importlib.import_module("mtp_ops.hf.serving")  # It checks the version of transformers.
        # Without one of these, transformers' modules fail with a NameError.
        if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
            raise ImportError(f"serving needs {', '.join(missing)}")
        from mtp_ops.hf.serving.server import make_server
    except ImportError as error:
        raise click.ClickException(f"{error}; pip install 'mtp-ops[serve]'") from error
    with _listener(host, port) as listener:  # A port that is taken shows before the long load.
        server = make_server(model.load(None, **limits), model.model)
        address, port = listener.getsockname()[:2]
        address = f"[{address}]" if ":" in address else address
        click.echo(f"Serving {model.model} at http://{address}:{port}/v1", err=True)
        with contextlib.suppress(KeyboardInterrupt):  # It is raised after an orderly end too.
            server.run([listener])


def _listener(host: str, port: int) -> socket.socket:
    if not host:  # A socket would take that for every interface.
        raise click.BadParameter("it is empty", param_hint="--host")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"cannot listen on port {port} of {host}: {error}") from error
    # Connections inherit this. Without it, a token would wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
