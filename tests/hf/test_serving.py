"""The server, through the real `openai` client."""

import concurrent.futures
import copy
import json
import socket
import threading
import types
from unittest import mock

import openai
import pytest
from checkpoints import checkpoint, checkpoint_for_json, edited, load
from engines import runner_of
from hypothesis import given
from hypothesis import strategies as st
from servers import CONTEXT, NAME, PATIENCE, chat, chat_model, greedy_text, needs_server, serving
from tiny_tokenizers import byte_tokenizer

from mtp_ops.engine.engine import Engine

pytestmark = [needs_server, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
COUNT, ENDLESS, PROMPT = 12, CONTEXT, "the sea is salty"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def decoder(folder):
    return load(folder, max_batch_size=8)


@pytest.fixture(scope="module")
def client(decoder):
    with serving(decoder) as client:
        yield client


def create(client, content=PROMPT, **fields):
    fields = {"model": NAME, "messages": chat(content), "max_tokens": COUNT} | fields
    return client.chat.completions.create(**fields)


def ask(client, content=PROMPT, stream=False, **fields):
    """Returns the text, the finish reason and the count of tokens."""
    if not stream:
        reply = create(client, content, **fields)
        [choice] = reply.choices
        return choice.message.content, choice.finish_reason, reply.usage.completion_tokens
    *chunks, last = create(
        client, content, stream=True, stream_options={"include_usage": True}, **fields
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens


def own_text(decoder, content=PROMPT, **settings):
    [tokens] = decoder.generate(chat(content), COUNT, **settings).tokens
    return decoder.tokenizer.decode(tokens, skip_special_tokens=True)


def watch(decoder, monkeypatch):
    """Counts the calls that reach the engine from now on, and notes their requests in each step."""
    seen = types.SimpleNamespace(steps=[], stepped=threading.Event(), calls=threading.Semaphore(0))
    runner, submit = runner_of(decoder), Engine.submit
    execute, requests = runner.execute, set()

    def counting(engine, call):
        requests.update(call.requests)
        submit(engine, call)
        seen.calls.release()

    def noting(plan, *args):
        if step := [each.request for each in plan.decodes if each.request in requests]:
            seen.steps.append(step)
            seen.stepped.set()
        return execute(plan, *args)

    monkeypatch.setattr(runner, "execute", noting)
    monkeypatch.setattr(Engine, "submit", counting)
    return seen


@both_ways
def test_a_chat_gets_the_text_of_greedy_generate(client, folder, stream):
    expected = greedy_text(folder, PROMPT, COUNT), "length", COUNT
    assert ask(client, stream=stream) == expected
    assert ask(client, stream=stream, temperature=0, top_p=0.5, seed=1, n=1, user="me") == expected


def test_the_other_endpoints(client, decoder, folder):
    [text] = decoder.generate(PROMPT, COUNT).texts
    fields = {"model": NAME, "prompt": PROMPT, "max_tokens": COUNT}
    assert client.completions.create(**fields).choices[0].text == text
    assert (
        "".join(c.choices[0].text for c in client.completions.create(**fields, stream=True)) == text
    )
    stopped = client.completions.create(**fields, stop=text[5:8]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text.partition(text[5:8])[0], "stop")

    fields, text = {"model": NAME, "input": PROMPT, "max_output_tokens": COUNT}, own_text(decoder)
    assert client.responses.create(**fields).output_text == text
    assert list(client.responses.create(**fields, stream=True))[-1].response.output_text == text
    assert [model.id for model in client.models.list()] == [NAME]


@both_ways
def test_a_reply_ends_before_its_stop_string(client, folder, stream):
    whole = greedy_text(folder, PROMPT, COUNT)
    for stop in (whole[6:11], whole[:1]):
        text, reason, count = ask(client, stream=stream, stop=["never", stop], max_tokens=ENDLESS)
        assert (text, reason) == (whole.partition(stop)[0], "stop") and count < COUNT
    assert ask(client, stream=stream, stop=f"{whole[-2:]}never") == (whole, "length", COUNT)


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_a_stream_stops_where_the_whole_text_would(pieces, strings):
    from mtp_ops.hf.serving.stop_filter import StopFilter

    whole, items = "".join(pieces), []
    stops = StopFilter(strings, items.append)
    for piece in [*pieces, None]:
        stops.put_nowait(piece)
    starts = (whole[:end] for end in range(len(whole) + 1))
    first = next((start for start in starts if start.endswith(tuple(strings))), None)
    if first is not None:
        whole = first.removesuffix(max(filter(first.endswith, strings), key=len))
    assert ("".join(items[:-1]), items[-1], stops.has_stopped) == (whole, None, first is not None)


@both_ways
def test_a_stop_id_as_the_last_allowed_token_is_a_stop(client, decoder, stream):
    [tokens] = decoder.generate(chat(PROMPT), 2).tokens
    config = {"generation_config": json.dumps({"eos_token_id": tokens[1]})}
    assert ask(client, stream=stream, max_tokens=2, extra_body=config)[1:] == ("stop", 2)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"temperature": 2, "seed": -1}, {"do_sample": True, "temperature": 2, "seed": 2**64 - 1}),
        ({"top_p": 0.8, "seed": 2}, {"do_sample": True, "top_p": 0.8, "seed": 2}),
        ({"frequency_penalty": -2, "presence_penalty": -1},) * 2,
        ({"logit_bias": {"7": 50}}, {"logit_bias": {7: 50}}),
        ({"generation_config": '{"repetition_penalty": 0.1}'}, {"repetition_penalty": 0.1}),
    ],
)  # fmt: skip
def test_a_field_means_what_the_decoders_keyword_does(client, decoder, fields, settings):
    assert ask(client, extra_body=fields)[0] == own_text(decoder, **settings) != own_text(decoder)


def test_eight_requests_join_one_batch_with_their_own_settings(client, decoder, monkeypatch):
    """Seven join the first, and it goes on after them."""
    count, prompts = 48, [f"of {letter}" for letter in "abcdefg"]
    fields = [{"temperature": index % 3 / 2, "seed": index} for index in range(len(prompts))]
    alone = [ask(client, p, max_tokens=count, **f) for p, f in zip(prompts, fields, strict=True)]
    seen = watch(decoder, monkeypatch)
    with create(client, stream=True, max_tokens=ENDLESS) as first:
        assert seen.stepped.wait(PATIENCE)
        # The steps wait until all seven have come, however slowly their threads start.
        arrived, stream, execute = (
            threading.Semaphore(0),
            decoder.stream,
            runner_of(decoder).execute,
        )
        waits = iter(prompts)
        monkeypatch.setattr(
            decoder, "stream", lambda *a, **k: (stream(*a, **k), arrived.release())[0]
        )

        def held(*args):
            assert all(arrived.acquire(timeout=PATIENCE) for _ in waits)
            return execute(*args)

        monkeypatch.setattr(runner_of(decoder), "execute", held)
        with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
            replies = [
                pool.submit(ask, client, prompts[i], i % 2, max_tokens=count, **fields[i])
                for i in range(len(prompts))
            ]
        assert [reply.result() for reply in replies] == alone
        text, expected = "", own_text(decoder)
        while len(text) < len(expected):
            text += next(first).choices[0].delta.content or ""
    assert text.startswith(expected)
    [oldest] = seen.steps[0]
    assert any(len(step) == 8 and oldest in step for step in seen.steps)


def send(client, **fields):
    """Returns the connection of a request whose answer nobody reads."""
    body = json.dumps({"messages": chat(PROMPT), "max_tokens": ENDLESS} | fields)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    connection = socket.create_connection(("127.0.0.1", client.base_url.port))
    connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


@both_ways
def test_a_client_that_leaves_frees_its_place(folder, stream, monkeypatch):
    """There is one place. One endless request has it, and another waits for it."""
    decoder = load(folder, max_batch_size=1)
    with serving(decoder) as client:
        seen = watch(decoder, monkeypatch)
        with send(client, stream=stream):
            assert seen.stepped.wait(PATIENCE)
            with send(client, stream=stream):
                assert seen.calls.acquire(timeout=PATIENCE) and seen.calls.acquire(timeout=PATIENCE)
        assert ask(client)[0] == greedy_text(folder, PROMPT, COUNT)
        assert not seen.steps[0][0].finished
        scheduler = decoder._engine().scheduler
        assert not scheduler.running and not scheduler.waiting and scheduler.pool.held == 0


def test_the_openai_client_closes_its_stream(client, decoder, monkeypatch):
    """Nine endless replies would not fit the eight places."""
    seen = watch(decoder, monkeypatch)
    for _ in range(9):
        with create(client, stream=True, max_tokens=ENDLESS) as stream:
            assert any(chunk.choices[0].delta.content for chunk in stream)
    assert not any(request.finished for step in seen.steps for request in step)


IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
TOOL = {"name": "bake", "parameters": {}}
TOOLS = [{"type": "function", "function": TOOL}]
BAD_REQUESTS = [
    ({"model": "someone/else"}, "only the model 'tiny'"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": "many"}, "max_tokens"),
    ({"logit_bias": {"96": 1}}, "each id in logit_bias"),
    ({"logit_bias": {"a": 1}}, "logit_bias must be"),
    ({"stop": [""]}, "empty string"),
    ({"n": 2}, "does not support n=2"),
    ({"logprobs": True}, "does not support logprobs"),
    ({"response_format": {"type": "yaml"}}, "response_format must be"),
    ({"generation_config": '{"custom_generate": "a/b"}'}, "custom_generate in generation_config"),
    ({"generation_config": "{"}, "not valid JSON"),
    ({"messages": []}, "at least one"),
    ({"messages": [{"content": "a"}]}, "with a role"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "no robots"),
    ({"tools": TOOLS}, "chat template does not use tools"),
    ({"tool_choice": "required"}, "does not support tool_choice"),
    ({"messages": chat(IMAGE)}, "only text, not a part of type 'image_url'"),
    ({"messages": chat("日" * CONTEXT)}, f"the context of {CONTEXT}"),
]


@both_ways
def test_bad_requests_are_refused_while_another_runs(client, decoder, stream, monkeypatch):
    seen = watch(decoder, monkeypatch)
    with create(client, stream=True, max_tokens=ENDLESS):
        assert seen.stepped.wait(PATIENCE)
        for fields, message in BAD_REQUESTS:
            with pytest.raises(openai.BadRequestError, match=message):
                create(client, stream=stream, extra_body=fields)
        with pytest.raises(openai.UnprocessableEntityError, match="colour"):
            create(client, stream=stream, extra_body={"colour": 1})
        assert ask(client)[0] == own_text(decoder)
        assert seen.steps[0][0] in seen.steps[-1]


@pytest.mark.parametrize("path", ["load_model", "reset", "v1/systemone", "v1/audio/transcriptions"])
def test_no_route_loads_or_unloads_a_model(client, path):
    with pytest.raises(openai.NotFoundError):
        client.post(f"http://127.0.0.1:{client.base_url.port}/{path}", cast_to=object, body={})


@pytest.mark.parametrize(("context", "cache"), [(32, None), (32, 64), (64, 32)])
def test_a_reply_ends_with_the_context_or_the_cache(tmp_path, context, cache):
    folder = edited(chat_model(tmp_path), tmp_path, max_position_embeddings=context)
    with serving(load(folder, max_cache_tokens=cache)) as client:
        reply = create(client, max_tokens=None)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (32, "length")


def test_rotary_scaling_lengthens_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
    rope = {"max_position_embeddings": 32, "rope_parameters": yarn | {"rope_theta": 1e4}}
    with serving(load(edited(chat_model(tmp_path), tmp_path, **rope))) as client:
        assert create(client, max_tokens=None).usage.total_tokens == 64


def test_a_fault_in_the_engine_is_reported_and_the_server_goes_on(client, decoder, monkeypatch):
    expected = ask(client)
    with monkeypatch.context() as patches:
        patches.setattr(
            runner_of(decoder), "execute", mock.Mock(side_effect=RuntimeError("broken"))
        )
        with pytest.raises(openai.InternalServerError, match="broken"):
            ask(client)
        events = client.responses.create(model=NAME, input=PROMPT, stream=True)
        assert list(events)[-1].response.error.message == "broken"
    assert ask(client) == expected


def with_template(source, folder, opening="<|im_start|>assistant\n"):
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template = "{{ messages[0].content + " + json.dumps(opening) + " }}"
    tokenizer.save_pretrained(edited(source, folder, max_position_embeddings=CONTEXT))
    return load(folder)


@both_ways
def test_json_and_a_request_that_fails_in_a_step(tmp_path, stream, monkeypatch):
    schema = {"name": "answer", "schema": {"enum": [{"salty": True}]}}
    fields = {"response_format": {"type": "json_schema", "json_schema": schema}, "max_tokens": 200}
    decoder = with_template(checkpoint_for_json(), tmp_path)
    with serving(decoder) as client:
        seen = watch(decoder, monkeypatch)
        endless = {"generation_config": '{"eos_token_id": []}'}
        with create(client, stream=True, max_tokens=ENDLESS, extra_body=endless):
            assert seen.stepped.wait(PATIENCE)
            too_long = {"generation_config": '{"min_new_tokens": 200}'}
            with pytest.raises(openai.APIError, match="cannot go on"):
                ask(client, stream=stream, extra_body=too_long, **fields)
            text, reason, _ = ask(client, stream=stream, **fields)
            assert seen.steps[0][0] in seen.steps[-1]
    assert (json.loads(text), reason) == ({"salty": True}, "stop")


def test_reasoning_is_kept_apart_and_only_the_content_stops(tmp_path, monkeypatch):
    """A regex takes the place of a model that has learnt to reason."""
    decoder = with_template(
        checkpoint("qwen2", vocab_size=260), tmp_path, "<|im_start|>assistant\n<think>"
    )
    stream = decoder.stream
    with serving(decoder) as client:
        scripted = {"regex": "One. Two</think>Three. Four".replace(".", r"\."), "eos_token_id": 1}
        monkeypatch.setattr(decoder, "stream", lambda *a, **k: stream(*a, **k, **scripted))
        message = create(client, stop=".", max_tokens=50).choices[0].message
        assert (message.reasoning_content, message.content) == ("One. Two", "Three")
        deltas = [c.choices[0].delta for c in create(client, stop=".", max_tokens=50, stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "One. Two"
        assert "".join(delta.content or "" for delta in deltas) == "Three"
        with pytest.raises(openai.BadRequestError, match="would apply to the reasoning"):
            create(client, response_format={"type": "json_object"})


def script(decoder, text, monkeypatch):
    """Every reply is then that text, if its limit is the returned count."""
    ids, stream = decoder.tokenizer.encode(text, add_special_tokens=False), decoder.stream

    def scripted(prompts, **settings):
        def allowed(_, tokens):
            return [ids[min(len(tokens) - len(prompts["input_ids"][0]), len(ids) - 1)]]

        return stream(prompts, **settings, prefix_allowed_tokens_fn=allowed)

    monkeypatch.setattr(decoder, "stream", scripted)
    return len(ids)


def complete(client, stream, **fields):
    reply = client.completions.create(model=NAME, stream=stream, **fields)
    return "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))


@both_ways
def test_a_completion_keeps_its_first_space(client, decoder, stream, monkeypatch):
    count = script(decoder, "is salty", monkeypatch)
    assert complete(client, stream, prompt="the sea", max_tokens=count) == " is salty"


@both_ways
def test_a_completion_is_not_parsed_as_a_chat(tmp_path, stream, monkeypatch):
    decoder = with_template(checkpoint("qwen2", vocab_size=260), tmp_path)
    text = "<think>2</think><tool_call>no</tool_call>"
    with serving(decoder) as client:
        fields = {"max_tokens": script(decoder, f"{text}\nQ", monkeypatch), "stop": "\n"}
        assert complete(client, stream, prompt=f"Q\n{text}\nA:", **fields) == text


@pytest.mark.parametrize(("text", "content"), [("\nab", ""), ("ab\ncd", "ab"), ("a \nb", "a ")])
def test_parsed_content_ends_before_its_stop_string(tmp_path, text, content, monkeypatch):
    decoder = with_template(checkpoint("qwen2", vocab_size=260), tmp_path)
    with serving(decoder) as client:
        count = script(decoder, text, monkeypatch)
        for stream in (False, True):
            assert ask(client, stream=stream, stop="\n", max_tokens=count)[:2] == (content, "stop")
        config = {"generation_config": json.dumps({"stop_strings": [text[-1]]})}
        reply = client.responses.create(model=NAME, input=PROMPT, extra_body=config)
        assert reply.output_text == text[:-1].lstrip()


@both_ways
def test_another_chat_template_does_not_put_the_prompt_in_the_reply(tmp_path, stream, monkeypatch):
    """DeepSeek's distilled Qwens have such a template."""
    decoder = with_template(checkpoint("qwen2", vocab_size=260), tmp_path, "<Assistant>")
    with serving(decoder) as client:
        assert (
            ask(client, stream=stream, max_tokens=script(decoder, "Yes", monkeypatch))[0] == "Yes"
        )
    assert decoder.model.config.model_type == "qwen2"


@both_ways
def test_only_a_cut_response_is_incomplete(client, decoder, stream):
    [tokens] = decoder.generate(chat(PROMPT), 2).tokens
    for stops, status, reason in [
        ([], "incomplete", "max_output_tokens"),
        (tokens[1:], "completed", None),
    ]:
        config = {"generation_config": json.dumps({"eos_token_id": stops})}
        reply = client.responses.create(
            model=NAME, input=PROMPT, max_output_tokens=2, stream=stream, extra_body=config
        )
        if stream:
            *_, done, last = reply
            assert (done.item.status, last.type) == (status, f"response.{status}")
            reply = last.response
        assert reply.status == reply.output[0].status == status
        assert getattr(reply.incomplete_details, "reason", None) == reason


def test_a_cut_reply_says_so_after_a_tool_call_too():
    from mtp_ops.hf.serving.handlers import Chat

    for own, reported in [("length", "length"), ("stop", "tool_calls")]:
        settings = types.SimpleNamespace(finish_reason=own)
        assert Chat._get_finish_reason(settings, COUNT, tool_calls=True) == reported


@pytest.mark.parametrize(
    "rest", [{"contents": "a"}, {"content": None}, {"content": []}, {"content": 0}], ids=str
)
def test_a_message_needs_content(client, rest):
    messages = [{"role": "user", **rest}]
    with pytest.raises(openai.BadRequestError, match='without a "content"'):
        create(client, messages=messages)
    with pytest.raises(openai.BadRequestError, match='without a "content"'):
        client.responses.create(model=NAME, input=messages)


def test_a_tool_call_needs_no_content(client):
    call = {"id": "1", "type": "function", "function": {"name": "bake", "arguments": "{}"}}
    replies = [
        ask(client, messages=[{"role": "assistant", **rest}, *chat(PROMPT)])
        for rest in ({"content": None, "tool_calls": [call]}, {"content": ""})
    ]
    assert replies[0] == replies[1]


def test_instructions_do_not_replace_a_system_message(client):
    def reply(system, **fields):
        messages = [{"role": "system", "content": system}, *chat(PROMPT)]
        got = client.responses.create(model=NAME, input=messages, max_output_tokens=4, **fields)
        return got.output_text, got.usage.input_tokens

    assert reply("bake bread", instructions="the rain") == reply("the rain\n\nbake bread")


def test_tools_reach_the_template_unless_none_is_chosen(tmp_path):
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template = "{{ tools[0].function.name if tools }}{{ messages[0].content }}"
    tokenizer.save_pretrained(edited(checkpoint("llama", vocab_size=260), tmp_path))
    with serving(load(tmp_path)) as client:
        for choice, prompt in [("auto", "bakea"), ("none", "a")]:
            reply = create(client, "a", tools=TOOLS, tool_choice=choice)
            assert reply.usage.prompt_tokens == len(prompt)
        with pytest.raises(openai.BadRequestError, match="parallel_tool_calls=False"):
            create(client, "a", tools=TOOLS, parallel_tool_calls=False)


def test_fields_about_tools_are_harmless_without_tools(client, decoder):
    for fields in ({}, {"tools": [{"type": "function", **TOOL}], "tool_choice": "none"}):
        fields |= {"parallel_tool_calls": False}
        reply = client.responses.create(model=NAME, input=PROMPT, max_output_tokens=COUNT, **fields)
        assert ask(client, **fields)[0] == reply.output_text == own_text(decoder)


@both_ways
def test_a_completion_takes_one_prompt_in_any_form(client, decoder, stream):
    [text], ids = decoder.generate(PROMPT, COUNT).texts, decoder.tokenizer(PROMPT).input_ids
    for prompt in ([PROMPT], ids, [ids]):
        assert complete(client, stream, prompt=prompt, max_tokens=COUNT) == text
    for prompt in (["a", "b"], [ids, ids], [], [1.5], [True], None):
        with pytest.raises(openai.BadRequestError, match="one string or one list of token ids"):
            complete(client, stream, prompt=prompt)
    for prompt in ([96], [-1], [1 << 70]):
        with pytest.raises(openai.BadRequestError, match="the prompt"):
            complete(client, stream, prompt=prompt)
