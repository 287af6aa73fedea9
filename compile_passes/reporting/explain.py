"""Says in one call what the backend does with a model."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from compile_passes import torch_compat as compat
from compile_passes.backend import compile_graph
from compile_passes.options import parse
from compile_passes.reporting.report import Report, record

_SERIAL_NUMBERS = itertools.count()


def explain(
    model: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Compiles ``model``, calls it once with these arguments, and reports on what ran.

    The call is a real one, so in-place state changes. A model that is already compiled runs as it
    was compiled.
    """
    parse(None, options)  # raises here, rather than wrapped in Dynamo's error
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    if not compat.is_compiled(model):
        model = torch.compile(
            _in_new_frame(model), backend=compile_graph, options=dict(options or {})
        )
    elif options:
        raise ValueError(f"model is already compiled, so options={options!r} cannot apply")
    with compat.without_recompile_limit(), record() as report:
        model(*args, **kwargs)
    return report


def _in_new_frame(model: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo counts recompiles and remembers shapes by code object; the model's are left alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"explain_{next(_SERIAL_NUMBERS)}")
    return call
