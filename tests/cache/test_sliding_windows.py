"""Models whose layers slide, against transformers' tokens."""

import pytest
from checkpoints import VOCABULARY, checkpoint, greedy, load
from engines import Detour

COUNT = 24
SLIDING = {"use_sliding_window": True, "max_window_layers": 1}


def text(length, seed=0):
    return tuple((seed + 7 * place + place * place // 3) % VOCABULARY for place in range(length))


def sliding(family, window):
    """All of Mistral's layers slide, and the second of Qwen's two."""
    return checkpoint(family, sliding_window=window, **({} if family == "mistral" else SLIDING))


def lists(prompts):
    return [list(prompt) for prompt in prompts]


@pytest.mark.parametrize(("family", "chunk"), [("mistral", 3), ("qwen2", 16), ("qwen3", 64)])
def test_prompts_on_both_sides_of_the_window(device, family, chunk):
    folder, prompts = sliding(family, 5), (text(1), text(4, 1), text(5, 2), text(6, 3), text(41, 4))
    expected = greedy(folder, device, COUNT, prompts)
    assert load(folder, device, chunk=chunk).generate(lists(prompts), COUNT).tokens == expected


@pytest.mark.parametrize("window", [2, 5])
def test_trees(device, window):
    folder, prompts = sliding("qwen2", window), (text(3), text(37, 1))
    expected = greedy(folder, device, COUNT, prompts)
    decoder = load(folder, device, use_dynamic_tree=True)
    Detour(decoder).follow(prompts, expected)
    result = decoder.generate(lists(prompts), COUNT)
    assert result.tokens == expected
    assert result.stats.tokens_per_step > 2
