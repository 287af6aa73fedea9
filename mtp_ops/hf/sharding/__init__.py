"""Leaves each rank its part of a model and of its drafter. See docs/parallel.md."""

from mtp_ops.hf.sharding.modes import Mode, Sharding, refuse_to_save

__all__ = ["Mode", "Sharding", "refuse_to_save"]
