"""`generate_batch` after `accelerate`, against transformers' own."""

import copy
import dataclasses
import pickle

import pytest
import torch
from accelerated import COUNT, IDS, OWN_LOOP, fast, load, served, text
from checkpoints import PROMPTS, checkpoint, greedy
from transformers import ContinuousBatchingConfig, GenerationConfig

from mtp_ops import undo_accelerate

INPUTS = [*PROMPTS, [0, 0, 7, 0]]  # The last has the pad id as text.


def batch(model, batching=None, arguments=None, **settings):
    """Left alone, transformers would size its cache by the machine's memory."""
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64, **batching or {})
    config = GenerationConfig(**{"max_new_tokens": COUNT} | settings)
    return model.generate_batch(INPUTS, config, batching, **arguments or {})


def tokens(outputs):
    return [each.generated_tokens for each in outputs.values()]


def without_times(outputs):
    return [
        (name, dataclasses.replace(each, created_time=0, lifespan=(0, 0)))
        for name, each in outputs.items()
    ]


@pytest.mark.compat
@pytest.mark.parametrize("case", ["plain", "stop ids", "dropped penalty", "suppressed", "keyword"])
def test_it_returns_what_transformers_does(case):
    texts = greedy(checkpoint("llama"), "cpu", COUNT)
    settings = {
        "plain": {},
        "stop ids": {"eos_token_id": [texts[0][3], texts[1][0]]},
        "dropped penalty": {"repetition_penalty": 5.0},
        "suppressed": {"suppress_tokens": texts[0][:2]},
        "keyword": {"arguments": {"max_new_tokens": 3}},
    }[case]
    model = load()
    model.generation_config.suppress_tokens = texts[2][:1]  # A given config replaces the model's.
    expected = batch(model, **settings)
    assert (tokens(expected)[:3] == texts) == (case in ("plain", "dropped penalty"))
    ours = served(fast(model), lambda: batch(model, **settings))
    assert without_times(ours) == without_times(expected)


def test_the_models_own_config_and_no_inputs():
    model = fast(load())
    model.generation_config.max_new_tokens = COUNT
    ours = served(model, lambda: model.generate_batch(inputs=PROMPTS))
    assert tokens(ours) == greedy(checkpoint("llama"), "cpu", COUNT)
    assert model.generate_batch([]) == {}


def test_log_probabilities_and_times():
    model, settings = load(), ({"return_logprobs": True}, {"record_timestamps": True})
    expected = batch(model, *settings)
    for name, ours in served(fast(model), lambda: batch(model, *settings)).items():
        assert ours.generated_tokens == expected[name].generated_tokens
        assert ours.logprobs == pytest.approx(expected[name].logprobs, abs=1e-4)
        times = [ours.created_time, ours.lifespan[0], *ours.timestamps, ours.lifespan[1]]
        assert len(ours.timestamps) == COUNT and times == sorted(times)


def test_samples_follow_the_filters_and_the_seed():
    model = fast(load())

    def sample(seed, **filters):
        return tokens(
            served(model, lambda: batch(model, {"seed": seed}, do_sample=True, **filters))
        )

    assert sample(1) == sample(1) != sample(2)
    assert sample(1, top_k=1) == sample(1, temperature=1e-5) == tokens(batch(model)) != sample(1)


@pytest.mark.compat
@pytest.mark.filterwarnings("ignore:.*num_return_sequences needs transformers")
def test_several_sequences_have_transformers_names_and_order():
    settings = {"do_sample": True, "top_k": 1, "num_return_sequences": 3}
    assert without_times(batch(fast(load()), **settings)) == without_times(
        batch(load(), **settings)
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_new_tokens": None, "eos_token_id": list(range(48))}, "no max_new_tokens"),
        ({"batching": {"return_logprobs": True}, "suppress_tokens": [3]}, "log-probabilities"),
        ({"arguments": {"persistent_manager": True}}, "persistent manager"),
    ],
)
def test_what_the_decoder_cannot_do_runs_transformers_loop_and_says_so_once(settings, reason):
    plain, model = load(), fast(load())
    with pytest.warns(RuntimeWarning, match=f"generate_batch {OWN_LOOP}.*{reason}") as caught:
        for _ in range(2):
            assert without_times(batch(model, **settings)) == without_times(
                batch(plain, **settings)
            )
    assert sum(OWN_LOOP in str(each.message) for each in caught) == 1
    for each in (plain, model):
        each.destroy_cached_continuous_batching_manager()
    assert served(model, lambda: text(model)) == text(plain)


def test_a_paged_generate_reaches_the_decoder():
    model = fast(load())
    assert served(model, lambda: text(model, cache_implementation="paged")) == [text(load())]


def test_one_of_the_models_own_is_kept_and_comes_back():
    model = load()
    model.generate_batch = own = lambda inputs: inputs
    with pytest.warns(RuntimeWarning, match="a generate_batch of its own"):
        assert fast(model).generate_batch(IDS) is IDS
    assert undo_accelerate(model).generate_batch is own


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights_until_that_is_undone(duplicate):
    model = fast(load())
    expected, twin = tokens(batch(model)), duplicate(model)
    torch.neg_(twin.lm_head.weight)
    changed = tokens(served(twin, lambda: batch(twin)))
    assert "generate_batch" not in vars(undo_accelerate(twin))
    assert changed == tokens(batch(twin)) != expected
    assert tokens(served(model, lambda: batch(model))) == expected
