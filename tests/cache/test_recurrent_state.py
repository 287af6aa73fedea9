"""A recurrent state follows the accepted tokens of its own request, and nothing else."""

import functools

import pytest
import releases
import torch
from checkpoints import PROMPTS, load, plain
from engines import Detour, Script, resumed_in, runner_of, scheduler_of
from transformers import AutoModelForCausalLM

from mtp_ops.cache.recurrent import RecurrentCache

COUNT = 14
LONG = PROMPTS[2] * 3 + PROMPTS[2][::-1]  # It spans two chunks of the prefill's recurrence.
TREE = [[0], [1], [0, 0], [1, 0], [1, 1], [1, 1, 0]]


def folder(family="qwen3_5_text"):
    return releases.release(family)[0]


@functools.cache
def plain_model(device, family="qwen3_5_text"):
    return AutoModelForCausalLM.from_pretrained(folder(family)).to(device)


def texts(device, prompts, count=COUNT, family="qwen3_5_text"):
    return [plain(plain_model(device, family), prompt, count) for prompt in prompts]


def states_of(decoder):
    return runner_of(decoder).model.cache._caches[RecurrentCache]


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_every_count_of_accepted_drafts(capturing, device, family):
    prompts = [*PROMPTS, LONG]
    expected, decoder = texts(device, prompts, 24, family), capturing(folder(family))
    script, counts = Script(decoder), set()
    for wrong in (0.0, 0.35, 1.0):
        script.follow(prompts, expected, wrong)
        result = decoder.generate(prompts, 24, record_trees=True)
        assert result.tokens == expected
        counts |= {len(step.accepted_nodes) for steps in result.trees for step in steps}
    assert counts == {1, 2, 3, 4}


def test_every_path_of_a_tree(capturing, device):
    expected, decoder = texts(device, PROMPTS, 20), capturing(folder(), eagle_choices=TREE)
    script = Detour(decoder, wander=False).follow(PROMPTS, expected)
    for goal in range(len(TREE) + 1):
        script.goal.fill_(goal)
        result = decoder.generate(PROMPTS, COUNT, record_trees=True)
        assert result.tokens == [text[:COUNT] for text in expected]
        assert result.trees[0][0].accepted_nodes[-1] == len(TREE) - goal


@pytest.mark.parametrize("chunk", [1, 7, 2048])
def test_no_state_passes_between_chunks_of_other_prompts_or_to_a_slots_next_request(
    capturing, device, chunk
):
    decoder = capturing(folder(), chunk=chunk, max_batch_size=3, enable_prefix_caching=False)
    prompts, limits = [*PROMPTS, [4, 4], PROMPTS[2][::-1], [9]], [9, 2, 5, 1, 6, 8]
    expected = [text[:limit] for text, limit in zip(texts(device, prompts, 9), limits, strict=True)]
    assert decoder.generate(prompts, limits).tokens == expected
    for tensors in states_of(decoder)._tensors:
        tensors[0].fill_(torch.nan)
    assert decoder.generate(prompts, limits).tokens == expected


@pytest.mark.parametrize("caching", [False, True])
def test_a_preempted_request_goes_on_with_its_text(capturing, device, caching):
    decoder = capturing(folder(), max_cache_tokens=100, enable_prefix_caching=caching)
    prompts, resumed = [PROMPTS[0], PROMPTS[2]], resumed_in(decoder)
    assert decoder.generate(prompts, 60).tokens == texts(device, prompts, 60)
    assert resumed


def test_a_convolution_of_one_tap_keeps_no_inputs(tmp_path):
    releases.write(releases.CONFIGS["qwen3_5_text"] | {"linear_conv_kernel_dim": 1}, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = [plain(model, prompt, COUNT, use_cache=False) for prompt in PROMPTS]
    assert load(tmp_path).generate(PROMPTS, COUNT).tokens == expected


def test_a_next_turn_and_a_system_prompt_start_from_snapshots(capturing, device):
    decoder = capturing(folder())

    def cached_tokens(prompts):
        result = decoder.generate(prompts, 8)
        assert result.tokens == texts(device, prompts, 8)
        return result.stats.cached_prompt_tokens

    assert cached_tokens([LONG]) == 0
    assert cached_tokens([[*LONG, *texts(device, [LONG], 8)[0], 7]]) == 80
    # The first of these is the first to part from the known prompt, so it takes the snapshot.
    assert cached_tokens([[*LONG[:40], token, *PROMPTS[2]] for token in (11, 12, 13)]) == 2 * 32
    assert not scheduler_of(decoder).prefixes.snapshots.held

    decoder.model.model.layers[0].linear_attn.dt_bias.data += 1
    decoder.generate([LONG], 1)
    assert decoder.last_stats.cached_prompt_tokens == 0


def test_a_next_turn_may_drop_the_end_of_the_prompt():
    """Qwen's template ends a prompt with a thinking block, and leaves that out of the history."""
    decoder = load(folder(), chunk=2048)
    for length in range(48, 64):
        prompt = [length, *LONG[:length]]
        decoder.generate([prompt], 1)
        stats = decoder.generate([[*prompt[:-4], *[11] * 9]], 1).stats
        assert stats.cached_prompt_tokens >= 32


@pytest.mark.slow
def test_in_bf16_a_state_does_not_drift_over_many_steps(capturing, device, tmp_path):
    """Heads have the released size, so that a GPU runs the kernels."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    releases.write(releases.CONFIGS["qwen3_5_text"] | sizes, tmp_path)
    # Relaxed acceptance lets about half of the drafts pass, since the thinking never ends.
    decoder = capturing(
        tmp_path, dtype="bf16", use_relaxed_acceptance_for_thinking=True, relaxed_topk=48,
        relaxed_delta=1.0, begin_thinking_phase_token=PROMPTS[0][0], end_thinking_phase_token=10,
    )  # fmt: skip
    decoder.model.lm_head.weight[10] = 0
    count = 4000 if device == "cuda" else 300
    result = decoder.generate(PROMPTS[:1], count)
    stepped = states_of(decoder)._tensors[0][0][0].clone()
    assert 1.3 < result.stats.tokens_per_step < 3

    # The last step may have accepted more than was wanted, so the slot's length says how far it is.
    length = int(runner_of(decoder).model.states.lengths[0])
    text = PROMPTS[0] + decoder.generate(PROMPTS[:1], count + 8).tokens[0]
    decoder.generate([text[:length]], 1)
    prefilled = states_of(decoder)._tensors[0][0][0]
    assert (stepped - prefilled).norm() < 0.02 * prefilled.norm()


def test_states_take_memory_only_for_the_slots_in_use():
    decoder = load(folder())
    for prompts, slots in ((PROMPTS[:1], 2), (PROMPTS * 2, 6)):
        decoder.generate(prompts, 2)
        assert len(states_of(decoder)._tensors[0][0]) == slots


def test_a_state_that_overflows_raises():
    decoder = load(folder())
    decoder.model.model.layers[0].linear_attn.in_proj_qkv.weight[3, 5] = torch.nan
    with pytest.raises(RuntimeError, match="hold NaN or infinity"):
        decoder.generate(PROMPTS, 2)


def test_hooks_in_a_recurrent_layer_run_or_are_refused():
    decoder = load(folder())
    layer = decoder.model.model.layers[0]
    for part in (layer.mlp, layer.linear_attn.in_proj_z):
        part.register_forward_hook(lambda _, x, y: -y)
        assert decoder.generate(PROMPTS[:1], 8).tokens == [plain(decoder.model, PROMPTS[0], 8)]
    for part in (layer, layer.linear_attn, layer.linear_attn.conv1d):
        hook = part.register_forward_hook(lambda *_: None)
        with pytest.raises(ValueError, match="has a hook, which the decoder cannot run"):
            decoder.generate(PROMPTS[:1], 8)
        hook.remove()
    decoder.model.model.layers[0] = torch.nn.Sequential(layer)
    with pytest.raises(ValueError, match="cannot run inside a Sequential"):
        decoder.generate(PROMPTS[:1], 8)
