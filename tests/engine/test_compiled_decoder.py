"""The decoder through the backend, and under CUDA graphs."""

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load, plain
from engines import Script, finish_by_replays, graphs_of

import compile_passes
from mtp_ops.engine import model_runner
from mtp_ops.runtime.compiling import StepCompiler

COUNT = 14
WIDE = {"hidden_size": 512, "intermediate_size": 1024}  # so that the layers' projections stream


def compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.cuda)


@pytest.mark.parametrize(
    ("device", "family", "modules"),
    [
        ("cpu", "llama", 1),
        on_gpu("llama", 1),
        on_gpu("qwen3", 2),
        on_gpu("deepseek_v3", 1),
        on_gpu("glm4_moe", 2),
    ],
)
def test_text_and_drafts_with_one_compilation_of_each_part(monkeypatch, device, family, modules):
    monkeypatch.setattr(model_runner, "MIN_TABLE_WIDTH", 2)
    folder = checkpoint(family, modules)
    expected = greedy(folder, device, COUNT)
    decoder, eager = load(folder, device, compile=True), load(folder, device)
    scripts = [Script(each).follow(PROMPTS, expected, 0.3) for each in (decoder, eager)]
    with compile_passes.record() as report:
        assert decoder.generate(PROMPTS, COUNT).tokens == expected
    assert {"eh_proj", "lm_head_argmax"} <= report.fusions.keys()
    assert not report.misses
    if device == "cpu":  # a GPU runs a step ahead
        eager.generate(PROMPTS, COUNT)
        assert torch.equal(scripts[0].real_drafts[:3], scripts[1].real_drafts[:3])

    before = compilations()
    prompts = [PROMPTS[2] * 3, *PROMPTS, [4, 4]]
    assert decoder.generate(prompts, 5).tokens == [plain(decoder.model, p, 5) for p in prompts]
    for lengths in ([1, 1], [2, 15], [17, 130]):
        decoder.generate([[9] * length for length in lengths], [3, 9])
    assert compilations() == before


def test_a_layer_with_a_hook_does_not_share_a_compilation():
    def part(layer, hidden):
        return layer(hidden)

    run, hidden = StepCompiler({}, on_gpu=False), torch.ones(2, 4)
    layers = [torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(2)]
    layers[1][0].register_forward_hook(lambda _, x, y: y[:, :1])
    for layer in layers:
        torch.testing.assert_close(run(part, layer, hidden), layer(hidden))


@pytest.mark.cuda
@pytest.mark.parametrize("vanilla", [False, True])
@pytest.mark.parametrize("mode", ["greedy", "sampled", "relaxed"])
def test_a_replay_is_the_eager_step_and_never_waits(mode, vanilla):
    config = {"use_mtp_vanilla": vanilla}
    if mode == "relaxed":
        config |= {
            "use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 40, "relaxed_delta": 0.5,
            "begin_thinking_phase_token": 9, "end_thinking_phase_token": 10,
        }  # fmt: skip
    settings = {"do_sample": True, "top_k": 20, "seed": 1} if mode == "sampled" else {}
    decoder = load(checkpoint("llama"), "cuda", compile=True, enable_prefix_caching=False, **config)
    expected = load(checkpoint("llama"), "cuda", **config).generate(PROMPTS, 70, **settings)
    assert decoder.generate(PROMPTS, 70, **settings) == expected

    assert finish_by_replays(decoder, decoder.stream(PROMPTS, 70, **settings)) == expected


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("qwen2", torch.bfloat16, WIDE),
        ("llama", torch.float16, WIDE | {"num_attention_heads": 8}),
        (
            "deepseek_v3",
            torch.bfloat16,
            WIDE | {"q_lora_rank": 512, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
        ),
        ("glm4_moe", torch.bfloat16, WIDE | {"head_dim": 128}),
    ],
)
def test_16_bit_text_differs_only_at_near_ties(family, dtype, settings):
    if "_" in family:  # every expert is used, or a near tie in a router would change the logits
        settings = settings | {"num_experts_per_tok": 4, "first_k_dense_replace": 0}
    folder = checkpoint(family, **settings)
    decoder = load(folder, "cuda", compile=True, dtype=dtype)
    Script(decoder).follow(PROMPTS, greedy(folder, "cuda", 30), 0.2)
    with compile_passes.record() as report:
        result = decoder.generate(PROMPTS, 30)
    assert graphs_of(decoder)
    assert result.stats.tokens_per_step > 1
    assert ("linear" in report.fusions) == (torch.cuda.get_device_capability() == (9, 0))
    exact = decoder.model.float()
    for prompt, tokens in zip(PROMPTS, result.tokens, strict=True):
        logits = exact(torch.tensor([prompt + tokens], device="cuda")).logits[
            0, len(prompt) - 1 : -1
        ]
        assert (logits.amax(1) - logits[range(30), tokens]).max() < 16 * torch.finfo(dtype).eps
