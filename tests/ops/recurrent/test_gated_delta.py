import inspect
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.nn import functional

import mtp_ops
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
