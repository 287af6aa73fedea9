"""``torch.topk`` along wide rows, through the backend."""

import oracle
import pytest
import topk_cases as cases
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import compile_passes
from compile_passes.passes.topk import MIN_WIDTH

pytestmark = pytest.mark.codegen_optional


def run(function, *inputs, **settings):
    with compile_passes.record() as report:
        results = torch.compile(function, backend="mtp", fullgraph=True, **settings)(*inputs)
    return results, report


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.topk(512),
        lambda x: torch.topk(x * 2, k=7, dim=2),
        lambda x: x[:, -1, 1:].topk(100).indices.int(),
        lambda x: x.transpose(0, 1).topk(3).values,
        lambda x: x[0, 0].topk(MIN_WIDTH + 1),
    ],
)
def test_spellings(device, function):
    scores = torch.rand(2, 3, MIN_WIDTH + 1, device=device).argsort().float()
    results, report = run(function, scores)
    assert (report.fusions, report.misses) == ({"topk": 1}, [])
    oracle.assert_same(results, function(scores))


@pytest.mark.codegen
@pytest.mark.parametrize("is_sorted", [True, False])
def test_ties_go_to_the_lowest_columns(device, is_sorted):
    scores = cases.rows.draw("10 + 0.1 g", 3, 9000, torch.bfloat16, "cpu")
    (values, columns), _ = run(lambda x: x.topk(512, sorted=is_sorted), scores.to(device))
    expected = cases.stable_best(scores, 512)
    assert torch.equal(columns.cpu(), expected if is_sorted else expected.sort().values)
    assert torch.equal(values.cpu(), scores.gather(1, columns.cpu()))


@pytest.mark.compat
def test_a_row_that_starts_short_and_grows(device):
    def select(scores):
        return scores.topk(min(64, scores.shape[-1]))

    compiled = torch.compile(select, backend="mtp", fullgraph=True, dynamic=True)
    with compile_passes.record() as report:
        for width in (20, 64, 65, 5000):
            scores = torch.rand(2, width, device=device).argsort().float()
            oracle.assert_same(compiled(scores), select(scores))
    assert set(report.fusions) == {"topk"}


@pytest.mark.parametrize(("k", "fusions"), [(32, {}), (33, {"topk": 1})])
def test_a_small_k_of_a_dynamic_width_is_taken_for_a_router(k, fusions):
    def select(scores):
        return scores.topk(32) if k == 32 else scores.topk(33)  # so that k stays a constant

    assert run(select, torch.randn(5, 256), dynamic=True)[1].fusions == fusions


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.topk(5, largest=False), "the smallest"),
        (lambda x: x.T.topk(5, dim=0), "not along the last dimension"),
        (lambda x: x.double().topk(5), "float64"),
        (lambda x: x.topk(4097), "k is above 4096"),
        (lambda x: x[:, : MIN_WIDTH - 1].topk(8), None),
        (lambda x: x[0, 0].topk(1), None),
    ],
)
def test_what_is_left_to_torch(function, reason):
    scores = torch.rand(2, 5000).argsort().float()
    results, report = run(function, scores)
    oracle.assert_same(results, function(scores))
    assert not report.fusions
    assert reason in report.misses[0] if reason else not report.misses


_COMMON = {
    "vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "moe_intermediate_size": 16, "n_routed_experts": 8, "num_experts_per_tok": 2, "q_lora_rank": 16,
    "index_n_heads": 8, "index_head_dim": 16, "index_topk": 64, "initializer_range": 0.3,
}  # fmt: skip
MODELS = {
    "deepseek_v32": {
        "num_key_value_heads": 2, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1,
        "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8,
    },
    "deepseek_v4": {
        "head_dim": 16, "o_groups": 1, "o_lora_rank": 16, "mlp_layer_types": ["moe"],
        "layer_types": ["compressed_sparse_attention"],
    },
}  # fmt: skip


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("family", "ratio"),
    [("deepseek_v32", 1), pytest.param("deepseek_v4", 4, marks=pytest.mark.slow)],
)
def test_transformers_indexers_are_rewritten_and_routers_are_not(device, family, ratio, dynamic):
    config = AutoConfig.for_model(family, **_COMMON, **MODELS[family])
    models = [AutoModelForCausalLM.from_config(config).to(device).eval() for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    [layer] = models[1].model.layers
    [indexer] = (part for part in layer.modules() if type(part).__name__.endswith("Indexer"))
    ids = torch.randint(64, (1, MIN_WIDTH * ratio + 10), device=device)
    caches = [None, None]
    for chunk in ids[:, :-2].split(1024, 1):
        caches = [
            model(chunk, past_key_values=cache, use_cache=True).past_key_values
            for model, cache in zip(models, caches, strict=True)
        ]

    for part in (indexer, layer.mlp.gate):
        part.compile(backend="mtp", dynamic=dynamic)
    with compile_passes.record() as report:
        eager, ours = (
            model(ids[:, -2:], past_key_values=cache).logits
            for model, cache in zip(models, caches, strict=True)
        )
    assert report.fusions["topk"] == 1
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)
