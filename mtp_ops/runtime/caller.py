"""Warnings that name the user's line, by whichever entry point they came."""

import inspect
import warnings


def warn(message: str) -> None:
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("mtp_ops."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
