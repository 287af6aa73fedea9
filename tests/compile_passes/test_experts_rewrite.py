"""transformers' two forms of experts run on ``grouped_linear``."""

import oracle
import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import compile_passes

pytestmark = [pytest.mark.codegen_optional, pytest.mark.usefixtures("anywhere")]


def check(function, *args, **settings):
    with compile_passes.record() as report:
        result = torch.compile(function, backend="mtp", fullgraph=True, **settings)(*args)
    torch.testing.assert_close(result, function(*args), rtol=0.03, atol=0.03)
    return report


@pytest.mark.compat
@pytest.mark.parametrize(
    ("form", "dynamic"),
    [
        pytest.param("batched_mm", False, marks=pytest.mark.codegen),
        ("batched_mm", True),
        ("grouped_mm", False),
        ("grouped_mm", True),
    ],
)
def test_both_projections_are_rewritten(device, form, dynamic):
    if form == "grouped_mm" and device == "cuda" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("torch's grouped matmul waits for this GPU, so the graph is split there")
    config = Qwen3MoeConfig(num_experts=6, moe_intermediate_size=24, hidden_size=64)
    config._experts_implementation = form
    experts = Qwen3MoeExperts(config).to(device, torch.bfloat16)
    for weight in experts.parameters():
        weight.normal_(std=0.15)
    random = oracle.Random(0, torch.bfloat16, device)
    ids = random.integers(0, 5, 5, 3, dtype=torch.int64)
    report = check(experts, random.normal(5, 64), ids, random.normal(5, 3), dynamic=dynamic)
    assert report.fusions == {"experts": 2}


def gathered(rows, ids, weight):
    return torch.bmm(weight[ids], rows)


def test_a_negative_id_counts_from_the_end(device):
    random, ids = oracle.Random(0, torch.bfloat16, device), torch.tensor([-1, 0, -3], device=device)
    report = check(gathered, random.normal(3, 16, 1), ids, random.normal(4, 8, 16, scale=0.2))
    assert report.fusions == {"experts": 1}


@pytest.mark.parametrize(
    ("function", "rows", "columns", "reason"),
    [
        (gathered, 3, 2, None),
        (gathered, 1025, 1, "its number of rows is not from 1 to 1024"),
        (lambda rows, ids, weight: gathered(rows, ids, weight * 2), 3, 1, "computed in the graph"),
        (lambda rows, ids, weight: torch.bmm(weight[:, ids].transpose(0, 1), rows), 3, 1, None),
    ],
)
def test_other_products_are_left_alone(device, function, rows, columns, reason):
    random = oracle.Random(0, torch.bfloat16, device)
    ids, weight = random.integers(0, 3, rows, dtype=torch.int64), random.normal(4, 8, 16, scale=0.1)
    report = check(function, random.normal(rows, 16, columns), ids, weight)
    assert not report.fusions
    assert [reason in sentence for sentence in report.unfused] == [True] * bool(reason)
