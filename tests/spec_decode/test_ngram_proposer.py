"""N-gram lookup, against a search in plain Python."""

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load, plain
from engines import finish_by_replays, next_drafts
from hypothesis import given
from hypothesis import strategies as st
from releases import release

from mtp_ops.spec_decode.proposers.ngram import look_up


def searched(text, depth, shortest=1, longest=8):
    for size in range(min(longest, len(text) - 1), shortest - 1, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return (text[end:] * depth)[:depth]
    return text[-1:] * depth


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 9, 2, 4, 1, 2], [3, 9, 2]),  # The longer match wins,
        ([2, 3, 9, 2, 4, 1, 2], [4, 1, 2]),  # and then the later one.
        ([7, 5, 6, 5], [6, 5, 6]),
        ([1, 2, 3], [3, 3, 3]),
        ([0], [0, 0, 0]),
    ],
)
def test_examples(text, drafts):
    assert searched(text, 3) == drafts
    assert look_up(torch.tensor([text]), torch.tensor([[len(text) - 1]]), 3, 1, 8).tolist() == [
        drafts
    ]


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), min_size=1, max_size=4),
    st.integers(1, 9),
    st.lists(st.integers(1, 40), min_size=2, max_size=2).map(sorted),
)
def test_nothing_past_a_texts_end_is_read(texts, depth, sizes):
    rows = torch.tensor([(text * 32)[:32] for text in texts])
    ends = torch.tensor([[len(text) - 1] for text in texts])
    expected = [searched(text, depth, *sizes) for text in texts]
    assert look_up(rows, ends, depth, *sizes).tolist() == expected


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compat)])
def test_each_steps_drafts(device, compile):
    folder, sizes = checkpoint("llama", 0), (2, 3)
    decoder = load(
        folder, device, 5, compile=compile, decoding_type="NGram",
        min_matching_ngram_size=sizes[0], max_matching_ngram_size=sizes[1],
    )  # fmt: skip
    result = decoder.generate(PROMPTS, 60, record_trees=True)
    assert result.tokens == greedy(folder, device, 60)
    assert result.stats.tokens_per_step > 1
    for prompt, reply, trees in zip(PROMPTS, result.tokens, result.trees, strict=True):
        known = 1
        for tree in trees:
            assert tree.tokens[1:] == searched(prompt + reply[:known], 5, *sizes)
            known += len(tree.accepted_nodes)


def test_a_reused_prefix_is_searched_too():
    decoder = load(checkpoint("llama", 0), decoding_type="NGram")
    start = list(range(1, 90))
    decoder.generate([start], 1)
    stream = decoder.stream([[*start, 20]], 5, logit_bias={21: 100})
    assert next(stream) == [[21]]
    assert stream.result.stats.cached_prompt_tokens == 80
    assert next_drafts(decoder, 0) == [22, 23, 24]


@pytest.mark.parametrize("family", ["qwen3_5", "glm4_moe_lite"])
def test_recurrent_layers_and_latent_attention(capturing, family):
    decoder = capturing(release(family)[0], decoding_type="NGram")
    tokens = decoder.generate(PROMPTS, 30).tokens
    assert tokens == [plain(decoder.model, prompt, 30) for prompt in PROMPTS]
    assert not decoder.mtp_modules


@pytest.mark.cuda
def test_the_lookup_is_replayed_and_never_waits():
    folder = checkpoint("llama", 0)
    decoder = load(folder, "cuda", compile=True, decoding_type="NGram", enable_prefix_caching=False)
    expected = decoder.generate(PROMPTS, 70)
    assert expected.tokens == greedy(folder, "cuda", 70)
    assert finish_by_replays(decoder, decoder.stream(PROMPTS, 70)) == expected
