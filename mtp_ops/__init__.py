"""CUDA ops for speculative decoding. Importing this registers them as ``torch.ops.mtp.*``."""

from mtp_ops.ops.argmax import argmax
from mtp_ops.ops.eh_proj import eh_proj
from mtp_ops.ops.lm_head_argmax import HeadOutputs, lm_head_argmax, lm_head_outputs

__all__ = ["HeadOutputs", "argmax", "eh_proj", "lm_head_argmax", "lm_head_outputs"]
