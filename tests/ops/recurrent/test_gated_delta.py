import contextlib
import inspect
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.nn import functional

import mtp_ops
from mtp_ops.ops.recurrent import gated_delta, gated_delta_commit
from mtp_ops.runtime import bindings

pytestmark = pytest.mark.kernels

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TREE = [-1, 0, 0, 1, 2, 3, 1, 5, 7]
SLOTS = 4
# An activation may round the other way, since the taps are summed in another order.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Step(NamedTuple):
    qkv: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    state: Tensor
    conv_state: Tensor
    updates: Tensor
    conv_inputs: Tensor
    slots: Tensor
    parents: Tensor | None

    @property
    def pools(self):
        return self.state, self.conv_state, self.updates, self.conv_inputs

    def copy(self, device=None):
        return Step(*(each if each is None else each.to(device, copy=True) for each in self))


def make_step(device, tokens=4, dtype=torch.float32, slots=(2, 0), parents=None, **sizes):
    """A GPU gets the sizes that the kernel has, and the CPU small odd ones."""
    key, value = sizes.get("head", (128, 128) if device == "cuda" else (6, 5))
    (key_heads, heads), taps = sizes.get("heads", (2, 4)), sizes.get("taps", 4)
    channels, records = 2 * key_heads * key + heads * value, sizes.get("records", tokens)

    def random(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    return Step(
        random(len(slots), tokens, channels),
        random(len(slots), tokens, heads),
        random(len(slots), tokens, heads),
        random(channels, taps) / 2,
        random(heads) - 2,
        random(heads),
        random(SLOTS, heads, key, value, dtype=torch.float32),
        random(SLOTS, taps - 1, channels),
        random(SLOTS, records, heads, key + value + 1, dtype=torch.float32),
        random(SLOTS, records, channels),
        torch.tensor(slots, device=device, dtype=torch.int64),
        None if parents is None else torch.tensor([parents] * len(slots), device=device),
    )


def commit(steps, counts, nodes=None):
    slots = steps[0].slots
    lists = zip(*(step.pools for step in steps), strict=True)
    nodes = None if nodes is None else slots.new_tensor(nodes)
    mtp_ops.gated_delta_commit(*lists, slots, slots.new_tensor(counts), nodes)


def path_to(node, parents):
    return [*path_to(parents[node], parents), node] if node >= 0 else []


def by_transformers(step, request, path):
    """Returns the outputs along a path, and the two states after it."""
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    step = step.copy("cpu")
    slot, (_, heads, key, value) = step.slots[request], step.state.shape
    inputs = torch.cat([step.conv_state[slot], step.qkv[request, path]])
    weight = step.conv_weight
    sums = functional.conv1d(inputs.T.float(), weight[:, None].float(), groups=len(weight))
    mixed = functional.silu(sums.to(weight.dtype)).to(inputs.dtype).T[None]
    qk, v = mixed.split([mixed.shape[2] - heads * value, heads * value], 2)
    q, k = qk.unflatten(2, (-1, key)).chunk(2, 2)
    q, k = (each.repeat_interleave(heads // q.shape[2], 2) for each in (q, k))
    a, b = step.a[None, request, path], step.b[None, request, path]
    output, state = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)(
        q,
        k,
        v.unflatten(2, (heads, value)),
        g=-step.a_log.float().exp() * functional.softplus(a.float() + step.dt_bias),
        beta=b.sigmoid(),
        initial_state=step.state[slot][None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output[0], state[0], inputs[len(path) :]


def assert_near(actual, expected, dtype=torch.float32):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=tolerance, rtol=tolerance)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def check_paths(step, paths):
    """Checks the outputs along each path, and the states after committing it."""
    output = mtp_ops.gated_delta(*step)
    dtype, requests = step.qkv.dtype, len(step.slots)
    for path in paths:
        after = step.copy()
        rejected = [token for token in range(step.updates.shape[1]) if token not in path]
        after.updates[:, rejected] = after.conv_inputs[:, rejected] = torch.nan
        nodes = None if step.parents is None else [[*path, -1]] * requests
        commit([after], [len(path)] * requests, nodes)
        for request, slot in enumerate(step.slots.tolist()):
            outputs, state, conv_state = by_transformers(step, request, path)
            assert_near(output[request, path], outputs, dtype)
            assert_near(after.state[slot], state, dtype)
            assert_same(after.conv_state[slot].cpu(), conv_state)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 4, 6])
def test_every_count_of_a_chain_is_transformers(device, dtype, tokens):
    step = make_step(device, tokens, dtype)
    check_paths(step, [list(range(count + 1)) for count in range(tokens)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_path_of_a_tree_is_transformers(device, dtype):
    step = make_step(device, len(TREE), dtype, parents=TREE, records=len(TREE) + 2)
    check_paths(step, [path_to(node, TREE) for node in range(len(TREE))])


@pytest.mark.parametrize("heads", [(1, 1), (1, 3), (3, 3)])
def test_fp32_parameters_with_16_bit_activations(device, heads):
    step = make_step(device, dtype=torch.bfloat16, heads=heads)
    names = ("conv_weight", "a_log", "dt_bias")
    step = step._replace(**{name: getattr(step, name).float() * 1.001 for name in names})
    check_paths(step, [[0, 1, 2, 3]])


@pytest.mark.parametrize("is_tree", [False, True])
@pytest.mark.parametrize(
    "tokens", [37, *(pytest.param(n, marks=pytest.mark.slow) for n in (256, 257))]
)
def test_many_tokens(device, tokens, is_tree):
    parents = [max(token - 1 - token % 7, min(token - 1, 0)) for token in range(tokens)]
    parents = parents if is_tree else list(range(-1, tokens - 1))
    step = make_step(device, tokens, slots=(1,), parents=parents if is_tree else None, heads=(1, 2))
    check_paths(step, [path_to(node, parents) for node in range(tokens - 3, tokens)])


@pytest.mark.parametrize("taps", [1, 2, 5])
def test_sizes_that_the_kernel_lacks(device, taps):
    step = make_step(device, len(TREE), parents=TREE, head=(8, 3), taps=taps)
    check_paths(step, [path_to(node, TREE) for node in (0, 4, 8)])


def test_a_state_may_be_forgotten_at_once(device):
    step = make_step(device, 6, parents=list(range(-1, 5)))
    step.a[:, 1] = 1e7
    check_paths(step, [list(range(6))])


def test_a_token_without_an_earlier_parent_follows_the_state(device):
    step = make_step(device, 6, parents=[3, -1, 2, 2**40, -(2**40), 4])
    check_paths(step, [[0], [1], [2], [3], [4, 5]])


@pytest.mark.parametrize("name", ["qkv", "a", "b"])
@pytest.mark.parametrize("parents", [None, TREE], ids=["chain", "tree"])
def test_a_nan_reaches_only_descendants(device, name, parents):
    step = make_step(device, len(TREE), parents=parents)
    expected = mtp_ops.gated_delta(*step)
    for token in (1, 2, 5):
        spoilt = step.copy()
        getattr(spoilt, name)[0, token] = torch.nan
        output = mtp_ops.gated_delta(*spoilt)
        links = parents or range(-1, len(TREE))
        others = [node for node in range(len(TREE)) if token not in path_to(node, links)]
        assert output[0, token].isnan().all()
        assert_same(output[0, others], expected[0, others])
        assert_same(output[1], expected[1])
        assert_same(spoilt.updates[2, others], step.updates[2, others])


@pytest.mark.parametrize("slots", [(-1, 3, SLOTS, 1, 2**40), (-1, -(2**63)), (0,), ()])
def test_only_the_live_slots_change(device, slots):
    step = make_step(device, slots=slots, records=5)
    before, live = step.copy(), [slot for slot in slots if 0 <= slot < SLOTS]
    is_live = step.slots.new_tensor([slot in live for slot in slots]).bool()
    step.qkv[~is_live] = torch.nan
    output = mtp_ops.gated_delta(*step)
    assert not output[~is_live].any()
    assert output.isfinite().all()
    assert_same(step.pools[:2], before.pools[:2])
    assert_same(step.conv_inputs[live, :4], step.qkv[is_live])
    assert_same(step.updates[:, 4], before.updates[:, 4])

    once = step.copy()
    assert_same(mtp_ops.gated_delta(*step), output)
    assert_same(step.pools, once.pools)

    commit([step], [2] * len(slots))
    for pool, old in zip(step.pools, before.pools, strict=True):
        assert [slot for slot in range(SLOTS) if not pool[slot].equal(old[slot])] == sorted(live)


@pytest.mark.parametrize(
    ("count", "nodes", "path"),
    [
        (0, None, []),
        (-5, None, []),
        (2**40, None, [0, 1, 2, 3]),
        (9, [0, 1], [0, 1]),
        (3, [0, -1, 1], [0]),
        (3, [0, 1, 4], [0, 1]),
        (1, [], []),
    ],
)
def test_a_path_ends_where_the_records_do(device, count, nodes, path):
    step = make_step(device, slots=(1,))
    mtp_ops.gated_delta(*step)
    state, conv_state = step.state[1].clone(), step.conv_state[1].clone()
    if path:
        _, state, conv_state = by_transformers(step, 0, path)
    commit([step], [count], None if nodes is None else [nodes])
    assert_near(step.state[1], state)
    assert_near(step.conv_state[1], conv_state)


@pytest.mark.parametrize("layers", [3, pytest.param(115, marks=pytest.mark.slow)])
def test_each_layer_and_request_commits_its_own_tokens(device, layers):
    steps = [make_step(device, heads=(1, 1)) for _ in range(layers)]
    steps[1] = steps[1]._replace(state=padded(steps[1].state, 1))
    expected = [step.copy() for step in steps]
    for step in steps:
        mtp_ops.gated_delta(*step)
    commit(steps, [1, 3])
    for step, before in zip(steps, expected, strict=True):
        assert_near(step.state[2], by_transformers(before, 0, [0])[1])
        assert_near(step.state[0], by_transformers(before, 1, [0, 1, 2])[1])


def padded(tensor, dim, by=4):
    """Returns the same values as a view of a tensor that is larger along ``dim``."""
    shape = list(tensor.shape)
    shape[dim] += by
    return tensor.new_zeros(shape).narrow(dim, by, tensor.shape[dim]).copy_(tensor)


LAYOUTS = {
    "rows": lambda tensor: padded(tensor, min(tensor.dim() - 1, 1)),
    "aligned": lambda tensor: padded(tensor, -1),
    "unaligned": lambda tensor: padded(tensor, -1, by=1),
    "stepped": lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pools_too", [False, True])
def test_strides_and_int32_ids(device, layout, pools_too):
    step = make_step(device, 5, torch.bfloat16, parents=TREE[:5])
    step = step._replace(slots=step.slots.int(), parents=step.parents.int())
    kept = () if pools_too else ("state", "conv_state", "updates", "conv_inputs")
    moved = {name: LAYOUTS[layout](x) for name, x in step._asdict().items() if name not in kept}
    strided = step.copy()._replace(**moved)
    assert_near(mtp_ops.gated_delta(*strided), mtp_ops.gated_delta(*step), torch.bfloat16)
    for each in (step, strided):
        commit([each], [3, 2], [[0, 2, 4], [0, 1, -1]])
    assert_near(strided.state, step.state, torch.bfloat16)
    assert_same(strided.conv_state, step.conv_state)


def test_no_tokens_slots_or_layers(device):
    step = make_step(device, 0)
    assert mtp_ops.gated_delta(*step).shape == (2, 0, 4, step.state.shape[3])
    commit([step], [1, 1])
    step = make_step(device)
    step = Step(*step[:6], *(pool[:0] for pool in step.pools), *step[10:])
    assert not mtp_ops.gated_delta(*step).any()
    commit([step], [1, 1])
    mtp_ops.gated_delta_commit([], [], [], [], step.slots, step.slots)


def test_the_references_read_no_value_on_the_host(monkeypatch):
    """Tensors on the meta device have none, and autocast refuses that device."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    step = make_step("cpu", len(TREE), parents=TREE).copy("meta")
    lists = [[pool] for pool in step.pools]
    for call in (
        gated_delta._GatedDelta(*step),
        gated_delta_commit._GatedDeltaCommit(step.slots, step.slots, *lists, step.parents),
    ):
        call.check()
        call.reference()


def test_autocast_changes_nothing(device):
    step = make_step(device, head=(8, 8))
    other = step.copy()
    with torch.autocast(device, torch.bfloat16):
        output = mtp_ops.gated_delta(*step)
        commit([step], [2, 3])
    assert_same(output, mtp_ops.gated_delta(*other))
    commit([other], [2, 3])
    assert_same(step.state, other.state)


def test_opcheck(device):
    step = make_step(device, 3, parents=TREE[:3], heads=(1, 2))
    torch.library.opcheck(torch.ops.mtp.gated_delta, tuple(step))
    lists = [[pool, pool.clone()] for pool in step.pools]
    arguments = (step.slots, step.slots + 1, *lists, step.parents + 1)
    torch.library.opcheck(torch.ops.mtp.gated_delta_commit, arguments)


@pytest.mark.cuda
@pytest.mark.parametrize("path", ["auto", "portable"])
@pytest.mark.parametrize("head", [(128, 128), (8, 8)], ids=["kernel", "reference"])
def test_captured_steps_follow_each_other(monkeypatch, head, path):
    """Each step reads the state that the launch just before it has written."""
    monkeypatch.setenv(bindings.PATH_VARIABLE, path)
    step = make_step("cuda", slots=(2, -1, 0), heads=(16, 48), head=head)
    counts, expected = step.slots.new_tensor([1, 2, 4]), step.copy("cpu")

    def run(step):
        for _ in range(3):
            output = mtp_ops.gated_delta(*step)
            lists = ([pool] for pool in step.pools)
            mtp_ops.gated_delta_commit(*lists, step.slots, counts.to(step.slots.device))
        return output

    run(step.copy())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run(step)
    for _ in range(2):
        graph.replay()
        assert_near(output, run(expected))
    assert_near(step.state, expected.state)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernels_run(monkeypatch, dtype):
    for op in (gated_delta._GatedDelta, gated_delta_commit._GatedDeltaCommit):
        monkeypatch.setattr(op, "reference", lambda call: pytest.fail("the reference ran"))
    step = make_step("cuda", 256, dtype, heads=(1, 2))
    mtp_ops.gated_delta(*step)
    commit([step], [1, 256])


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("state", Tensor.half, TypeError, "state must have dtype torch.float32"),
        ("a_log", Tensor.half, TypeError, "a_log must have dtype torch.float32, got"),
        ("conv_inputs", Tensor.half, TypeError, "conv_inputs must have dtype"),
        ("conv_weight", lambda x: x[:, 1:], ValueError, r"conv_state must have shape \[4, 2, 44\]"),
        ("updates", lambda x: x[..., 1:], ValueError, r"updates must have shape \[4, 4, 4, 12\]"),
        ("updates", lambda x: x[:1].expand_as(x), ValueError, "must not be expanded"),
        ("slots", lambda x: x[:1], ValueError, r"slots must have shape \[2\]"),
    ],
)
def test_faults_are_named(name, change, error, message):
    step = make_step("cpu")
    with pytest.raises(error, match=message):
        mtp_ops.gated_delta(*step._replace(**{name: change(getattr(step, name))}))


def test_sizes_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="where Hk divides 4, got 56"):
        mtp_ops.gated_delta(*make_step("cpu", heads=(3, 4)))
    with pytest.raises(ValueError, match="room for 4 tokens a slot, got 3"):
        mtp_ops.gated_delta(*make_step("cpu", records=3))
    step = make_step("cpu")
    with pytest.raises(ValueError, match="conv_states must have 1 tensors to match states, got 0"):
        mtp_ops.gated_delta_commit([step.state], [], [], [], step.slots, step.slots)
    with pytest.raises(ValueError, match=r"states\[1\] must have shape"):
        commit([step, make_step("cpu", heads=(1, 1))], [1, 1])
    with pytest.raises(TypeError, match=r"conv_states\[1\] must have dtype torch.float32"):
        commit([step, make_step("cpu", dtype=torch.float16)], [1, 1])
