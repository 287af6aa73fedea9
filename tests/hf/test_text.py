"""Strings and chats in, text out, and stop strings on both routes."""

import copy
import functools
import gc
import pickle
import random
import weakref

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, edited, load, plain
from engines import Script
from tiny_tokenizers import CORPUS, tokenizer_of
from transformers import AutoTokenizer

from mtp_ops import SpeculativeDecoder

CHAT = [{"role": "user", "content": "the rain"}]
COUNT = 20


def decoder_with(folder, kind="bytes", **settings):
    tokenizer_of(kind).save_pretrained(folder)
    return load(edited(checkpoint("llama"), folder), **settings)


@pytest.mark.compat
@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_strings_chats_and_ids_share_a_call(tmp_path, kind):
    decoder = decoder_with(tmp_path, kind)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = [
        tokenizer("the sea").input_ids,
        tokenizer("<s>user the rain<s>", add_special_tokens=False).input_ids,
        tokenizer("to bake<pad><pad>").input_ids,  # As ids, this would be refused as padding.
        PROMPTS[0],
    ]
    result = decoder.generate(["the sea", CHAT, "to bake<pad><pad>", PROMPTS[0]], COUNT)
    assert result.tokens == [plain(decoder.model, prompt, COUNT) for prompt in ids]
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
    for prompt, tokens, text in zip(ids[:3], result.tokens, result.texts, strict=False):
        assert decode(prompt) + text == decode(prompt + tokens)
    assert decoder.generate("the sea", COUNT).texts == result.texts[:1]
    assert decoder.generate(CHAT, COUNT).texts == result.texts[1:2]


def test_a_reply_keeps_its_first_space(tmp_path):
    decoder = decoder_with(tmp_path, "spaces")
    result = decoder.generate("the", 0)
    result.tokens[0] += decoder.tokenizer("sea", add_special_tokens=False).input_ids
    assert result.texts == [" sea"]


def test_a_character_may_lie_across_steps_or_begin_in_the_prompt(tmp_path):
    decoder = decoder_with(tmp_path)
    first, second = decoder.tokenizer.convert_tokens_to_ids(["Ã", "¨"])
    result, texts = decoder.stream([[1, first]], 9).result, []
    for token in (second, first, second):
        result.tokens[0].append(token)
        texts += result.texts
    assert texts == ["è", "è", "èè"]


def test_a_last_message_of_the_assistants_is_continued(tmp_path):
    decoder = decoder_with(tmp_path)
    ids = decoder.tokenizer("user the rain<s>assistant the sea").input_ids
    result = decoder.generate([*CHAT, {"role": "assistant", "content": "the sea"}], 6)
    assert (result.stats.prompt_tokens, result.tokens) == (len(ids), [plain(decoder.model, ids, 6)])


def test_the_users_tokenizer_is_not_called_but_its_edits_count(tmp_path):
    """A call sets its truncation, so another thread's call and ours would spoil each other."""
    decoder = decoder_with(tmp_path)
    whole = len(decoder.tokenizer(CORPUS[1]).input_ids)
    decoder.tokenizer(CORPUS[1], truncation=True, max_length=3)
    assert decoder.generate(CORPUS[1], 1, stop_strings="e").stats.prompt_tokens == whole > 3
    assert decoder.tokenizer.backend_tokenizer.truncation["max_length"] == 3
    decoder.tokenizer.add_tokens(["h"])
    expected = len(decoder.tokenizer(CORPUS[1]).input_ids)
    assert decoder.generate(CORPUS[1], 1).stats.prompt_tokens == expected != whole


def test_the_tokenizer_is_found_from_another_directory(monkeypatch, tmp_path):
    expected = decoder_with(tmp_path / "model").generate("the", 3).texts
    monkeypatch.chdir(tmp_path)
    loaded = load("model")
    decoders = loaded, SpeculativeDecoder(loaded.model, compile=False)
    monkeypatch.chdir(tmp_path / "model")
    assert [each.generate("the", 3).texts for each in decoders] == [expected] * 2


def test_finish_reasons():
    decoder = load(checkpoint("llama"))
    stop = plain(decoder.model, PROMPTS[0], 3)[-1]
    stream = decoder.stream([PROMPTS[0]] * 4, [9, 3, 2, 0], eos_token_id=stop)
    assert stream.result.finish_reasons == [None, None, None, "length"]
    assert stream.finish().finish_reasons == ["stop", "stop", "length", "length"]


def test_a_stream_can_stop_one_reply():
    stream = load(checkpoint("llama")).stream(PROMPTS[:2], COUNT)
    next(stream)
    with pytest.raises(ValueError, match="index must be at most 1, got 2"):
        stream.stop(2)
    stream.stop(1)
    result = stream.finish()
    assert result.finish_reasons == ["length", "stop"]
    assert len(result.tokens[1]) <= 5


@pytest.mark.compat
@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_stop_strings_end_where_transformers_ends(tmp_path, kind):
    decoder, draw = decoder_with(tmp_path, kind), random.Random(0)
    model, tokenizer = decoder.model, decoder.tokenizer
    texts = [plain(model, prompt, COUNT) for prompt in PROMPTS]
    Script(decoder).follow(PROMPTS, texts, 0.2)
    lengths = set()
    for _ in range(8):
        row = draw.randrange(len(PROMPTS))
        text = tokenizer.decode(PROMPTS[row][-1:] + texts[row])
        start = draw.randrange(len(text) - 1)
        strings = [text[start : start + draw.randint(1, 6)], "é", "<s>"]
        expected = [
            plain(model, prompt, COUNT, stop_strings=strings, tokenizer=tokenizer)
            for prompt in PROMPTS
        ]
        result = decoder.generate(PROMPTS, COUNT, stop_strings=strings)
        assert result.tokens == expected
        for tokens, reason in zip(expected, result.finish_reasons, strict=True):
            assert reason == "stop" or len(tokens) == COUNT
        lengths |= set(map(len, expected))
    assert len(lengths) > 4


def test_a_character_in_several_tokens_can_be_a_stop_string(tmp_path):
    decoder = decoder_with(tmp_path)
    first, second = decoder.tokenizer.convert_tokens_to_ids(["Ã", "¨"])
    rule = decoder._text.stop_rule("è")
    assert rule([5, first], [second, first, 7]) == 1
    assert rule([first, second], [first, 7]) is None


def test_the_stop_rules_that_were_used_last_are_kept(tmp_path):
    stop_rule = decoder_with(tmp_path)._text.stop_rule
    rules = {string: stop_rule(string) for string in "abcdefgh"}
    assert all(stop_rule(string) is rules[string] for string in "hgfedcba")
    stop_rule("i")
    assert stop_rule("a") is rules["a"] and stop_rule("h") is not rules["h"]


def test_the_models_stop_strings_apply_unless_others_are_given(tmp_path):
    decoder = decoder_with(tmp_path)
    whole = decoder.generate(PROMPTS[:1], COUNT)
    decoder.model.generation_config.stop_strings = whole.texts[0][-9:-6]
    expected = plain(decoder.model, PROMPTS[0], COUNT, tokenizer=decoder.tokenizer)
    assert decoder.generate(PROMPTS[:1], COUNT).tokens == [expected] != whole.tokens
    assert decoder.generate(PROMPTS[:1], COUNT, stop_strings=[]) == whole


@pytest.mark.compat
@pytest.mark.parametrize("eos", [None, 95])
def test_stop_strings_through_custom_generate(tmp_path, eos):
    decoder = decoder_with(tmp_path)
    model, tokenizer = decoder.model, decoder.tokenizer
    inputs = tokenizer(CORPUS, return_tensors="pt", padding=True, padding_side="left")
    stop = tokenizer.decode(decoder.generate(inputs, 5).tokens[0][2:])
    settings = {"stop_strings": stop, "tokenizer": tokenizer, "eos_token_id": eos}
    settings |= {"max_new_tokens": COUNT, "input_ids": inputs.input_ids}
    settings["attention_mask"] = inputs.attention_mask
    expected = model.generate(**settings)
    assert torch.equal(model.generate(**settings, custom_generate=decoder), expected)
    # Without a stop id to pad with, transformers lets a stopped row go on.
    assert expected.shape[1] == inputs.input_ids.shape[1] + COUNT
    assert (decoder.last_stats.tokens < 2 * (COUNT - 1) - 8) == (eos is not None)


def test_n_replies_share_their_prompt_and_follow_its_settings():
    decoder, prompts = load(checkpoint("llama")), [PROMPTS[2] * 2, PROMPTS[0]]
    result = decoder.generate(prompts, [6, 4], do_sample=True, seed=[3, 4], n=3)
    assert list(map(len, result.tokens)) == [6, 6, 6, 4, 4, 4]
    assert len(set(map(tuple, result.tokens))) == 6
    assert result.stats.cached_prompt_tokens == 2 * 32
    alone = decoder.generate(prompts[1:], 4, do_sample=True, seed=[4], n=2)
    assert alone.tokens == result.tokens[3:5]
    repeated = [prompt for prompt in prompts for _ in range(2)]
    settings = {"max_new_tokens": 5, "do_sample": True, "seed": 7}
    assert decoder.generate(prompts, n=2, **settings) == decoder.generate(repeated, **settings)


def test_an_error_names_the_prompt_and_not_the_reply():
    decoder = load(checkpoint("llama"), max_cache_tokens=20)
    with pytest.raises(ValueError, match=r"prompts\[1\] has 23 tokens"):
        decoder.generate(PROMPTS[1:], 2, do_sample=True, n=4)


def test_the_tokenizer_may_be_given_or_lie_in_a_subfolder(tmp_path):
    expected = decoder_with(tmp_path / "inner").generate("the sea", 4).texts
    load_from = functools.partial(SpeculativeDecoder.from_pretrained, device="cpu", compile=False)
    bare = load_from(checkpoint("llama"))
    for decoder in (
        load_from(tmp_path, subfolder="inner"),
        load_from(checkpoint("llama"), tokenizer=tokenizer_of("bytes")),
        SpeculativeDecoder(bare.model, tokenizer=tokenizer_of("bytes"), compile=False),
    ):
        assert decoder.generate("the sea", 4).texts == expected
    with pytest.raises(ValueError, match="needs a tokenizer"):
        _ = bare.generate(PROMPTS, 2).texts
    with pytest.raises(TypeError, match="tokenizers, got str"):
        SpeculativeDecoder(bare.model, tokenizer="gpt2")


def test_a_result_holds_no_model_and_a_pickle_no_token(tmp_path):
    decoder_with(tmp_path)
    decoder = SpeculativeDecoder.from_pretrained(tmp_path, compile=False, token="secret")
    result, model = decoder.generate(PROMPTS, 3), weakref.ref(decoder.model)
    del decoder
    gc.collect()
    assert model() is None and len(result.texts) == 3
    assert copy.copy(result).texts == copy.deepcopy(result).texts == result.texts
    stored = pickle.dumps(result)
    assert b"secret" not in stored
    assert pickle.loads(stored) == result
    with pytest.raises(ValueError, match="pickled or rebuilt"):
        _ = pickle.loads(stored).texts


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"stop_strings": [""]}, ValueError, "has an empty string"),
        ({"stop_strings": [["a"]]}, TypeError, "a string or a list of strings"),
        ({"stop_strings": b"a"}, TypeError, "a string or a list of strings"),
        ({"n": 2}, ValueError, "n=2 has no effect without do_sample"),
        ({"n": 0, "do_sample": True}, ValueError, "n must be at least 1"),
        ({"prompts": [b"the"]}, TypeError, r"prompts\[0\] must be a string, a chat or"),
        ({"prompts": [[*CHAT, "hi"]]}, ValueError, r"message of prompts\[0\] must be a dict"),
        ({"prompts": [{"role": "robot"}]}, ValueError, r"refused prompts\[0\]: no robots"),
        (
            {"prompts": [{"role": "user", "content": [{"type": "image"}]}]},
            ValueError,
            "a part of type 'image'",
        ),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        decoder_with(tmp_path).generate(**{"prompts": ["the"]} | arguments)
