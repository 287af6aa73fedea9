"""One seed gives one text, which follows the model. Log-probabilities are the model's own."""

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, edited, load
from eagles import eagle
from engines import PROPOSERS, resumed_in
from frequencies import assert_follows
from sampling import SHAPES, TREE, reference, steered

import compile_passes
from mtp_ops.ops.sampling import add_gumbel_noise
from mtp_ops.spec_decode import samplers

COUNT = 24
DRAFTERS = PROPOSERS | {"one draft": lambda: {"drafts": 1}, "static tree": lambda: TREE}


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.many_cases
def test_a_seed_gives_one_text_with_any_drafter(capturing, drafter):
    decoder = capturing(checkpoint("llama"), **DRAFTERS[drafter]())
    for settings in ({"temperature": 3.0}, {"top_k": 30, "top_p": 0.9}):
        expected = [reference(decoder.model, p, COUNT, 7, **settings) for p in PROMPTS]
        result = decoder.generate(PROMPTS, COUNT, do_sample=True, seed=[7] * 3, **settings)
        assert result.tokens == expected


def test_a_text_goes_on_alike_from_any_part_of_it():
    decoder = load(checkpoint("llama"))
    [whole] = decoder.generate([[8]], COUNT, do_sample=True, seed=3).tokens
    [rest] = decoder.generate([[8, *whole[:9]]], COUNT - 9, do_sample=True, seed=3).tokens
    assert rest == whole[9:]


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_mtp_vanilla": True}, TREE, {"use_dynamic_tree": True}],
    ids=["chain", "vanilla", "static", "dynamic"],
)
def test_drafts_have_the_noise_of_their_place(device, settings):
    """At this temperature the noise alone decides, so a draft passes only if it has the same."""
    decoder = load(checkpoint("llama"), device, **settings)
    result = decoder.generate(PROMPTS, 13, do_sample=True, temperature=1e6, seed=0)
    assert result.stats.acceptance_by_position == [1, 1, 1]


@pytest.mark.parametrize("settings", [{}, TREE], ids=["chain", "tree"])
def test_a_reduced_head_has_the_noise_of_its_tokens(device, settings):
    decoder = load(checkpoint("llama"), device, speculative_model=eagle(3), **settings)
    d2t = decoder.mtp_modules[0].d2t.cpu()
    known = set((torch.arange(len(d2t)) + d2t).tolist())
    others = [token for token in range(decoder.model.config.vocab_size) if token not in known]
    assert d2t.any() and others
    result = decoder.generate(
        PROMPTS, 13, do_sample=True, temperature=1e6, seed=0, suppress_tokens=others
    )
    assert result.stats.acceptance_by_position == [1, 1, 1]


def assert_pairs_follow_the_model(decoder):
    """The pairs are the second and third new tokens, which steps with drafts have given."""
    prompt, size = [1, 2], decoder.model.config.vocab_size
    result = decoder.generate([prompt], 3, do_sample=True, temperature=1.5, n=1500, seed=0)
    assert result.stats.accepted_counts[0] > 500
    texts = torch.cartesian_prod(*[torch.arange(size)] * 3)
    ids = torch.cat([torch.tensor(prompt).expand(len(texts), 2), texts], 1)
    logits = decoder.model(ids.to(decoder.model.device)).logits[:, 1:-1].cpu().double() / 1.5
    chances = logits.softmax(-1).gather(2, texts[..., None]).prod(1).view(size, -1).sum(0)
    tokens = torch.tensor(result.tokens)
    assert_follows(tokens[:, 1] * size + tokens[:, 2], chances)


def share_noise_between_places(monkeypatch):
    """Each token alone still follows the model, more or less. Pairs do not."""
    monkeypatch.setattr(add_gumbel_noise, "_POSITION_STRIDE", 0)


def accept_every_draft(monkeypatch):
    accept = samplers.accept_tokens

    def trusting(targets, drafts):
        targets = targets.view(len(drafts), -1).clone()
        targets[:, :-1] = drafts
        return accept(targets.flatten(), drafts)

    monkeypatch.setattr(samplers, "accept_tokens", trusting)


@pytest.mark.parametrize("bias", [None, share_noise_between_places, accept_every_draft])
def test_pairs_follow_the_model_and_a_biased_samplers_do_not(monkeypatch, device, bias):
    decoder = load(checkpoint("llama", vocab_size=5), device, 2, chunk=4096, max_batch_size=512)
    if bias is None:
        return assert_pairs_follow_the_model(decoder)
    bias(monkeypatch)
    with pytest.raises(AssertionError, match="the draws are biased"):
        assert_pairs_follow_the_model(decoder)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["chain", "eagle"])
def test_without_filters_every_head_fuses_its_noise(device, drafter):
    settings = {"speculative_model": eagle(3)} if drafter == "eagle" else {}
    decoder, eager = (
        load(checkpoint("llama"), device, compile=c, **settings) for c in (True, False)
    )
    sampled = {"do_sample": True, "temperature": [2.0, 0.0, 1.0], "seed": 1}
    with compile_passes.record() as report:
        assert decoder.generate(PROMPTS, 12, **sampled) == eager.generate(PROMPTS, 12, **sampled)
    assert report.fusions["lm_head_argmax"] >= 2
    assert not [miss for miss in report.misses if miss.startswith("lm_head_argmax")]


@pytest.mark.compat
@pytest.mark.codegen_optional
@pytest.mark.parametrize("shape", ["chain", pytest.param("tree", marks=pytest.mark.slow)])
def test_a_compiled_step_with_every_setting(device, shape):
    decoder, eager = (
        load(checkpoint("llama"), device, compile=c, **SHAPES[shape]) for c in (True, False)
    )
    settings = {"do_sample": True, "seed": 1, "min_p": 0.1, "presence_penalty": 1, "logprobs": 2}
    result = decoder.generate(PROMPTS, 12, **settings)
    assert result.tokens == eager.generate(PROMPTS, 12, **settings).tokens
    assert_raw_logprobs(decoder.model, result, 2)


def assert_raw_logprobs(model, result, k):
    for prompt, tokens, chosen, best in zip(
        PROMPTS, result.tokens, result.logprobs, result.top_logprobs, strict=True
    ):
        logits = model(torch.tensor([prompt + tokens], device=model.device)).logits
        expected = logits[0, len(prompt) - 1 : -1].log_softmax(1).cpu()
        assert chosen == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=1e-4)
        values, ids = expected.topk(k)
        assert [list(each) for each in best] == ids.tolist()
        flat = [value for each in best for value in each.values()]
        assert flat == pytest.approx(values.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_logprobs_are_the_raw_rows_whatever_the_settings(capturing, device, shape):
    decoder, follow = steered(device, shape, capturing)
    assert decoder.generate(PROMPTS, 2).logprobs is None
    assert decoder.generate([], logprobs=0).logprobs == []
    sampled = {"do_sample": True, "temperature": 0.6, "top_k": 9, "seed": 2}
    for k, settings in (
        (0, {}),
        (1, sampled),
        (3, sampled | {"repetition_penalty": 1.5, "logit_bias": {4: 3.0}}),
        (21, {"no_repeat_ngram_size": 1}),
    ):
        texts = decoder.generate(PROMPTS, [COUNT, 0, 7], **settings).tokens
        follow(PROMPTS, texts)
        result = decoder.generate(PROMPTS, [COUNT, 0, 7], texts[0][17], logprobs=k, **settings)
        assert result.stats.tokens_per_step > 1.5
        assert all(text[: len(own)] == own for text, own in zip(texts, result.tokens, strict=True))
        assert_raw_logprobs(decoder.model, result, k)


def test_streams_with_other_counts_of_logprobs_share_a_batch_through_preemptions(capturing):
    decoder = capturing(checkpoint("llama"), max_cache_tokens=256)
    resumed = resumed_in(decoder)
    streams = {k: decoder.stream(PROMPTS, 40, logprobs=k) for k in (2, None, 5)}
    for _ in zip(*streams.values(), strict=False):
        assert [*map(len, streams[2].result.logprobs)] == [*map(len, streams[2].result.tokens)]
    assert streams[None].finish().top_logprobs is None
    assert resumed
    for k in (2, 5):
        assert_raw_logprobs(decoder.model, streams[k].finish(), k)


def test_all_of_a_small_vocabulary_can_be_asked_for(tmp_path):
    decoder = load(edited(checkpoint("llama", vocab_size=5), tmp_path))
    [steps] = decoder.generate([[1]], 4, logprobs=5).top_logprobs
    assert [torch.tensor([*each.values()]).exp().sum() for each in steps] == pytest.approx([1] * 4)
