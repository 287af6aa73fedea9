"""Relaxed acceptance changes the text, so it must find the model's own think blocks."""

import pytest
from checkpoints import VOCABULARY, checkpoint, edited, load
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.requests.thinking import with_think_ids

RELAXED = {"use_relaxed_acceptance_for_thinking": True}
QWEN_VOCABULARY, DEEPSEEK_VOCABULARY = 151936, 129280


def ids_of(config):
    return config.begin_thinking_phase_token, config.end_thinking_phase_token


def with_tokenizer(folder, words):
    vocabulary = {f"w{i}": i for i in range(VOCABULARY) if i not in words.values()} | words
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return edited(checkpoint("llama"), folder)


def test_the_tokenizer_gives_the_ids_that_are_not_set(tmp_path):
    folder = with_tokenizer(tmp_path, {"<think>": 90, "</think>": 91})
    decoder = load(folder, **RELAXED)
    assert ids_of(decoder.config) == (90, 91)
    assert ids_of(SpeculativeDecoder(decoder.model, SpeculativeConfig(**RELAXED)).config) == (
        90,
        91,
    )
    given = SpeculativeDecoder.from_pretrained(
        checkpoint("llama"), SpeculativeConfig(**RELAXED), tokenizer=decoder.tokenizer
    )
    assert ids_of(given.config) == (90, 91)
    assert ids_of(load(folder, begin_thinking_phase_token=5, **RELAXED).config) == (5, 91)


def test_a_model_without_think_tokens_is_refused(tmp_path):
    for folder in (checkpoint("llama"), with_tokenizer(tmp_path, {})):
        with pytest.raises(ValueError, match=r"is DeepSeek's.*no tokenizer that has <think>"):
            load(folder, **RELAXED)


def test_the_defaults_stand_only_for_deepseeks_vocabulary():
    config = SpeculativeConfig(**RELAXED)
    assert ids_of(with_think_ids(config, DEEPSEEK_VOCABULARY, lambda: None)) == (128798, 128799)
    with pytest.raises(ValueError, match="is DeepSeek's"):
        with_think_ids(config, QWEN_VOCABULARY, lambda: None)
