"""A Gated DeltaNet layer's convolution and recurrence, over its state in the cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.layers.packed_prompts import current_prompts, define_op
from mtp_ops.ops.recurrent import gated_delta_prefill
from mtp_ops.ops.recurrent.gated_delta import gated_delta, gates_of, l2_normalize

_CHUNK_TOKENS = 64


class RecurrentState(NamedTuple):
    """One layer's tensors in one forward pass, each with a row for each slot."""

    state: Tensor  # fp32 [S, value heads, key size, value size]
    conv_state: Tensor  # [S, taps - 1, channels]
    updates: Tensor  # A step leaves its records in these two, for the cache's commit.
    conv_inputs: Tensor
    metadata: AttentionMetadata

    def mix(
        self, qkv: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, a_log: Tensor, dt_bias: Tensor
    ) -> Tensor:
        """Takes and returns what :func:`gated_delta` does. A prefill also moves the state on."""
        inputs = qkv, a, b, conv_weight, a_log, dt_bias, self.state, self.conv_state
        slots, parents = self.metadata.slots, self.metadata.parents
        if slots is None:
            return _PREFILL(*inputs)
        return gated_delta(*inputs, self.updates, self.conv_inputs, slots, parents)


def _empty_result(qkv: Tensor, *rest: Tensor) -> Tensor:
    _, heads, _, size = rest[-2].shape
    return qkv.new_empty(*qkv.shape[:2], heads, size)


def _has_kernels(qkv: Tensor, *rest: Tensor) -> bool:
    return gated_delta_prefill.can_run(qkv, *rest[-2:])


def _prefill(*inputs: Tensor) -> Tensor:
    if not _has_kernels(*inputs):
        return prefill_in_torch(*inputs)
    tables = current_prompts().tables
    assert tables is not None
    return gated_delta_prefill.prefill(tables, *inputs)


def prefill_in_torch(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    conv_state: Tensor,
) -> Tensor:
    """Takes the current prompts one at a time, on any device and with any sizes."""
    prompts, result = current_prompts(), _empty_result(qkv, state, conv_state).zero_()
    _, heads, key_size, value_size = state.shape
    key_channels = (qkv.shape[-1] - heads * value_size) // 2
    decays, rates = gates_of(a[0], b[0], a_log, dt_bias)
    taps = conv_weight[:, None].to(qkv.dtype)
    for (rows, _), slot in zip(prompts.spans(), prompts.slots, strict=True):
        inputs = torch.cat([conv_state[slot], qkv[0, rows]])
        conv_state[slot] = inputs[rows.stop - rows.start :]
        mixed = F.silu(F.conv1d(inputs.T, taps, groups=len(taps))).T.float()
        queries, keys, values = mixed.split([key_channels, key_channels, heads * value_size], 1)
        queries, keys = (_unit_heads(each, key_size, heads) for each in (queries, keys))
        values = values.unflatten(1, (heads, value_size))
        result[0, rows] = _delta_rule(
            queries * key_size**-0.5, keys, values, decays[rows], rates[rows], state[slot]
        )
    return result


def _unit_heads(tokens: Tensor, size: int, value_heads: int) -> Tensor:
    """Normalises each key head, and repeats it for its value heads."""
    heads = l2_normalize(tokens.unflatten(1, (-1, size)))
    return heads.repeat_interleave(value_heads // heads.shape[1], 1)


def _delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor, state: Tensor
) -> Tensor:
    """Runs one sequence ``[tokens, heads, ...]`` on from ``state``, and updates that in place.

    ``decays`` are logarithms. Within a chunk, the tokens' updates solve a triangular system. Only
    the part of them that depends on the state is then left for the loop over chunks.
    """
    count = len(queries)
    size = min(count, _CHUNK_TOKENS)

    def chunked(tokens: Tensor) -> Tensor:
        """Gives ``[chunks, heads, size, D]``. A token of zeros leaves the state as it is."""
        return (
            F.pad(tokens, (0, 0, 0, 0, 0, -count % size)).unflatten(0, (-1, size)).transpose(1, 2)
        )

    queries, keys, values, rates = map(chunked, (queries, keys, values, rates[..., None]))
    totals = chunked(decays[..., None]).cumsum(2)
    causal = torch.ones(size, size, dtype=torch.bool, device=state.device).tril()
    fades = (totals - totals.mT).where(causal, -torch.inf).exp()
    sides = rates * torch.cat([values, totals.exp() * keys], -1)
    system = rates * (keys @ keys.mT) * fades
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    own_updates, state_weights = solved.split([values.shape[-1], keys.shape[-1]], -1)

    scores, queries = queries @ keys.mT * fades, queries * totals.exp()
    keys, kept = keys * fades[:, :, -1, :, None], totals[:, :, -1:].exp()
    outputs = torch.empty_like(own_updates)
    for chunk in range(len(outputs)):
        updates = own_updates[chunk] - state_weights[chunk] @ state
        outputs[chunk] = torch.baddbmm(queries[chunk] @ state, scores[chunk], updates)
        state.mul_(kept[chunk]).baddbmm_(keys[chunk].mT, updates)
    return outputs.transpose(1, 2).flatten(0, 1)[:count]


_PREFILL = define_op(
    "prefill_gated_delta(Tensor qkv, Tensor a, Tensor b, Tensor conv_weight, Tensor a_log,"
    " Tensor dt_bias, Tensor(a!) state, Tensor(b!) conv_state) -> Tensor",
    _empty_result,
    _prefill,
    _has_kernels,
)
