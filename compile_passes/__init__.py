"""Provides the ``mtp`` backend of ``torch.compile``, and its report."""

from compile_passes.reporting.explain import explain
from compile_passes.reporting.report import Report, record

__all__ = ["Report", "explain", "record"]
