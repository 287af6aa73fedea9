import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DeepseekV3Config, Qwen3MoeConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import mtp_ops

pytestmark = [pytest.mark.kernels_and_cublas, pytest.mark.compat]
CASES = {
    "seed": oracle.seeds,
    "dtype": oracle.dtypes,
    "tokens": st.sampled_from([4, 1, 9, 130]),
    "width": st.sampled_from([64, 8, 2120, 33]),
    "normalize": st.booleans(),
    "layout": oracle.weight_layouts,
}


def exact_operands(random, tokens, experts, width):
    """Their products add up exactly, in any order."""
    return random.integers(-2, 2, tokens, width) / 8, random.integers(-9, 9, experts, width) / 32


def by_expert(ids, weights, experts):
    return weights.new_zeros(len(ids), experts).scatter(1, ids.long(), weights).float()


@given(
    **CASES,
    sizes=st.sampled_from([(64, 4, 1, 1), (256, 8, 8, 4), (6, 2, 3, 2), (160, 1, 80, 3)]),
)
def test_a_sigmoid_is_deepseeks_router(
    device, seed, dtype, tokens, width, normalize, layout, sizes
):
    random, (experts, top_k, groups, top_groups) = oracle.Random(seed, dtype, device), sizes
    config = DeepseekV3Config(
        hidden_size=width, n_routed_experts=experts, num_experts_per_tok=top_k, n_group=groups,
        topk_group=top_groups, norm_topk_prob=normalize, num_attention_heads=1,
    )  # fmt: skip
    router = DeepseekV3TopkRouter(config)
    input, router.weight.data = exact_operands(random, tokens, experts, width)
    router.e_score_correction_bias = torch.randn(experts, generator=random.generator).to(device) / 3
    _, expected, chosen = router(input)
    ids, weights = mtp_ops.route_tokens(
        oracle.lay_out(input, layout), oracle.lay_out(router.weight, layout), top_k,
        scoring="sigmoid", bias=router.e_score_correction_bias, groups=groups,
        top_groups=top_groups, normalize=normalize, scale=config.routed_scaling_factor,
    )  # fmt: skip
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    torch.testing.assert_close(
        *(by_expert(*x, experts) for x in [(ids, weights), (chosen, expected)])
    )


@given(**CASES, sizes=st.sampled_from([(256, 8), (512, 10), (5, 5), (47, 1), (1030, 3)]))
def test_a_softmax_is_qwens_router(device, seed, dtype, tokens, width, normalize, layout, sizes):
    random, (experts, top_k) = oracle.Random(seed, dtype, device), sizes
    config = Qwen3MoeConfig(
        hidden_size=width, num_experts=experts, num_experts_per_tok=top_k, norm_topk_prob=normalize
    )
    router = Qwen3MoeTopKRouter(config)
    input, rows = exact_operands(random, tokens, experts + 1, width)
    router.weight.data, gate = rows[:-1], rows[-1:]
    _, expected, _ = router(input)
    ids, weights = mtp_ops.route_tokens(
        oracle.lay_out(input, layout), oracle.lay_out(router.weight, layout), top_k,
        normalize=normalize, shared_gate=oracle.lay_out(gate, layout),
    )  # fmt: skip
    # torch.topk promises no order among equal scores, and these are common.
    logits = (input.double() @ rows.double().T).to(dtype)
    assert torch.equal(ids, logits[:, :-1].argsort(descending=True, stable=True)[:, :top_k])
    expected = torch.cat([expected, logits[:, -1:].sigmoid()], 1)
    assert torch.equal(weights, weights.to(dtype).float())
    torch.testing.assert_close(weights.to(dtype), expected)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_and_nan_give_the_lowest_ids(device, scoring):
    input = torch.tensor([[0.0] * 8, [torch.nan] * 8], device=device).bfloat16()
    ids, weights = mtp_ops.route_tokens(
        input, input.new_ones(64, 8), 4, scoring=scoring, groups=8, top_groups=2
    )
    assert ids.tolist() == [[0, 1, 2, 3]] * 2
    oracle.assert_same(weights.cpu(), torch.tensor([[0.25] * 4, [torch.nan] * 4]))


def test_opcheck(device):
    random = oracle.Random(0, torch.bfloat16, device)
    for tokens in (3, 0):
        arguments = [random.normal(*shape) for shape in [(tokens, 16), (8, 16), (8,), (1, 16)]]
        settings = {"top_k": 2, "scoring": "sigmoid", "groups": 4, "top_groups": 2}
        torch.library.opcheck(torch.ops.mtp.route_tokens, tuple(arguments), settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 9}, "top_k must be at most 8"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"groups": 3}, "groups must cut the 8 experts"),
        ({"groups": 8}, "two or more"),
        ({"top_groups": 2}, "top_groups must be at most 1"),
        ({"scoring": "tanh"}, "scoring must be one of"),
        ({"bias": torch.zeros(7)}, "bias must have shape"),
        ({"shared_gate": torch.zeros(16)}, "shared_gate must have shape"),
    ],
)
def test_wrong_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        mtp_ops.route_tokens(torch.zeros(3, 16), torch.zeros(8, 16), **{"top_k": 2} | changes)
