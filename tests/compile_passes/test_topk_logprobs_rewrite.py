"""``log_softmax`` and then ``topk``, through the backend."""

import pytest
import torch
import torch.nn.functional as F

import compile_passes

pytestmark = pytest.mark.codegen_optional

SPELLINGS = {
    "method": lambda x: x.log_softmax(-1).topk(5),
    "widened": lambda x: torch.topk(F.log_softmax(x.float(), dim=x.dim() - 1), k=5, dim=-1),
    "dtype": lambda x: F.log_softmax(x, -1, dtype=torch.float32).topk(5),
    "widened after": lambda x: x.log_softmax(-1).float().topk(5),
    "temperature": lambda x: (x.float() / 0.7).log_softmax(-1).topk(5),
    "one": lambda x: x[:, -1].log_softmax(-1).topk(1),
    "also returned": lambda x: (*(whole := x.log_softmax(-1)).topk(5), whole),
    "values only": lambda x: (x.log_softmax(-1).topk(5).values,),
}


def run(function, logits, **settings):
    with compile_passes.record() as report:
        results = torch.compile(function, backend="mtp", fullgraph=True, **settings)(logits)
    # Inductor itself skips a rounding to 16 bits that is widened again.
    rtol = max(torch.finfo(logits.dtype).eps, 1e-5)
    for ours, eager in zip(results, function(logits), strict=True):
        torch.testing.assert_close(ours, eager, rtol=rtol * eager.is_floating_point(), atol=1e-5)
    return report


def apart(device, dtype=torch.float32):
    """The best logits are far enough apart that no rounding makes them tie."""
    logits = torch.randn(2, 3, 5000)
    best = torch.rand(2, 3, 5000).topk(70).indices
    return logits.scatter(2, best, torch.arange(10.0, 80).expand(2, 3, -1)).to(device, dtype)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(device, name):
    report = run(SPELLINGS[name], apart(device, torch.bfloat16))
    assert (report.fusions, report.misses) == ({"topk_logprobs": 1}, [])


@pytest.mark.compat
@pytest.mark.codegen
def test_dynamic_shapes(device):
    assert run(SPELLINGS["method"], apart(device), dynamic=True).fusions == {"topk_logprobs": 1}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.log_softmax(-1).topk(65), "at most 64"),
        (lambda x: x.log_softmax(-1).topk(2, largest=False), "the smallest"),
        (lambda x: x.log_softmax(-1).topk(2, 1)[:1], "not along the last dimension"),
        (lambda x: x.double().log_softmax(-1).topk(2), "float64"),
    ],
)
def test_near_misses_are_reported(function, reason):
    report = run(function, apart("cpu"))
    assert "topk_logprobs" not in report.fusions
    assert reason in report.misses[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.log_softmax(1).topk(2)[:1],
        lambda x: (x - (x / 2).exp().sum(-1, keepdim=True).log()).topk(2),
        lambda x: x.softmax(-1).topk(2),
    ],
)
def test_other_functions_are_left_alone(function):
    assert run(function, apart("cpu")).fusions["topk_logprobs"] == 0
