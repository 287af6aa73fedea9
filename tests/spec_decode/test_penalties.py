"""Penalties and filters inside the step, against transformers' processors."""

import math
import random

import pytest
from checkpoints import PROMPTS, VOCABULARY, checkpoint, greedy, load
from engines import finish_by_replays, graphs_of, resumed_in
from sampling import SHAPES, OpenAiPenalties, reference, steered

COUNT = 20
# These make stops and repeats likely enough for penalties to matter.
FAVOURED = {7: 2.5, 11: 2.0, 40: 2.0, 5: 1.5}


def expected_reply(model, prompt, count, seed=None, eos_token_id=None, **settings):
    """Takes the decoder's keywords."""
    frequency, presence = (settings.pop(f"{n}_penalty", 0.0) for n in ("frequency", "presence"))
    if bias := settings.pop("logit_bias", None):
        settings["sequence_bias"] = {(token,): value for token, value in bias.items()}
    own = [OpenAiPenalties(prompt, frequency, presence)]
    return reference(model, prompt, count, seed, own, eos_token_id=eos_token_id, **settings)


EACH = [
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.5},
    {"frequency_penalty": 0.4},
    {"frequency_penalty": -0.5, "logit_bias": None},
    {"presence_penalty": 1.5},
    {"min_new_tokens": 9, "eos_token_id": [7, 11]},
    {"logit_bias": FAVOURED | {7: -math.inf, 3: 2.0}},
    {"suppress_tokens": [7, 40, VOCABULARY + 5]},
    {"bad_words_ids": [[7], [11]]},
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.many_cases
def test_each_setting_gives_transformers_tokens(device, shape):
    decoder, follow = steered(device, shape)
    for own in EACH:
        settings = {"logit_bias": FAVOURED} | own
        expected = [expected_reply(decoder.model, p, COUNT, **settings) for p in PROMPTS]
        follow(PROMPTS, expected)
        result = decoder.generate(PROMPTS, COUNT, **settings)
        assert result.tokens == expected, own
        assert result.stats.tokens_per_step > 1.5
        stops, bias = settings.get("eos_token_id"), settings["logit_bias"] and FAVOURED
        without = decoder.generate(PROMPTS, COUNT, stops, logit_bias=bias)
        assert without.tokens != expected, f"{own} changes nothing"


def random_mix(chance):
    options = {
        "repetition_penalty": [1.0, 1.3, 0.8],
        "frequency_penalty": [0.0, 0.3],
        "presence_penalty": [0.0, 0.7],
        "min_new_tokens": [0, 4, 11],
        "logit_bias": [None, FAVOURED, {3: -math.inf, 9: 3.0}],
        "temperature": [0.0, 0.5, 1.0, 1.6],
        "top_k": [0, 0, 6],
        "top_p": [1.0, 0.8],
        "min_p": [0.0, 0.2],
        "seed": range(1000),
    }
    return {name: chance.choice(values) for name, values in options.items()}


def check_mixes(decoder, follow, seed, count=COUNT):
    """Each request has settings of its own, and greedy ones lie among those that sample."""
    chance, prompts, stops = random.Random(seed), [*PROMPTS, [4, 4, 7], [60]], [11, 9]
    mixes, expected = [random_mix(chance) for _ in prompts], []
    for prompt, mix in zip(prompts, mixes, strict=True):
        unused = () if mix["temperature"] else ("temperature", "top_k", "top_p", "min_p", "seed")
        own = {name: value for name, value in mix.items() if name not in unused}
        expected.append(expected_reply(decoder.model, prompt, count, eos_token_id=stops, **own))
    follow(prompts, expected)
    columns = {name: [mix[name] for mix in mixes] for name in mixes[0]}
    assert decoder.generate(prompts, count, stops, True, **columns).tokens == expected


@pytest.mark.compat
@pytest.mark.parametrize("shape", SHAPES)
def test_random_mixes_in_one_batch(capturing, device, shape):
    decoder, follow = steered(device, shape, capturing)
    for seed in range(3):
        check_mixes(decoder, follow, seed)
    assert any(key[0] == "step" and key[-1].penalties for key in graphs_of(decoder))
    assert not any(key[-1].processors for key in graphs_of(decoder) if key[0] == "step")


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_random_mixes_when_compiled(device, shape):
    decoder, follow = steered(device, shape, compile=True)
    for seed in range(3, 6):
        check_mixes(decoder, follow, seed)


def test_counts_outlast_a_preemption_and_do_not_outlast_a_request(capturing):
    decoder = capturing(checkpoint("llama"), max_cache_tokens=144, max_batch_size=3)
    prompts, settings = PROMPTS * 2, {"frequency_penalty": 0.3, "repetition_penalty": 1.2}
    expected = [expected_reply(decoder.model, p, 60, **settings) for p in PROMPTS]
    resumed = resumed_in(decoder)
    assert decoder.generate(prompts, 60, **settings).tokens == expected * 2
    assert resumed


def test_a_stream_keeps_its_counts_while_the_tables_grow(capturing, device):
    decoder, settings = capturing(checkpoint("llama")), {"frequency_penalty": 2.0}
    expected = [expected_reply(decoder.model, p, COUNT, **settings) for p in PROMPTS]
    stream, plain = decoder.stream(PROMPTS[:1], COUNT, **settings), decoder.stream(PROMPTS, COUNT)
    for _ in range(3):
        next(stream), next(plain)
    assert decoder.generate(PROMPTS * 3, 5, **settings).tokens == [e[:5] for e in expected] * 3
    assert stream.finish().tokens == expected[:1]
    assert plain.finish().tokens == greedy(checkpoint("llama"), device, COUNT)


def test_relaxed_acceptance_never_passes_a_suppressed_draft():
    decoder, follow = steered(
        "cpu", use_relaxed_acceptance_for_thinking=True, relaxed_topk=VOCABULARY,
        relaxed_delta=1.0, begin_thinking_phase_token=8, end_thinking_phase_token=95,
    )  # fmt: skip
    follow([[8]], [[20, 21, 22] * 7])
    assert {20, 21} <= set(decoder.generate([[8]], COUNT).tokens[0])
    [tokens] = decoder.generate([[8]], COUNT, suppress_tokens=[21]).tokens
    assert 20 in tokens and 21 not in tokens


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be from"),
        ({"presence_penalty": math.nan}, ValueError, "presence_penalty must be from"),
        ({"frequency_penalty": "1"}, TypeError, "frequency_penalty must be a number"),
        ({"frequency_penalty": [1, 2]}, ValueError, "one for each of the 3 prompts"),
        ({"repetition_penalty": [1, None, 2]}, TypeError, "must be a number, got None"),
        ({"suppress_tokens": 5}, TypeError, "suppress_tokens must be a list of ids"),
        ({"suppress_tokens": [[1], [2], [3]]}, TypeError, "each id in suppress_tokens"),
        ({"no_repeat_ngram_size": [2, 2, 3]}, TypeError, "no_repeat_ngram_size must be an integer"),
        ({"min_new_tokens": -1}, ValueError, "min_new_tokens must be at least 0"),
        ({"logit_bias": {VOCABULARY: 1}}, ValueError, "each id in logit_bias must be at most 95"),
        ({"logit_bias": {"the": 1}}, TypeError, "each id in logit_bias must be an integer"),
        ({"logit_bias": {1: math.inf}}, ValueError, "each value in logit_bias"),
        ({"logit_bias": 3}, TypeError, "logit_bias must be a dict"),
        ({"min_p": 0.1}, ValueError, "min_p=0.1 has no effect without do_sample"),
        ({"min_p": 2, "do_sample": True}, ValueError, "min_p must be from 0 to 1"),
        ({"logprobs": 65}, ValueError, "logprobs must be at most 64"),
        ({"logprobs": True}, TypeError, "logprobs must be an integer"),
        ({"num_beams": 2}, TypeError, "generate does not take num_beams"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        load(checkpoint("llama")).generate(PROMPTS, 2, **settings)


@pytest.mark.cuda
def test_a_replay_with_every_setting_never_waits():
    decoder = load(checkpoint("llama"), "cuda", compile=True, enable_prefix_caching=False)
    settings = {"do_sample": True, "seed": 1, "min_p": 0.1, "presence_penalty": 1, "logprobs": 2}
    expected = decoder.generate(PROMPTS, 40, **settings)
    assert finish_by_replays(decoder, decoder.stream(PROMPTS, 40, **settings)) == expected
