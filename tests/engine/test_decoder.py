"""The text that the decoder gives. On a GPU the steps are captured, though not compiled."""

import concurrent.futures
import itertools
import warnings

import pytest
import torch
from checkpoints import FAMILIES, PROMPTS, VOCABULARY, checkpoint, edited, greedy, plain
from checkpoints import load as load_eagerly
from engines import Script, buffers_of, set_capture
from frequencies import assert_follows

from mtp_ops.engine import scheduler
from mtp_ops.layers.attention_metadata import BLOCK_SIZE

COUNT = 14
TREE = {"eagle_choices": [[0], [1], [0, 0]]}
RELAXED = {
    "use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 3, "relaxed_delta": 0.5,
    "begin_thinking_phase_token": 9, "end_thinking_phase_token": 10,
}  # fmt: skip


def load(folder, device="cpu", *args, **settings):
    return set_capture(load_eagerly(folder, device, *args, **settings), device == "cuda")


@pytest.mark.parametrize("vanilla", [False, True])
@pytest.mark.parametrize(
    "family",
    [*FAMILIES[:2], *(pytest.param(family, marks=pytest.mark.slow) for family in FAMILIES[2:])],
)
@pytest.mark.many_cases
def test_greedy_text_is_transformers(device, family, vanilla):
    folder = checkpoint(family, 1 + vanilla)
    expected = greedy(folder, device, COUNT)
    for drafts in range(1, 6):
        decoder = load(folder, device, drafts)
        script = Script(decoder)
        speeds = []
        for wrong in (1.0, 0.3, 0.0):
            script.follow(PROMPTS, expected, wrong)
            result = decoder.generate(PROMPTS, COUNT)
            assert result.tokens == expected
            speeds.append(result.stats.tokens_per_step)
        assert (
            1 == speeds[0] < speeds[1] <= speeds[2] == (COUNT - 1) / -((1 - COUNT) // (drafts + 1))
        )
        for prompt, tokens in zip(PROMPTS, expected, strict=True):
            script.follow([prompt], [tokens], 0.3)
            assert decoder.generate([prompt], COUNT).tokens == [tokens]


@pytest.mark.parametrize("drafts", [0, 3])
def test_short_prompts_after_warm_up(device, drafts):
    decoder = load(checkpoint("llama"), device, drafts)
    for length in range(1, 7):
        prompt = PROMPTS[2][:length]
        assert decoder.generate([prompt], 6).tokens == [plain(decoder.model, prompt, 6)]


@pytest.mark.parametrize("vanilla", [False, True])
def test_rows_finish_apart_while_the_cache_grows(monkeypatch, device, vanilla):
    monkeypatch.setattr(scheduler, "FIRST_NEW_TOKENS", 0)
    prompts = tuple(tuple(PROMPTS[2][start : start + 1 + start % 5]) for start in range(11))
    budgets = [3, 1, 0, 60, 5, 2, 45, 4, 9, 7, 50]
    expected = greedy(checkpoint("llama"), device, 60, prompts)
    decoder = load(checkpoint("llama"), device, use_mtp_vanilla=vanilla)
    Script(decoder).follow(prompts, expected, 0.3)
    for _ in range(2):
        result = decoder.generate(prompts, budgets)
        assert result.tokens == [tokens[:n] for tokens, n in zip(expected, budgets, strict=True)]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_nan_left_in_the_cache_does_no_harm(device, family):
    decoder = load(checkpoint(family), device, enable_prefix_caching=False)
    decoder.generate(PROMPTS, COUNT)
    for buffer in buffers_of(decoder):
        buffer[BLOCK_SIZE:] = torch.nan
    assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint(family), device, COUNT)


def test_stop_tokens_and_limits_cut_a_block_short(device):
    [text, *_] = greedy(checkpoint("llama"), device, COUNT)
    decoder = load(checkpoint("llama"), device)
    script = Script(decoder).follow(PROMPTS, [text])
    unused = min(set(range(VOCABULARY)) - set(text))
    for stop in set(text):
        steps = list(decoder.stream(PROMPTS[:1], COUNT, eos_token_id=[unused, stop]))
        assert [token for [new] in steps for token in new] == text[: text.index(stop) + 1]
    for limit in range(COUNT):
        assert decoder.generate(PROMPTS[:1], limit).tokens == [text[:limit]]
    script.follow(PROMPTS, [[unused] * COUNT])  # drafted and rejected
    assert decoder.generate(PROMPTS[:1], COUNT, eos_token_id=unused).tokens == [text]


def test_the_models_stop_token_is_the_default():
    [text, *_] = greedy(checkpoint("llama"), "cpu", COUNT)
    decoder = load(checkpoint("llama"))
    decoder.model.generation_config.eos_token_id = text[0]
    assert decoder.generate(PROMPTS[:1], COUNT).tokens == [text[:1]]
    assert decoder.generate(PROMPTS[:1], COUNT, eos_token_id=[]).tokens == [text]
    decoder.model.generation_config.eos_token_id = [-1, VOCABULARY]
    assert decoder.generate(PROMPTS[:1], COUNT).tokens == [text]


def test_statistics_and_the_warning():
    expected = greedy(checkpoint("llama"), "cpu", COUNT)
    decoder = load(checkpoint("llama"))
    script = Script(decoder).follow(PROMPTS, expected, wrong=1.0)
    with pytest.warns(RuntimeWarning, match="acceptance is near zero"):
        stats = decoder.generate(PROMPTS, COUNT).stats
    assert (stats.tokens_per_step, stats.acceptance_by_position) == (1.0, [0, 0, 0])

    # Every third token is wrong, so each step accepts two drafts.
    script.follow(PROMPTS, [[t + (i % 3 == 0) for i, t in enumerate(row)] for row in expected])
    script.texts %= VOCABULARY
    with warnings.catch_warnings(action="error"):
        stats = decoder.generate(PROMPTS, 13).stats
    assert (stats.steps, stats.tokens_per_step, stats.acceptance_by_position) == (
        12,
        3.0,
        [1, 1, 0],
    )


@pytest.mark.slow
def test_sampled_text_follows_the_model(device):
    folder = checkpoint("llama", vocab_size=6)
    decoder, prompt, draws = load(folder, device, 2, chunk=4096), [1, 2], 3000
    tokens = torch.tensor(
        decoder.generate(
            [prompt] * draws, 3, do_sample=True, temperature=1.5, top_k=4, seed=0
        ).tokens
    )
    assert decoder.last_stats.accepted_counts[0] > 100

    texts = torch.cartesian_prod(*[torch.arange(6)] * 3)
    ids = torch.cat([torch.tensor(prompt).expand(len(texts), 2), texts], 1)
    logits = decoder.model(ids.to(device)).logits[:, 1:-1].cpu().double() / 1.5
    logits = logits.where(logits >= logits.topk(4).values[..., -1:], -torch.inf)
    assert_follows(
        (tokens * torch.tensor([36, 6, 1])).sum(1),
        logits.softmax(-1).gather(2, texts[..., None]).prod(1),
    )


@pytest.mark.slow
def test_seeds_belong_to_requests(device):
    decoder = load(checkpoint("llama"), device)

    def sample(prompts, **settings):
        return decoder.generate(prompts, 80, do_sample=True, **settings).tokens

    together = sample(PROMPTS, seed=[7, 8, 9], temperature=[1, 0, 2], top_p=[0.9, 1, 1])
    assert together[0] == sample(PROMPTS[:1], seed=7, top_p=0.9)[0]
    assert together[1][:COUNT] == greedy(checkpoint("llama"), device, COUNT)[1]
    assert together[2] == sample(PROMPTS[2:], seed=[9], temperature=2)[0]
    assert (
        len({tuple(row) for row in sample([[1]] * 3, seed=0) + sample([[1]]) + sample([[1]])}) == 5
    )
    torch.manual_seed(3)
    first = sample([[1]])
    torch.manual_seed(3)
    assert sample([[1]]) == first


def test_near_and_far_seeds_share_no_stream():
    decoder = load(checkpoint("llama"))
    texts = [
        tuple(tokens)
        for seed in (0, 1, 2**32, torch.tensor(7))
        for tokens in decoder.generate([[1]] * 2, 20, do_sample=True, seed=seed).tokens
    ]
    assert len(set(texts)) == len(texts)


def test_each_step_draws_new_numbers(device):
    """At this temperature every token is as likely, so reused numbers would repeat a token."""
    [tokens] = (
        load(checkpoint("llama"), device, 0)
        .generate([[1]], 200, do_sample=True, temperature=1e6, seed=0)
        .tokens
    )
    assert len(set(tokens)) > 70
    assert tokens[:64] != tokens[64:128]


@pytest.mark.parametrize("chunk", [4, 64])
def test_relaxed_only_while_thinking(device, chunk):
    begin, end, filler = 94, 95, [7] * 9
    decoder = load(
        checkpoint("llama"), device, chunk=chunk, use_relaxed_acceptance_for_thinking=True,
        relaxed_topk=VOCABULARY, relaxed_delta=1.0,
        begin_thinking_phase_token=begin, end_thinking_phase_token=end,
    )  # fmt: skip
    prompts = [[begin, *filler], [begin, 1, end, *filler], filler]
    expected = [plain(decoder.model, prompt, 4) for prompt in prompts]
    assert not {begin, end} & {token for row in expected for token in row}
    script = Script(decoder).follow(prompts, [[0, 11, 12, 13]] * 3)
    assert decoder.generate(prompts, 4).tokens == [[expected[0][0], 11, 12, 13], *expected[1:]]
    # The first slot is no longer thinking once it has a new request.
    script.follow([filler], [[0, 11, 12, 13]])
    assert decoder.generate([filler] * 3, 4).tokens == [expected[2]] * 3
    with pytest.raises(ValueError, match="do_sample=True cannot be combined"):
        decoder.generate(prompts, do_sample=True)


def test_a_streams_result_may_be_emptied_as_it_goes():
    stream, texts = load(checkpoint("llama")).stream(PROMPTS, COUNT), [[] for _ in PROMPTS]
    for _ in itertools.islice(stream, COUNT):
        for text, so_far in zip(texts, stream.result.tokens, strict=True):
            text += so_far
            so_far.clear()
    assert next(stream, None) is None
    assert texts == greedy(checkpoint("llama"), "cpu", COUNT)


def test_threads_and_modes(device):
    decoder = load(checkpoint("llama"), device)
    modes = [
        torch.inference_mode,
        torch.enable_grad,
        lambda: torch.autocast(device, torch.bfloat16),
    ]

    def run(mode, prompt):
        with mode():
            return decoder.generate([prompt], COUNT).tokens[0]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, modes, PROMPTS)) == greedy(checkpoint("llama"), device, COUNT)


def test_it_follows_a_model_that_changes(device):
    decoder = load(checkpoint("llama"), "cpu")
    before = decoder.generate(PROMPTS[:1], COUNT).tokens
    model = decoder.model.to(device)
    model.model.layers[0].mlp = model.model.layers[1].mlp
    model.lm_head.weight.mul_(-1)
    assert (
        before != decoder.generate(PROMPTS[:1], COUNT).tokens == [plain(model, PROMPTS[0], COUNT)]
    )


def test_it_follows_settings_and_hooks(device):
    decoder = load(checkpoint("llama"), device)
    layer, texts, hooks = decoder.model.model.layers[1], [], []
    for change in (
        lambda: None,
        lambda: setattr(layer.self_attn, "scaling", 5.0),  # as adapters are switched
        lambda: hooks.append(layer.mlp.register_forward_hook(lambda _, x, y: -3 * y)),
        lambda: hooks.pop().remove(),
    ):
        before = decoder._engine()
        change()
        texts.append(plain(decoder.model, PROMPTS[0], COUNT))
        assert decoder.generate(PROMPTS[:1], COUNT).tokens == texts[-1:]
        assert (decoder._engine() is before) == (len(texts) == 1)
    assert texts[0] != texts[1] != texts[2] != texts[3]


@pytest.mark.parametrize("setting", ["sliding_window", "attention_chunk_size"])
def test_a_window_that_the_family_does_not_mask_is_a_limit(tmp_path, setting):
    decoder = load(edited(checkpoint("llama"), tmp_path, **{setting: 12}))
    assert decoder.generate(PROMPTS[:1], 8).tokens == [plain(decoder.model, PROMPTS[0], 8)]
    with pytest.raises(ValueError, match=f"{setting} of 12"):
        decoder.generate(PROMPTS[:1], 9)


def test_layer_types_do_not_hide_a_window_that_every_layer_has(tmp_path):
    kinds = ["full_attention"] * 2
    decoder = load(edited(checkpoint("mistral"), tmp_path, sliding_window=4, layer_types=kinds))
    assert decoder.generate(PROMPTS[:1], 8).tokens == [plain(decoder.model, PROMPTS[0], 8)]
    with pytest.raises(ValueError, match="mixed layer_types"):
        load(edited(tmp_path, tmp_path / "mixed", layer_types=[kinds[0], "sliding_attention"]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": [[1], []]}, ValueError, r"prompts\[1\] is empty"),
        ({"prompts": [[1, VOCABULARY]]}, ValueError, r"prompts\[0\] must be at most 95, got 96"),
        ({"prompts": [[-1]]}, ValueError, r"prompts\[0\] must be at least 0"),
        ({"prompts": [[1.5]]}, TypeError, "must be an integer"),
        ({"prompts": [1, 2]}, TypeError, "a single prompt's ids as"),
        ({"prompts": ["text"]}, ValueError, "text needs a tokenizer"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens must be at least 0"),
        ({"max_new_tokens": 2**24}, ValueError, "together they may come to at most 16777216"),
        ({"max_new_tokens": [1, 2]}, ValueError, "one for each of the 1 prompts"),
        ({"eos_token_id": "</s>"}, TypeError, "eos_token_id must be an integer"),
        ({"temperature": 0.5}, ValueError, "temperature=0.5 has no effect without do_sample"),
        ({"do_sample": True, "top_p": 0}, ValueError, "top_p must be above 0"),
        ({"num_beams": 2}, TypeError, "num_beams"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        load(checkpoint("llama")).generate(**{"prompts": [[1]], **arguments})


def test_no_prompts_and_tensors_of_prompts():
    decoder = load(checkpoint("llama"))
    assert decoder.generate([]).tokens == []
    assert (
        decoder.generate(torch.tensor(PROMPTS[:1]), 3).tokens
        == decoder.generate(PROMPTS[:1], 3).tokens
    )


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {}),
        ({}, {"do_sample": True}),
        ({}, {"do_sample": True, "top_p": 0.9}),
        (RELAXED, {}),
        (TREE, {}),
        (TREE, {"do_sample": True}),
    ],
)
def test_nan_hidden_states_give_a_token_at_every_step(device, config, settings):
    decoder = load_eagerly(checkpoint("llama", vocab_size=130), device, 2, **config)
    decoder.model.model.norm.weight.fill_(torch.nan)
    stream = decoder.stream(PROMPTS, 9, **settings)
    assert all(next(stream) + next(stream) + next(stream))
    assert [set(tokens) for tokens in stream.result.tokens] == [{0}] * 3


def test_bf16_text_differs_only_at_near_ties():
    """The other tests of this need a GPU."""
    decoder = load(checkpoint("llama"), dtype=torch.bfloat16)
    Script(decoder).follow(PROMPTS, greedy(checkpoint("llama"), "cpu", 14), 0.2)
    result = decoder.generate(PROMPTS, 14)
    assert result.stats.tokens_per_step > 1
    exact = decoder.model.float()
    for prompt, tokens in zip(PROMPTS, result.tokens, strict=True):
        logits = exact(torch.tensor([prompt + tokens])).logits[0, -15:-1]
        gaps = logits.amax(1) - logits[range(14), tokens]
        assert gaps.max() < 16 * torch.finfo(torch.bfloat16).eps
