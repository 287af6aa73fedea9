"""What changes when passes are replayed: padded prompts, running a step ahead, and kept graphs."""

import pytest
import torch
from checkpoints import PROMPTS, Script, checkpoint, edited, greedy, load, plain

from mtp_ops.decoding import engine, loop

COUNT = 14
RELAXED = {
    "use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 40, "relaxed_delta": 0.5,
    "begin_thinking_phase_token": 0, "end_thinking_phase_token": 10,  # prompts are padded with 0
}  # fmt: skip


def padded_lengths(decoder):
    return {key[1] for key in decoder._engine().graphs if key[0] == "prefill"}


@pytest.mark.parametrize("modules", [1, 2])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "glm4_moe"])
def test_a_padded_prompt_gives_the_same_text_and_drafts(capturing, device, family, modules):
    folder = checkpoint(family, modules)
    decoder, eager = capturing(folder), load(folder, device, chunk=2048)
    text = PROMPTS[2] * 4
    for length in (64, 1, 5, 63, 65, 90):
        prompt = text[-length:]
        for each in (decoder, eager):
            next(each.stream([prompt], COUNT))
        assert torch.equal(decoder._engine().rows(1).tokens, eager._engine().rows(1).tokens)
        assert decoder.generate([prompt], 6).tokens == [plain(decoder.model, prompt, 6)]
    assert padded_lengths(decoder) == {64, 96}


@pytest.mark.parametrize(
    ("config", "settings"), [({}, {"do_sample": True, "top_k": 20}), (RELAXED, {})]
)
def test_padded_prompts_with_the_other_acceptors(capturing, device, config, settings):
    decoder = capturing(checkpoint("llama"), **config)
    eager = load(checkpoint("llama"), device, **config)
    for seed, prompt in enumerate([*PROMPTS, [3, 0, 4], [0, 10, 4]]):
        arguments = {**settings, "seed": seed} if settings else {}
        results = [each.generate([prompt], COUNT, **arguments) for each in (decoder, eager)]
        assert results[0] == results[1]
    assert padded_lengths(decoder) == {64}


def test_long_prompts_and_batches_are_not_padded(capturing):
    decoder = capturing(checkpoint("llama"))
    decoder.generate([[7] * 1025], 2)
    decoder.generate(PROMPTS, 2)
    assert not padded_lengths(decoder)


def test_nan_in_padding_or_a_wrong_draft_does_no_harm(capturing, device, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][0] = torch.nan

    [text, *_] = greedy(checkpoint("llama"), device, COUNT)
    assert 0 not in text
    decoder = capturing(edited(checkpoint("llama"), tmp_path, spoil))
    Script(decoder).follow(PROMPTS[:1], [[t * (i % 3 > 0) for i, t in enumerate(text)]])
    assert decoder.generate(PROMPTS[:1], COUNT).tokens == [text]


@pytest.mark.parametrize("vanilla", [False, True])
def test_a_step_ahead_while_rows_stop_and_the_cache_grows(monkeypatch, capturing, device, vanilla):
    monkeypatch.setattr(engine, "MIN_REACH", 8)
    monkeypatch.setattr(loop, "_FIRST_ROOM", 1)
    prompts = tuple(tuple(PROMPTS[2][start : start + 1 + start % 5]) for start in range(9))
    budgets = [3, 1, 0, 60, 5, 2, 45, 4, 50]
    texts = greedy(checkpoint("llama"), device, 60, prompts)
    stop = texts[6][20]
    expected = [
        [*text, stop][: min(n, [*text, stop].index(stop) + 1)]
        for text, n in zip(texts, budgets, strict=True)
    ]
    decoder = capturing(checkpoint("llama"), use_mtp_vanilla=vanilla)
    script = Script(decoder)
    for wrong in (0.0, 0.3):
        script.follow(prompts, texts, wrong)
        assert decoder.generate(prompts, budgets, eos_token_id=stop).tokens == expected


def test_batches_and_long_prompts_take_turns_in_one_cache(capturing, device):
    folder = checkpoint("llama", 2)
    decoder, long = capturing(folder), PROMPTS[2] * 70
    turns = [(PROMPTS, greedy(folder, device, 5)), ([long], [plain(decoder.model, long, 5)])]
    seen = []
    for prompts, expected in turns * 2:
        assert decoder.generate(prompts, 5).tokens == expected
        seen.append(dict(decoder._engine().graphs))
    # Only the first long prompt needed more memory.
    assert seen[1].items() < seen[2].items() == seen[3].items()
