"""Runs the parts of a step, as they are or through the backend.

Each part is compiled alone, with its weights as arguments, so that all layers of one kind share a
compilation. The engine then captures the parts together.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from mtp_ops.runtime import caller, cuda_graphs, torch_compat

Result = TypeVar("Result")


class Untraceable(RuntimeError):
    """A part holds Python that torch cannot compile, as some of peft's layers do."""


def warn_uncompiled(reason: str) -> None:
    caller.warn(f"Steps will run uncompiled, and so slowly, because {reason}.")


class CompileWrapper:
    """Calls a part with its arguments. This base class compiles nothing."""

    def __call__(self, part: Callable[..., Result], *args: Any) -> Result:
        return part(*args)

    def drafting(self, part: Callable[..., Result], *args: Any) -> Result:
        """Calls a part whose LM head picks a draft."""
        return self(part, *args)

    def verifying(self, part: Callable[..., Result], *args: Any) -> Result:
        """Calls a part whose LM head decides the text."""
        return self(part, *args)

    def layer(self, layer: Callable[..., Tensor], *args: Any) -> Tensor:
        """Calls a decoder layer."""
        return self(_call_layer, layer, *args)


class StepCompiler(CompileWrapper):
    """Compiles every part, for any size of its tensors' first dimensions."""

    def __init__(
        self,
        options: Mapping[str, Any],
        on_gpu: bool,
        draft_screen: str | None = None,
        verify_screen: str | None = None,
    ) -> None:
        self._draft_screen, self._verify_screen = draft_screen, verify_screen
        # Combo kernels join a layer's rotations and cache writes into one launch.
        # A step starts with other kernels than a layer's, and writes no weight.
        # A large batch ends as a small one, so its compilation must serve both.
        own = {"combo_kernels": on_gpu, "settled_weights": True, "any_batch": True}
        self._options = {**own, **options}
        self._compiled: dict[tuple[Callable[..., Any], str | None], Callable[..., Any]] = {}

    def __call__(self, part: Callable[..., Result], *args: Any) -> Result:
        return self._run(part, args, None)

    def drafting(self, part: Callable[..., Result], *args: Any) -> Result:
        return self._run(part, args, self._draft_screen)

    def verifying(self, part: Callable[..., Result], *args: Any) -> Result:
        return self._run(part, args, self._verify_screen)

    def _run(self, part: Callable[..., Result], args: Any, screen: str | None) -> Result:
        if (part, screen) not in self._compiled:
            self._compiled[part, screen] = _compile(part, {**self._options, "screen": screen})
        for tensor in torch_compat.tensors_in(args):
            torch_compat.mark_dynamic(tensor, 0)
        return _call_compiled(self._compiled[part, screen], *args)


class PrefillCompiler(CompileWrapper):
    """Compiles the decoder layers, for any number of tokens N in tensors ``[1, N, ...]``.

    The other parts run once for all layers, so compiling them would only delay the start.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        # Our fusions serve a few tokens. They would guard on N, and so recompile.
        # Tuning would fit the kernels to the first N, and compile each several times.
        options = {"triton.autotune_pointwise": False, **options, "fusions": []}
        self._compiled = _compile(_call_layer, options)

    def layer(self, layer: Callable[..., Tensor], *args: Any) -> Tensor:
        for tensor in torch_compat.tensors_in(args):
            torch_compat.mark_dynamic(tensor, int(len(tensor) == 1))
        return _call_compiled(self._compiled, layer, *args)


def _compile(part: Callable[..., Result], options: Mapping[str, Any]) -> Callable[..., Result]:
    options = {**options, "cudagraphs": False}
    return torch.compile(part, backend="mtp", fullgraph=True, dynamic=False, options=options)


def _call_compiled(compiled: Callable[..., Result], *args: Any) -> Result:
    try:
        with torch_compat.sharing_compilations():
            return compiled(*args)
    except torch_compat.tracing_errors() as error:
        failure = Untraceable(f"torch cannot trace the model: {cuda_graphs.cause_of(error)}")
        failure.add_note("Pass compile=False.")
        raise failure from error


def _call_layer(layer: Callable[..., Tensor], hidden: Tensor, rotary: Any, state: Any) -> Tensor:
    return layer(hidden, rotary, state)


EAGER = CompileWrapper()
