"""Qwen2 and Qwen2.5."""

from mtp_ops.hf.families import Family

FAMILY = Family("qwen2")
