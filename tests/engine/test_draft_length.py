"""The adaptive draft length: its choices under given costs, and the engine under any choices."""

import itertools
import random

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load, plain
from engines import PROPOSERS, Script, finish_by_replays, runner_of, steer
from quantized_models import load_as
from releases import release

import compile_passes
from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.engine.draft_length import AdaptiveLength
from mtp_ops.engine.plan import Plan, SchedulerConfig, Sequence
from mtp_ops.engine.request import GREEDY, Acceptance, Request
from mtp_ops.spec_decode.step_cost import StepCost, Weights

CHAINS = [name for name in PROPOSERS if name not in ("none", "eagle tree")]
MOST = 7


class Costs:
    """The weights take 1 to read, and ``ridge`` tokens take as long to compute."""

    def __init__(self, ridge, drafter, rests=False):
        self.ridge, self.drafter, self.rests = ridge, drafter, rests

    def checking(self, requests, drafts):
        return 1 + requests * (1 + drafts) / self.ridge

    def sampling(self, sorts):
        return sorts

    def catching_up(self, tokens):
        return self.rests * self.drafter * self.checking(tokens, 0)

    def drafting(self, requests, depth):
        return depth * self.drafter * self.checking(requests, 0)


def simulate(costs, requests, rate_at, steps=300, sampling=None, **options):
    """Returns the tokens in a unit of time, and each step's lengths."""
    rule, draw = AdaptiveLength(MOST, costs, 0, 0, **options), random.Random(0).random
    config = SchedulerConfig(requests, 16, 16, MOST + 1, 2 * MOST + 1, 1, False)
    batch = [Sequence(Request([0], 10**6, sampling=sampling), config) for _ in range(requests)]
    tokens, time, lengths = 0, 0, []
    for step in range(steps):
        plan = Plan(decodes=batch)
        plan.set_lengths(rule.choose(plan))
        checked, drafted = plan.lengths
        for sequence, in_hand in plan.drafts_in_hand.items():
            right = next((i for i in range(in_hand) if draw() >= rate_at(step)), in_hand)
            trials = min(min(right, checked) + 1, in_hand)
            rule.note(sequence.request.acceptance, min(right, trials), trials)
            sequence.planned_steps += 1
            tokens += 1 + min(right, checked)
        time += costs.checking(requests, checked) + costs.drafting(requests, drafted)
        lengths.append(plan.lengths)
    return tokens / time, lengths


@pytest.mark.parametrize("requests", [1, 8, 128])
@pytest.mark.parametrize("costs", [Costs(150, 0.06), Costs(8, 0.2), Costs(8, 0)])
@pytest.mark.parametrize(("rate", "share"), [(0, 0.97), (0.3, 0.93), (0.7, 0.93), (0.95, 0.93)])
@pytest.mark.many_cases
def test_it_comes_near_the_best_fixed_length(requests, costs, rate, share):
    def tokens(length):
        return sum(rate**place for place in range(length + 1)) * requests

    best = max(
        tokens(n) / (costs.checking(requests, n) + costs.drafting(requests, n))
        for n in range(MOST + 1)
    )
    assert (
        simulate(costs, requests, lambda step: rate, steps=200 + 3000 // requests)[0] > share * best
    )


@pytest.mark.parametrize("requests", [1, 8])
@pytest.mark.parametrize(("drafter", "delay"), [(0.2, 64), (0, 8)])
def test_drafting_stops_and_comes_back(requests, drafter, delay):
    _, lengths = simulate(Costs(8, drafter), requests, lambda step: not 50 <= step < 200)
    assert min(lengths[49].checked, lengths[-1].checked) >= 5
    assert not any(each.checked for each in lengths[110:200])
    assert lengths[200 + delay].checked > 0


def test_trials_grow_rare_only_where_catching_up_is_dear():
    def gaps(requests):
        _, lengths = simulate(Costs(150, 0.1, rests=True), requests, lambda step: 0, steps=1400)
        trials = [step for step, each in enumerate(lengths) if each.drafted]
        return [later - step for step, later in itertools.pairwise(trials) if step > 40]

    assert set(gaps(1)) == {65}
    first, *later = gaps(128)
    assert 120 < first < 512 and later == [513, 513]


def test_a_few_woken_requests_bring_drafts_back_for_all():
    costs, turn = Costs(150, 0.1, rests=True), 300
    _, lengths = simulate(costs, 32, lambda step: step >= turn, turn + 250, wakes_in_part=True)
    assert not any(each.checked for each in lengths[5:turn]) and lengths[-1].checked >= 5


def test_a_large_batch_drops_useless_drafts_after_one_step():
    _, lengths = simulate(Costs(600, 0.06), 128, lambda step: 0, steps=10)
    assert [each.checked > 0 for each in lengths] == [False, True, *[False] * 8]


def test_a_larger_batch_checks_fewer():
    last = [simulate(Costs(150, 0.06), n, lambda step: 0.7)[1][-20:] for n in (2, 32, 256)]
    few, some, many = (sum(each.checked for each in lengths) for lengths in last)
    assert few > some > many


def test_the_requests_that_gain_least_count_most():
    def checked(*rates):
        config = SchedulerConfig(2, 16, 16, MOST + 1, 2 * MOST + 1, 1, False)
        batch = [Sequence(Request([0], 99), config) for _ in rates]
        for sequence, rate in zip(batch, rates, strict=True):
            sequence.request.acceptance = Acceptance(rate * 1000, 1000, 0)
            sequence.drafts = MOST
        return AdaptiveLength(MOST, Costs(8, 0), 0, 0).choose(Plan(decodes=batch)).checked

    assert checked(0, 1) <= 1 < checked(0.8, 0.8) < checked(1, 1)


def test_rows_that_must_be_sorted_count_against_drafts():
    def checked(**filters):
        _, lengths = simulate(Costs(150, 0.06), 8, lambda _: 0.5, 50, GREEDY._replace(**filters))
        return lengths[-1].checked

    assert checked(top_p=0.9) == 0 < checked(top_p=0.9, top_k=20) == checked()


@pytest.mark.parametrize("proposer", CHAINS)
def test_steps_without_drafts_leave_the_drafter_as_it_would_be(proposer):
    def drafts_by_length(decoder):
        script, seen = Script(decoder).follow(PROMPTS[2:], expected, 0.3), {}
        stream = decoder.stream(PROMPTS[2:], 60)
        script.real_drafts[:] = -1
        for _ in stream:
            [reply] = stream.result.tokens
            if len(reply) < 60 and script.real_drafts[0, -1] >= 0:
                seen[len(reply)] = script.real_drafts[0].tolist()
            script.real_drafts[:] = -1
        assert stream.result.tokens == expected
        return seen

    expected, folder = greedy(checkpoint("llama"), "cpu", 60)[2:], checkpoint("llama")
    fixed = drafts_by_length(load(folder, **PROPOSERS[proposer]()))
    adaptive = load(folder, adaptive_draft_len=True, **PROPOSERS[proposer]())
    steered = drafts_by_length(steer(adaptive, [3, 0, 0, 0, 3, 3, 1, 3, 2, 0]))
    shared = fixed.keys() & steered.keys()
    assert len(shared) > 4 and all(fixed[n] == steered[n] for n in shared)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "seed": 2, "top_k": 9, "frequency_penalty": 0.5, "logprobs": 2},
        {"no_repeat_ngram_size": 2},
    ],
)
def test_no_length_changes_the_text(capturing, family, settings):
    folder = release(family)[0]
    expected = capturing(folder, 0).generate(PROMPTS, 30, **settings)
    decoder = steer(
        capturing(folder, adaptive_draft_len=True, max_batch_size=2), [3, 2, 0, 1, 3, 3, 0]
    )
    Script(decoder).follow(PROMPTS, expected.tokens, 0.2)
    result = decoder.generate(PROMPTS, 30, record_trees=True, **settings)
    assert result.tokens == expected.tokens and result.stats.tokens_per_step > 1.2
    torch.testing.assert_close(result.logprobs, expected.logprobs, rtol=0, atol=1e-4)
    sizes = [len(tree.tokens) for trees in result.trees for tree in trees]
    assert set(sizes) == {1, 2, 3, 4}
    assert result.stats.drafts_per_step == pytest.approx(sum(sizes) / len(sizes) - 1)


def priced(decoder):
    """A tiny model's time is all overhead, so this gives it a large one's costs on a CPU."""
    decoder._engine()._lengths = AdaptiveLength(3, Costs(8, 0.2), 0, 0)
    return decoder


def test_a_decoder_stops_drafting_and_starts_again(capturing, device):
    decoder = priced(capturing(checkpoint("llama"), adaptive_draft_len=True))
    [text] = greedy(checkpoint("llama"), device, 220, (tuple(PROMPTS[0]),))
    garbled = [token + (40 <= place < 140) for place, token in enumerate(text)]
    Script(decoder).follow(PROMPTS, [garbled])
    result = decoder.generate(PROMPTS[:1], 220, record_trees=True)
    assert result.tokens == [text]
    sizes = [len(tree.tokens) for tree in result.trees[0]]
    assert sizes[5] == sizes[-1] == 4 and sizes[40:100] == [1] * 60


def test_the_same_call_takes_the_same_steps(capturing):
    decoder = priced(capturing(checkpoint("llama"), adaptive_draft_len=True))
    script = Script(decoder)

    def call(wrong):
        script.follow(PROMPTS, greedy(checkpoint("llama"), "cpu", 40), wrong)
        return decoder.generate(PROMPTS, 40, record_trees=True)

    first = call(0.3)
    assert call(1) != first and call(0.3) == first and call(0) != first and call(0.3) == first


def test_only_a_drafter_with_weights_is_called_useless(recwarn):
    prompts = [[token] for token in range(1, 20)]
    settings = {"max_new_tokens": 30, "repetition_penalty": 100}
    load(checkpoint("llama"), decoding_type="NGram").generate(prompts, **settings)
    assert not [each for each in recwarn if "near zero" in str(each.message)]
    with pytest.warns(RuntimeWarning, match="near zero"):
        priced(load(checkpoint("llama"), adaptive_draft_len=True)).generate(prompts, **settings)


def test_the_costs_count_packed_weights_and_chosen_experts():

    def layers_of(folder, **options):
        decoder = SpeculativeDecoder.from_pretrained(folder, compile=False, **options)
        return StepCost(runner_of(decoder).model.proposer, 1)._layers

    folder = checkpoint("glm4_moe", hidden_size=128, moe_intermediate_size=128)
    floats, packed = layers_of(folder), layers_of(folder, quantization="fp8")
    assert floats.routed_values == 4 * 3 * 128 * 128 == floats.routed_bytes / 4
    assert (floats.expert_share, floats.layers) == (0.5, 2)
    assert (packed.dense_values, packed.routed_values) == (
        floats.dense_values,
        floats.routed_values,
    )
    assert packed.routed_bytes < floats.routed_bytes / 3

    reading = StepCost(runner_of(load(folder)).model.proposer, 1)._device._replace(
        layer_overhead=0, product_time=0, repacking=0
    )
    assert [Weights(1, 10, 5, 80, 40, 0.5).time(reading, n) for n in (1, 2, 3)] == [50, 70, 80]


@pytest.mark.slow
@pytest.mark.codegen_optional
@pytest.mark.parametrize("proposer", CHAINS)
def test_lengths_from_two_share_their_compilations(device, proposer):
    counters, folder = torch._dynamo.utils.counters["stats"], checkpoint("llama")
    decoder = load(folder, device, compile=True, adaptive_draft_len=True, **PROPOSERS[proposer]())
    expected = [plain(decoder.model, prompt, 20) for prompt in PROMPTS]
    assert steer(decoder, [3, 3, 0, 0, 1, 1, 2, 2]).generate(PROMPTS, 20).tokens == expected
    before = counters["unique_graphs"]
    assert steer(decoder, [2, 3, 1, 0, 3, 0, 2]).generate(PROMPTS, 20).tokens == expected
    assert counters["unique_graphs"] == before


@pytest.mark.slow
@pytest.mark.codegen_optional
def test_projections_and_heads_still_fuse(device):
    def fused(**settings):
        config = SpeculativeConfig(max_draft_len=3, **settings)
        decoder = load_as("fp8", folder, device, True, config, dtype="bf16")
        if settings:
            steer(decoder, [3, 2, 1, 0])
        with compile_passes.record() as report:
            decoder.generate(PROMPTS, 8)
        return report.fusions.keys(), {str(miss) for miss in report.misses}

    folder = checkpoint("llama", hidden_size=512, intermediate_size=1024)
    fusions, misses = fused(adaptive_draft_len=True)
    assert {"linear", "eh_proj", "lm_head_argmax"} <= fusions
    torch._dynamo.reset()
    assert misses == fused()[1]


@pytest.mark.cuda
@pytest.mark.parametrize("proposer", CHAINS)
def test_every_length_is_replayed_and_never_waits(proposer):
    settings = {"adaptive_draft_len": True, "enable_prefix_caching": False} | PROPOSERS[proposer]()
    decoder, depths = load(checkpoint("llama"), "cuda", compile=True, **settings), [3, 3, 0, 1, 2]
    expected = steer(decoder, depths).generate(PROMPTS, 40)
    assert expected.tokens == greedy(checkpoint("llama"), "cuda", 40)
    assert finish_by_replays(decoder, steer(decoder, depths).stream(PROMPTS, 40)) == expected
