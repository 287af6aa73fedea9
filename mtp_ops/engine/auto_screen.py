"""Decides whether ``draft_screen="auto"`` screens the drafter's head."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import ModelCache
from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.engine.settings import EngineSettings
from mtp_ops.layers.attention_metadata import BLOCK_SIZE
from mtp_ops.ops.gemm import planning
from mtp_ops.runtime.memory import available_bytes
from mtp_ops.runtime.sizes import ceil_div
from mtp_ops.spec_decode.proposers.base import Proposer

_FUSION = "lm_head_argmax"
_DEVICES = ("cuda",)  # The CPU's screen is slower than none.
# A head of 77 MB gains next to nothing, and one of 232 MB takes half the time.
_MIN_HEAD_BYTES = 128 << 20
_HEAD_TO_COPY, _BUILD_SCRATCH_BYTES = 4, 200_000_000
# The copy may be built after the cache has grown, so it takes half of what the cache leaves.
_MEMORY_SHARE = 0.1


def pays(
    config: SpeculativeConfig, options: Mapping[str, Any] | None, head_bytes: int, spare_bytes: int
) -> bool:
    """Decides for a head that can be screened. ``options`` is None if nothing is compiled.

    Relaxed acceptance is left out because its text depends on the drafts, which int4 only guesses.
    """
    if not config.max_draft_len or config.has_trees or config.use_relaxed_acceptance_for_thinking:
        return False
    fusions = () if options is None else options.get("fusions", [_FUSION])
    # The backend names the fault in an option of another type.
    is_fused = isinstance(fusions, Collection) and _FUSION in fusions
    fits = head_bytes // _HEAD_TO_COPY + _BUILD_SCRATCH_BYTES <= spare_bytes * _MEMORY_SHARE
    return is_fused and head_bytes >= _MIN_HEAD_BYTES and fits


def pays_here(
    proposer: Proposer,
    config: SpeculativeConfig,
    settings: EngineSettings,
    options: Mapping[str, Any] | None,
) -> bool:
    """Applies :func:`pays` to this rank's head and memory."""
    weights = {id(weight): weight for module in proposer.modules for weight in module.head_weights}
    # A head with an adapter has several matrices, and its argmax is not fused.
    if len(weights) != 1 or not _can_screen(weight := next(iter(weights.values()))):
        return False
    spare = available_bytes(weight.device) - _promised_bytes(proposer, config, settings)
    return pays(config, options, weight.nbytes, spare)


def _can_screen(weight: Tensor) -> bool:
    """A subclass may be quantised, and torch counts no write to an inference tensor."""
    is_plain = type(weight.data) is Tensor and not weight.is_inference()
    return is_plain and weight.device.type in _DEVICES and not planning.why_not_screened(weight)


def _promised_bytes(proposer: Proposer, config: SpeculativeConfig, settings: EngineSettings) -> int:
    """Returns what the caches take at the user's limits, which do not yield to free memory."""
    specs = [layer.state_spec for layer in proposer.target.layers]
    own = ModelCache(specs, config.num_nodes, proposer.target.dtype, torch.device("meta"))
    blocks, slots = ceil_div(settings.max_cache_tokens or 0, BLOCK_SIZE), settings.max_batch_size
    return sum(blocks * c.block_bytes + (slots or 0) * c.slot_bytes for c in (own, proposer.cache))
