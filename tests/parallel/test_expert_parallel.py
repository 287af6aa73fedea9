"""Ranks with requests of their own, each of which holds some of the routed experts."""

import warnings
from unittest import mock

import peft
import pytest
import ranks
import simulated_graphs
import torch
from checkpoints import PROMPTS, checkpoint, edited, load, plain
from eagles import eagle
from engines import Script, graphs_of, runner_of, set_capture
from quantized_models import load_as, with_random_codes
from test_parallel_decoder import EVERYTHING, SHARED_HEAD, TREE, assert_as_alone, sharded
from test_parallel_experts import FAMILIES, written
from test_parallel_recurrence import everyones

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.sharding import Mode, Sharding
from mtp_ops.parallel.experts import pack_routed, unpack_routed
from mtp_ops.runtime import cuda_graphs

OWN_HEAD = {"enable_attention_dp": True}
FIVE = {"n_routed_experts": 5, "vocab_size": 97}
# By rank: unequal in number, in length and in when they end. One rank has none.
REQUESTS = [(PROMPTS, [5, 2, 4]), ([], []), ([PROMPTS[2] * 2], [3]), ([[7]], [1])]


def experts_in(decoder):
    layers = decoder.model.model.layers[-1], decoder.mtp_modules[0].layer
    return [layer.mlp.experts for layer in layers]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_routing_travels_exactly_in_any_dtype(device, dtype):
    hidden, weights = torch.randn(3, 5, device=device).to(dtype), torch.randn(3, 2, device=device)
    weights[0] = torch.tensor([torch.nan, -torch.inf])
    index = torch.tensor([[0, 255], [256, 70000], [1, 383]], device=device)
    packed = pack_routed(hidden, index, weights)
    assert packed.dtype == dtype and packed.isfinite().all()
    torch.testing.assert_close(
        unpack_routed(packed, 2), (hidden, index, weights), rtol=0, atol=0, equal_nan=True
    )


def _own_text(mesh, cases):
    rank, device = mesh.get_local_rank(), mesh.device_type
    for folder, sharing, drafting in cases:
        ours, alone = sharded(mesh, folder, **sharing, **drafting), load(folder, device, **drafting)
        for turn in range(2):
            assert_as_alone(ours, alone, *REQUESTS[(rank + turn) % 4])
        if drafting == TREE:  # The other ranks stay greedy.
            assert_as_alone(ours, alone, PROMPTS[rank:], 3, **EVERYTHING if rank == 0 else {})
        assert ours.generate([]).tokens == []
        assert plain(ours.model, PROMPTS[rank % 3], 2) == plain(alone.model, PROMPTS[rank % 3], 2)

        is_head_cut = len(ours.model.lm_head.weight) < len(alone.model.lm_head.weight)
        assert is_head_cut == (sharing == SHARED_HEAD)
        if "speculative_model" not in drafting:
            for own, whole in zip(experts_in(ours), experts_in(alone), strict=True):
                counts = everyones(own.num_experts)
                assert type(own) is type(whole) and max(counts) - min(counts) <= 1
                parts = whole.down_proj.split(counts)
                assert torch.equal(own.down_proj, parts[rank])


@pytest.mark.compat
@pytest.mark.parametrize("device", ["cpu", ranks.on_gpu()])
def test_two_ranks_get_their_own_text_and_drafts(tmp_path, device):
    cases = [
        (checkpoint("deepseek_v3", **FIVE), OWN_HEAD, {}),
        (written(tmp_path / "hybrid", "qwen3_next"), SHARED_HEAD, TREE),
    ]
    ranks.run(2, _own_text, cases, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 4])
def test_every_family_on_more_ranks(tmp_path, count):
    sharings = [OWN_HEAD, SHARED_HEAD]
    cases = [
        (written(tmp_path / family, family), sharings[(index + count) % 2], {})
        for index, family in enumerate(FAMILIES)
    ]
    drafters = {3: {"speculative_model": str(eagle(3)), **TREE}, 4: {"use_mtp_vanilla": True}}
    cases.append((checkpoint("glm4_moe", 2), OWN_HEAD, drafters[count]))
    ranks.run(count, _own_text, cases)


def _one_prefills_while_the_other_steps(mesh, folder):
    """As under CUDA graphs. A rank's filler must leave its running requests' states alone."""
    cuda_graphs.of_current_stream = lambda device: simulated_graphs.CALLING
    rank, model = mesh.get_local_rank(), load(folder).model
    prompts = [[PROMPTS[1], PROMPTS[0]], [PROMPTS[2] * 4]][rank]
    expected = [plain(model, prompt, 12) for prompt in prompts]
    ours = set_capture(sharded(mesh, folder, adaptive_draft_len=True, **OWN_HEAD))
    Script(ours).follow(prompts, expected, 1 - rank)
    runner, idle = runner_of(ours), []
    prefill = runner._prefill
    runner._prefill = lambda chunks, *rest: (idle.append(not chunks), prefill(chunks, *rest))
    assert ours.generate(prompts, 12).tokens == expected
    assert idle == [False, *[rank == 0] * 5]
    first, second = everyones(list(graphs_of(ours)))
    assert first == second and {"prefill", "step"} < {key[0] for key in first}


def test_ranks_prefill_together_and_capture_the_same_graphs(tmp_path):
    ranks.run(2, _one_prefills_while_the_other_steps, written(tmp_path / "model", "qwen3_5_moe"))


def _faults(mesh, folder, other, few, with_adapter):
    rank = mesh.get_local_rank()
    ours, alone = sharded(mesh, folder, **OWN_HEAD), load(folder)
    expected = alone.generate(PROMPTS, 6).tokens

    # Padding is token 0, so one rank's padding rows and its filler are now NaN.
    table = ours.model.model.embed_tokens.weight
    table[0] = torch.nan if rank else table[0]
    assert ours.generate(PROMPTS[: 3 - 3 * rank], 6).tokens == expected[: 3 - 3 * rank]
    with pytest.raises(RuntimeError, match="on rank 1 hold NaN"):
        ours.generate([[5, 0, 7]], 6)
    table[0] = alone.model.model.embed_tokens.weight[0]

    # An adapter on a rank's own layers changes only its own text.
    targets = ["o_proj"]
    for each in (ours, alone):
        torch.manual_seed(rank)
        peft.get_peft_model(
            each.model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        )
    assert assert_as_alone(ours, alone, PROMPTS, 6) != expected
    with pytest.raises(ValueError, match="this rank's experts serve all ranks"):
        sharded(mesh, with_adapter, **OWN_HEAD)
    adapted = sharded(mesh, folder, **OWN_HEAD)
    peft.get_peft_model(adapted.model, peft.LoraConfig(target_modules=["gate_proj", "up_proj"]))
    with pytest.raises(ValueError, match="this rank's experts serve all ranks"):
        adapted.generate(PROMPTS, 1)
    adapted = sharded(mesh, folder, **OWN_HEAD)
    copying = peft.LoraConfig(target_modules=targets, modules_to_save=["experts"])
    peft.get_peft_model(adapted.model, copying)
    with pytest.raises(ValueError, match="this rank's experts serve all ranks"):
        adapted.generate(PROMPTS, 1)
    changed = sharded(mesh, folder, **OWN_HEAD)
    changed.model.to([torch.bfloat16, torch.float16][rank])
    with pytest.raises(ValueError, match="the model's dtype must be the same on every rank"):
        changed.generate(PROMPTS, 1)
    changed.model.float().model.layers[1].mlp.gate.top_k = 1 + rank
    with pytest.raises(ValueError, match="the routers' top_k must be the same on every rank"):
        changed.generate(PROMPTS, 1)

    with pytest.raises(ValueError, match="with enable_attention_dp and without enable_lm_head"):
        SpeculativeDecoder(ours.model, SpeculativeConfig(**SHARED_HEAD))
    with pytest.raises(ValueError, match="mtp_modules holds only one rank's experts"):
        SpeculativeDecoder(alone.model, mtp_modules=ours.mtp_modules)
    with pytest.raises(RuntimeError, match="a sharded model cannot be saved"):
        ours.save_pretrained(folder / "never made")
    with pytest.raises(ValueError, match="the model's weights must be the same on every rank"):
        sharded(mesh, [folder, other][rank], **OWN_HEAD)
    with pytest.raises(
        ValueError, match="each of the 2 ranks needs an expert, but the model has 1"
    ):
        sharded(mesh, few, **OWN_HEAD)


def test_one_ranks_faults_and_adapters_stay_its_own(tmp_path):
    folder, bias = (
        checkpoint("deepseek_v3", **FIVE),
        "model.layers.1.mlp.gate.e_score_correction_bias",
    )
    other = edited(folder, tmp_path / "other", lambda tensors: tensors[bias].add_(0.01))
    few = checkpoint("deepseek_v3", n_routed_experts=1, num_experts_per_tok=1)
    with_adapter = edited(folder, tmp_path / "adapted")
    stacks = ["mlp.experts.gate_up_proj"]
    peft.LoraConfig(target_modules=[], target_parameters=stacks).save_pretrained(with_adapter)
    ranks.run(2, _faults, folder, other, few, with_adapter)


def _with_an_adapter(mesh, folder, base):
    prompts, alone = PROMPTS[mesh.get_local_rank() :], load(folder)
    tokens = assert_as_alone(sharded(mesh, folder, **SHARED_HEAD), alone, prompts, 4)
    assert tokens != load(base).generate(prompts, 4).tokens


def test_an_adapter_beside_the_weights_is_applied(tmp_path):
    base = checkpoint("deepseek_v3", **FIVE)
    adapter = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(load(base).model, adapter).save_pretrained(edited(base, tmp_path))
    ranks.run(2, _with_an_adapter, tmp_path, base)


def _cast(mesh, folder):
    ours = sharded(mesh, folder, dtype=torch.bfloat16, **OWN_HEAD)
    alone = load(folder, dtype=torch.bfloat16)
    for each in (ours, alone):
        each.model.float()
    assert_as_alone(ours, alone, PROMPTS[mesh.get_local_rank() :], 6)


@pytest.mark.slow
def test_the_drafters_experts_follow_a_cast_of_the_model():
    ranks.run(2, _cast, checkpoint("deepseek_v3", **FIVE))


def _quantised(mesh, folder, compile):
    config, rank = SpeculativeConfig(max_draft_len=3, **SHARED_HEAD), mesh.get_local_rank()
    ours = load_as(None, folder, None, compile, config, device_mesh=mesh)
    assert_as_alone(ours, load_as("none", folder), *REQUESTS[rank])
    for experts in experts_in(ours):
        assert sum(everyones(len(experts.packed_weights()))) == 3 * 4


@pytest.mark.slow
@pytest.mark.codegen_optional
@pytest.mark.parametrize(("count", "compile"), [(3, False), (2, True)])
def test_quantised_experts_stay_packed(tmp_path, count, compile):
    source = written(tmp_path / "floats", "deepseek_v3")
    with_random_codes(source, ["block fp8"]).save_pretrained(tmp_path / "packed")
    ranks.run(count, _quantised, tmp_path / "packed", compile)


def _compiled(mesh, folder, sharing, captured=False):
    warnings.filterwarnings("ignore", "Steps will run without CUDA graphs")
    prompts = PROMPTS[: 3 - 3 * mesh.get_local_rank()]
    ours, alone = sharded(mesh, folder, True, **sharing), load(folder, mesh.device_type)
    for _ in range(2):
        assert_as_alone(ours, alone, prompts, 8)
    assert bool(graphs_of(ours)) == captured
    if mesh.device_type == "cpu":
        stream = ours.stream(PROMPTS, 8)
        next(stream)
        messages = ranks.traffic(next, stream)[1]
        assert messages[:3] + messages[-2:] == [("all_gather", 128)] * 5  # between the hosts
        # The target's layer with experts, and then the MTP layer once for each draft.
        gathers = [size for name, size in messages[3:-2] if name == "all_gather"]
        assert gathers == [rows * (64 + 8 * 2) * 4 for rows in (12, 12, 3, 3)]


@pytest.mark.slow
@pytest.mark.codegen_optional
@pytest.mark.parametrize("device", ["cpu", ranks.on_gpu()])
def test_compiled_ranks_send_each_layers_rows_once(device):
    ranks.run(2, _compiled, checkpoint("deepseek_v3", **FIVE), OWN_HEAD, device=device)


def _under_nccl(mesh, folder):
    """One rank would otherwise share nothing."""
    sharding = Sharding(Mode.DATA_PARALLEL, mesh.get_group(), True, True)
    with mock.patch.object(Sharding, "asked_for", return_value=sharding):
        ours = sharded(mesh, folder, True, torch.bfloat16, **SHARED_HEAD)
    first, second = (ours.generate(PROMPTS, 8).tokens for _ in range(2))
    assert {"prefill", "step"} < {key[0] for key in graphs_of(ours)}
    assert [len(each) for each in first + second] == [8] * 6


@pytest.mark.cuda
def test_the_experts_collectives_are_captured_with_nccl():
    ranks.run(1, _under_nccl, checkpoint("deepseek_v3", **FIVE), device="cuda", backend="nccl")
