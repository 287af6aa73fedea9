"""The private torch API that only the use of transformers needs."""

from collections.abc import Callable
from typing import Any

from torch import nn


def pop_pre_hooks(module: nn.Module, chosen: Callable[[Any], object]) -> list[Any]:
    """Removes and returns the chosen forward pre-hooks, as their handles would."""
    keys = [key for key, hook in module._forward_pre_hooks.items() if chosen(hook)]
    for key in keys:
        module._forward_pre_hooks_with_kwargs.pop(key, None)
    return [module._forward_pre_hooks.pop(key) for key in keys]
