"""json_schema and regex through the decoder."""

import json
import re

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, checkpoint_for_json, greedy, load
from engines import graphs_of, resumed_in
from sampling import SHAPES, reference, steered
from tiny_tokenizers import byte_tokenizer, tokenizer_of

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.requests.text import TextCodec

STOP, WORDS = 1, r"(the|sea|is|salt|bread)( (the|sea|is|salt|bread)){5,9}"


def with_tokenizer(decoder):
    decoder._text = TextCodec(lambda: None, tokenizer_of("bytes"))
    return decoder


class OnlyPrefixesOfWords:
    """Does what the regex should, by trying every token."""

    def __init__(self, prompt):
        import regex  # It has partial matches, and comes with transformers.

        self._pattern, self._start = regex.compile(WORDS), len(prompt)

    def __call__(self, ids, scores):
        tokenizer, reply = tokenizer_of("bytes"), ids[0, self._start :].tolist()
        allowed = [STOP] if self._pattern.fullmatch(tokenizer.decode(reply)) else []
        for token in range(2, len(tokenizer)):
            if self._pattern.fullmatch(tokenizer.decode([*reply, token]), partial=True):
                allowed.append(token)
        mask = torch.full_like(scores, -torch.inf)
        mask[:, allowed] = 0
        return scores + mask


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_regex_gives_the_masked_models_text_and_keeps_drafts(capturing, device, shape, seed):
    decoder, follow = steered(device, shape, capturing)
    expected = [
        reference(decoder.model, p, 41, seed, [OnlyPrefixesOfWords(p)], eos_token_id=STOP)
        for p in PROMPTS
    ]
    follow(PROMPTS, expected)
    sampled = {} if seed is None else {"do_sample": True, "seed": [seed] * 3}
    for _ in range(2):  # The second call replays the graphs.
        result = with_tokenizer(decoder).generate(PROMPTS, 41, STOP, regex=WORDS, **sampled)
        assert result.tokens == expected
    assert all(re.fullmatch(WORDS, text) for text in result.texts)
    assert result.finish_reasons == ["stop"] * 3
    assert result.stats.tokens_per_step > 1.5
    assert any(key[0] == "step" and key[-1].masks for key in graphs_of(decoder))


def test_a_grammar_goes_on_after_a_preemption(capturing):
    tight, roomy = (capturing(checkpoint("llama"), max_cache_tokens=n) for n in (112, 4096))
    resumed = resumed_in(with_tokenizer(tight))
    result = tight.generate(PROMPTS, 70, STOP, regex="(a[xyz]){30}")
    assert (
        result.tokens
        == with_tokenizer(roomy).generate(PROMPTS, 70, STOP, regex="(a[xyz]){30}").tokens
    )
    assert resumed and [*map(len, result.texts)] == [60] * 3


@pytest.mark.slow
def test_a_compiled_step_gives_the_same(device):
    decoder, eager = (with_tokenizer(steered(device, compile=c)[0]) for c in (True, False))
    settings = {"regex": WORDS, "presence_penalty": 0.5, "do_sample": True, "seed": 0}
    results = [each.generate(PROMPTS, 60, STOP, **settings).tokens for each in (decoder, eager)]
    assert results[0] == results[1]


def test_each_prompt_has_its_own_or_none_on_both_routes(capturing, device):
    decoder = with_tokenizer(capturing(checkpoint("llama")))
    regexes = ["s[a-e]{4}", None, "(to)+ be"]
    result = decoder.generate(PROMPTS, 9, STOP, regex=regexes, logprobs=0)
    assert re.fullmatch(regexes[0], result.texts[0]) and result.texts[2].startswith("to")
    assert result.tokens[1] == greedy(checkpoint("llama"), device, 9)[1]
    ids = decoder.model.generate(
        torch.tensor(PROMPTS[:1], device=device), max_new_tokens=9, eos_token_id=STOP,
        regex=regexes[0], custom_generate=decoder,
    )  # fmt: skip
    assert ids[0, 5:].tolist() == result.tokens[0]


def test_a_bad_grammar_is_refused_before_anything_runs(capturing):
    decoder = with_tokenizer(capturing(checkpoint("llama")))
    for settings, message in (
        ({"json_schema": {"type": "strnig"}}, "json_schema cannot be used"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"regex": ["a", "b", "("]}, "regex cannot be used"),
        ({"regex": "a", "json_schema": {}}, "exactly one of"),
        ({"regex": "a", "eos_token_id": []}, "needs a stop id"),
    ):
        with pytest.raises(ValueError, match=message):
            decoder.stream(PROMPTS, 9, **{"eos_token_id": STOP} | settings)
    assert not graphs_of(decoder)


@pytest.mark.parametrize("limit", [2, 9])
def test_settings_that_forbid_all_that_it_allows_raise(capturing, limit):
    decoder = with_tokenizer(capturing(checkpoint("llama")))
    with pytest.raises(ValueError, match=r"prompts\[0\] cannot go on: .*min_new_tokens"):
        decoder.generate([[8]], limit, STOP, regex="a", min_new_tokens=5)


def test_a_pydantic_class_gets_no_keys_that_it_would_drop():
    class Pet:
        @classmethod
        def model_json_schema(cls):
            owner = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"]}
            fields = {"properties": {"owner": {"$ref": "#/$defs/Owner"}}, "required": ["owner"]}
            return {"type": "object", "$defs": {"Owner": owner}, **fields}

    decoder, comma = load(checkpoint_for_json()), byte_tokenizer().convert_tokens_to_ids(",")
    [text] = decoder.generate([[8]], 200, json_schema=Pet, logit_bias={comma: 99}).texts
    assert json.loads(text) == {"owner": {"ok": 1}}


SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 12},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
        },
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"enum": ["red", "grün", "青"]}, "minItems": 2, "maxItems": 4},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "format": "date"}]},
]


@pytest.mark.slow
def test_smollm2s_replies_are_valid():
    import jsonschema

    loaded = SpeculativeDecoder.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", SpeculativeConfig(max_draft_len=0), "fp32", "cpu"
    )
    # An untrained head drafts mostly what the schema forbids.
    decoder = SpeculativeDecoder(loaded.model, mtp_modules=[MtpModule(loaded.model)], compile=False)
    chats = [[{"role": "user", "content": "Describe a person, in JSON."}]] * len(SCHEMAS)
    for settings in ({}, {"do_sample": True, "temperature": 1.5, "n": 3, "seed": 0}):
        result = decoder.generate(chats, 80, json_schema=SCHEMAS, **settings)
        assert set(result.finish_reasons) == {"stop"}
        for index, text in enumerate(result.texts):
            jsonschema.validate(json.loads(text), SCHEMAS[index // settings.get("n", 1)])
