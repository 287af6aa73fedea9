"""The sharded_argmax rewrite, on real ranks."""

import copy

import pytest
import ranks
import simulated_graphs
import torch
import torch.distributed as dist
import torch.nn.functional as F
from heads import Head, compiled, inputs
from oracle import assert_same
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import compile_passes
import mtp_ops
from compile_passes import torch_compat as compat
from compile_passes.passes import collectives

pytestmark = pytest.mark.codegen_optional

FUSED = {"eh_proj": 1, "sharded_argmax": 1, "lm_head_argmax": 1}


def listed(own, group):
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group=group)
    return parts


def by_cat(own, group):
    return torch.cat(listed(own, group), -1)


def by_stack(own, group):
    return torch.stack(listed(own, group), -2).flatten(-2)


def by_movedim(own, group):
    whole = own.new_empty(dist.get_world_size(group) * own.shape[0], *own.shape[1:])
    dist.all_gather_into_tensor(whole, own, group=group)
    return whole.view(-1, *own.shape).movedim(0, -2).flatten(-2)


def own_columns(logits, mesh):
    pitch = -(-logits.shape[-1] // mesh.size())
    return logits[..., mesh.get_local_rank() * pitch :][..., :pitch], pitch


def _hand_written(mesh, cases):
    group = mesh.get_group()
    for join, vocabulary, leading, dynamic in cases:
        logits = ranks.hard_logits(vocabulary, torch.bfloat16, mesh.device_type)
        pitch = own_columns(logits, mesh)[1]

        def pick(own, join=join, vocabulary=vocabulary, pitch=pitch):
            padded = F.pad(own, [0, pitch - own.shape[-1]]).contiguous()
            return join(padded, group)[..., :vocabulary].float().max(-1)

        torch._dynamo.reset()
        run = compiled(pick, dynamic)
        with compile_passes.record() as report:
            for rows in logits.view(-1, *leading, vocabulary):
                ours, expected = run(own_columns(rows, mesh)[0]), rows.float().max(-1)
                assert_same(ours.indices, expected.indices)
                torch.testing.assert_close(ours.values, expected.values, equal_nan=True)
        assert report.fusions["sharded_argmax"] and not report.misses, (join, report)


@pytest.mark.parametrize(
    ("count", "cases", "device"),
    [
        (2, [(by_cat, 5, (1,), False), (by_stack, 12, (2, 4), True)], "cpu"),
        pytest.param(3, [(by_movedim, 11, (4, 2), True)], "cpu", marks=pytest.mark.slow),
        (4, [(by_cat, 5, (8,), False)], "cpu"),  # the last rank has only padding
        ranks.on_gpu(2, [(by_cat, 5, (1,), False), (by_movedim, 9001, (4, 2), True)]),
    ],
)
@pytest.mark.many_cases
def test_hand_written_gathers_give_one_devices_token(count, cases, device):
    ranks.run(count, _hand_written, cases, device=device)


def _variants(mesh):
    group, rank = mesh.get_group(), mesh.get_local_rank()
    logits = ranks.hard_logits(10)
    own, targets = own_columns(logits, mesh)[0].contiguous(), torch.arange(9) * 3

    def trimmed(own):
        first, second = listed(own, group)
        return targets[torch.cat([first[:, :4], second], 1).argmax(1)]

    def own_rows(own):
        return by_cat(own, group)[rank * 8 : rank * 8 + 8].topk(1).indices

    def masked_padding(own):
        return mtp_ops.argmax(by_cat(F.pad(own, [0, 3], value=-torch.inf), group))

    def winning_padding(own):
        return by_cat(F.pad(own, [0, 3]), group).argmax(-1, keepdim=True)

    def tail_dropped(own):
        return by_cat(own, group)[:, :3].argmax(-1)

    def fired(own):
        return [each(own) for each in (trimmed, masked_padding, winning_padding, tail_dropped)]

    with compile_passes.record() as report:
        for ours, expected in zip(compiled(fired, cudagraphs=False)(own), fired(own), strict=True):
            assert_same(ours, expected)
        assert_same(compiled(own_rows)(own), logits.argmax(-1, True)[rank * 8 : rank * 8 + 8])
    assert report.fusions["sharded_argmax"] == 5, report

    wide = torch.zeros(2, 129280, dtype=torch.bfloat16)
    wide[:, 128001] = 1
    run = compiled(lambda own: by_cat(own, group).argmax(-1))
    half = own_columns(wide, mesh)[0].contiguous()
    assert run(half).tolist() == [128001] * 2
    assert ranks.traffic(run, half)[1] == [("all_gather", 2 * 8)]


@pytest.mark.slow
def test_trimmed_parts_padding_own_rows_and_a_large_id():
    ranks.run(2, _variants)


def _one_after_the_other(mesh):
    """Even shards give all ranks one graph, which the first leaves in the cache for the second."""
    group, logits = mesh.get_group(), ranks.hard_logits(14)
    own = own_columns(logits, mesh)[0].contiguous()
    compile_piece = compat.compile_with_inductor

    def in_turn(*arguments):
        if mesh.get_local_rank() == 1:
            dist.barrier()
        compiled_piece = compile_piece(*arguments)
        if mesh.get_local_rank() == 0:
            dist.barrier()
        return compiled_piece

    compat.compile_with_inductor = in_turn
    run = compiled(lambda own: by_movedim(own, group).argmax(-1), cudagraphs=False)
    assert_same(run(own), logits.argmax(-1))


@pytest.mark.codegen
@pytest.mark.slow
def test_a_rank_does_not_load_anothers_code_from_the_cache():
    ranks.run(2, _one_after_the_other)


def _near_misses(mesh):
    group = mesh.get_group()
    own = own_columns(torch.randn(4, 10), mesh)[0].contiguous()

    def picks(own):
        shared = by_cat(own, group)
        return (
            shared.argmax(-1),
            shared,
            torch.cat(listed(own + 1, group)[::-1], -1).argmax(-1),
            torch.stack(listed(own + 2, group), -1).flatten(1).argmax(-1),
            torch.cat(listed(own + 3, group)).view(4, 10).argmax(-1),
            by_cat(own + 4, group)[:, 1:].argmax(-1),
            by_cat(own + 5, group).argmax(0),
            by_cat(own.double(), group).argmax(-1),
            (by_cat(own + 6, group) * -2).argmax(-1),
        )

    with compile_passes.record() as report:
        torch.testing.assert_close(compiled(picks, cudagraphs=False)(own), picks(own))
    assert "sharded_argmax" not in report.fusions
    for reason in (
        "other users",
        "rank order",
        "drops more",
        "last dimension alone",
        "float64",
        "`mul`",
    ):
        assert any(reason in miss for miss in report.misses), (reason, report)


def test_what_is_not_a_sharded_argmax_is_left_and_explained():
    ranks.run(2, _near_misses)


def planned(head, mesh, stem=None):
    plan = {
        "eh_proj": stem or ColwiseParallel(output_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(copy.deepcopy(head), mesh, plan, src_data_rank=None)


def _dtensor(mesh, vocabulary, by_input):
    device = mesh.device_type
    head = Head(bias=True, vocabulary=vocabulary).to(device)
    head.lm_head.bias.sub_(100)  # so that DTensor's padding of zeros would win
    stem = by_input and RowwiseParallel(input_layouts=Replicate())
    run = compiled(planned(head, mesh, stem), cudagraphs=False)  # or gloo would split the stem
    for leading in [(2, 3), (2, 5), (2, 4)]:
        with compile_passes.record() as report:
            for _ in range(3):
                arguments = inputs(*leading, device=device)
                assert_same(run(*arguments), head(*arguments))
        assert report.fusions == FUSED, report
    if device == "cpu":
        assert ranks.traffic(run, *arguments)[1][1:] == [("all_gather", 8 * 8)]


@pytest.mark.parametrize(
    ("count", "vocabulary", "by_input", "device"),
    [
        (2, 132, True, "cpu"),
        pytest.param(3, 131, False, "cpu", marks=pytest.mark.slow),
        ranks.on_gpu(2, 131, True),
    ],
)
def test_dtensor_plans(count, vocabulary, by_input, device):
    ranks.run(count, _dtensor, vocabulary, by_input, device=device)


def _screened(mesh):
    device = mesh.device_type
    head = Head(vocabulary=1001).to(device, torch.bfloat16)
    sharded = planned(head, mesh)
    run = compiled(lambda hidden: sharded.logits(hidden).argmax(-1), screen="int8")
    hidden = inputs(4, dtype=torch.bfloat16, device=device)[1]
    with compile_passes.record() as report:
        for _ in range(2):  # the copy must follow a write through the DTensor
            assert_same(run(hidden), head.logits(hidden).argmax(-1))
            head.lm_head.weight.neg_(), sharded.lm_head.weight.neg_()
    assert report.screens == {"int8": 1}, report
    assert report.fusions["sharded_argmax"] == 1


@pytest.mark.parametrize(("count", "device"), [(2, "cpu"), ranks.on_gpu(2)])
def test_a_dtensor_head_is_screened(count, device):
    ranks.run(count, _screened, device=device)


def _as_on_a_gpu(mesh, nccl):
    patches = pytest.MonkeyPatch()
    simulated_graphs.install(patches)
    if nccl:
        patches.setattr(compat, "uses_nccl", lambda group: True)
    patches.setattr(collectives, "needs_other_gather", lambda node: not nccl)
    torch._inductor.config.force_disable_caches = True
    head = Head(vocabulary=131)
    run = compiled(planned(head, mesh))
    with compile_passes.record() as report:
        for arguments in map(inputs, [3, 3, 3, 5, 4]):
            assert_same(run(*arguments), head(*arguments))
    assert report.fusions["sharded_argmax"] == 2, report  # static, then dynamic
    if nccl:
        assert (report.pieces, report.captures, report.fusions["eh_proj"]) == (2, 1, 2), report
    else:
        assert [name for name, _ in ranks.traffic(run, *arguments)[1]] == ["all_to_all"] * 2


@pytest.mark.parametrize("nccl", [True, False])
@pytest.mark.many_cases
def test_the_gpus_handling_of_collectives_simulated(nccl):
    ranks.run(2, _as_on_a_gpu, nccl)


def _one_rank_of_nccl(mesh):
    group, head = mesh.get_group(), Head().cuda()
    sharded = planned(head, mesh)
    by_hand = compiled(lambda *given: by_cat(head.logits(head.stem(*given)), group).argmax(-1))
    ungathered = {"eh_proj": 1, "lm_head_argmax": 1}  # DTensor skips a gather over one rank
    for run, fusions in [(by_hand, FUSED), (compiled(sharded), ungathered)]:
        with compile_passes.record() as report:
            for _ in range(4):
                arguments = inputs(4, device="cuda")
                assert_same(run(*arguments), head(*arguments))
        assert (report.pieces, report.captures) == (1, 1), report
        assert report.fusions == fusions, report


@pytest.mark.cuda
def test_nccl_is_captured():
    ranks.run(1, _one_rank_of_nccl, device="cuda", backend="nccl")
