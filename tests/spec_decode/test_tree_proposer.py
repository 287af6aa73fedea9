"""Text, drafts and caches with trees. On a GPU the steps are captured."""

import pytest
import torch
import trees
from checkpoints import FAMILIES, PROMPTS, checkpoint, greedy, load, plain
from eagles import NaiveDrafter, eagle
from engines import Detour, cached_entries, finish_by_replays, set_capture
from frequencies import assert_follows
from hypothesis import given, settings

import compile_passes
from mtp_ops import DraftTree
from mtp_ops.engine import model_runner, scheduler
from mtp_ops.engine.outputs import tree_along

COUNT = 14
CHOICES = [[0], [1], [3], [0, 0], [1, 0], [1, 2], [3, 1], [1, 2, 0], [3, 1, 1]]
SHAPES = {
    "chain": {},
    "static": {"eagle_choices": CHOICES},
    "dynamic": {"use_dynamic_tree": True, "dynamic_tree_max_topK": 3, "max_total_draft_tokens": 14},
}
DRAFTERS = {
    "mtp": lambda: None,
    "eagle1": lambda: eagle(1, own_embedding=True),
    "eagle1, two layers": lambda: eagle(1, layers=2),
    "eagle3": lambda: eagle(3),
    "eagle3, normed taps": lambda: eagle(3, norm_before_fc=True, fc_norm=True),
    "eagle3, narrower": lambda: eagle(3, 2, 32, True, norm_before_residual=True, norm_output=True),
}


def load_tree(device, shape="dynamic", drafter="mtp", family="llama", drafts=3, **config):
    config = SHAPES[shape] | {"speculative_model": DRAFTERS[drafter]()} | config
    return set_capture(load(checkpoint(family), device, drafts, **config), device == "cuda")


def assert_cache_is_a_fresh_prefill(decoder, texts):
    for row, text in texts.items():
        kept = torch.tensor([text[:-1]], device=decoder.model.device)
        for index, fresh in enumerate(decoder.model(kept).past_key_values.layers):
            theirs = tuple(each[0].transpose(0, 1) for each in (fresh.keys, fresh.values))
            ours = cached_entries(decoder, row, index, len(text) - 1)
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@settings(max_examples=12)
@given(choices=trees.choices())
def test_any_static_tree_gives_greedy_text_and_a_fresh_cache(device, choices):
    expected = greedy(checkpoint("llama"), device, 2 * COUNT)
    decoder = load_tree(device, "static", eagle_choices=choices)
    Detour(decoder).follow(PROMPTS, expected)
    stream = decoder.stream(PROMPTS, COUNT)
    for _ in stream:
        texts = enumerate(stream.result.tokens)
        running = {row: PROMPTS[row] + tokens for row, tokens in texts if len(tokens) < COUNT}
        assert_cache_is_a_fresh_prefill(decoder, running)
    assert stream.result.tokens == [tokens[:COUNT] for tokens in expected]


@pytest.mark.parametrize(("goal", "path"), [(0, [0, 1, 3]), (1, [0, 2])])
def test_each_branch_of_a_small_tree(device, goal, path):
    [text, *_] = greedy(checkpoint("llama"), device, COUNT)
    decoder = load_tree(device, "static", eagle_choices=[[0], [1], [0, 0]])
    Detour(decoder, wander=False).follow(PROMPTS, [text]).goal.fill_(goal)
    result = decoder.generate(PROMPTS[:1], 13, record_trees=True)
    assert (result.tokens, result.stats.tokens_per_step) == ([text[:13]], len(path))
    assert [tree.accepted_nodes for tree in result.trees[0]] == [path] * (12 // len(path))
    stream = decoder.stream(PROMPTS[:1], COUNT)
    [[first], [second]] = next(stream), next(stream)
    assert_cache_is_a_fresh_prefill(decoder, {0: PROMPTS[0] + first + second})


@pytest.mark.parametrize(
    ("family", "drafter"),
    [*((family, "mtp") for family in FAMILIES), ("qwen2", "eagle1"), ("deepseek_v3", "eagle3")],
)
def test_greedy_text_of_each_family(device, family, drafter):
    expected = greedy(checkpoint(family), device, COUNT)
    decoder = load_tree(device, "dynamic", drafter, family)
    script = Detour(decoder).follow(PROMPTS, expected)
    result = decoder.generate(PROMPTS, COUNT)
    assert result.tokens == expected
    assert result.stats.tokens_per_step > 2
    script.follow(PROMPTS[2:], expected[2:])
    assert decoder.generate(PROMPTS[2:], COUNT).tokens == expected[2:]


def naive_tree(drafter, text, shape):
    """Tokens without the root's, and parents."""
    if shape != "dynamic":
        tree = DraftTree.from_choices(CHOICES if shape == "static" else [[0], [0, 0], [0, 0, 0]])
        paths = [[]]
        for parent, rank in list(zip(tree.parents, tree.ranks, strict=True))[1:]:
            paths.append([*paths[parent], drafter.children(text, paths[parent])[rank][1]])
        return [path[-1] for path in paths[1:]], list(tree.parents)

    def best(paths, count):
        return [path for path in paths if path in sorted(paths, key=scores.get)[-count:]]

    scores, frontier = {(): 0.0}, [()]
    for _ in range(3):
        children = {
            (*path, token): scores[path] + logprob
            for path in frontier
            for logprob, token in drafter.children(text, path)[:3]
        }
        scores |= children
        frontier = best(children, 3)
    kept = best(scores, 15)
    return [path[-1] for path in kept[1:]], [-1, *(kept.index(path[:-1]) for path in kept[1:])]


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.many_cases
def test_drafts_equal_those_made_from_scratch(device, shape, drafter):
    decoder = load_tree(device, shape, drafter)
    set_capture(decoder, False)  # or the device would be a step ahead
    naive = NaiveDrafter(load(checkpoint("llama"), device, 0).model, DRAFTERS[drafter]())
    script = Detour(decoder).follow(PROMPTS, greedy(checkpoint("llama"), device, 2 * COUNT))
    stream = decoder.stream(PROMPTS, 2 * COUNT)
    for row in (2, 1, 0, 1, 2):
        next(stream)
        ours = script.real_drafts[row].tolist(), script.real_parents[row].tolist()
        assert ours == naive_tree(naive, PROMPTS[row] + stream.result.tokens[row], shape)
    assert stream.result.stats.tokens_per_step > 2


def test_256_nodes(device):
    expected = greedy(checkpoint("llama"), device, COUNT)
    decoder = load_tree(device, drafts=4, dynamic_tree_max_topK=16, max_total_draft_tokens=255)
    Detour(decoder).follow(PROMPTS, expected)
    result = decoder.generate(PROMPTS, COUNT, record_trees=True)
    assert result.tokens == expected
    assert max(tree.accepted_nodes[-1] for tree in result.trees[0]) > 200


@pytest.mark.parametrize("shape", ["static", "dynamic"])
def test_rows_finish_apart_while_the_cache_grows(monkeypatch, device, shape):
    monkeypatch.setattr(model_runner, "MIN_TABLE_WIDTH", 2)
    monkeypatch.setattr(scheduler, "FIRST_NEW_TOKENS", 0)
    prompts = tuple(tuple(PROMPTS[2][start : start + 1 + start % 5]) for start in range(11))
    budgets = [3, 1, 0, 60, 5, 2, 45, 4, 9, 7, 50]
    texts = greedy(checkpoint("llama"), device, 60, prompts)
    stop = texts[6][20]
    expected = [
        [*text, stop][: min(n, [*text, stop].index(stop) + 1)]
        for text, n in zip(texts, budgets, strict=True)
    ]
    decoder = load_tree(device, shape, "eagle3")
    script = Detour(decoder)
    for size in (11, 4, 11):
        script.follow(prompts, texts)
        assert decoder.generate(prompts[:size], budgets[:size], stop).tokens == expected[:size]


def test_a_drafter_that_gives_nan_does_no_harm(device):
    decoder = load_tree(device, drafter="eagle3")
    decoder.mtp_modules[0].norm.weight.fill_(torch.nan)
    assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint("llama"), device, COUNT)


@pytest.mark.parametrize(
    ("config", "top_k"),
    [
        pytest.param({"eagle_choices": [[0], [1], [2], [1, 0], [2, 1]]}, 0, marks=pytest.mark.slow),
        ({"use_dynamic_tree": True, "dynamic_tree_max_topK": 2}, 4),
        ({"eagle_choices": [[0], [1]], "posterior_threshold": 0.15, "posterior_alpha": 9.0}, 0),
        pytest.param(
            {"eagle_choices": [[0], [1]], "posterior_threshold": 0.6}, 0, marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.many_cases
def test_sampled_text_follows_the_model(device, config, top_k):
    decoder, prompt = (
        load(checkpoint("llama", vocab_size=6), device, 2, chunk=4096, **config),
        [1, 2],
    )
    result = decoder.generate(
        [prompt] * 3000, 3, do_sample=True, temperature=1.5, top_k=top_k, seed=0
    )
    assert result.stats.accepted_counts[0] > 300

    texts = torch.cartesian_prod(*[torch.arange(6)] * 3)
    ids = torch.cat([torch.tensor(prompt).expand(len(texts), 2), texts], 1)
    chances = (decoder.model(ids.to(device)).logits[:, 1:-1].cpu().double() / 1.5).softmax(-1)
    threshold, entropy = (
        config.get("posterior_threshold", 0),
        torch.special.entr(chances).sum(-1, keepdim=True),
    )
    typical = (config.get("posterior_alpha", threshold**0.5) * (-entropy).exp()).clamp(
        max=threshold
    )
    least = chances.topk(top_k).values[..., -1:] if top_k else typical
    chances = torch.nn.functional.normalize(chances * (chances >= least), 1, -1)
    draws = (torch.tensor(result.tokens) * torch.tensor([36, 6, 1])).sum(1)
    assert_follows(draws, chances.gather(2, texts[..., None]).prod(1))


@pytest.mark.compat
def test_a_seed_gives_the_same_text_in_any_batch(device):
    decoder = load_tree(device)
    together = decoder.generate(PROMPTS, 40, do_sample=True, seed=[7, 8, 9], temperature=[1, 0, 2])
    assert together.tokens[:1] == decoder.generate(PROMPTS[:1], 40, do_sample=True, seed=7).tokens
    assert together.tokens[1][:COUNT] == greedy(checkpoint("llama"), device, COUNT)[1]


def test_a_recorded_tree_is_printed():
    tree = tree_along([5, 1, 2, 7, 7, 8], [-1, 0, 0, 1, 2, 2], passed=[2, 7])
    assert tree.format(lambda token: f"<{token}>").splitlines() == [
        "* <5>",
        "  |-- <1>",
        "  |   `-- <7>",
        "* `-- <2>",
        "*     |-- <7>",
        "      `-- <8>",
    ]
    assert tree.format(lambda token: "é \n").splitlines()[:2] == ["* é \\n", "  |-- é \\n"]


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.cuda)


@pytest.mark.codegen_optional
@pytest.mark.parametrize(
    ("device", "shape", "drafter", "family"),
    [
        ("cpu", "dynamic", "eagle3", "llama"),
        on_gpu("dynamic", "eagle3", "llama"),
        on_gpu("static", "eagle1", "qwen3"),
        on_gpu("dynamic", "mtp", "deepseek_v3"),
        on_gpu("chain", "eagle3, narrower", "llama"),
    ],
)
@pytest.mark.slow
def test_compiled_steps_are_the_eager_ones_and_never_wait(device, shape, drafter, family):
    expected = greedy(checkpoint(family), device, COUNT)
    decoder, eager = (
        load_tree(device, shape, drafter, family, compile=way, enable_prefix_caching=False)
        for way in (True, False)
    )
    with compile_passes.record() as report:
        result = decoder.generate(PROMPTS, COUNT, record_trees=True)
    assert result == eager.generate(PROMPTS, COUNT, record_trees=True)
    assert result.tokens == expected
    assert "lm_head_argmax" in report.fusions

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    prompts = [PROMPTS[2] * 3, *PROMPTS]
    assert decoder.generate(prompts, 5).tokens == [plain(decoder.model, p, 5) for p in prompts]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
    if device == "cuda":
        decoder.generate(prompts, COUNT)
        assert finish_by_replays(decoder, decoder.stream(prompts, COUNT)).tokens[1:] == expected


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, 4), (torch.float16, 8)])
def test_16_bit_text_differs_only_at_near_ties(dtype, heads):
    """Wide enough for the attention kernel and the weight stream."""
    folder = checkpoint("llama", hidden_size=512, intermediate_size=1024, num_attention_heads=heads)
    config = {"use_dynamic_tree": True, "max_total_draft_tokens": 39}
    decoder = load(folder, "cuda", 5, compile=True, dtype=dtype, **config)
    Detour(decoder).follow(PROMPTS[2:], greedy(folder, "cuda", 30)[2:])
    decoder.generate(PROMPTS[2:], 2)
    result = decoder.generate(PROMPTS[2:], 30)
    assert result.stats.tokens_per_step > 1.2
    [tokens], exact = result.tokens, decoder.model.float()
    logits = exact(torch.tensor([PROMPTS[2] + tokens], device="cuda")).logits[0, -31:-1]
    assert (logits.amax(1) - logits[range(30), tokens]).max() < 16 * torch.finfo(dtype).eps
