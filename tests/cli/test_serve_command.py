"""`mtp-ops serve`."""

import re
import signal
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from servers import (
    CAN_SERVE,
    CONTEXT,
    PATIENCE,
    chat,
    chat_model,
    client_of,
    greedy_text,
    needs_server,
)

from mtp_ops.cli import main


def error_of(*arguments):
    result = CliRunner().invoke(main, ["serve", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code
    return result.stderr


@needs_server
@pytest.mark.slow
@pytest.mark.parametrize("is_forced", [False, True])
def test_it_serves_until_it_is_interrupted(tmp_path, is_forced):
    folder = str(chat_model(tmp_path))
    command = [sys.executable, "-c", "from mtp_ops.cli import main; main()", "serve"]
    command += ["--model", folder, "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            with client_of(line.split()[-1]) as client:
                reply = client.chat.completions.create(
                    model=folder, messages=chat("a"), max_tokens=8
                )
                assert reply.choices[0].message.content == greedy_text(folder, "a", 8)
                if is_forced:
                    endless = client.chat.completions.create(
                        model=folder, messages=chat("a"), max_tokens=CONTEXT, stream=True
                    )
                    process.send_signal(signal.SIGINT)
                    assert any("Waiting for connections" in line for line in process.stderr)
                    assert next(endless)
                process.send_signal(signal.SIGINT)
                errors = process.communicate(timeout=PATIENCE)[1]
            assert is_forced or "Traceback" not in errors
            assert process.returncode == 0
        finally:
            process.kill()


@needs_server
def test_it_listens_on_loopback_with_the_given_limits(tmp_path, monkeypatch):
    from mtp_ops.hf.serving import server

    found = {}

    class Server:
        def __init__(self, decoder, name):
            found["batch"] = decoder._engine().scheduler.config.max_batch_size

        def run(self, sockets):
            [found["address"]] = (each.getsockname() for each in sockets)

    monkeypatch.setattr(server, "make_server", Server)
    arguments = ["serve", "--model", str(chat_model(tmp_path)), "--device", "cpu", "--port", "0"]
    result = CliRunner().invoke(main, [*arguments, "--max-batch-size", "3"], catch_exceptions=False)
    [port] = re.findall(r"at http://127\.0\.0\.1:(\d+)/v1", result.stderr)
    assert found == {"batch": 3, "address": ("127.0.0.1", int(port))}


@needs_server
def test_a_port_that_is_taken_is_named_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on port {port}" in error_of("--model", tmp_path, "--port", port)


@needs_server
@pytest.mark.parametrize("package", ["fastapi", "openai", "uvicorn"])
def test_a_missing_package_is_named_with_the_extra(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    error = error_of("--model", tmp_path, "--port", 0)
    assert package in error and "pip install 'mtp-ops[serve]'" in error


@pytest.mark.compat
@pytest.mark.skipif(CAN_SERVE, reason="needs an older transformers")
def test_an_older_transformers_is_named(tmp_path):
    assert "transformers 5.26 or later" in error_of("--model", tmp_path, "--port", 0)
