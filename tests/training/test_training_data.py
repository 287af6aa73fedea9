"""The files of prompts that training reads."""

import json

import pytest
from training_runs import number_tokenizer

from mtp_ops.training.data import read_prompts
from mtp_ops.training.settings import TrainingSettings

USER, REPLY = ({"role": role, "content": "5 6"} for role in ("user", "assistant"))


def read(tmp_path, contents, name="data.jsonl", tokenizer=None, **settings):
    (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_prompts(
        TrainingSettings(data=tmp_path / name, **settings), tokenizer or number_tokenizer()
    )


@pytest.mark.parametrize(
    ("record", "ids"),
    [
        ({"messages": [USER]}, [90, 5, 6, 91]),
        ({"messages": [USER, REPLY, USER, REPLY], "text": "7"}, [90, 5, 6, 91, 5, 6, 90, 5, 6, 91]),
        (
            {"conversations": [{"from": "human", "value": "8"}, {"from": "gpt", "value": "9"}]},
            [90, 8, 91],
        ),
        ({"prompt": "3\u20284", "completion": "9"}, [90, 3, 4, 91]),
        ({"prompt": [USER]}, [90, 5, 6, 91]),
        ({"text": "3 4"}, [3, 4]),
    ],
)
def test_each_form_as_an_editor_may_save_it(tmp_path, record, ids):
    line = json.dumps(record, ensure_ascii=False)
    assert read(tmp_path, f"\ufeff\r\n{line} \r\n\r\n", "DATA.JSONL").training == [ids]


def test_plain_text_has_a_message_on_each_line(tmp_path):
    prompts = read(tmp_path, "\ufeff3 4\r\n\r\n5\r3 4\n", "prompts.txt")
    assert sorted(prompts.training) == [[90, 3, 4, 91], [90, 5, 91]]
    assert read(tmp_path, "3 4", "a.txt", number_tokenizer(None)).training == [[3, 4]]


def test_no_held_out_prompt_is_trained_on(tmp_path):
    lines = [str(n) for n in range(2, 52)]
    training, held_out, _ = read(tmp_path, "\n".join(lines * 2), "a.txt")
    assert len(held_out) == 5
    assert sorted(row[1] for row in training + held_out) == list(range(2, 52))
    (tmp_path / "held.txt").write_text("2\n70")
    training, held_out, _ = read(tmp_path, "2\n3", "a.txt", held_out=tmp_path / "held.txt")
    assert (training, held_out) == ([[90, 3, 91]], [[90, 2, 91], [90, 70, 91]])


def test_a_long_document_is_cut_and_a_long_chat_left_out(tmp_path):
    lines = "\n".join(json.dumps({key: "4 " * 30}) for key in ("text", "prompt"))
    prompts = read(tmp_path, lines, prompt_tokens=20)
    assert (prompts.training, prompts.too_long) == ([[4] * 20], 1)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (" \n", "has no prompts"),
        ('{"text": "é"}'.encode("utf-16"), "must be saved as UTF-8"),
        ('{"text": "1"}\n\n{"text": ', "line 3 of .* is not JSON"),
        ('[{"text": "1"}]', "line 1 of .* must be an object"),
        ('{"question": "1"}', r"must have .*; it has {'question': 'str'}"),
        ('{"prompt": 3}', "it has {'prompt': 'int'}"),
        (b'{"text": "1"}\n\n{"text": "caf\xe9"}', "UTF-8, and line 3 is not"),
        ('{"messages": ["1"]}', 'a message without a "role"'),
        ('{"messages": [{"role": "user"}]}', 'a message without a "content"'),
        (json.dumps({"messages": [REPLY]}), "no message to reply to"),
        (json.dumps({"messages": [USER | {"role": "robot"}]}), "the tokenizer refused line 1"),
        (json.dumps({"prompt": "4 " * 1030}), "no training prompt is left"),
    ],
    ids=range(12),
)
def test_a_fault_is_named(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents)


def test_a_blank_document_is_skipped(tmp_path):
    assert read(tmp_path, '{"text": " "}\n{"text": "3"}\n{"prompt": ""}').training == [[3]]


def test_json_under_another_name_is_not_taken_for_prompts(tmp_path):
    with pytest.raises(ValueError, match="holds JSON"):
        read(tmp_path, '{"text": "3"}', "data.jsonl.txt")


def test_a_chat_needs_a_template(tmp_path):
    with pytest.raises(ValueError, match=r"line 1 .* has no chat template"):
        read(tmp_path, json.dumps({"messages": [USER]}), tokenizer=number_tokenizer(None))
