"""Sees through the wrappers that trainers put around a model's ``forward``.

No trial shows that a function never changes the logits, so only those whose source has been read
are known here. Each passes a call from ``generate`` on unchanged, apart from autocast.
"""

import inspect
import types
from typing import Any, NamedTuple

import torch
from torch import nn

from mtp_ops.runtime import torch_compat

# By the module and the code that define them, since wrappers copy the names of what they wrap.
_AUTOCAST = "torch.amp.autocast_mode", "autocast_decorator.<locals>.decorate_autocast"
_FP32_OUTPUTS = "accelerate.utils.operations", "convert_outputs_to_fp32.<locals>.forward"
_FUSED_LOSS = "trl.trainer.utils", "add_fused_lm_head.<locals>._fused_forward"


class Unwrapped(NamedTuple):
    forward: Any
    autocasts: list[torch.autocast]  # The outermost comes first.


def unwrapped(module: nn.Module) -> Unwrapped:
    """Follows what each wrapper calls. TRL's ``__wrapped__`` may name something else."""
    forward: Any = module.forward
    autocasts = []
    while True:
        function = forward.__func__ if inspect.ismethod(forward) else forward
        origin = _origin(function)
        cells = _closure(function) if origin in (_AUTOCAST, _FP32_OUTPUTS, _FUSED_LOSS) else {}
        if origin == _FUSED_LOSS and "original_forward" in cells:
            forward = cells["original_forward"]  # It is bound already.
        elif origin == _FP32_OUTPUTS and hasattr(cells.get("model_forward"), "model_forward"):
            forward = _bound_like(forward, cells["model_forward"].model_forward)
        elif origin == _AUTOCAST and {"func", "autocast_instance"} <= cells.keys():
            autocasts.append(cells["autocast_instance"])
            forward = _bound_like(forward, cells["func"])
        elif (inner := torch_compat.uncompiled(forward)) is not forward:
            forward = inner
        else:
            return Unwrapped(forward, autocasts)


def _origin(function: Any) -> tuple[str, str] | None:
    if not inspect.isfunction(function):
        return None
    return function.__globals__.get("__name__", ""), function.__code__.co_qualname


def _closure(function: Any) -> dict[str, Any]:
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _bound_like(outer: Any, inner: Any) -> Any:
    return types.MethodType(inner, outer.__self__) if inspect.ismethod(outer) else inner
