"""Folds the accepted tokens into the states of Gated DeltaNet layers."""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from mtp_ops.ops.recurrent import pools
from mtp_ops.ops.recurrent.pools import Float32
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, Values


def gated_delta_commit(
    states: Sequence[Tensor],
    conv_states: Sequence[Tensor],
    updates: Sequence[Tensor],
    conv_inputs: Sequence[Tensor],
    slots: Tensor,
    counts: Tensor,
    nodes: Tensor | None = None,
) -> None:
    """In place, advances ``states`` and ``conv_states`` by the tokens that were accepted.

    The four lists have a tensor for each layer, as :func:`gated_delta` left them. All layers have
    the same shapes and dtypes, and share no memory. ``slots`` and ``counts`` are ``[B]``. Request b
    accepts the first ``counts[b]`` tokens of a chain, or the tree nodes ``nodes[b, :counts[b]]``,
    which are :func:`tree_accept`'s. A path ends early at a token that has no record, such as -1.

    A slot outside the pools, such as -1, is skipped. The other slots must differ. The records of
    rejected tokens may hold NaN.
    """
    _GatedDeltaCommit.dispatch(slots, counts, states, conv_states, updates, conv_inputs, nodes)


@registry.register("gated_delta_commit")
class _GatedDeltaCommit(registry.Op):
    slots: Annotated[Tensor, Ids("B")]
    counts: Annotated[Tensor, Ids("B")]
    states: Annotated[Sequence[Tensor], Float32("S", "Hv", "Dk", "Dv", written=True)]
    conv_states: Annotated[Sequence[Tensor], Values("S", "W - 1", "C", written=True)]
    updates: Annotated[Sequence[Tensor], Float32("S", "R", "Hv", "Dk + Dv + 1")]
    conv_inputs: Annotated[Sequence[Tensor], Values("S", "R", "C")]
    nodes: Annotated[Tensor | None, Ids("B", "D")] = None

    def check(self) -> None:
        for name in ("conv_states", "updates", "conv_inputs"):
            if (length := len(getattr(self, name))) != len(self.states):
                raise ValueError(
                    f"{name} must have {len(self.states)} tensors to match states, got {length}"
                )
        lists = (self.states, self.conv_states, self.updates, self.conv_inputs)
        self.layers = [pools.Pools(*layer) for layer in zip(*lists, strict=True)]
        if not self.layers:
            return
        self.layers[0].check_record_size("updates[0]")
        for name in ("conv_states", "conv_inputs"):
            for index, each in enumerate(getattr(self, name)):
                checks.dtype_in(f"{name}[{index}]", each, (self.conv_states[0].dtype,))
        checks.within_limit(requests=self.slots.shape[0])

    def fake(self) -> None:
        return None

    def _is_empty(self) -> bool:
        has_records = bool(self.layers) and 0 not in self.updates[0].shape[:2]
        return not (has_records and (self.slots if self.nodes is None else self.nodes).numel())

    def reference(self) -> None:
        if self._is_empty():
            return
        (size, records), device = self.updates[0].shape[:2], self.slots.device
        nodes = torch.arange(records, device=device)[None] if self.nodes is None else self.nodes
        places = torch.arange(nodes.shape[1], device=device)
        is_live = (self.slots >= 0) & (self.slots < size)
        taken = (nodes >= 0) & (nodes < records) & (places < self.counts[:, None])
        taken = (taken & is_live[:, None]).cumprod(1).bool()
        # If every request is skipped, slot 0 advances by no token.
        writers = pools.writers(is_live)
        slots, taken = self.slots.long().where(is_live, 0)[writers], taken[writers]
        nodes = nodes.long().expand_as(taken)[writers].where(taken, 0)

        requests = torch.arange(len(slots), device=device)[:, None]
        past = self.conv_states[0].shape[1]
        kept = taken.sum(1, keepdim=True) + torch.arange(past, device=device)
        with torch.autocast(device.type, enabled=False):
            for state, conv_state, updates, conv_inputs in self.layers:
                path = updates[slots[:, None], nodes].where(taken[:, :, None, None], 0)
                k, u, g = path.transpose(1, 2).split([*state.shape[2:], 1], 3)
                k = k * pools.sums_after(g[..., 0]).exp()[..., None]
                folded = state.index_select(0, slots).mul_(g.sum(2, keepdim=True).exp())
                state[slots] = folded.add_(k.mT @ u)
                inputs = torch.cat([conv_state[slots], conv_inputs[slots[:, None], nodes]], 1)
                conv_state[slots] = inputs[requests, kept]

    def kernel(self) -> None:
        if self._is_empty() or not all(layer.fit_the_kernels() for layer in self.layers):
            self.reference()
            return
        dtype, sizes = bindings.dtype(self.conv_states[0]), self.layers[0].native_sizes()
        layers = [layer.native() for layer in self.layers]
        paths = map(bindings.ids, (self.slots, self.counts, self.nodes))
        with bindings.launching(self.slots) as stream:
            bindings.extension.gated_delta_commit(stream, dtype, layers, sizes, *paths)
