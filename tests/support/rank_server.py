"""Imported by the process that CPU ranks are forked from, so that no rank repeats its slow work."""

import gc
import os

# A process that has looked for a GPU leaves its forks unable to use one, or to look again.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import codegen
import heads
import hypothesis  # noqa: F401
import pytest  # noqa: F401
import torch
import torch.distributed.tensor.parallel
from transformers import LlamaForCausalLM  # noqa: F401

from mtp_ops import SpeculativeDecoder  # noqa: F401

torch.set_num_threads(1)  # a thread pool would not survive the fork
torch._inductor.config.compile_threads = 1
# A process's first compilation spends seconds on imports and on tracing Inductor's patterns.
with torch.no_grad(), codegen.skipped():
    heads.compiled(heads.Head(), dynamic=True)(*heads.inputs(2))
torch._dynamo.reset()
gc.freeze()  # or a rank's first collection would copy the whole heap
