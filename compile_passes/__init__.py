"""The ``mtp`` backend of ``torch.compile``, and its report."""

from compile_passes.explain import explain
from compile_passes.report import Report, record

__all__ = ["Report", "explain", "record"]
