"""Models whose layers slide, against transformers' tokens, and the memory that they take."""

import pytest
import torch
from blocks import block_drafter
from checkpoints import VOCABULARY, checkpoint, greedy, load, plain
from eagles import eagle
from engines import PROPOSERS, Detour, buffers_of, resumed_in, runner_of, scheduler_of

from mtp_ops.cache import sliding_kv
from mtp_ops.engine import capacity
from mtp_ops.layers.attention_metadata import BLOCK_SIZE
from mtp_ops.layers.spans import Span

COUNT = 24
SLIDING = {"use_sliding_window": True, "max_window_layers": 1}
DRAFTERS = {
    "sliding eagle tree": lambda: {
        "speculative_model": eagle(3, 2, sliding_window=21),
        "use_dynamic_tree": True,
    },
    "sliding block": lambda: {"speculative_model": block_drafter(windows=(3, None))},
    "sliding draft model": lambda: {
        "decoding_type": "DraftTarget",
        "speculative_model": sliding("mistral", 18),
    },
} | PROPOSERS


@pytest.fixture(autouse=True)
def _new_pages_hold_nan(monkeypatch):
    resize_rows = sliding_kv.resize_rows

    def spoiling(buffers, rows, indices):
        known = len(buffers[indices[0]])
        resize_rows(buffers, rows, indices)
        for index in indices:
            buffers[index][known:] = torch.nan

    monkeypatch.setattr(sliding_kv, "resize_rows", spoiling)


def text(length, seed=0):
    return tuple((seed + 7 * place + place * place // 3) % VOCABULARY for place in range(length))


def sliding(family, window):
    """All of Mistral's layers slide, and the second of Qwen's two."""
    return checkpoint(family, sliding_window=window, **({} if family == "mistral" else SLIDING))


def lists(prompts):
    return [list(prompt) for prompt in prompts]


def cache_bytes(decoder):
    return sum(buffer.nbytes for buffer in buffers_of(decoder))


@pytest.mark.parametrize(("family", "chunk"), [("mistral", 3), ("qwen2", 16), ("qwen3", 64)])
def test_prompts_on_both_sides_of_the_window(device, family, chunk):
    folder = sliding(family, 5)
    prompts = text(1), text(4, 1), text(5, 2), text(6, 3), text(150, 4)
    expected = greedy(folder, device, 8, prompts)
    assert load(folder, device, chunk=chunk).generate(lists(prompts), 8).tokens == expected


@pytest.mark.parametrize("accepted", range(4))
def test_every_count_of_accepted_drafts_at_the_edge(capturing, device, accepted):
    """The prompts put the window's edge at each of a step's tokens, and later at a page's end."""
    folder, prompts = sliding("qwen2", 6), tuple(text(length, length) for length in range(2, 6))
    expected, decoder = greedy(folder, device, 54, prompts), capturing(folder)
    Detour(decoder, wander=False).follow(prompts, expected).goal += 3 - accepted
    result = decoder.generate(lists(prompts), 54, record_trees=True)
    assert result.tokens == expected
    assert result.stats.tokens_per_step == pytest.approx(1 + accepted, rel=0.1)


@pytest.mark.parametrize("window", [2, 17])
def test_trees(capturing, device, window):
    folder, prompts = sliding("qwen2", window), (text(3), text(70, 1))
    expected = greedy(folder, device, COUNT, prompts)
    decoder = capturing(folder, use_dynamic_tree=True, chunk=16)
    Detour(decoder).follow(prompts, expected)
    result = decoder.generate(lists(prompts), COUNT)
    assert result.tokens == expected
    assert result.stats.tokens_per_step > 2


@pytest.mark.parametrize("caching", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.many_cases
def test_a_preempted_request_goes_on_with_the_same_drafts(capturing, device, drafter, caching):
    folder, prompts = sliding("mistral", 5), (text(60), text(55, 1))
    settings = DRAFTERS[drafter]() | {"enable_prefix_caching": caching}
    roomy = capturing(folder, **settings).generate(lists(prompts), 40, record_trees=True)
    assert roomy.tokens == greedy(folder, device, 40, prompts)
    decoder = capturing(folder, max_cache_tokens=170, chunk=16, **settings)
    resumed = resumed_in(decoder)
    tight = decoder.generate(lists(prompts), 40, record_trees=True)
    assert (tight.tokens, tight.trees) == (roomy.tokens, roomy.trees)
    assert resumed
    assert not any(pages.held for pages in scheduler_of(decoder).allocator.windows.values())


def test_a_next_turn_reuses_the_reply_or_only_the_prompt(device):
    decoder, prompt = load(sliding("qwen2", 20), device), list(text(100))
    [reply] = decoder.generate([prompt], 50).tokens
    for turn, reused in (([*prompt, *reply, 1], 144), ([*prompt, 2, 2], 96), (prompt[:20], 0)):
        result = decoder.generate([turn], 4)
        assert result.tokens == [plain(decoder.model, turn, 4)]
        assert result.stats.cached_prompt_tokens >= reused


def test_layers_with_hooks(device):
    folder, prompts = sliding("mistral", 5), (text(3), text(90, 1))
    decoder = load(folder, device, use_dynamic_tree=True)
    for layer in decoder.model.model.layers:
        layer.register_forward_hook(lambda *_: None)
    assert decoder.generate(lists(prompts), 8).tokens == greedy(folder, device, 8, prompts)


def test_layers_with_one_window_share_a_steps_mask(monkeypatch):
    decoder, spans, apply = load(sliding("mistral", 5), drafts=0), [], Span.apply
    monkeypatch.setattr(Span, "apply", lambda span, *rest: spans.append(span) or apply(span, *rest))
    decoder.generate([list(text(9))], 4)
    assert spans == [Span(5)] * 3


@pytest.mark.parametrize("family", ["mistral", pytest.param("qwen2", marks=pytest.mark.slow)])
def test_from_8000_to_32000_tokens_only_the_full_layers_grow(device, family):
    def bytes_and_blocks(tokens):
        decoder = load(sliding(family, 100), device, drafts=0, chunk=2048)
        decoder.generate([list(text(tokens))], 2)
        return cache_bytes(decoder), scheduler_of(decoder).pool.size

    (short, few), (long, many) = bytes_and_blocks(8000), bytes_and_blocks(32000)
    layer_bytes = BLOCK_SIZE * 2 * 2 * 16 * 4  # of keys and values, with two heads of 16 floats
    assert many - few == 24000 // BLOCK_SIZE
    assert long - short == (many - few) * layer_bytes * (family == "qwen2")
    assert short - few * layer_bytes * (family == "qwen2") < 2 * layer_bytes * 2600 / BLOCK_SIZE


def test_short_requests_take_no_more_than_without_a_window():
    decoders = [load(checkpoint("mistral", sliding_window=window)) for window in (4096, None)]
    for decoder in decoders:
        decoder.generate([[seed] * 30 for seed in range(1, 21)], 3)
    assert cache_bytes(decoders[0]) == cache_bytes(decoders[1])


def test_the_free_memory_holds_a_text_that_would_not_fit_in_all_layers(monkeypatch):
    folder, prompts = sliding("qwen2", 5), (text(400),)
    decoder = load(folder, drafts=0)
    room = 25 * runner_of(decoder).block_bytes
    monkeypatch.setattr(capacity, "available_bytes", lambda _: room - cache_bytes(decoder))
    decoder.generate([[token] * 20 for token in range(1, 13)], 2)
    assert decoder.generate(lists(prompts), 4).tokens == greedy(folder, "cpu", 4, prompts)
    assert cache_bytes(decoder) <= room
    with pytest.raises(ValueError, match=r"has 600 tokens .* only 5\d\d tokens"):
        decoder.generate([list(text(600))], 4)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "trees"), [(5, True), (270, False)])
def test_compiled_steps_serve_all_lengths(device, window, trees):
    """The larger window is wider than the first call's block table, also in a CUDA graph."""
    folder = sliding("qwen2", window)
    decoder = load(folder, device, compile=True, use_dynamic_tree=trees)
    graphs = []
    for prompts in ((text(3), text(40, 1)), (text(300), text(2, 2), text(77, 3))):
        assert decoder.generate(lists(prompts), 8).tokens == greedy(folder, device, 8, prompts)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1]
