"""MiMo-7B. Its remote code only adds MTP layers to Qwen2, so transformers' Qwen2 runs it."""

from mtp_ops.hf.families import DEEPSEEK, MIMO, Family

FAMILY = Family("qwen2", layouts=(MIMO, DEEPSEEK))
