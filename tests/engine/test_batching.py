"""Requests of many calls share one running batch and one pool of blocks."""

import concurrent.futures
import functools
import gc
import sys
import threading
from unittest import mock

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load, plain
from engines import PROPOSERS, buffers_of, runner_of, scheduler_of, set_capture
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mtp_ops import SpeculativeDecoder
from mtp_ops.engine import capacity
from mtp_ops.engine import settings as engine_settings
from mtp_ops.engine.settings import EngineSettings
from mtp_ops.layers.attention_metadata import BLOCK_SIZE

COUNT = 14
RELAXED = {
    "use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 40, "relaxed_delta": 0.5,
    "begin_thinking_phase_token": 9, "end_thinking_phase_token": 10,
}  # fmt: skip


def record_plans(decoder):
    runner, plans = runner_of(decoder), []
    execute = runner.execute
    runner.execute = lambda plan, *rest: plans.append(plan) or execute(plan, *rest)
    return plans


def resumed(plans):
    return [chunk for plan in plans for chunk in plan.chunks if chunk.sequence.resumes]


def test_requests_join_as_others_leave(capturing, device):
    decoder = capturing(checkpoint("llama"), max_batch_size=2)
    plans, limits = record_plans(decoder), [COUNT, 3, 5]
    expected = greedy(checkpoint("llama"), device, COUNT)
    assert decoder.generate(PROMPTS, limits).tokens == [
        t[:n] for t, n in zip(expected, limits, strict=True)
    ]
    batches = {tuple(s.request.index for s in plan.decodes) for plan in plans}
    assert {(0, 1), (0, 2)} <= batches
    assert max(map(len, batches)) == 2


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize(
    ("proposer", "sampling"),
    [*((name, {"do_sample": True, "seed": 3}) for name in PROPOSERS), ("relaxed", {})],
)
@pytest.mark.many_cases
def test_a_preempted_request_goes_on_with_the_same_text(capturing, proposer, sampling, caching):
    """Sampled and relaxed text depend on the drafts, so those must be the same too."""
    config = PROPOSERS.get(proposer, RELAXED.copy)()
    roomy = capturing(checkpoint("llama"), **config).generate(
        PROMPTS, 40, **sampling, record_trees=True
    )
    decoder = capturing(
        checkpoint("llama"), max_cache_tokens=100, enable_prefix_caching=caching, **config
    )
    plans = record_plans(decoder)
    assert decoder.generate(PROMPTS, 40, **sampling, record_trees=True) == roomy
    assert resumed(plans)
    assert not scheduler_of(decoder).pool.held


def test_a_request_that_can_never_fit_is_refused_at_once():
    decoder = load(checkpoint("llama"), max_cache_tokens=37)
    message = r"prompts\[2\] has 23 tokens and max_new_tokens is 15, but max_cache_tokens is 37"
    with pytest.raises(ValueError, match=message):
        decoder.stream(PROMPTS, COUNT + 1)
    assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint("llama"), "cpu", COUNT)


def test_by_default_the_free_memory_is_the_limit(monkeypatch):
    decoder = load(checkpoint("llama"))
    block_bytes = runner_of(decoder).block_bytes
    monkeypatch.setattr(
        capacity, "available_bytes", lambda _: (5 - scheduler_of(decoder).pool.size) * block_bytes
    )
    with pytest.raises(ValueError, match=r"max_new_tokens is 100, but .* only 64 tokens"):
        decoder.generate(PROMPTS[:1], 100)
    # With a stop id it may end in time, so it runs until the cache is full.
    text = greedy(checkpoint("llama"), "cpu", 100)[0]
    assert decoder.generate(PROMPTS[:1], 10**6, text[0]).tokens == [text[:1]]
    stream = decoder.stream(PROMPTS[:1], 100, min(set(range(1, 96)) - set(text)))
    with pytest.raises(
        RuntimeError, match=r"prompts\[0\] has come to \d+ tokens .* only 64 tokens"
    ):
        list(stream)
    assert stream.result.tokens[0][:50] == text[:50]
    assert decoder.generate(PROMPTS[:1], 3).tokens == [text[:3]]


def test_memory_follows_the_tokens_held():
    decoder = load(checkpoint("llama"), chunk=2048)
    prompts = [[1 + index % 90, 2, 3] for index in range(300)] + [[5] * 1080]
    decoder.generate(prompts, 4)
    # The 64 short prompts that run at once take a block each.
    assert len(buffers_of(decoder)[0]) < 2 * (64 * BLOCK_SIZE + 1084)


def test_streams_share_the_batch(capturing, device):
    decoder, expected = capturing(checkpoint("llama")), greedy(checkpoint("llama"), device, COUNT)
    plans, first = record_plans(decoder), decoder.stream(PROMPTS[:1], COUNT)
    items = [next(first)]
    second = decoder.stream(PROMPTS[1:2], COUNT, do_sample=True, seed=1)
    next(second)
    assert decoder.generate(PROMPTS[2:], 4).tokens == [expected[2][:4]]
    assert [token for [new] in [*items, *first] for token in new] == expected[0]
    list(second)
    assert max(len(plan.decodes) for plan in plans) == 3
    assert second.result == decoder.generate(PROMPTS[1:2], COUNT, do_sample=True, seed=1)


@pytest.mark.parametrize("closes", [False, True])
def test_a_dropped_stream_frees_its_blocks(closes):
    decoder = load(checkpoint("llama"), max_batch_size=2, max_cache_tokens=1000)
    stream = decoder.stream(PROMPTS, 900)
    next(stream)
    assert scheduler_of(decoder).pool.held
    if closes:
        stream.close()
        assert next(stream, None) is None
    else:
        del stream
        gc.collect()
    plans = record_plans(decoder)
    assert decoder.generate(PROMPTS, 3).tokens == greedy(checkpoint("llama"), "cpu", 3)
    assert len(plans) < 10
    assert not (scheduler_of(decoder).pool.held or scheduler_of(decoder).waiting)


def test_threads_share_the_batch(capturing, device):
    decoder, start = capturing(checkpoint("llama")), threading.Barrier(6)
    plans = record_plans(decoder)

    def run(index):
        stream = decoder.stream([PROMPTS[index % 3]], 60)
        start.wait()
        return stream.finish().tokens[0] if index < 3 else [t for [new] in stream for t in new]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(6))) == greedy(checkpoint("llama"), device, 60) * 2
    assert max(len(plan.decodes) for plan in plans) > 1


def test_one_calls_overflow_spares_the_others():
    decoder, expected = load(checkpoint("llama")), greedy(checkpoint("llama"), "cpu", COUNT)
    unused = max(set(range(96)) - {*PROMPTS[0], *expected[0]})
    decoder.model.model.embed_tokens.weight[unused] = torch.nan
    stream = decoder.stream(PROMPTS[:1], COUNT)
    next(stream)
    for _ in range(2):  # The second time, nothing of the spoilt prompt may be in the cache.
        with pytest.raises(RuntimeError, match=r"prompts\[0\] hold NaN"):
            decoder.generate([[unused, *PROMPTS[2]]], COUNT)
    assert stream.finish().tokens == expected[:1]


def test_only_the_youngest_call_fails_when_a_step_runs_out_of_memory():
    decoder, expected = load(checkpoint("llama")), greedy(checkpoint("llama"), "cpu", COUNT)
    model = runner_of(decoder).model
    step = model.step

    def scarce_step(run, batch, *rest):
        if len(batch.slots) > 2:
            raise torch.OutOfMemoryError("simulated")
        step(run, batch, *rest)

    model.step, stream = scarce_step, decoder.stream(PROMPTS[:1], COUNT)
    next(stream)
    with pytest.raises(torch.OutOfMemoryError):
        decoder.generate(PROMPTS, COUNT)
    assert stream.finish().tokens == expected[:1]


def test_a_streamers_error_ends_its_requests():
    decoder = load(checkpoint("llama"), max_batch_size=1)
    streamer = mock.Mock(**{"put.side_effect": [None, None, KeyboardInterrupt]})
    with pytest.raises(KeyboardInterrupt) as _holds_the_frames:
        plain(decoder.model, PROMPTS[0], 500, custom_generate=decoder, streamer=streamer)
    plans = record_plans(decoder)
    decoder.generate(PROMPTS[:1], 2)
    assert len(plans) < 5


def test_latent_attention_does_not_pad_many_short_requests_to_a_long_one(monkeypatch):
    monkeypatch.setitem(engine_settings._PADDED_ENTRIES, "cpu", 1024)
    decoder = load(checkpoint("deepseek_v3"), chunk=2048)
    plans, prompts = record_plans(decoder), [[5] * 300, *([token] for token in range(1, 41))]
    tokens = decoder.generate(prompts, 3).tokens
    assert tokens[::20] == [plain(decoder.model, prompt, 3) for prompt in prompts[::20]]
    batches = [[sequence.request.index for sequence in plan.decodes] for plan in plans]
    assert max(len(batch) for batch in batches if 0 in batch) <= 5 < max(map(len, batches))


def test_a_stream_raises_once_its_model_has_moved(capturing):
    decoder = capturing(checkpoint("llama"))
    stream = decoder.stream(PROMPTS, COUNT)
    next(stream)
    weight = decoder.model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match="the model has since been moved"):
        next(stream)
    with pytest.raises(RuntimeError, match="it has failed"):
        next(stream)


def test_a_hook_cannot_call_its_own_decoder():
    decoder = load(checkpoint("llama"))
    hook = decoder.model.lm_head.register_forward_hook(lambda *_: decoder.generate([[1]], 1))
    with pytest.raises(RuntimeError, match="inside one of its own steps"):
        decoder.generate(PROMPTS, 2)
    hook.remove()
    assert decoder.generate(PROMPTS, 3).tokens == greedy(checkpoint("llama"), "cpu", 3)


def test_transformers_gets_whole_columns_from_a_batch_that_waits():
    decoder = load(checkpoint("llama"), max_batch_size=1)
    ids = torch.tensor([PROMPTS[2][:5], PROMPTS[0], PROMPTS[2][5:10]])
    inputs = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6}
    for streamer in (None, mock.Mock()):
        ours = decoder.model.generate(ids, **inputs, custom_generate=decoder, streamer=streamer)
        assert torch.equal(ours, decoder.model.generate(ids, **inputs))


@pytest.mark.parametrize(
    ("progress", "terminal", "shown"),
    [(True, False, True), (None, False, False), (None, True, True), (False, True, False)],
)
def test_the_progress_bar(monkeypatch, capsys, progress, terminal, shown):
    decoder = load(checkpoint("llama"))
    monkeypatch.setattr("mtp_ops.hf.decoder._PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    decoder.generate(PROMPTS, 3, progress=progress)
    assert ("3/3" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("limits", "error"),
    [
        ({"max_batch_size": 0}, ValueError),
        ({"max_batch_size": 10**9}, ValueError),
        ({"max_cache_tokens": 1.5}, TypeError),
        ({"enable_prefix_caching": "no"}, TypeError),
    ],
)
def test_bad_limits_are_named(limits, error):
    with pytest.raises(error, match=next(iter(limits))):
        load(checkpoint("llama"), **limits)


@functools.cache
def solo_text(proposer, prompt, count, seed):
    config = PROPOSERS[proposer]()
    decoder = load(checkpoint("llama"), enable_prefix_caching=False, **config)
    return decoder.generate([prompt], count, do_sample=seed is not None, seed=[seed]).tokens[0]


class SimulatedError(Exception):
    pass


prompts = st.builds(
    lambda prefix, last: (*prefix, last),
    st.sampled_from([[], PROMPTS[2], PROMPTS[2] + PROMPTS[2][:12]]),
    st.integers(1, 2),
)


class Calls(RuleBasedStateMachine):
    @initialize(
        proposer=st.sampled_from(list(PROPOSERS)),
        chunk=st.sampled_from([7, 64]),
        batch=st.integers(1, 4),
        tokens=st.sampled_from([56, 90, None]),
        ahead=st.booleans(),
    )
    def start(self, proposer, chunk, batch, tokens, ahead):
        limits = {"chunk": chunk, "max_batch_size": batch, "max_cache_tokens": tokens}
        self.decoder = load(checkpoint("llama"), **limits, **PROPOSERS[proposer]())
        set_capture(self.decoder, ahead)
        self.proposer, self.streams, self.faults = proposer, [], []
        model = runner_of(self.decoder).model
        layers = model._layers

        def faulty_layers(*args):
            if self.faults:
                raise self.faults.pop()
            return layers(*args)

        model._layers = faulty_layers

    @rule(
        batch=st.lists(prompts, min_size=1, max_size=3),
        count=st.sampled_from([1, 20]),
        seed=st.sampled_from([None, 5]),
    )
    def arrive(self, batch, count, seed):
        stream = self.decoder.stream(
            batch, count, do_sample=seed is not None, seed=[seed] * len(batch)
        )
        self.streams.append((stream, [solo_text(self.proposer, p, count, seed) for p in batch]))
        self.read(-1, 1)

    @precondition(lambda self: self.streams)
    @rule(which=st.integers(0, 9), items=st.integers(1, 12))
    def read(self, which, items):
        stream, expected = self.streams[which := which % len(self.streams)]
        try:
            has_ended = any(next(stream, None) is None for _ in range(items))
        except (SimulatedError, KeyboardInterrupt):
            del self.streams[which]
            return
        for text, whole in zip(stream.result.tokens, expected, strict=True):
            assert text == (whole if has_ended else whole[: len(text)])
        if has_ended:
            del self.streams[which]

    @precondition(lambda self: self.streams)
    @rule(which=st.integers(0, 9))
    def drop(self, which):
        self.streams.pop(which % len(self.streams))[0].close()

    @rule(error=st.sampled_from([SimulatedError, KeyboardInterrupt]))
    def fail(self, error):
        self.faults[:] = [error()]

    def teardown(self):
        if hasattr(self, "decoder"):
            self.faults.clear()
            while self.streams:
                self.read(0, 100)
            assert self.decoder.generate([[1]], 20).tokens == [
                solo_text(self.proposer, (1,), 20, None)
            ]
            assert not scheduler_of(self.decoder).pool.held


@pytest.mark.usefixtures("capturing")
@pytest.mark.parametrize("device", ["cpu"])
def test_any_mix_of_calls_gives_each_its_solo_text(device):
    run_state_machine_as_test(Calls, settings=settings(stateful_step_count=10))


@pytest.mark.parametrize(
    ("gib", "asked", "expected"), [(20, None, 8192), (5, None, 2048), (5, 4096, 4096)]
)
def test_a_prefill_is_shorter_where_memory_is_scarce(monkeypatch, gib, asked, expected):
    monkeypatch.setattr("mtp_ops.engine.settings.available_bytes", lambda device: gib << 30)
    monkeypatch.setattr(
        EngineSettings, "prefill_tokens", as_on_a_gpu(EngineSettings.prefill_tokens)
    )
    decoder = SpeculativeDecoder.from_pretrained(
        checkpoint("llama"), device="cpu", prefill_chunk_size=asked
    )
    assert decoder._engine()._scheduling.max_prefill_tokens == expected


def as_on_a_gpu(method):
    return lambda settings, device, *rest: method(settings, torch.device("cuda"), *rest)
