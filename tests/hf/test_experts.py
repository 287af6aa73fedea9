"""How a layer's routers and experts reach our ops."""

import pytest
import releases
import torch
from checkpoints import PROMPTS, plain
from engines import finish_by_replays, set_capture
from quantized_models import load_as
from torch.utils._pytree import tree_map_only

from mtp_ops.hf.adapting import adapter, experts

COUNT = 10
SAME_SIZE = {"shared_expert_intermediate_size": releases.SIZES["moe_intermediate_size"]}
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}


def written(folder, family, changes):
    releases.write(releases.CONFIGS[family] | changes, folder)
    return folder


@pytest.mark.compat
@pytest.mark.parametrize(
    ("family", "changes", "quantization", "is_joined"),
    [
        ("qwen3_next", SAME_SIZE | {"norm_topk_prob": False}, None, True),
        ("qwen3_5_moe_text", SAME_SIZE, "int4", True),
        ("deepseek_v3", GROUPS | {"norm_topk_prob": False}, "fp8", True),
        ("glm4_moe", {"hidden_act": "gelu_pytorch_tanh"}, None, True),
        ("glm4_moe", {"hidden_act": "gelu_pytorch_tanh"}, "int4", True),
        ("qwen3_next", {}, None, False),
        ("glm4_moe", {"hidden_act": "gelu"}, None, False),
        ("glm4_moe", {"hidden_act": "gelu"}, "int4", False),
    ],
)
def test_a_block_is_transformers(tmp_path, device, family, changes, quantization, is_joined):
    model = load_as(quantization, written(tmp_path, family, changes), device).model
    ours, theirs = adapter.adapt_model(model).layers[1].layer.mlp, model.model.layers[1].mlp
    assert isinstance(ours.gate, experts._Router)
    assert isinstance(ours, experts._WithSharedExpert) == is_joined
    hidden = torch.randn(3, 11, releases.SIZES["hidden_size"], device=device)
    traced = torch.compile(ours, backend="eager", fullgraph=True)
    torch.testing.assert_close([ours(hidden), traced(hidden)], [theirs(hidden)] * 2)


def _doubled(owner):
    forward = owner.forward
    return lambda *arguments: tree_map_only(torch.Tensor, _twice, forward(*arguments))


def _twice(tensor):
    return tensor * 2 if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_what_has_been_patched_still_runs(tmp_path, monkeypatch, quantization):
    model = load_as(quantization, written(tmp_path, "qwen3_next", SAME_SIZE)).model
    block, hidden = model.model.layers[1].mlp, torch.randn(3, 11, releases.SIZES["hidden_size"])
    plain_result = block(hidden)
    classes = map(type, (block, block.gate, block.shared_expert))
    patches = [(kind, "forward", _doubled(kind)) for kind in classes]
    patches.append((block.shared_expert_gate._parameters, "bias", torch.ones(1)))
    patches.append((block.experts._modules, "act_fn", torch.nn.Tanh()))
    if quantization is None:
        patches.append((vars(block.experts), "_apply_gate", lambda both: both.chunk(2, -1)[1]))
    for patch in patches:
        with monkeypatch.context() as patched:
            (patched.setitem if isinstance(patch[0], dict) else patched.setattr)(*patch)
            assert not torch.allclose(block(hidden), plain_result), patch
            ours = adapter.adapt_model(model).layers[1].layer.mlp
            torch.testing.assert_close(ours(hidden), block(hidden))
    block.experts.act_fn.register_forward_hook(lambda module, given, result: 2 * result)
    assert not torch.allclose(block(hidden), plain_result)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "quantization", "changes"),
    [
        ("fp32", None, {}),
        ("fp32", "fp8", {}),
        ("fp16", None, {}),
        ("bf16", "int4", {}),
        ("bf16", "fp8", {"hidden_act": "gelu"}),
    ],
)
def test_a_step_is_captured_and_never_waits(tmp_path, dtype, quantization, changes):
    folder = written(tmp_path, "glm4_moe_lite", changes)
    decoder = load_as(quantization, folder, "cuda", dtype=dtype, enable_prefix_caching=False)
    assert adapter.adapt(decoder.model, decoder.mtp_modules)[0].why_not_captured is None
    expected = set_capture(decoder).generate(PROMPTS, COUNT).tokens
    assert decoder.generate(PROMPTS, COUNT).tokens == expected
    assert finish_by_replays(decoder, decoder.stream(PROMPTS, COUNT)).tokens == expected
    if dtype == "fp32":
        assert expected == [plain(decoder.model, prompt, COUNT) for prompt in PROMPTS]
