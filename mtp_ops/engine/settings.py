"""The limits that a user can put on the engine, and their defaults."""

import dataclasses

import torch

from mtp_ops.runtime import checks
from mtp_ops.runtime.memory import available_bytes
from mtp_ops.runtime.sizes import clamp

_MAX_BATCH_SIZE = 1 << 14
_DEFAULT_BATCH_SIZES = 8, 256
# By device type. Past so many tokens, a larger step or prefill is no faster for each of them.
_STEP_TOKENS = {"cuda": 1024, "cpu": 256}
_PREFILL_TOKENS = {"cuda": 8192, "cpu": 2048}
# Sliding layers keep a whole chunk beside their window, at 800 KiB a token in Gemma-4-31B.
_SLIDING_CHUNK_TOKENS = 2048
# A 27B model takes up to 4 GB for so long a prefill.
_ROOM_BYTES = 8 << 30
# Recurrent states take up to so much by default, and so do their snapshots.
_STATE_BYTES, _SNAPSHOT_BYTES = 1 << 32, 1 << 30
_SNAPSHOT_COUNTS = 4, 256
# A chat template may end a prompt with a few tokens that it drops from the history, such as Qwen's
# empty thinking block.
SNAPSHOT_MARGIN = 8
_PADDED_ENTRIES = {"cuda": 1 << 18, "cpu": 1 << 16}


def padded_entries(device: torch.device) -> int:
    """Returns how many cache entries a layer may always gather for a step."""
    return _PADDED_ENTRIES.get(device.type, _PADDED_ENTRIES["cpu"])


def has_room_to_prefill(device: torch.device) -> bool:
    """Says whether the caches and the activations of a GPU's longest prefill both fit."""
    return available_bytes(device) >= _ROOM_BYTES


def max_snapshots(slot_bytes: int) -> int | None:
    """Returns None for a model with no recurrent state."""
    return clamp(_SNAPSHOT_BYTES // slot_bytes, *_SNAPSHOT_COUNTS) if slot_bytes else None


@dataclasses.dataclass(frozen=True)
class EngineSettings:
    """None stands for the default."""

    prefill_chunk_size: int | None = None
    max_batch_size: int | None = None
    max_cache_tokens: int | None = None
    enable_prefix_caching: bool = True

    @classmethod
    def checked(
        cls,
        prefill_chunk_size: object,
        max_batch_size: object,
        max_cache_tokens: object,
        enable_prefix_caching: object,
    ) -> "EngineSettings":
        def limit(name: str, value: object, most: int = checks.MAX_INTEGER) -> int | None:
            return None if value is None else checks.integer(name, value, 1, most)

        return cls(
            limit("prefill_chunk_size", prefill_chunk_size),
            limit("max_batch_size", max_batch_size, _MAX_BATCH_SIZE),
            limit("max_cache_tokens", max_cache_tokens),
            checks.flag("enable_prefix_caching", enable_prefix_caching),
        )

    def batch_size(self, device: torch.device, nodes: int, slot_bytes: int) -> int:
        """``nodes`` is the number of tokens that a step checks for each request."""
        fitting = _STEP_TOKENS.get(device.type, _STEP_TOKENS["cpu"]) // nodes
        fitting = min(fitting, _STATE_BYTES // max(slot_bytes, 1))
        return self.max_batch_size or clamp(fitting, *_DEFAULT_BATCH_SIZES)

    def with_short_prefills(self, expert_ranks: int) -> "EngineSettings":
        """Returns the settings for a device without :func:`has_room_to_prefill`."""
        size = self.prefill_tokens(torch.device("cpu"), False, expert_ranks)
        return dataclasses.replace(self, prefill_chunk_size=size)

    def chunk_tokens(self, slides: bool) -> int | None:
        """Returns any limit on one prompt's part of a prefill."""
        return _SLIDING_CHUNK_TOKENS if slides and self.prefill_chunk_size is None else None

    def prefill_tokens(self, device: torch.device, compiled: bool, expert_ranks: int) -> int:
        """By default, a rank's experts get as many tokens from all ranks as from one device."""
        # Layers that are not compiled keep more of their activations at once.
        kind = device.type if compiled and device.type in _PREFILL_TOKENS else "cpu"
        return self.prefill_chunk_size or max(_PREFILL_TOKENS[kind] // expert_ranks, 1)
