"""The calls of a draft module that proposers share."""

from typing import Any

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import ModelCache
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import DraftModule, DraftParts, Layer


def run_layers(
    run: CompileWrapper,
    module: DraftParts,
    cache: ModelCache,
    hidden: Tensor,
    rotary: Any,
    metadata: AttentionMetadata,
    number: int = 0,
) -> Tensor:
    """``number`` is the module's place among those that the cache serves."""
    cache = cache.for_pass(run)
    for index, layer in enumerate(module.layers, number * len(module.layers)):
        hidden = run.layer(layer, hidden, rotary, cache.layer(index, _flags_for(layer, metadata)))
    return hidden


def fill_cache(
    run: CompileWrapper,
    module: DraftModule,
    cache: ModelCache,
    hidden: Tensor,
    rotary: Any,
    metadata: AttentionMetadata,
    number: int = 0,
) -> None:
    """As :func:`run_layers` with no output, so the last layer stops once it has stored its part."""
    *earlier, (last_index, last) = enumerate(module.layers, number * len(module.layers))
    metadata = metadata._replace(finite=None)
    attending = cache.for_pass(run)
    for index, layer in earlier:
        hidden = run.layer(layer, hidden, rotary, attending.layer(index, metadata))
    run(_store, last, hidden, rotary, cache.layer(last_index, metadata))


def _store(layer: Layer, hidden: Tensor, rotary: Any, state: Any) -> None:
    try:  # noqa: SIM105  (Dynamo does not trace contextlib.suppress.)
        layer(hidden, rotary, _StoreOnly(state))
    except _StoredError:
        pass


class _StoredError(Exception):
    """Leaves a model library's layer, which offers no other way out."""


class _StoreOnly:
    def __init__(self, state: Any) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)

    def store(self, *new: Tensor) -> None:
        self._state.store(*new)
        raise _StoredError


def _flags_for(layer: Layer, metadata: AttentionMetadata) -> AttentionMetadata:
    """Nothing reads the flags again, but with them a like layer shares the target's compilation."""
    shape = (*metadata.positions.shape, *layer.state_spec.flags_shape)
    fits = metadata.finite is None or metadata.finite.shape == shape
    return metadata if fits else metadata._replace(finite=None)


def project(
    module: DraftModule, tokens: Tensor, hidden: Tensor, positions: Tensor
) -> tuple[Tensor, Any]:
    """Returns the input of the module's layers, and their rotary embedding."""
    hidden = module.project(module.embed(tokens.clamp(min=0)), hidden)
    return hidden, module.rotary(hidden, positions.clamp(min=0))


def after_inputs(metadata: AttentionMetadata, tokens: Tensor) -> AttentionMetadata:
    """Places ``tokens`` ``[B, T]`` after the first of the metadata's positions. -1 is masked."""
    firsts = metadata.positions[:, :1]
    positions = firsts + 1 + torch.arange(tokens.shape[1], device=tokens.device)
    positions = positions.where((tokens >= 0) & (firsts >= 0), -1)
    return metadata._replace(positions=positions, entries=metadata.entries_at(positions))


def newest_of(accepted: Tensor, counts: Tensor) -> Tensor:
    """Returns each request's last accepted token, as ``[B, 1]``."""
    return accepted.gather(1, (counts[:, None].long() - 1).clamp(min=0)).clamp(min=0)


def later(noise: Noise | None, places: Tensor | int = 1) -> Noise | None:
    return None if noise is None else noise.after(places)


def last_rows(hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both at each request's highest position, as ``[B, 1, H]`` and ``[B, 1]``."""
    if positions.shape[1] == 1:
        return hidden, positions
    positions, columns = positions.max(1, keepdim=True)
    return take_rows(hidden, columns), positions


def take_rows(states: Tensor, rows: Tensor) -> Tensor:
    """Gathers ``[B, R, H]`` from ``[B, T, H]``, by ``[B, R]``."""
    return states.gather(1, rows[:, :, None].expand(-1, -1, states.shape[2]))
