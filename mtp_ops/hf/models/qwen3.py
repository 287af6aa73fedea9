"""The dense Qwen3 models."""

from mtp_ops.hf.families import Family

FAMILY = Family("qwen3")
