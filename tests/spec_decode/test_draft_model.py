"""A small model as the drafter: its drafts are its own greedy text."""

import shutil

import pytest
import torch
from checkpoints import PROMPTS, VOCABULARY, checkpoint, edited, greedy, load, plain
from engines import Script, finish_by_replays, runner_of, steer
from releases import release
from tiny_tokenizers import tokenizer_of

from mtp_ops import SpeculativeConfig, SpeculativeDecoder

COUNT = 24
SMALL = {
    "dense": lambda: checkpoint("qwen2", 0),
    "narrow": lambda: checkpoint("qwen3", 0, hidden_size=32),
    "sliding": lambda: checkpoint("mistral", 0, sliding_window=5),
    "latent, with experts": lambda: checkpoint("deepseek_v3"),
    "recurrent": lambda: release("qwen3_5")[0],
}


def with_small(small, folder=None, *arguments, **settings):
    folder = folder or checkpoint("llama", 0)
    return load(
        folder, *arguments, decoding_type="DraftTarget", speculative_model=small, **settings
    )


@pytest.mark.parametrize(
    ("kind", "compile"),
    [
        *((kind, False) for kind in SMALL),
        *(pytest.param(kind, True, marks=pytest.mark.slow) for kind in ("dense", "recurrent")),
    ],
)
def test_drafts_after_every_count_of_accepted_ones(device, kind, compile):
    decoder = with_small(SMALL[kind](), None, device, compile=compile)
    small, expected = (
        load(SMALL[kind](), device, 0).model,
        greedy(checkpoint("llama", 0), device, COUNT),
    )
    script, checked = Script(decoder).follow(PROMPTS, expected, 0.35), 0
    stream = decoder.stream(PROMPTS, COUNT)
    for _ in stream:
        for row, (prompt, reply) in enumerate(zip(PROMPTS, stream.result.tokens, strict=True)):
            if len(reply) < COUNT and not (compile and device == "cuda"):  # That runs a step ahead.
                assert script.real_drafts[row].tolist() == plain(small, prompt + reply, 3)
                checked += 1
    assert stream.result.tokens == expected
    counts = [stream.result.stats.steps, *stream.result.stats.accepted_counts, 0]
    assert len(set(counts)) == 5 and (checked or compile)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "seed": 1}])
def test_a_model_drafts_all_of_its_own_text(capturing, family, settings):
    folder = release(family)[0]
    decoder = capturing(folder, decoding_type="DraftTarget", speculative_model=folder, chunk=16)
    prompts = [PROMPTS[2] * 3, [*PROMPTS[2] * 3, 7], [8]]
    for _ in range(2):
        result = decoder.generate(prompts, 21, **settings)
        assert result.stats.tokens_per_step == 4
    assert result.stats.cached_prompt_tokens
    assert result.tokens == capturing(folder, 0).generate(prompts, 21, **settings).tokens


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("piece", [7, 2048])
def test_after_a_rest_a_model_still_drafts_all_of_its_own_text(capturing, family, piece):
    folder, depths = release(family)[0], [0, 0, 3, 3, *[0] * 19, 2, 2, 0, 1, 1]
    decoder = capturing(
        folder, decoding_type="DraftTarget", speculative_model=folder, adaptive_draft_len=True,
        max_batch_size=2,
    )  # fmt: skip
    runner_of(decoder)._max_captured_tokens = piece
    limits = [60, 23, 41]
    result = steer(decoder, depths).generate(PROMPTS, limits)
    assert result.tokens == capturing(folder, 0).generate(PROMPTS, limits).tokens
    assert result.stats.tokens_per_step == pytest.approx(1 + result.stats.drafts_per_step)
    assert result.stats.drafts_per_step > 0.1


@pytest.mark.parametrize(("family", "woken"), [("llama", 4), ("qwen3_5", 6)])
def test_a_trial_wakes_it_for_a_few_requests_unless_it_is_recurrent(capturing, family, woken):
    folder, prompts = release(family)[0], [[token, 3, 4] for token in range(5, 11)]
    decoder = capturing(
        folder, decoding_type="DraftTarget", speculative_model=folder, adaptive_draft_len=True
    )
    rule, runner, counts = decoder._engine()._lengths, runner_of(decoder), []
    wake = runner._wake_drafter

    def two_trials_then_drafts(batch, keeps_length):
        for sequence in batch:
            sequence.trial_gap, sequence.wanted_drafts = 7, 3 * (sequence.planned_steps > 20)

    rule._reconsider = two_trials_then_drafts
    runner._wake_drafter = lambda some, *rest: counts.append(len(some)) or wake(some, *rest)
    result = decoder.generate(prompts, 45)
    assert result.tokens == capturing(folder, 0).generate(prompts, 45).tokens
    assert counts == [woken, woken, 6]
    assert result.stats.tokens_per_step == pytest.approx(1 + result.stats.drafts_per_step)
    assert result.stats.drafts_per_step > 0.5


@pytest.mark.parametrize(("kind", "rests"), [("dense", True), ("sliding", False)])
def test_without_drafts_it_runs_only_if_it_has_windows(monkeypatch, kind, rests):
    decoder = steer(with_small(SMALL[kind](), adaptive_draft_len=True), [0])
    proposer, passes = runner_of(decoder).model.proposer, []
    forward = proposer._forward
    monkeypatch.setattr(proposer, "_forward", lambda *a: passes.append(a) or forward(*a))
    decoder.generate(PROMPTS, 5)
    assert bool(passes) != rests


def test_what_it_has_not_read_is_not_left_for_reuse(capturing):
    folder, prompt = checkpoint("llama", 0), (PROMPTS[2] * 9)[:20]
    decoder = capturing(
        folder, decoding_type="DraftTarget", speculative_model=folder, adaptive_draft_len=True
    )
    [reply] = steer(decoder, [*[3] * 5, *[0] * 99]).generate([prompt], 60).tokens
    stats = steer(decoder, [3]).generate([prompt + reply], 21).stats
    assert (stats.cached_prompt_tokens, stats.tokens_per_step) == (32, 4)


def with_tokenizer(source, folder, kind="bytes"):
    tokenizer_of(kind).save_pretrained(shutil.copytree(source, folder))
    return folder


@pytest.mark.parametrize("sizes", [(VOCABULARY, 128), (128, VOCABULARY)])
def test_vocabularies_with_other_padding(tmp_path, sizes):
    big, small = (
        with_tokenizer(checkpoint(family, 0, vocab_size=size), tmp_path / family)
        for family, size in zip(("llama", "qwen2"), sizes, strict=True)
    )
    assert with_small(small, big).generate(PROMPTS, COUNT).tokens == greedy(big, "cpu", COUNT)


def test_another_tokenizer_is_refused(tmp_path):
    big = with_tokenizer(checkpoint("llama", 0), tmp_path / "big")
    small = with_tokenizer(checkpoint("llama", 0), tmp_path / "small", "spaces")
    with pytest.raises(ValueError, match=r"must have the model's tokenizer, but its id \d+ is"):
        with_small(small, big)
    with pytest.raises(ValueError, match=r"vocab_size\) is 128, and the model's is 96"):
        with_small(checkpoint("qwen2", 0, vocab_size=128))


def test_other_refusals(tmp_path):
    small = checkpoint("qwen2", 0)
    with pytest.raises(ValueError, match="set decoding_type='DraftTarget'"):
        load(checkpoint("llama", 0), speculative_model=small)
    with pytest.raises(ValueError, match="a tree needs an MTP head or an EAGLE drafter"):
        with_small(small, use_dynamic_tree=True)
    with pytest.raises(ValueError, match="model_type 'gpt2' is not supported"):
        with_small(edited(small, tmp_path, model_type="gpt2"))


@pytest.mark.parametrize("kind", ["dense", "recurrent"])
def test_it_is_saved_cast_and_made_at_random(tmp_path, kind):
    decoder = with_small(SMALL[kind]())
    expected = decoder.generate(PROMPTS, 8, record_trees=True)
    decoder.save_pretrained(tmp_path)
    assert load(tmp_path).generate(PROMPTS, 8, record_trees=True) == expected

    decoder.model.bfloat16()
    assert len(decoder.generate(PROMPTS, 2).tokens[0]) == 2
    assert decoder.mtp_modules[0].model.dtype == torch.bfloat16

    config = SpeculativeConfig(decoding_type="Auto", speculative_model=SMALL[kind]())
    dummy = SpeculativeDecoder.from_pretrained(tmp_path, config, compile=False, load_format="dummy")
    assert (dummy.config.decoding_type, dummy.config.max_draft_len) == ("DraftTarget", 5)
    assert dummy.generate([[4, 5]], 6).tokens == [plain(dummy.model, [4, 5], 6)]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["dense", "sliding", "recurrent"])
def test_its_passes_are_replayed_and_never_wait(kind):
    decoder = with_small(SMALL[kind](), None, "cuda", compile=True, enable_prefix_caching=False)
    expected = decoder.generate(PROMPTS, 40)
    assert expected.tokens == greedy(checkpoint("llama", 0), "cuda", 40)
    assert finish_by_replays(decoder, decoder.stream(PROMPTS, 40)) == expected
