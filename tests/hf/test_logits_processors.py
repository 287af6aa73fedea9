"""A model's generation_config, and processors that run on the host, against transformers."""

import functools
import threading
import weakref

import pytest
import torch
import transformers
from checkpoints import PROMPTS, VOCABULARY, checkpoint, greedy, load
from engines import resumed_in, runner_of
from sampling import SHAPES, reference, steered
from test_custom_generate import Recorder, padded

COUNT = 16
BIAS = {(7,): 2.5, (11,): 2.0, (0,): 2.0}  # It makes repeats, stops and the pad id likely.
SURE = {(7,): 12.0, (11,): 12.0}  # These come again and again, despite penalties.
STOPS = [11, 9]
SETTINGS = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 1.3, "sequence_bias": BIAS | {(7, 7): -9.0, (0, 3): 6.0}},
    {"no_repeat_ngram_size": 2, "repetition_penalty": 0.7},
    {"bad_words_ids": [[7, 7], [0], [11]], "eos_token_id": STOPS},
    {"min_new_tokens": 6, "min_length": 1, "eos_token_id": STOPS},
    {"min_length": 27, "eos_token_id": STOPS},
    {"suppress_tokens": [7], "begin_suppress_tokens": [11, 0]},
    {"forced_bos_token_id": 3, "forced_eos_token_id": 4, "begin_suppress_tokens": [7]},
    {"exponential_decay_length_penalty": (3, 1.6), "eos_token_id": [30]},
    {"encoder_repetition_penalty": 2.5, "encoder_no_repeat_ngram_size": 2},
    {"guidance_scale": 3.0},
    {"remove_invalid_values": True, "renormalize_logits": True, "suppress_tokens": [7]},
    {"watermarking_config": transformers.WatermarkingConfig(bias=4.0)},
]
FILTERS = [
    {"temperature": 0.6, "top_k": 12, "top_p": 0.9, "min_p": 0.1},
    {"temperature": 1.5, "typical_p": 0.5, "repetition_penalty": 1.4},
    {"top_k": 20, "epsilon_cutoff": 0.05},
    {"top_h": 0.5, "top_p": 0.9},
]


def configured(decoder, settings):
    settings = {"sequence_bias": BIAS, "pad_token_id": 0} | settings
    decoder.model.generation_config = transformers.GenerationConfig(**settings)
    return decoder.model


@pytest.mark.compat
@pytest.mark.parametrize("shape", ["chain", pytest.param("tree", marks=pytest.mark.slow)])
def test_generate_applies_all_of_the_models_settings(capturing, device, shape):
    decoder, follow = steered(device, shape, capturing)
    for settings in SETTINGS:
        model = configured(decoder, settings | {"do_sample": True, "temperature": 3.0})
        expected = [reference(model, prompt, COUNT, do_sample=False) for prompt in PROMPTS]
        follow(PROMPTS, expected)
        result = decoder.generate(PROMPTS, COUNT)
        assert result.tokens == expected, settings
        assert result.stats.tokens_per_step > 1.3


@pytest.mark.parametrize("settings", FILTERS, ids=" ".join)
def test_filters_that_are_left_out_come_from_the_model(device, settings):
    decoder, follow = steered(device)
    model = configured(decoder, settings | {"do_sample": True})
    for given in ({}, {"temperature": 2.0, "top_k": 0}):
        own = {"top_k": settings.get("top_k", 0)} | given
        expected = [reference(model, prompt, COUNT, 5, **own) for prompt in PROMPTS]
        follow(PROMPTS, expected)
        result = decoder.generate(PROMPTS, COUNT, do_sample=True, seed=[5] * 3, **given)
        assert result.tokens == expected


def test_keywords_turn_the_models_settings_off():
    decoder = load(checkpoint("llama"))
    texts = greedy(checkpoint("llama"), "cpu", COUNT)
    decoder.model.generation_config.update(
        repetition_penalty=3.0, suppress_tokens=texts[0], bad_words_ids=[texts[1][:2]],
        no_repeat_ngram_size=1, min_length=99, eos_token_id=texts[2][-1],
    )  # fmt: skip
    off = {"repetition_penalty": 1, "suppress_tokens": [], "bad_words_ids": []}
    result = decoder.generate(PROMPTS, COUNT, **off, no_repeat_ngram_size=0, min_new_tokens=0)
    assert all(own == text[: len(own)] for own, text in zip(result.tokens, texts, strict=True))
    assert result.finish_reasons[2] == "stop"


def test_the_length_comes_from_the_model_or_is_64():
    decoder = load(checkpoint("llama"))

    def lengths(*limit):
        return [*map(len, decoder.generate(PROMPTS[:2], *limit).tokens)]

    assert lengths() == [64, 64]
    decoder.model.generation_config.max_length = 9
    assert (lengths(), lengths(12)) == ([4, 8], [12, 12])
    with pytest.raises(ValueError, match=r"prompts\[2\] has 23 tokens, .* max_length=9"):
        decoder.generate(PROMPTS)
    decoder.model.generation_config.max_new_tokens = 3
    assert lengths() == [3, 3]


def allowed(row, ids):
    return [token for token in range(VOCABULARY) if (token + row + len(ids)) % 3 == 0]


@pytest.mark.filterwarnings("ignore:This call runs on transformers' own loop")
def test_custom_generate_applies_them_to_a_padded_batch(device):
    decoder, follow = steered(device)
    constrained = [{"prefix_allowed_tokens_fn": allowed}]
    for settings in SETTINGS + constrained:
        arguments = padded(device) | {"max_new_tokens": COUNT, "sequence_bias": BIAS} | settings
        if "guidance_scale" in settings:
            arguments |= {name: ids[2:] for name, ids in padded(device).items()}
        expected = decoder.model.generate(**arguments)
        follow(PROMPTS[-len(expected) :], expected[:, 23:].tolist())
        result = decoder.model.generate(**arguments, custom_generate=decoder)
        assert torch.equal(result, expected), settings
        if not {"encoder_repetition_penalty", "watermarking_config"} & settings.keys():
            assert decoder.last_stats.tokens_per_step > 1.3


def test_prefix_allowed_tokens_fn_is_told_the_prompts_index():
    decoder = load(checkpoint("llama"))
    result = decoder.generate(PROMPTS, 6, do_sample=True, n=2, prefix_allowed_tokens_fn=allowed)
    for reply, tokens in enumerate(result.tokens):
        for place, token in enumerate(tokens):
            assert token in allowed(reply // 2, PROMPTS[reply // 2] + tokens[:place])
    inputs = padded() | {"max_new_tokens": 6, "prefix_allowed_tokens_fn": allowed}
    inputs |= {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    ids = decoder.model.generate(**inputs, custom_generate=decoder)
    assert torch.equal(ids, decoder.model.generate(**inputs))


class Counting(transformers.LogitsProcessor):
    """Its scores depend on how often it has been called, and it edits them in place."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        scores[:, len(self.seen) % 7 :: 7] += 1.5
        return scores


def assert_saw_each_place_once(processor, prompt, reply):
    assert processor.seen == [[prompt + reply[:place]] for place in range(len(reply))]


@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.many_cases
def test_a_processor_with_state_sees_no_rejected_draft(capturing, device, shape, seed):
    decoder, follow = steered(device, shape, capturing, max_cache_tokens=80)
    texts = [reference(decoder.model, prompt, 44, seed, [Counting()]) for prompt in PROMPTS]
    stop = texts[0][35]
    expected = [text[: [*text, stop].index(stop) + 1] for text in texts]
    follow(PROMPTS, texts)
    sampled = {} if seed is None else {"do_sample": True, "seed": [seed] * 3}
    own, resumed = [[Counting()] for _ in PROMPTS], resumed_in(decoder)
    result = decoder.generate(PROMPTS, 44, stop, logits_processor=own, **sampled)
    assert result.tokens == expected and resumed
    assert 1.5 < result.stats.tokens_per_step < 4
    for [processor], prompt, reply in zip(own, PROMPTS, expected, strict=True):
        assert_saw_each_place_once(processor, prompt, reply)
    shared = decoder.generate(PROMPTS, 44, stop, logits_processor=[Counting()], **sampled)
    assert shared.tokens == expected


def test_a_processor_sees_no_place_twice_when_another_call_fails(capturing):
    decoder, processor = capturing(checkpoint("llama")), Counting()
    stream = decoder.stream(PROMPTS[:1], COUNT, logits_processor=[processor])
    next(stream), next(stream)
    model = runner_of(decoder).model
    model.first_drafts, drafts = lambda *args: 1 / 0, model.first_drafts
    with pytest.raises(ZeroDivisionError):
        decoder.generate([[1, 2]] * 5, 4)
    model.first_drafts = drafts
    [reply] = stream.finish().tokens
    assert reply == reference(decoder.model, PROMPTS[0], COUNT, None, [Counting()])
    assert_saw_each_place_once(processor, PROMPTS[0], reply)


@pytest.mark.parametrize("length", [1, 5])
def test_a_processors_error_ends_its_own_call_alone(capturing, device, length):
    def failing(ids, scores):
        calls.append(ids.shape[1])
        return {}["no such {key}"] if ids.shape[1] == length else scores

    decoder, calls = capturing(checkpoint("llama")), []
    stream = decoder.stream(PROMPTS, COUNT)
    next(stream)
    with pytest.raises(KeyError, match="no such"):
        decoder.generate([[8]], COUNT, logits_processor=[failing])
    assert stream.finish().tokens == greedy(checkpoint("llama"), device, COUNT)
    assert calls == list(range(1, length + 1))


def test_copies_of_a_processor_share_its_model_and_none_outlasts_its_reply():
    def noting(models, seen, ids, scores):
        seen.append(ids), met.append((id(models[0]), id(seen)))
        return scores

    decoder, met = load(checkpoint("llama")), []
    processor = functools.partial(noting, [decoder.model], [])
    decoder.generate(PROMPTS, 2, logits_processor=[processor])
    models, states = map(set, zip(*met, strict=True))
    assert (models, len(states)) == ({id(decoder.model)}, 3)
    left = weakref.ref(processor)
    del processor
    assert left() is None


def test_bad_processors_are_named():
    decoder, locked = load(checkpoint("llama")), Counting()
    locked.lock = threading.Lock()
    for processors, error, message in (
        ([lambda ids, scores: None], TypeError, r"shape \[1, 96\], but .* returned NoneType"),
        ([lambda ids, scores: scores[0]], TypeError, r"returned \[96\]"),
        ([lambda ids, scores: next(iter(()))], RuntimeError, "raised StopIteration"),
        ([3], TypeError, "must be a list of callables"),
        ([[], []], ValueError, "one for each of the 3 prompts, got 2"),
        ([locked], ValueError, "each reply needs its own Counting"),
    ):
        with pytest.raises(error, match=message):
            decoder.generate(PROMPTS, 2, logits_processor=processors)
    think = {"begin_thinking_phase_token": 8, "end_thinking_phase_token": 9}
    relaxed = load(checkpoint("llama"), use_relaxed_acceptance_for_thinking=True, **think)
    with pytest.raises(ValueError, match=r"cannot be combined with .* a logits processor"):
        relaxed.generate(PROMPTS, 2, no_repeat_ngram_size=2)


def test_a_processor_of_whole_batches_gets_them_from_transformers_own_loop():
    decoder, processors, streamers = load(checkpoint("llama")), [], []

    def generate(**settings):
        processors.append(Counting()), streamers.append(Recorder())
        return decoder.model.generate(
            **padded(), max_new_tokens=8, logits_processor=processors[-1:], streamer=streamers[-1],
            return_dict_in_generate=True, output_scores=True, **settings,
        )  # fmt: skip

    with pytest.warns(RuntimeWarning, match="own loop, and so slowly, because a Counting"):
        ours, theirs = generate(custom_generate=decoder), generate()
        sampled = generate(custom_generate=decoder, do_sample=True, top_k=9, seed=3)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert (processors[0].seen, streamers[0].calls) == (processors[1].seen, streamers[1].calls)
    expected = decoder.generate(
        PROMPTS, 8, do_sample=True, top_k=9, seed=3, logits_processor=[Counting()]
    )
    assert sampled.sequences[:, -8:].tolist() == expected.tokens
    assert [scores.isfinite().sum(1).tolist() for scores in sampled.scores] == [[9] * 3] * 8
    with pytest.raises(ValueError, match="presence_penalty beside a Counting on a batch"):
        generate(custom_generate=decoder, presence_penalty=1)


class StopWhenSure(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return scores[-1].softmax(1).amax(1) > 0.3


@pytest.mark.compat
def test_scores_and_logits_are_transformers(device):
    decoder, follow = steered(device)
    asked = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    for settings in (
        {},
        {"sequence_bias": BIAS, "repetition_penalty": 1.5, "eos_token_id": STOPS},
        {"sequence_bias": BIAS, "stopping_criteria": [StopWhenSure()], "eos_token_id": 95},
        {"do_sample": True, "temperature": 0.5, "top_k": 1, "renormalize_logits": True},
    ):
        arguments = (
            padded(device) | asked | settings | {"max_new_tokens": COUNT, "pad_token_id": 90}
        )
        theirs = decoder.model.generate(**arguments)
        follow(PROMPTS, theirs.sequences[:, 23:].tolist())
        ours = decoder.model.generate(**arguments, custom_generate=decoder)
        assert torch.equal(ours.sequences, theirs.sequences)
        is_real = (theirs.sequences[:, 23:] != 90).T
        for name in ("scores", "logits"):
            actual, expected = (torch.stack(each[name])[is_real] for each in (ours, theirs))
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert decoder.last_stats.tokens_per_step > 1.5


def test_asking_for_scores_leaves_a_seeds_text_as_it_is():
    decoder = load(checkpoint("llama"))
    arguments = padded() | {"max_new_tokens": COUNT, "custom_generate": decoder, "seed": 1}
    arguments |= {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "presence_penalty": 2.0}
    arguments |= {"repetition_penalty": 3.0, "frequency_penalty": 0.5, "sequence_bias": SURE}
    scored = decoder.model.generate(**arguments, return_dict_in_generate=True, output_scores=True)
    assert torch.equal(scored.sequences, decoder.model.generate(**arguments))
    assert scored.logits is None
    with pytest.raises(ValueError, match="_penalty beside output_logits"):
        decoder.model.generate(**arguments, return_dict_in_generate=True, output_logits=True)
