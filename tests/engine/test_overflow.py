"""A key or value that is not finite is cached as 0, which must never pass for text."""

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load
from engines import Script

COUNT = 10
MESSAGE = r"prompts\[{}\] hold NaN or infinity"
TREE = {"eagle_choices": [[0], [1], [0, 0]]}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("family", "name", "row"),
    [
        ("llama", "k_proj", 3),
        ("llama", "v_proj", 31),
        ("deepseek_v3", "kv_a_proj_with_mqa", 0),
        ("deepseek_v3", "kv_a_proj_with_mqa", -1),
    ],
)
def test_one_bad_weight(capturing, family, name, row, value):
    decoder = capturing(checkpoint(family))
    weight = getattr(decoder.model.model.layers[1].self_attn, name).weight
    expected, kept = decoder.generate(PROMPTS[:1], 3), weight[row, 5].item()
    weight[row, 5] = value
    with pytest.raises(RuntimeError, match=MESSAGE.format(0)):
        decoder.generate(PROMPTS[:1], 1)
    weight[row, 5] = kept
    assert decoder.generate(PROMPTS[:1], 3) == expected


def spoil(decoder, token):
    decoder.model.model.embed_tokens.weight[token] = torch.nan
    return decoder


def test_a_token_in_an_earlier_chunk_of_a_prompt(device):
    decoder = spoil(load(checkpoint("llama"), device, chunk=4), 90)
    with pytest.raises(RuntimeError, match=MESSAGE.format(1)):
        decoder.generate([[5], [90, *PROMPTS[2]], [8]], 1)


def late_token(device):
    """The first prompt's text, and a place in it whose token has not come before."""
    [text, *_] = greedy(checkpoint("llama"), device, COUNT)
    return text, next(i for i in range(2, COUNT) if text[i] not in PROMPTS[0] + text[:i])


@pytest.mark.parametrize("wrong", [0.0, 1.0])
@pytest.mark.parametrize(
    "compile", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.codegen])]
)
def test_a_generated_token_counts_once_its_successor_is_returned(device, compile, wrong):
    text, place = late_token(device)
    decoder = spoil(load(checkpoint("llama"), device, compile=compile), text[place])
    Script(decoder).follow(PROMPTS[:1], [text], wrong)
    assert decoder.generate(PROMPTS[:1], place + 1).tokens == [text[: place + 1]]
    assert decoder.generate(PROMPTS[:1], COUNT, text[place]).tokens == [text[: place + 1]]
    stream = decoder.stream(PROMPTS[:1], COUNT)
    with pytest.raises(RuntimeError, match=MESSAGE.format(0)):
        list(stream)
    [so_far] = stream.result.tokens
    assert so_far == text[: min(len(so_far), place + 1)]


def test_in_a_tree_only_the_accepted_path_counts(device):
    text, place = late_token(device)
    decoder = load(checkpoint("llama"), device, **TREE)
    trees = decoder.generate(PROMPTS[:1], COUNT, record_trees=True).trees[0]
    rejected = next(t for t in trees[0].tokens if t not in PROMPTS[0] + text)
    assert spoil(decoder, rejected).generate(PROMPTS[:1], COUNT).tokens == [text]
    with pytest.raises(RuntimeError, match=MESSAGE.format(0)):
        spoil(decoder, text[place]).generate(PROMPTS[:1], COUNT)


def test_the_drafters_own_overflow_is_harmless(device):
    decoder = load(checkpoint("llama"), device)
    decoder.mtp_modules[0].layer.self_attn.v_proj.weight[0] = torch.nan
    assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint("llama"), device, COUNT)
