"""The decoder on real ranks: tensor-parallel, and data-parallel with a shared head."""

import itertools
import os
import warnings

import pytest
import ranks
import simulated_graphs
import torch
import transformers
from blocks import block_drafter
from checkpoints import PROMPTS, checkpoint, edited, load, plain
from eagles import eagle
from engines import Script, graphs_of, scheduler_of, set_capture
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import compile_passes
from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.engine import scheduler
from mtp_ops.runtime import cuda_graphs

COUNT = 14
COUNTS = [
    (2, "cpu"),
    *(pytest.param(n, "cpu", marks=pytest.mark.slow) for n in (3, 4)),
    ranks.on_gpu(2),
]
# Nothing here divides by 3, nor the vocabulary by 2 or 4.
UNEVEN = {
    "vocab_size": 97,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 100,
}
SHARED_HEAD = {"enable_attention_dp": True, "enable_lm_head_tp_in_adp": True}
TREE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 3, "max_total_draft_tokens": 7}
RELAXED = {
    "use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 40, "relaxed_delta": 0.5,
    "begin_thinking_phase_token": 9, "end_thinking_phase_token": 10,
}  # fmt: skip
EVERYTHING = {
    "do_sample": True, "seed": 3, "min_p": 0.1, "presence_penalty": 0.5, "logprobs": 2,
    "no_repeat_ngram_size": 2,
}  # fmt: skip
# By rank: unequal in number, in length and in when they end. One rank has none.
REQUESTS = [
    ([*PROMPTS, *([token, 3] for token in range(9))], [20, 3, 14, 0, *[2] * 8]),
    ([], []),
    ([PROMPTS[2] * 2], [30]),
    ([[7]], [1]),
]


def sharded(mesh, folder, compile=False, dtype=None, **settings):
    return SpeculativeDecoder.from_pretrained(
        folder, SpeculativeConfig(**{"max_draft_len": 3} | settings), dtype, compile=compile,
        device_mesh=mesh, prefill_chunk_size=16,
    )  # fmt: skip


def assert_as_alone(ours, alone, *arguments, **settings):
    """The same text, from the same drafts."""
    results = [each.generate(*arguments, **settings, record_trees=True) for each in (ours, alone)]
    assert results[0].tokens == results[1].tokens
    assert results[0].trees == results[1].trees
    return results[0].tokens


def _tensor_parallel(mesh, cases):
    for folder, settings in cases:
        ours, alone = sharded(mesh, folder, **settings), load(folder, mesh.device_type, **settings)
        tokens = assert_as_alone(ours, alone, PROMPTS, COUNT)
        if settings != RELAXED:
            assert tokens == [plain(alone.model, prompt, COUNT) for prompt in PROMPTS]
            assert_as_alone(ours, alone, PROMPTS, COUNT, do_sample=True, top_k=20, seed=3)
        if settings in ({}, TREE):
            assert_as_alone(ours, alone, PROMPTS, 6, **EVERYTHING)
        assert plain(ours.model, PROMPTS[0], 4) == plain(alone.model, PROMPTS[0], 4)
        sizes = [
            sum(weight.numel() for weight in each.model.model.layers.parameters())
            for each in (ours, alone)
        ]
        assert sizes[0] < 0.55 * sizes[1]


@pytest.mark.parametrize(("count", "device"), COUNTS)
def test_tensor_parallel_text_and_drafts_are_one_devices(count, device):
    cases = {
        2: [
            (checkpoint("llama", attention_bias=True, mlp_bias=True, **UNEVEN), {}),
            (checkpoint("llama"), {"speculative_model": str(eagle(3)), **TREE}),
            (checkpoint("mistral"), RELAXED),
        ],
        3: [(checkpoint("qwen2", tie_word_embeddings=True, **UNEVEN), TREE)],
        4: [(checkpoint("qwen3", 2, **UNEVEN), {})],
    }
    ranks.run(count, _tensor_parallel, cases[count], device=device)


def _unseeded(mesh, folder):
    torch.manual_seed(mesh.get_local_rank())
    decoder = sharded(mesh, folder)
    texts = [decoder.generate(PROMPTS, COUNT, do_sample=True).tokens for _ in range(2)]
    everyones = [None] * mesh.size()
    torch.distributed.all_gather_object(everyones, texts)
    assert everyones == [texts] * mesh.size()
    assert texts[0] != texts[1]


def test_sampling_agrees_without_a_seed():
    ranks.run(2, _unseeded, checkpoint("llama"))


def _data_parallel(mesh, cases):
    rank, device = mesh.get_local_rank(), mesh.device_type
    scheduler._FIRST_NEW_TOKENS = 0  # so that the cache grows
    for folder, settings in cases:
        ours, alone = (
            sharded(mesh, folder, **SHARED_HEAD, **settings),
            load(folder, device, **settings),
        )
        assert len(ours.model.lm_head.weight) < len(alone.model.lm_head.weight)
        for turn in range(2):
            assert_as_alone(ours, alone, *REQUESTS[(rank + turn) % 4])
        if settings != RELAXED:  # the other ranks stay greedy
            sampling = EVERYTHING if rank == 0 else {}
            assert_as_alone(ours, alone, *REQUESTS[[2, 0, 1, 3][rank]], **sampling)
        assert ours.generate([]).tokens == []


@pytest.mark.parametrize(("count", "device"), COUNTS)
def test_data_parallel_ranks_get_their_own_text(count, device):
    cases = {
        2: [
            (checkpoint("llama"), {"speculative_model": str(eagle(3)), **TREE}),
            (checkpoint("llama"), RELAXED),
        ],
        3: [(checkpoint("deepseek_v3", 2, vocab_size=97), {})],
        4: [(checkpoint("llama", **UNEVEN), {})],
    }
    ranks.run(count, _data_parallel, cases[count], device=device)


def _adapting(mesh, folder, drafters):
    """With a shared head, one rank's drafts are all right and the other's all wrong."""
    cuda_graphs.of_current_stream = lambda device: simulated_graphs.CALLING
    rank, model, seen = mesh.get_local_rank(), load(folder).model, set()
    for drafter, sharing in itertools.product(drafters, ({}, SHARED_HEAD)):
        ours = set_capture(sharded(mesh, folder, adaptive_draft_len=True, **drafter, **sharing))
        prompts = PROMPTS[2 * rank :] if sharing else PROMPTS
        expected = [plain(model, prompt, 24) for prompt in prompts]
        Script(ours).follow(prompts, expected, 1 - rank if sharing else 0.5)
        assert ours.generate(prompts, 24).tokens == expected
        everyones = [None] * mesh.size()
        lengths = [key[3] for key in graphs_of(ours) if key[0] == "step"]
        torch.distributed.all_gather_object(everyones, lengths)
        assert everyones[0] == everyones[1]
        seen.update(lengths)
    assert {0, 3} < {each.checked for each in seen}


def test_ranks_agree_on_each_adaptive_length():
    drafters = [
        {},
        {"decoding_type": "NGram"},
        {"speculative_model": str(block_drafter("dspark"))},
        {"decoding_type": "DraftTarget", "speculative_model": str(checkpoint("qwen2", 0))},
    ]
    ranks.run(2, _adapting, checkpoint("llama"), drafters)


def _running_ahead(mesh, folder):
    """As under CUDA graphs: a replay calls what was captured, and a step is queued ahead."""
    cuda_graphs.of_current_stream = lambda device: simulated_graphs.CALLING
    for settings, own in [
        ({}, ([PROMPTS[0]], [9])),
        (SHARED_HEAD, REQUESTS[2 * mesh.get_local_rank()]),
    ]:
        ours, alone = sharded(mesh, folder, **settings), load(folder)
        set_capture(ours)
        for _ in range(2):
            assert ours.generate(*own).tokens == alone.generate(*own).tokens
        everyones = [None] * mesh.size()
        # Beside a shared head, a prefill has no collective.
        shared = [key for key in graphs_of(ours) if not settings or key[0] != "prefill"]
        torch.distributed.all_gather_object(everyones, shared)
        assert everyones[0] == everyones[1]
        assert ("prefill", 64, 0) in graphs_of(ours)


def test_ranks_capture_the_same_graphs():
    ranks.run(2, _running_ahead, checkpoint("llama"))


def _compiled(mesh, folder, settings, captured=False):
    rank, device = mesh.get_local_rank(), mesh.device_type
    warnings.filterwarnings("ignore", "Steps will run without CUDA graphs")
    prompts = PROMPTS[rank:] if "enable_attention_dp" in settings else PROMPTS
    decoder, model = sharded(mesh, folder, True, **settings), load(folder, device).model
    expected = [plain(model, prompt, COUNT) for prompt in prompts]
    Script(decoder).follow(prompts, expected, 0.3)
    with compile_passes.record() as report:
        for _ in range(2):
            result = decoder.generate(prompts, COUNT)
            assert result.tokens == expected
    assert result.stats.tokens_per_step > 1.5
    assert {"eh_proj", "lm_head_argmax"} <= report.fusions.keys()
    assert bool(report.screens) == ("draft_screen" in settings)
    assert not report.misses, report.misses
    assert bool(graphs_of(decoder)) == captured
    if device == "cpu":
        stream = decoder.stream(prompts, COUNT)
        next(stream)
        messages = ranks.traffic(next, stream)[1]
        before, sent, after = messages[:3], messages[3:-2], messages[-2:]
        assert before + after == [("all_gather", 128)] * 5  # between the hosts
        if "enable_attention_dp" in settings:
            hidden, keys = 3 * 64 * 4, mesh.size() * 3 * 8
            assert sent[2:] == [("all_gather", hidden), ("all_to_all", keys)] * 3
        else:
            gathers = [size for name, size in sent if name == "all_gather"]
            assert gathers[::2] == [3 * 4 * 8] + [3 * 8] * 3  # eh_proj's lie between


@pytest.mark.codegen_optional
@pytest.mark.parametrize(
    "settings",
    [{"draft_screen": "int8"}, SHARED_HEAD],
    ids=["tp", "dp"],
)
@pytest.mark.slow
def test_compiled_steps_send_keys_and_no_logits(settings):
    ranks.run(2, _compiled, checkpoint("llama", **UNEVEN), settings)


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{}, SHARED_HEAD], ids=["tp", "dp"])
def test_two_ranks_share_a_gpu_over_gloo(settings):
    ranks.run(2, _compiled, checkpoint("llama", **UNEVEN), settings, device="cuda")


@pytest.mark.cuda
def test_steps_are_captured_with_nccl():
    ranks.run(1, _compiled, checkpoint("llama", **UNEVEN), {}, True, device="cuda", backend="nccl")


def _through_transformers(mesh, folder):
    rank, decoder, model = (
        mesh.get_local_rank(),
        sharded(mesh, folder, **SHARED_HEAD),
        load(folder).model,
    )

    class StopsEarly(transformers.StoppingCriteria):
        def __call__(self, ids, scores):
            return torch.tensor([rank == 0 and ids.shape[1] > 6])

    for _ in range(2):
        settings = {"stopping_criteria": [StopsEarly()]}
        ours = plain(decoder.model, PROMPTS[rank], COUNT, custom_generate=decoder, **settings)
        assert ours == plain(model, PROMPTS[rank], COUNT, **settings)
        assert len(ours) == [2, COUNT][rank]
    with pytest.raises([RuntimeError, ValueError][rank], match="presence_penalty"):
        plain(decoder.model, [1], 2, custom_generate=decoder, presence_penalty=1e99 * rank)


def test_a_rank_that_stops_early_still_serves_the_others():
    ranks.run(2, _through_transformers, checkpoint("llama"))


def _two_streams(mesh, folder):
    for settings, prompts in [({}, PROMPTS), (SHARED_HEAD, PROMPTS[mesh.get_local_rank() :])]:
        config = SpeculativeConfig(**settings)
        decoder = SpeculativeDecoder.from_pretrained(
            folder, config, compile=False, device_mesh=mesh, max_cache_tokens=200
        )
        closed, kept = decoder.stream(prompts[:1], 170), decoder.stream(prompts, 70)
        next(closed), next(kept), next(closed)
        closed.close()
        list(kept)
        assert kept.result.tokens == load(folder).generate(prompts, 70).tokens
        assert not scheduler_of(decoder).pool.held


@pytest.mark.slow
def test_streams_share_a_small_cache_and_a_closed_one_leaves_it():
    ranks.run(2, _two_streams, checkpoint("llama"))


def _changed_head(mesh, folder):
    rank = mesh.get_local_rank()
    for settings, prompts in [({}, PROMPTS), (SHARED_HEAD, PROMPTS[: 1 + rank])]:
        ours, alone = sharded(mesh, folder, **settings), load(folder)
        usual = alone.generate(PROMPTS[:1], 1).tokens[0][0]

        def ban(module, arguments, logits, usual=usual):
            return logits.index_fill(-1, torch.tensor(usual), -torch.inf)

        alone.model.lm_head.register_forward_hook(ban)
        if rank == 0:
            ours.model.lm_head.register_forward_hook(ban)
        with pytest.raises(ValueError, match="has a hook or a wrapper must be the same"):
            ours.generate(prompts, COUNT)
        if rank == 1:
            ours.model.lm_head.register_forward_hook(ban)
        assert usual not in assert_as_alone(ours, alone, prompts, COUNT)[0]

        engine_before = ours._engine()
        if rank == 0:
            ours.model.lm_head = torch.nn.Sequential(ours.model.lm_head)
        assert_as_alone(ours, alone, prompts, COUNT)
        assert ours._engine() is not engine_before
        with pytest.raises(RuntimeError, match="a sharded model cannot be saved"):
            ours.model.save_pretrained(folder / "never made")
        ours.model.lm_head = alone.model.lm_head
        with pytest.raises(ValueError, match="may be wrapped, but not replaced"):
            ours.generate(prompts, COUNT)


@pytest.mark.slow
def test_hooks_and_wrappers_on_a_sharded_head_are_followed():
    ranks.run(2, _changed_head, checkpoint("llama"))


def _mismatches(mesh, folder, experts, narrow, drafter):
    rank = mesh.get_local_rank()
    with_eagle = sharded(mesh, folder, speculative_model=str(drafter))
    with_eagle.mtp_modules[0].d2t[0] += rank
    with pytest.raises(ValueError, match="d2t must be the same on every rank"):
        SpeculativeDecoder(with_eagle.model, mtp_modules=with_eagle.mtp_modules)
    for name, settings in {
        "max_draft_len": {"max_draft_len": 1 + rank},
        "enable_attention_dp": {"enable_attention_dp": bool(rank)},
        "compile": {"compile": bool(rank)},
        "the model's dtype": {"dtype": [torch.float32, torch.bfloat16][rank]},
    }.items():
        with pytest.raises(ValueError, match=f"{name} must be the same on every rank"):
            sharded(mesh, folder, **settings)
    with pytest.raises([RuntimeError, FileNotFoundError][rank], match="nowhere"):
        sharded(mesh, [folder, folder / "nowhere"][rank])
    with pytest.raises(ValueError, match="8 features of an expert, but moe_intermediate_size is 8"):
        sharded(mesh, experts)
    with pytest.raises(ValueError, match="num_key_value_heads is 1"):
        sharded(mesh, narrow)

    planned = load(folder).model
    parallelize_module(planned, mesh, {"lm_head": ColwiseParallel()}, src_data_rank=None)
    with pytest.raises(ValueError, match="holds DTensors; to shard it, pass device_mesh"):
        SpeculativeDecoder(planned)

    decoder = sharded(mesh, folder)
    with pytest.raises(ValueError, match="was sharded without enable_attention_dp"):
        SpeculativeDecoder(decoder.model, SpeculativeConfig(**SHARED_HEAD))
    for name, arguments in {
        "prompts": {"prompts": [[1] * 40 + [rank]]},
        "max_new_tokens": {"max_new_tokens": 1 + rank},
        "do_sample": {"do_sample": bool(rank)},
        "seed": {"do_sample": True, "seed": rank},
        "penalties": {"presence_penalty": rank},
        "logprobs": {"logprobs": rank},
        "logits_processor's result": {"logits_processor": [lambda ids, scores: scores + rank]},
    }.items():
        with pytest.raises(ValueError, match=f"{name} must be the same on every rank"):
            decoder.generate(**{"prompts": PROMPTS} | arguments)
    with pytest.raises([RuntimeError, ValueError][rank], match=r"prompts\[0\] is empty"):
        decoder.generate([[1], []][rank : rank + 1])
    stream = decoder.stream(PROMPTS)
    next(stream)
    with pytest.raises(RuntimeError, match="out of step"):
        next(stream) if rank else decoder.generate(PROMPTS)

    again = SpeculativeDecoder(decoder.model, SpeculativeConfig(max_draft_len=2), compile=False)
    assert_as_alone(again, load(folder, drafts=2), PROMPTS, COUNT)


def test_mismatches_raise_on_every_rank_and_leave_the_ranks_usable():
    folders = (
        checkpoint("llama"),
        checkpoint("glm4_moe", moe_intermediate_size=8),
        checkpoint("llama", num_key_value_heads=1),
        eagle(3),
    )
    ranks.run(2, _mismatches, *folders)


def _lost(mesh, folder, settings, how):
    load(folder).generate(PROMPTS, 2)  # the slow first imports, which the time-out must not see
    torch.distributed.barrier()
    decoder = sharded(mesh, folder, **settings)
    stream = decoder.stream(PROMPTS)
    next(stream)
    if mesh.get_local_rank() == 0:
        with pytest.raises(RuntimeError, match=None if how == "in a step" else "a rank has died"):
            list(stream)
        with pytest.raises(RuntimeError):
            decoder.generate(PROMPTS)
    elif how == "in a step":
        decoder.model.model.norm.register_forward_hook(lambda *_: os._exit(0))
        list(stream)
    elif how == "between steps":
        os._exit(0)


@pytest.mark.parametrize(
    ("settings", "how"),
    [
        ({}, "in a step"),
        (SHARED_HEAD, "between steps"),
        pytest.param({}, "silently", marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_is_an_error(settings, how):
    ranks.run(2, _lost, checkpoint("llama"), settings, how, seconds=10)


def _nothing_shared(mesh, folder):
    with pytest.warns(RuntimeWarning, match="does nothing on one rank"):
        sharded(None if mesh.size() > 1 else mesh, folder, **SHARED_HEAD)
    decoder, own = sharded(mesh, folder, enable_attention_dp=True), PROMPTS[mesh.get_local_rank()]
    for _ in range(1 + mesh.get_local_rank()):
        assert decoder.generate([own], 4).tokens == [plain(decoder.model, own, 4)]


@pytest.mark.parametrize("count", [1, 2])
def test_without_a_shared_head_ranks_are_independent(count):
    ranks.run(count, _nothing_shared, checkpoint("llama"))


def _mapped_drafts(mesh, target, drafter):
    expected = load(target, drafts=2, speculative_model=drafter).generate(
        PROMPTS, 6, record_trees=True
    )
    assert {token for own in expected.trees for tree in own for token in tree.tokens[1:]} == {5, 9}
    for settings in ({}, SHARED_HEAD):
        config = SpeculativeConfig(max_draft_len=2, speculative_model=drafter, **settings)
        decoder = SpeculativeDecoder.from_pretrained(
            target, config, compile=False, device_mesh=mesh
        )
        head = decoder.mtp_modules[0].lm_head
        assert len(head.weight) < 3
        type(head).forward = lambda *_: pytest.fail("the logits were gathered")
        assert decoder.generate(PROMPTS, 6, record_trees=True) == expected


def test_a_sharded_reduced_head_maps_its_drafts_without_logits(tmp_path):
    def keep_three_rows(tensors):
        """One of the last two always wins, and they lie on different ranks."""
        tensors["lm_head.weight"] = tensors["lm_head.weight"][0] * torch.tensor([[0], [1], [-1]])
        tensors["d2t"] = torch.tensor([0, 4, 7])
        del tensors["t2d"]

    drafter = edited(eagle(3), tmp_path, keep_three_rows)
    ranks.run(2, _mapped_drafts, checkpoint("llama"), str(drafter))
