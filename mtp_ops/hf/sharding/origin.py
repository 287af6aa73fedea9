"""Keeps, with a model or a drafter, what a rank could tell of its files from its own part."""

from typing import NamedTuple

from torch import nn

from mtp_ops.hf.checkpoints.weights import Fill
from mtp_ops.hf.sharding.base import whole_weights
from mtp_ops.runtime.checksum import checksum

_ORIGIN = "_origin"


class Origin(NamedTuple):
    checksum: str | None = None  # of the weights that every rank has read whole
    headers: str | None = None  # A digest of the tensors' names, shapes and dtypes.
    samples: str | None = None  # A digest of a few bytes of each.
    hashes: list[str] | None = None  # of the files, if they lie in a hub cache


def note_origin(owner: nn.Module, fill: Fill | None) -> None:
    """The first note stays. ``fill`` is needed only for an owner that was read in part."""
    if _ORIGIN not in vars(owner):
        files = None if fill is None else fill.checkpoint
        origin = Origin(checksum(whole_weights(owner)))
        if files is not None:
            origin = Origin(
                origin.checksum,
                files.header_digest(),
                files.sample_digest(),
                files.content_hashes(),
            )
        setattr(owner, _ORIGIN, origin)


def origin_of(owner: nn.Module) -> Origin:
    """It is empty for a drafter that the user has built."""
    return vars(owner).get(_ORIGIN, Origin())
