"""transformers' own MtpModel and norms, unedited."""

import pytest
import torch
from checkpoints import DEPTH, WIDTH, checkpoint
from heads import Head, check, inputs
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNorm

pytestmark = pytest.mark.codegen_optional


@pytest.mark.parametrize(
    ("family", "layers", "dynamic", "settings"),
    [
        pytest.param("deepseek_v3", 1, False, {}, marks=pytest.mark.compat),
        ("glm4_moe", 1, False, {"mtp_hidden_states_first": True}),
        pytest.param("llama", 2, True, {"unpadded_vocab_size": 80}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.many_cases
def test_mtp_model(device, family, layers, dynamic, settings):
    model = AutoModelForCausalLM.from_pretrained(checkpoint(family, layers))
    model.config.update(settings)
    # transformers finds MTP weights by these patterns, which hold the released models' depths.
    model._keys_to_ignore_on_load_unexpected = {
        rf"model\.layers\.{index}\..*" for index in range(DEPTH, DEPTH + layers)
    }
    head = MtpModel.from_pretrained(model).to(device).eval()

    ids = torch.randint(80, (2, 3), device=device)
    positions = torch.arange(1, 4, device=device).repeat(2, 1)
    hidden = torch.randn(2, 3, WIDTH, device=device)
    arguments = (ids, hidden, torch.ones_like(ids), positions, None)
    report = check(head, *arguments, dynamic=dynamic)
    assert report.fusions == {"eh_proj": layers, "lm_head_argmax": layers}, report
    # A layer that feeds another needs all its normed rows, and the head only the last.
    assert ["takes a slice" in miss for miss in report.misses] == [True] * (layers - 1)
    assert (report.captures > 0) == (device == "cuda"), report


@pytest.mark.parametrize("norm", [Gemma3RMSNorm, Qwen3NextRMSNorm])
def test_offset_norms(device, norm):
    head = Head(norm).to(device)
    for module in (head.enorm, head.hnorm, head.norm):
        module.weight.normal_()
    report = check(head, *inputs(2, 3, device=device), dynamic=True)
    assert (report.fusions, report.misses) == ({"eh_proj": 1, "lm_head_argmax": 1}, [])
