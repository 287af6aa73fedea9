"""The sharded layers and reduce-scatter, on real ranks."""

import copy
import functools

import oracle
import pytest
import ranks
import torch
import torch.distributed as dist
from heads import WIDTH, Head, inputs
from hypothesis import given
from hypothesis import strategies as st
from oracle import Random, assert_same, lay_out
from torch import nn

import compile_passes
from mtp_ops import parallel
from mtp_ops.parallel import keys

COUNTS = [(2, "cpu"), (3, "cpu"), (4, "cpu"), ranks.on_gpu(2)]


@given(st.lists(st.floats(width=32), min_size=1, max_size=9), st.integers(0, 2**30 - 9))
def test_the_largest_key_is_the_argmax(floats, first):
    values = torch.tensor(floats)
    best = keys.pack(values, torch.arange(len(values)), first).max()
    winner = values[values.argmax()]
    assert best > keys.LOSING
    assert keys.column_of(best) == first + values.argmax()
    assert repr(keys.value_of(best).item()) == repr(winner.item())


def exact_linear(random, columns, rows, bias=True):
    linear = nn.Linear(columns, rows, bias).to(random.device, random.dtype)
    for weight in linear.parameters():
        weight.copy_(random.integers(-2, 2, *weight.shape))
    return linear


def _layers_equal_the_whole(mesh):
    for seed, dtype in enumerate(oracle.DTYPES):
        random = Random(seed, dtype, mesh.device_type)
        for columns, rows, bias in [(40, 33, True), (7, 1, False), (64, 12, False), (9, 5, True)]:
            linear = exact_linear(random, columns, rows, bias)
            by_output = parallel.OutputShardedLinear(linear, mesh)
            by_input = parallel.InputShardedLinear(linear, mesh.get_group())
            assert by_output.weight.untyped_storage().nbytes() <= (
                -(-rows // mesh.size()) * columns * dtype.itemsize
            )
            for leading, layout in [
                ((), "dense"),
                ((0,), "dense"),
                ((5,), "stepped"),
                ((2, 3), "transposed"),
            ]:
                hidden = lay_out(random.integers(-2, 2, *leading, columns), layout)
                expected = linear(hidden)
                assert_same(by_output(hidden), expected)
                assert_same(by_input(hidden), expected)
                assert_same(by_output.argmax(hidden), expected.argmax(-1))


@pytest.mark.parametrize(("count", "device"), COUNTS)
def test_layers_equal_the_whole(count, device):
    ranks.run(count, _layers_equal_the_whole, device=device)


def _hard_logits(mesh):
    device, wide = mesh.device_type, torch.zeros(129280, dtype=torch.bfloat16)
    wide[128001] = 1
    for logits in [torch.tensor([-4.0, -1, -3, -1, -2]), wide, *ranks.hard_logits(11)]:
        linear = nn.Linear(8, len(logits)).to(device, logits.dtype)
        linear.weight.zero_(), linear.bias.copy_(logits)
        hidden = torch.ones(1, 8, device=device, dtype=logits.dtype)
        for head in (
            parallel.OutputShardedLinear(linear, mesh),
            parallel.DataParallelHead(linear, mesh, 2),
        ):
            assert head.argmax(hidden).item() == logits.argmax()


@pytest.mark.parametrize(("count", "device"), COUNTS)
def test_ties_padding_and_nan_give_one_devices_token(count, device):
    ranks.run(count, _hard_logits, device=device)


def _sums_are_fp32(mesh):
    linear = nn.Linear(16, 1, bias=False).bfloat16()
    linear.weight.zero_()[0, [0, 1, 8]] = torch.tensor([256.0, 1, -256]).bfloat16()
    layer = parallel.InputShardedLinear(linear, mesh)
    total, sent = ranks.traffic(layer, torch.ones(3, 16).bfloat16())
    assert total.tolist() == [[1]] * 3  # rank 0's 257 is not a bfloat16
    assert sent == [("all_reduce", 3 * 4)]


def test_partial_sums_are_not_rounded():
    ranks.run(2, _sums_are_fp32)


def _own_rows(mesh, compiled):
    rank, device = mesh.get_local_rank(), mesh.device_type
    for vocabulary in (33,) if compiled else (33, 2):
        linear = exact_linear(Random(0, torch.bfloat16, device), 24, vocabulary)
        head = parallel.DataParallelHead(linear, mesh, max_rows=5)

        def both(hidden, head=head):
            return head(hidden), head.argmax(hidden)

        run = torch.compile(both, backend="mtp", fullgraph=True) if compiled else both
        random = Random(rank, torch.bfloat16, device)
        for counts in [(5, 0, 2, 1), (0, 3, 0, 0), (2, 4, 3, 5), (0, 0, 0, 0)]:
            hidden = lay_out(random.integers(-2, 2, counts[rank], 24), "stepped")
            logits, tokens = run(hidden)
            assert_same(logits, linear(hidden))
            assert_same(tokens, linear(hidden).argmax(-1))
    with pytest.raises(ValueError, match="6 rows, but max_rows is 5"):
        head(random.normal(2, 3, 24))


@pytest.mark.parametrize(("count", "device"), COUNTS)
def test_each_rank_gets_its_own_rows(count, device):
    ranks.run(count, _own_rows, False, device=device)


@pytest.mark.codegen_optional
@pytest.mark.parametrize(("count", "device"), [(2, "cpu"), ranks.on_gpu(2)])
@pytest.mark.slow
def test_a_compiled_head_serves_empty_ranks(count, device):
    ranks.run(count, _own_rows, True, device=device)


def _fused_head(mesh, split, captured):
    device = mesh.device_type
    head = Head(bias=True, vocabulary=131).to(device, torch.bfloat16)
    for name, weight in head.named_parameters():
        weight.copy_(torch.randint(-1, 2, weight.shape) if "embed" not in name else weight.sign())
    head.enorm.eps = head.hnorm.eps = head.norm.eps = 1e-30
    sharded = parallel.shard_head(copy.deepcopy(head), mesh, split=split)
    assert sharded.eh_proj.weight.numel() <= 2 * WIDTH * WIDTH / mesh.size() * 1.2

    def both(model, ids, hidden):
        state = model.stem(ids, hidden)
        return state, model.logits(state.sign() + (state == 0)).argmax(-1)

    run = torch.compile(both, backend="mtp", fullgraph=True)
    with compile_passes.record() as report:
        for _ in range(3):
            ids, hidden = inputs(2, 3, dtype=torch.bfloat16, device=device)
            arguments = ids, lay_out(hidden.sign(), "transposed")
            for ours, expected in zip(
                run(sharded, *arguments), both(head, *arguments), strict=True
            ):
                assert_same(ours, expected)
    assert report.fusions == {"eh_proj": 1, "sharded_argmax": 1, "lm_head_argmax": 1}, report
    assert report.captures == 1 if captured else "communicates through the host" in str(report)
    if device == "cpu":
        stem = ("all_reduce", 6 * WIDTH * 4)
        if split == "output":
            stem = ("all_gather", 6 * -(-WIDTH // mesh.size()) * 2)
        assert ranks.traffic(run, sharded, *arguments)[1] == [stem, ("all_gather", 6 * 8)]


@pytest.mark.codegen_optional
@pytest.mark.parametrize("split", ["input", "output"])
@pytest.mark.parametrize(("count", "device"), [(3, "cpu"), ranks.on_gpu(2)])
@pytest.mark.many_cases
def test_a_sharded_head_is_fused_with_two_collectives(count, device, split):
    ranks.run(count, _fused_head, split, False, device=device)


@pytest.mark.cuda
@pytest.mark.parametrize("split", ["input", "output"])
def test_a_sharded_head_is_captured_with_nccl(split):
    ranks.run(1, _fused_head, split, True, device="cuda", backend="nccl")


def _refusals(mesh):
    rank, head = mesh.get_local_rank(), Head()
    shard = functools.partial(parallel.shard_head, head, mesh)
    with pytest.raises(
        ValueError, match=r"split must be the same .* 'output' on rank 0 and 'input'"
    ):
        shard(split=["output", "input"][rank])
    with pytest.raises(ValueError, match="max_rows must be the same"):
        shard(max_rows=rank + 1)
    with pytest.raises(ValueError, match="shape and dtype of lm_head must be the same"):
        parallel.shard_head(Head(vocabulary=130 + rank), mesh)
    with pytest.raises([RuntimeError, ValueError][rank], match="has no layer 'output'"):
        shard(lm_head=["lm_head", "output"][rank])
    with pytest.raises(TypeError, match=r"norm must be an nn\.Linear, got LlamaNorm"):
        shard(lm_head="norm")
    hook = head.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="lm_head has a hook"):
        shard()
    hook.remove()
    with pytest.raises(ValueError, match="split must be 'output' or 'input', got 'rows'"):
        shard(split="rows")
    with pytest.raises(TypeError, match="device_mesh must be a DeviceMesh"):
        parallel.shard_head(head, 2)
    with pytest.raises(ValueError, match=r"one dimension, got the shape \[1, 2\]"):
        parallel.shard_head(head, dist.init_device_mesh("cpu", (1, 2)))
    assert type(head.eh_proj) is type(head.lm_head) is nn.Linear
    shard(max_rows=4)
    assert (type(head.eh_proj), type(head.lm_head)) == (nn.Linear, parallel.DataParallelHead)
    with pytest.raises(ValueError, match=r"input must have shape \[2, 32\]"):
        head.lm_head(torch.ones(2, 16))


def test_mismatched_or_bad_settings_raise_on_every_rank():
    ranks.run(2, _refusals)


def _reduce_scatter(mesh):
    rank, count, device = mesh.get_local_rank(), mesh.size(), mesh.device_type
    everyones = Random(0, torch.float32, device).integers(-3, 3, count, 7, 7)
    own = lay_out(everyones[rank], "transposed")
    ragged = [[7, 0], [4, 0, 3], [0, 1, 2, 4]][count - 2]
    even = [[4, 3], [3, 3, 1], [2, 2, 2, 1]][count - 2]
    for op, expected in [
        ("sum", everyones.sum(0)),
        ("product", everyones.prod(0)),
        ("MIN", everyones.amin(0)),
        (dist.ReduceOp.MAX, everyones.amax(0)),
    ]:
        for sizes, dim in [(None, 0), (ragged, 0), (ragged, -1)]:
            ours = parallel.reduce_scatter(own, mesh, op=op, sizes=sizes, dim=dim)
            assert_same(ours, expected.split(sizes or even, dim)[rank])
    whole = everyones[rank, :count].clone()
    assert_same(parallel.reduce_scatter(whole), everyones.sum(0)[rank, None])
    assert_same(whole, everyones[rank, :count])
    assert parallel.reduce_scatter(own[:0]).shape == (0, 7)
    if count == 2:
        run = torch.compile(parallel.reduce_scatter, backend="mtp", fullgraph=True)
        ours = run(own, mesh.get_group(), op="max", sizes=[2, 5])
        assert_same(ours, everyones.amax(0).split([2, 5])[rank])

    for op, name in [
        ("avg", "'avg'"),
        (dist.ReduceOp.AVG, "AVG"),
        (dist.ReduceOp.BAND, "BAND"),
        (None, "None"),
    ]:
        with pytest.raises(ValueError, match=f"one of sum, product, min, max, got .*{name}"):
            parallel.reduce_scatter(own, op=op)
    for sizes in ([7], [4] * count, [8, -1, 0, 0][:count]):
        with pytest.raises(ValueError, match="sizes must"):
            parallel.reduce_scatter(own, sizes=sizes)


@pytest.mark.codegen_optional
@pytest.mark.parametrize(("count", "device"), COUNTS)
def test_reduce_scatter(count, device):
    ranks.run(count, _reduce_scatter, device=device)
