"""A server on loopback in a thread of the test's process, and the real client."""

import contextlib
import socket
import threading

import pytest
import transformers
from checkpoints import checkpoint, edited, plain
from packaging.version import Version
from tiny_tokenizers import tokenizer_of
from transformers import AutoModelForCausalLM

NAME = "tiny"
CONTEXT = 1 << 17
PATIENCE = 120  # After so many seconds, a test that would hang fails.
CAN_SERVE = Version(transformers.__version__).release >= (5, 26)
needs_server = pytest.mark.skipif(not CAN_SERVE, reason="this transformers cannot serve")


def chat_model(folder):
    """It has no stop id, so a reply runs to its limit."""
    edited(checkpoint("llama"), folder, max_position_embeddings=CONTEXT)
    tokenizer_of("spaces").save_pretrained(folder)
    return folder


def chat(content):
    return [{"role": "user", "content": content}]


def greedy_text(folder, content, count):
    """transformers' own reply."""
    tokenizer = tokenizer_of("spaces")
    ids = tokenizer.apply_chat_template(
        chat(content), add_generation_prompt=True, return_dict=False
    )
    tokens = plain(AutoModelForCausalLM.from_pretrained(folder), ids, count)
    return tokenizer.decode(tokens, skip_special_tokens=True)


def client_of(url):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)  # No proxy must get the requests.
    return openai.OpenAI(
        base_url=url, api_key="none", max_retries=0, timeout=PATIENCE, http_client=direct
    )


@contextlib.contextmanager
def serving(decoder, name=NAME):
    """Gives a client."""
    from mtp_ops.hf.serving.server import make_server

    server = make_server(decoder, name)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with client_of(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
            assert not thread.is_alive()
