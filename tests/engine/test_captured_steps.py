"""What changes when steps are replayed: padded prompts, running a step ahead, and kept graphs."""

import concurrent.futures
import faulthandler
import sys

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, edited, greedy, load, plain
from engines import Script, buffers_of, graphs_of, runner_of, scheduler_of

from mtp_ops.engine import model_runner, scheduler
from mtp_ops.layers.attention_metadata import BLOCK_SIZE
from mtp_ops.runtime import cuda_graphs

COUNT = 14
RELAXED = {
    "use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 40, "relaxed_delta": 0.5,
    "begin_thinking_phase_token": 0, "end_thinking_phase_token": 10,  # prompts are padded with 0
}  # fmt: skip


def padded_lengths(decoder):
    return {key[1] for key in graphs_of(decoder) if key[0] == "prefill"}


@pytest.mark.parametrize("modules", [1, 2])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "glm4_moe"])
@pytest.mark.many_cases
def test_a_padded_prompt_gives_the_same_text_and_drafts(capturing, device, family, modules):
    folder = checkpoint(family, modules)
    decoder, eager = (
        capturing(folder, enable_prefix_caching=False),
        load(folder, device, chunk=2048),
    )
    text = PROMPTS[2] * 4
    for length in (90, 64, 1, 5, 63, 65):
        prompt = text[-length:]
        streams = [each.stream([prompt], 1) for each in (decoder, eager)]
        assert next(streams[0]) == next(streams[1])
        assert torch.equal(*(runner_of(each).model.states.tokens[0] for each in (decoder, eager)))
        assert decoder.generate([prompt], 6).tokens == [plain(decoder.model, prompt, 6)]
    assert padded_lengths(decoder) == {64, 128}


@pytest.mark.parametrize(
    ("config", "settings"), [({}, {"do_sample": True, "top_k": 20}), (RELAXED, {})]
)
@pytest.mark.many_cases
def test_padded_prompts_with_the_other_acceptors(capturing, device, config, settings):
    decoder = capturing(checkpoint("llama"), **config)
    eager = load(checkpoint("llama"), device, **config)
    for seed, prompt in enumerate([*PROMPTS, [3, 0, 4], [0, 10, 4]]):
        arguments = {**settings, "seed": seed} if settings else {}
        results = [each.generate([prompt], COUNT, **arguments) for each in (decoder, eager)]
        assert results[0] == results[1]
    assert padded_lengths(decoder) == {64}


def test_only_a_short_prefill_is_captured(monkeypatch, capturing, device):
    monkeypatch.setattr(model_runner, "_CAPTURED_TOKENS", (64, 256))
    decoder = capturing(checkpoint("llama"))
    decoder.generate([[7] * 257], 2)
    assert not padded_lengths(decoder)
    assert decoder.generate(PROMPTS, 2).tokens == greedy(checkpoint("llama"), device, 2)
    assert padded_lengths(decoder) == {64}


def test_a_narrow_model_captures_longer_prefills():
    limits = map(model_runner._max_captured_tokens, (7168, 4096, 2560, 2048, 1024))
    assert list(limits) == [2048, 2048, 5242, 8192, 8192]
    sizes = map(model_runner._padded_tokens, (1, 513, 2047, 2049, 4097))
    assert list(sizes) == [64, 640, 2048, 2560, 4608]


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
    monkeypatch.setattr(model_runner, "MIN_TABLE_WIDTH", 2)
    monkeypatch.setattr(scheduler, "FIRST_NEW_TOKENS", 0)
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
    decoder, long = capturing(folder, enable_prefix_caching=False), PROMPTS[2] * 70
    turns = [(PROMPTS, greedy(folder, device, 5)), ([long], [plain(decoder.model, long, 5)])]
    seen = []
    for prompts, expected in turns * 2:
        assert decoder.generate(prompts, 5).tokens == expected
        seen.append(dict(graphs_of(decoder)))
    # Only the first long prompt needed more memory.
    assert seen[1].items() < seen[2].items() == seen[3].items()


def test_a_prompt_as_long_as_a_captured_step(capturing):
    decoder = capturing(checkpoint("llama"), 3)
    decoder.generate(PROMPTS[:1], 6)
    kinds = {key[0] for key in graphs_of(decoder)}
    assert kinds == {"prefill", "first token", "first draft", "step"}
    for length in range(1, 7):
        prompt = PROMPTS[2][:length]
        assert decoder.generate([prompt], 6).tokens == [plain(decoder.model, prompt, 6)]


@pytest.fixture
def no_hang():
    """Ends the process, since nothing can interrupt the wait for a stuck kernel."""
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize("config", [{}, {"use_mtp_vanilla": True}, {"eagle_choices": [[0], [1]]}])
def test_a_padding_row_writes_to_no_requests_blocks(no_hang, capturing, config):
    """Five requests replay the graphs of six, whose blocks stay in the cache."""
    decoder = capturing(checkpoint("llama"), 2, max_cache_tokens=4096, **config)
    decoder.generate([[token, *PROMPTS[2]] for token in range(1, 7)], 36)
    cached = list(scheduler_of(decoder).pool._cached)
    graphs = dict(graphs_of(decoder))

    def contents():
        return [buffer.unflatten(0, (-1, BLOCK_SIZE))[cached] for buffer in buffers_of(decoder)]

    before = contents()
    prompts = [PROMPTS[2][start : 2 * start + 1] for start in range(5)]
    assert decoder.generate(prompts, 6).tokens == [plain(decoder.model, p, 6) for p in prompts]
    assert len(cached) >= 18 and graphs.items() <= graphs_of(decoder).items()
    torch.testing.assert_close(contents(), before, rtol=0, atol=0)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_replay_holds_no_lock_while_a_processor_runs(capturing, device):
    """Another thread's capture takes the compile lock first, which a processor may need."""

    def processor(ids, scores):
        lock = cuda_graphs.of_current_stream(scores.device.index).lock
        with concurrent.futures.ThreadPoolExecutor() as other:
            free.append(other.submit(lambda: lock.acquire(False) and not lock.release()).result())
        return scores

    free = []
    capturing(checkpoint("llama")).generate(PROMPTS[:1], 8, logits_processor=[processor])
    assert free == [True] * 8
