"""Runs a step's parts through the backend.

Each part is compiled alone, with its weights as arguments, so that all layers of one kind share a
compilation. The whole step is then captured as one CUDA graph.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from mtp_ops.decoding.kv_cache import LayerCache
from mtp_ops.decoding.model import Layer
from mtp_ops.runtime import torch_compat

Result = TypeVar("Result")


class Runner:
    """Runs parts as they are."""

    def __call__(self, part: Callable[..., Result], *args: Any) -> Result:
        return part(*args)

    def drafting(self, part: Callable[..., Result], *args: Any) -> Result:
        """For a part whose head picks a draft."""
        return self(part, *args)

    def verifying(self, part: Callable[..., Result], *args: Any) -> Result:
        """For a part whose head decides the text."""
        return self(part, *args)

    def layer(self, layer: Layer, hidden: Tensor, rotary: Any, cache: LayerCache) -> Tensor:
        return self(_call_layer, layer, hidden, rotary, cache)


class Compiler(Runner):
    """Only a tensor's first dimension may vary without a new compilation."""

    def __init__(
        self,
        options: Mapping[str, Any],
        on_gpu: bool,
        draft_screen: str | None = None,
        verify_screen: str | None = None,
    ) -> None:
        self._draft_screen, self._verify_screen = draft_screen, verify_screen
        # Combo kernels join a layer's rotations and cache writes into one launch.
        self._options = {"combo_kernels": on_gpu, **options, "cudagraphs": False}
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def __call__(self, part: Callable[..., Result], *args: Any) -> Result:
        return self._run(part, args, None)

    def drafting(self, part: Callable[..., Result], *args: Any) -> Result:
        return self._run(part, args, self._draft_screen)

    def verifying(self, part: Callable[..., Result], *args: Any) -> Result:
        return self._run(part, args, self._verify_screen)

    def _run(self, part: Callable[..., Result], args: Any, screen: str | None) -> Result:
        if part not in self._compiled:
            options = {**self._options, "screen": screen}
            self._compiled[part] = torch.compile(
                part, backend="mtp", fullgraph=True, dynamic=False, options=options
            )
        torch_compat.mark_first_dimensions_dynamic(args)
        with torch_compat.sharing_compilations():
            return self._compiled[part](*args)


def _call_layer(layer: Layer, hidden: Tensor, rotary: Any, cache: LayerCache) -> Tensor:
    return layer(hidden, rotary, cache)


EAGER = Runner()
