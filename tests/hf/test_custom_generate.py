"""``model.generate(..., custom_generate=decoder)`` against the same call without it."""

import pytest
import torch
import transformers
from checkpoints import PROMPTS, checkpoint, greedy, load
from engines import Script


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


class StopAtEven(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return (input_ids[:, -2:] % 2 == 0).all(1)


def padded(device="cpu", side="left"):
    rows = [torch.tensor(prompt, device=device) for prompt in PROMPTS]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.compat
def test_results_and_streams_are_transformers(device):
    texts = greedy(checkpoint("llama"), device, 14)
    decoder = load(checkpoint("llama"), device)
    Script(decoder).follow(PROMPTS, texts, 0.3)
    for settings in (
        {"max_new_tokens": 14},
        {"max_length": 30},
        {"max_new_tokens": 14, "eos_token_id": -1, "pad_token_id": 90},
        {"max_new_tokens": 14, "eos_token_id": [texts[0][2], texts[2][6]], "pad_token_id": 90},
        {"max_new_tokens": 14, "eos_token_id": [text[3] for text in texts]},
        {"max_new_tokens": 14, "stopping_criteria": [StopAtEven()], "eos_token_id": texts[1][4]},
        {"max_new_tokens": 14, "stopping_criteria": [StopAtEven()]},
        {"max_new_tokens": 5, "do_sample": True, "top_k": 1, "temperature": 0.5, "top_p": 0.9},
    ):
        ours, theirs = Recorder(), Recorder()
        result = decoder.model.generate(
            **padded(device), **settings, streamer=ours, custom_generate=decoder
        )
        assert torch.equal(
            result, decoder.model.generate(**padded(device), **settings, streamer=theirs)
        )
        assert ours.calls == theirs.calls


def test_sampling_settings_reach_the_decoder():
    decoder = load(checkpoint("llama"))
    decoder.model.generation_config.update(do_sample=True, temperature=0.8, top_p=0.9)
    result = decoder.model.generate(
        **padded(), max_new_tokens=9, top_k=7, num_return_sequences=2, seed=5,
        return_dict_in_generate=True, custom_generate=decoder,
    )  # fmt: skip
    doubled = [prompt for prompt in PROMPTS for _ in range(2)]
    expected = decoder.generate(
        doubled, 9, do_sample=True, temperature=0.8, top_k=7, top_p=0.9, seed=5
    )
    assert result.sequences[:, -9:].tolist() == expected.tokens


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"position_ids": torch.arange(5, 28).expand(3, -1)}, "position_ids"),
        ({"inputs_embeds": torch.zeros(3, 23, 64)}, "inputs_embeds"),
        (padded(side="right"), "right padding"),
        (
            {"input_ids": torch.tensor([[5, 0, 9]]), "attention_mask": None, "pad_token_id": 0},
            "pad id",
        ),
    ],
)
def test_other_settings_are_refused_by_name(settings, name):
    decoder = load(checkpoint("llama"))
    with pytest.raises(ValueError, match=f"does not support .*{name}"):
        decoder.model.generate(**padded() | settings, max_new_tokens=4, custom_generate=decoder)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_p": 0.0},
        {"do_sample": True, "top_p": 0.0, "top_k": 0, "temperature": 5.0},
        {"do_sample": True, "top_k": 1, "min_p": 0.0, "typical_p": 1.0, "penalty_alpha": 0.6},
        {"do_sample": True, "top_k": 1, "epsilon_cutoff": 1.0, "eta_cutoff": 1.0},
        {"suppress_tokens": [], "begin_suppress_tokens": ()},
        {"sequence_bias": [[[4], 0.0]], "no_repeat_ngram_size": -1},
        {"exponential_decay_length_penalty": (1, 1.0), "eos_token_id": 90},
        {"penalty_alpha": 0.6, "top_k": 1},
        {"output_scores": True, "output_logits": True},
        {"min_length": 3, "min_new_tokens": 0, "eos_token_id": 90},
        {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(1.0)]},
        {"input_ids": padded()["input_ids"].int()},
        {"input_ids": torch.tensor([[0, 0, 9]]), "attention_mask": torch.ones(1, 3)},
    ],
    ids=" ".join,
)
def test_neutral_settings_and_unusual_ids_give_transformers_result(settings):
    decoder, arguments = load(checkpoint("llama")), padded() | settings | {"max_new_tokens": 6}
    result = decoder.model.generate(**arguments, custom_generate=decoder)
    torch.testing.assert_close(result, decoder.model.generate(**arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value", "off"),
    [
        ("max_time", 5.0, None),
        ("token_healing", True, False),
        ("num_beams", 2, 1),
        ("penalty_alpha", 0.6, None),
    ],
)
def test_a_models_own_setting_is_not_dropped_silently(name, value, off):
    decoder = load(checkpoint("llama"))
    setattr(decoder.model.generation_config, name, value)
    for call in (decoder.generate, decoder.stream):
        with pytest.raises(ValueError, match=f"has {name}=.*generation_config.{name} = None"):
            call(PROMPTS, 4)
    setattr(decoder.model.generation_config, name, off)
    assert decoder.generate(PROMPTS, 4).tokens == greedy(checkpoint("llama"), "cpu", 4)


def test_a_keyword_turns_a_models_own_setting_off():
    decoder = load(checkpoint("llama"))
    decoder.model.generation_config.repetition_penalty = 1.5
    result = decoder.model.generate(
        **padded(), max_new_tokens=4, repetition_penalty=1.0, custom_generate=decoder
    )
    assert result[:, -4:].tolist() == greedy(checkpoint("llama"), "cpu", 4)


def test_a_filled_cache_an_assistant_and_another_model_are_refused():
    decoder, other = load(checkpoint("llama")), load(checkpoint("llama")).model
    ids, streamer = torch.tensor(PROMPTS[:1]), Recorder()
    cache = other(ids[:, :2], use_cache=True).past_key_values
    with pytest.raises(ValueError, match="a filled"):
        decoder.model.generate(
            ids, past_key_values=cache, streamer=streamer, custom_generate=decoder
        )
    assert streamer.calls[-1] == "end"
    with pytest.raises(ValueError, match="assistant_model"):
        decoder.model.generate(ids, assistant_model=other, custom_generate=decoder)
    with pytest.raises(ValueError, match="another model"):
        other.generate(ids, custom_generate=decoder)
