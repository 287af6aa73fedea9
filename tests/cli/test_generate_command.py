"""`mtp-ops generate`, against the text that transformers gives."""

import copy
import json
import os
import re
import sys

import pytest
from checkpoints import checkpoint, edited, plain
from click.testing import CliRunner
from tiny_tokenizers import tokenizer_of
from transformers import AutoModelForCausalLM, LlamaConfig

from mtp_ops.cli import main, replies
from mtp_ops.cli.reply_file import ReplyFile
from mtp_ops.engine import capacity
from mtp_ops.hf.checkpoints import loading
from mtp_ops.hf.requests.prompt_files import context_length, encode_example, read_examples

COUNT = 8
CHAT = [{"role": "user", "content": "of"}, {"role": "assistant", "content": "a"}]
RECORDS = [
    {"prompt": "the cat of the user " * 4, "id": "é \ud800", "reply": "kept"},
    {"text": "a cat"},
    {"messages": [*CHAT, {"role": "user", "content": "b"}]},
    {"prompt": "日本"},
    {"prompt": "日本"},
]


class Command:
    def __init__(self, folder, context=1 << 17):
        self.model = edited(checkpoint("llama"), folder, max_position_embeddings=context)
        self.tokenizer = tokenizer_of("spaces")
        self.tokenizer.save_pretrained(self.model)
        self.reference = AutoModelForCausalLM.from_pretrained(self.model)

    def __call__(self, *arguments, stdin=None):
        common = ["generate", "--model", self.model, "--device", "cpu", "--max-new-tokens", COUNT]
        arguments = [*map(str, [*common, *arguments])]
        return CliRunner().invoke(main, arguments, stdin, catch_exceptions=False)

    def reply_to(self, record):
        if "text" in record:
            ids = self.tokenizer(record["text"]).input_ids
        else:
            chat = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
            ids = self.tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=False
            )
        whole = [*ids, *plain(self.reference, ids, COUNT)]
        before, after = self.tokenizer.batch_decode([ids, whole], skip_special_tokens=True)
        return after.removeprefix(before)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return Command(tmp_path_factory.mktemp("model"))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The input is saved as on Windows, and its second line is blank."""
    monkeypatch.chdir(tmp_path)
    first, *others = map(json.dumps, RECORDS)
    (tmp_path / "in.jsonl").write_bytes("\r\n".join([first, "", *others]).encode("utf-8-sig"))
    return "--input", "in.jsonl", "--output", "out.jsonl"


def saved(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


@pytest.mark.compat
def test_a_prompt_comes_from_an_argument_or_a_pipe(command):
    expected = command.reply_to({"prompt": "a cat\nof"}) + "\n"
    assert command("a cat\nof").stdout == command("-", stdin="a cat\nof").stdout == expected
    assert f"cut at --max-new-tokens {COUNT}" in command("a cat").stderr


def test_a_chat_remembers_its_turns(command):
    first = command.reply_to({"prompt": "a cat"})
    turns = ("user", "a cat"), ("assistant", first), ("user", "of")
    second = command.reply_to({"messages": [{"role": r, "content": c} for r, c in turns]})
    assert command("--chat", stdin="a cat\n\nof\n").stdout == f"{first}\n{second}\n"


def test_a_file_gets_its_replies_in_order_beside_the_inputs(command, files, tmp_path):
    assert command(*files).exit_code == 0
    records = saved(tmp_path)
    assert [record["line"] for record in records] == [1, 3, 4, 5, 6]
    assert [record["input"] for record in records] == RECORDS
    assert [record["reply"] for record in records] == list(map(command.reply_to, RECORDS))
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("torn", [b"", b'{"li', b'{"line": 6, "reply": "\xe6'])
def test_a_resumed_run_writes_what_a_whole_one_does(command, files, tmp_path, monkeypatch, torn):
    sampling, add = ("--temperature", 2, "--seed", 0), ReplyFile.add
    output = tmp_path / "out.jsonl"
    command(*files, *sampling)
    whole, replies = output.read_bytes(), [record["reply"] for record in saved(tmp_path)]
    assert replies[-1] != replies[-2], "equal prompts are sampled apart"
    output.unlink()

    def interrupted(file, line, **reply):
        add(file, line, **reply)
        if len(saved(tmp_path)) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(ReplyFile, "add", interrupted)
        assert "--resume" in command(*files, *sampling).stderr
    output.write_bytes(output.read_bytes() + torn)
    assert "3 are new" in command(*files, *sampling, "--resume").stderr
    assert output.read_bytes() == whole
    output.write_bytes(b"\xef\xbb\xbf" + whole.rstrip().replace(b"\n", b"\r\n"))  # as by an editor
    assert "0 are new" in command(*files, *sampling, "--resume").stderr
    assert output.read_bytes() == whole


def test_an_output_that_does_not_fit_is_left_alone(command, files, tmp_path):
    command(*files)
    output = tmp_path / "out.jsonl"
    ours = output.read_bytes()
    for content, arguments, message in [
        (ours, (), "out.jsonl exists; pass --resume"),
        (ours, ("--resume", "--temperature", 1), "line 1 of out.jsonl has temperature=0.0"),
        (ours.replace(b"a cat", b"a dog"), ("--resume",), "another prompt than line 3 now has"),
        (ours, ("--resume", "--dtype", "bf16"), "has dtype='fp32', and not 'bf16'"),
        (ours * 2, ("--resume",), "line 6 of out.jsonl is a second reply to line 1"),
        (b'{"prompt": "mine"}', ("--resume",), "line 1 of out.jsonl is no reply"),
        (b"my notes", ("--resume",), "line 1 of out.jsonl is no reply"),
    ]:
        output.write_bytes(content)
        result = command(*files, *arguments)
        assert (result.exit_code, output.read_bytes()) == (1, content)
        assert message in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a",}', "is not JSON"),
        ('{"question": "a"}', "must have"),
        ('{"prompt": " "}', "has a blank prompt"),
        (json.dumps({"text": "a cat " * 3000}), r"has \d+ tokens"),
        ('{"prompt": "a", "tools": [{"name": "b"}]}', "has tools, but .* does not use"),
        ('{"text": "a", "tools": [{"name": "b"}]}', "has tools, but"),
        ('{"text": "a", "system": "b"}', 'has a "system", but'),
        ('{"prompt": "a", "system": 1}', 'must have a string as its "system"'),
        ('{"prompt": [{"role": "system", "content": "a"}], "system": "b"}', "has two different"),
        ('{"prompt": [{"role": "user", "tool_calls": null}]}', 'has a message without a "content"'),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_is_named_before_any_reply(command, files, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(capacity, "available_bytes", lambda _: 1_000_000)
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    assert re.search(f"line 3 of in.jsonl {message}", command(*files).stderr)
    assert os.listdir() == ["in.jsonl"]


def test_options_that_do_not_go_together(command, files):
    for arguments, message in [
        ((), "give one of"),
        (("a", "--chat"), "give one of"),
        ((" ",), "the prompt is blank"),
        (files[:2], "go together"),
        (("a", "--resume"), "go together"),
        ((*files[:3], "-"), "must be a file"),
        (("a", "--top-p", 0.5), "needs a --temperature"),
        ((*files[:3], "absent/out.jsonl"), "there is no folder absent"),
    ]:
        result = command(*arguments)
        assert result.exit_code and message in result.stderr


def test_only_a_terminal_gets_control_characters_spelt_out(monkeypatch):
    text = "a\x1b[2J\tb\n"
    assert replies._for_stdout(text) == text
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert replies._for_stdout(text) == "a\\x1b[2J\tb\n"


def test_two_runs_do_not_overwrite_each_other(tmp_path):
    first, second = (ReplyFile(tmp_path / "out.jsonl", {1: each}, {}, False) for each in "ab")
    first.add(1, reply="x")
    for write in (lambda: second.add(1, reply="y"), second.put_in_order):
        with pytest.raises(ValueError, match="another run"):
            write()
    assert [record["reply"] for record in saved(tmp_path)] == ["x"]


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_a_lines_tools_reach_the_template(tmp_path, spell):
    tokenizer = copy.deepcopy(tokenizer_of("spaces"))
    tokenizer.chat_template = "{{ tools[0].name }} {{ messages[0].content }}"
    record = {"prompt": "of", "tools": spell([{"name": "cat"}])}
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    [example] = read_examples(tmp_path / "in.jsonl")
    assert tokenizer.decode(encode_example(example, tokenizer)) == "cat of"


SYSTEM_CHAT = [{"role": "system", "content": "a cat"}, CHAT[0]]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "of", "system": "a cat"},
        {"messages": CHAT, "system": "a cat"},
        {"conversations": [{"from": "human", "value": "of"}], "system": "a cat", "tools": "[]"},
        *({"messages": SYSTEM_CHAT, "system": system} for system in ("a cat", "", None)),
    ],
)
def test_a_lines_system_is_its_system_message(tmp_path, record):
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    [example], tokenizer = read_examples(tmp_path / "in.jsonl"), tokenizer_of("spaces")
    expected = tokenizer.apply_chat_template(SYSTEM_CHAT, add_generation_prompt=True).input_ids
    assert encode_example(example, tokenizer) == expected


@pytest.mark.parametrize("template", [None, "{{ messages[-1].content }}"])
def test_a_system_message_that_the_model_would_not_see_is_refused(tmp_path, template):
    tokenizer = copy.deepcopy(tokenizer_of("spaces"))
    tokenizer.chat_template = template
    (tmp_path / "in.jsonl").write_text('{"prompt": "of", "system": "a"}')
    with pytest.raises(ValueError, match=r"line 1 of .* chat template"):
        encode_example(read_examples(tmp_path / "in.jsonl")[0], tokenizer)


def test_a_reply_ends_with_the_context_and_a_prompt_must_leave_room(files, tmp_path, monkeypatch):
    length = len(tokenizer_of("spaces")("a cat").input_ids)
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n{"text": "a cat"}')
    full, roomy = (Command(tmp_path / str(room), length + room) for room in (0, 1))
    message = f"has {length} tokens, and must leave room for the reply in the context of {length}"
    with monkeypatch.context() as patches:
        patches.delattr(loading, "load")
        assert f"line 2 of in.jsonl {message}" in full(*files).stderr
        assert "the prompt has" in full("a cat").stderr
    assert "the chat has" in full("--chat", stdin="a cat\n").stderr
    roomy(*files)
    assert (saved(tmp_path)[1]["tokens"], saved(tmp_path)[1]["finish_reason"]) == (1, "length")


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "linear"}, 256),
        ({"rope_type": "dynamic"}, 256),
        ({"rope_type": "yarn", "original_max_position_embeddings": 32}, 128),
        ({"rope_type": "yarn", "original_max_position_embeddings": 8}, 64),
        ({"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 64),
    ],
)
def test_the_context_with_rotary_scaling(rope, length):
    rope = rope | {"factor": 4.0, "rope_theta": 1e4}
    assert context_length(LlamaConfig(max_position_embeddings=64, rope_parameters=rope)) == length


def test_a_run_resumes_with_another_spelling_of_its_folder(command, files, tmp_path):
    (tmp_path / "tiny").symlink_to(command.model)
    command(*files, "--model", "tiny")
    for name in ("tiny", "tiny/", "./tiny", command.model):
        assert "0 are new" in command(*files, "--model", name, "--resume").stderr
    assert "has model='tiny', and not" in command(*files, "--model", ".", "--resume").stderr
