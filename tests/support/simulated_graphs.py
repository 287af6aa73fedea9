"""CUDA graphs imitated on the CPU, so that the capture logic is tested without a GPU.

As on a GPU, capturing changes no argument, and a replay reads the tensors of the captured call and
overwrites that call's results.
"""

import threading
from types import SimpleNamespace

import torch

from compile_passes import torch_compat as compat
from compile_passes.passes import fusion_pass
from compile_passes.piecewise import hazards
from mtp_ops.runtime import cuda_graphs as _capture_module

# For a decoder's steps, which keep all their state in place: a replay calls what was captured.
CALLING = SimpleNamespace(
    lock=threading.RLock(), capture=lambda run, *_: (SimpleNamespace(replay=run), None)
)


def _storages(values):
    leaves = map(compat.local_part, compat.tree_leaves(values))
    return [leaf.untyped_storage() for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _capture(run, args):
    saved = [(storage, storage.clone()) for storage in _storages(args)]
    results = run(*args)
    for storage, contents in saved:
        storage.copy_(contents)

    def replay():
        with torch.autograd._unsafe_preserve_version_counter(tuple(versioned)):
            fresh = run(*args)
        for old, new in zip(_storages(results), _storages(fresh), strict=True):
            old.copy_(new)

    versioned = [arg for arg in args if isinstance(arg, torch.Tensor) and not arg.is_inference()]
    return SimpleNamespace(replay=replay), results


def install(monkeypatch):
    graphs = SimpleNamespace(lock=threading.RLock(), capture=_capture)
    monkeypatch.setattr(_capture_module, "of_current_stream", lambda device: graphs)
    monkeypatch.setattr(hazards, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(compat, "current_stream_id", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    # What the pass finds here must not be cached for real CPU graphs.
    source_hash = fusion_pass._source_hash()
    monkeypatch.setattr(fusion_pass, "_source_hash", lambda: source_hash + b"simulated")
