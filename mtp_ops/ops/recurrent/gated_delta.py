"""Runs a chain or a tree of tokens through a Gated DeltaNet layer without changing its state."""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from mtp_ops.ops.recurrent import pools
from mtp_ops.ops.recurrent.pools import Float32
from mtp_ops.ops.tree import tree_arguments
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, SameDtype, Values

NORM_EPS = 1e-6


def gated_delta(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    conv_state: Tensor,
    updates: Tensor,
    conv_inputs: Tensor,
    slots: Tensor,
    parents: Tensor | None = None,
) -> Tensor:
    """Returns the layer's output before its gated norm, ``[B, T, Hv, Dv]`` in ``qkv``'s dtype.

    ``qkv`` ``[B, T, C]``, ``a`` and ``b`` ``[B, T, Hv]`` are the raw projections, where C is
    ``2 * Hk * Dk + Hv * Dv``. ``conv_weight`` ``[C, W]``, ``a_log`` and ``dt_bias`` ``[Hv]`` are
    fp32 or have ``qkv``'s dtype. The tokens are a chain, or the tree ``parents`` ``[B, T]``. A
    token whose parent is not an earlier token, such as -1, follows the state directly.

    Request b reads row ``slots[b]`` of ``state``, fp32 ``[S, Hv, Dk, Dv]``, and of ``conv_state``
    ``[S, W - 1, C]``, which has the oldest token first. It writes its tokens' records (k, u, g) to
    that row of ``updates``, fp32 ``[S, R, Hv, Dk + Dv + 1]``, and its ``qkv`` to that row of
    ``conv_inputs`` ``[S, R, C]``, for :func:`gated_delta_commit`. R is at least T.

    A slot outside the pools, such as -1, writes nothing and gives zeros. The other slots must
    differ. A NaN in a token reaches only that token and its descendants.
    """
    return _GatedDelta.dispatch(
        qkv, a, b, conv_weight, a_log, dt_bias, state, conv_state, updates, conv_inputs, slots,
        parents,
    )  # fmt: skip


def gates_of(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns g, which is the logarithm of the decay, and beta. Both are fp32."""
    g = -a_log.float().exp() * functional.softplus(a.float() + dt_bias.float())
    return g, b.sigmoid().float()


def l2_normalize(rows: Tensor) -> Tensor:
    """Normalises queries or keys over their last dimension."""
    return rows * torch.rsqrt(rows.square().sum(-1, keepdim=True) + NORM_EPS)


def _lineages(parents: Tensor) -> Tensor:
    """Returns bool ``[B, T, T]``, whose row i marks token i and its ancestors."""
    requests, tokens = parents.shape
    itself = torch.eye(tokens, dtype=torch.bool, device=parents.device).expand(requests, -1, -1)
    links = tree_arguments.links_of(parents)[:, :, None].expand_as(itself)
    return tree_arguments.climb(links, itself, torch.logical_or)[1]


def _recur(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lineages: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns u and the output, given ``[B, Hv, T, ...]``. The state is read once for all tokens.

    Whatever lies off a token's path is dropped by selection, since zero times NaN is NaN.
    """
    lineages = lineages[:, None]
    path_g = g[:, :, None].where(lineages, 0)
    probes = torch.stack([k, q], 3)
    rows, pairs = probes.flatten(2, 3), probes.shape[2:4]
    recalled = (rows @ state).unflatten(2, pairs) * path_g.sum(-1).exp()[..., None, None]
    weights = (rows @ k.mT).unflatten(2, pairs) * pools.sums_after(path_g).exp()[:, :, :, None]
    weights = weights.where(lineages[:, :, :, None], 0)

    u, output = torch.empty_like(v), torch.empty_like(v)
    for i in range(v.shape[2]):
        earlier = u[:, :, :i].where(lineages[:, :, i, :i, None], 0)
        for_k, for_q = (recalled[:, :, i] + weights[:, :, i, :, :i] @ earlier).unbind(2)
        u[:, :, i] = beta[:, :, i, None] * (v[:, :, i] - for_k)
        output[:, :, i] = for_q + weights[:, :, i, 1, i, None] * u[:, :, i]
    return u, output


@registry.register("gated_delta")
class _GatedDelta(registry.Op):
    qkv: Annotated[Tensor, Values("B", "T", "C")]
    a: Annotated[Tensor, SameDtype("B", "T", "Hv")]
    b: Annotated[Tensor, SameDtype("B", "T", "Hv")]
    conv_weight: Annotated[Tensor, Values("C", "W")]
    a_log: Annotated[Tensor, Values("Hv")]
    dt_bias: Annotated[Tensor, Values("Hv")]
    state: Annotated[Tensor, Float32("S", "Hv", "Dk", "Dv")]
    conv_state: Annotated[Tensor, SameDtype("S", "W - 1", "C")]
    updates: Annotated[Tensor, Float32("S", "R", "Hv", "Dk + Dv + 1", written=True)]
    conv_inputs: Annotated[Tensor, SameDtype("S", "R", "C", written=True)]
    slots: Annotated[Tensor, Ids("B")]
    parents: Annotated[Tensor | None, Ids("B", "T")] = None

    def check(self) -> None:
        for name in ("conv_weight", "a_log", "dt_bias"):
            checks.dtype_in(name, getattr(self, name), (torch.float32, self.qkv.dtype))
        requests, tokens, channels = self.qkv.shape
        slots, heads, key_size, value_size = self.state.shape
        history = (slots, self.conv_weight.shape[1] - 1, channels)
        checks.shape("conv_state", self.conv_state, history, "to match conv_weight")
        self.pools = pools.Pools(self.state, self.conv_state, self.updates, self.conv_inputs)
        self.pools.check_record_size("updates")
        if (records := self.updates.shape[1]) < tokens:
            raise ValueError(f"updates must have room for {tokens} tokens a slot, got {records}")
        key_channels = channels - heads * value_size
        if (
            key_size == 0
            or key_channels <= 0
            or key_channels % (2 * key_size)
            or heads % (key_channels // (2 * key_size))
        ):
            raise ValueError(
                f"qkv must have 2 * Hk * {key_size} + {heads} * {value_size} channels to match "
                f"state, where Hk divides {heads}, got {channels}"
            )
        self.key_heads = key_channels // (2 * key_size)
        checks.within_limit(output_rows=requests * tokens * heads)

    def fake(self) -> Tensor:
        return self.qkv.new_empty(*self.a.shape, self.state.shape[3])

    def _is_empty(self) -> bool:
        return not (self.a.numel() and len(self.state))

    def reference(self) -> Tensor:
        if self._is_empty():
            return self.fake().zero_()
        requests, tokens, _ = self.qkv.shape
        is_live = (self.slots >= 0) & (self.slots < len(self.state))
        slots = self.slots.long().where(is_live, 0)
        order = torch.arange(tokens, device=slots.device)
        parents = (order - 1).expand(requests, -1) if self.parents is None else self.parents.long()
        parents = parents.where((parents >= 0) & (parents < order), -1)

        q, k, v = self._split(self._convolve(slots, parents))
        g, beta = (each.mT for each in gates_of(self.a, self.b, self.a_log, self.dt_bias))
        with torch.autocast(slots.device.type, enabled=False):
            state = self.state.index_select(0, slots)
            u, output = _recur(state, q, k, v, g, beta, _lineages(parents))
            records = torch.cat([k, u, g[..., None]], 3).transpose(1, 2)

        writers = pools.writers(is_live)
        targets, any_live = slots[writers], is_live.any()
        for pool, rows in ((self.updates, records), (self.conv_inputs, self.qkv)):
            # If every request is skipped, slot 0 gets back what it holds.
            pool[targets, :tokens] = rows[writers].where(any_live, pool[:1, :tokens])
        return self.fake().copy_(output.transpose(1, 2).where(is_live[:, None, None, None], 0))

    def _convolve(self, slots: Tensor, parents: Tensor) -> Tensor:
        """Returns the activations in fp32, rounded where transformers rounds them."""
        past = self.conv_state.shape[1]
        inputs = self.qkv.new_empty(len(slots), past + parents.shape[1], self.qkv.shape[2])
        inputs[:, :past], inputs[:, past:] = self.conv_state[slots], self.qkv
        requests = torch.arange(len(slots), device=slots.device)[:, None]
        weight = self.conv_weight.float()
        sums, sources = self.qkv * weight[:, past], parents
        for tap in reversed(range(past)):
            # A negative source counts back from the end of the convolution's state.
            sums += inputs[requests, past + sources] * weight[:, tap]
            sources = parents.gather(1, sources.clamp(min=0)).where(sources >= 0, sources - 1)
        return functional.silu(sums.to(self.conv_weight.dtype)).to(self.qkv.dtype).float()

    def _split(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the normalised q and k, and v, each ``[B, Hv, T, D]``."""
        _, heads, key_size, value_size = self.state.shape
        qk, v = mixed.split([2 * self.key_heads * key_size, heads * value_size], 2)
        qk = l2_normalize(qk.unflatten(2, (2 * self.key_heads, key_size))).transpose(1, 2)
        qk = qk[:, :, None].expand(-1, -1, heads // self.key_heads, -1, -1).flatten(1, 2)
        q, k = qk.chunk(2, 1)
        return q * key_size**-0.5, k, v.unflatten(2, (heads, value_size)).transpose(1, 2)

    def kernel(self) -> Tensor:
        tokens = self.qkv.shape[1]
        if self._is_empty() or tokens > pools.MAX_TOKENS or not self.pools.fit_the_kernels():
            return self.reference()
        (qkv, a, b), parameters = pools.readable(
            self.qkv, self.a, self.b, self.conv_weight, self.a_log, self.dt_bias
        )
        output = self.fake()
        mixed = qkv.new_empty(qkv.shape, dtype=torch.float32)
        gates = mixed.new_empty(*a.shape, 2)
        step = bindings.extension.DeltaStep(
            tokens, *map(pools.stack, (qkv, a, b)), bindings.ids(self.slots),
            bindings.ids(self.parents), mixed.data_ptr(), gates.data_ptr(), output.data_ptr(),
        )  # fmt: skip
        weights = bindings.extension.DeltaWeights(*map(bindings.values, parameters))
        layer = (self.pools.native(), self.pools.native_sizes())
        with bindings.launching(qkv) as stream:
            bindings.extension.gated_delta(stream, bindings.dtype(qkv), step, weights, *layer)
        return output
