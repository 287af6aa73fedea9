"""Lists the formats in ``formats/``, and finds the one for a config or a loaded linear."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import nn

from mtp_ops.layers.quantization import formats
from mtp_ops.layers.quantization.base import WeightFormat


@functools.cache
def weight_formats() -> dict[str, type[WeightFormat]]:
    """Returns each format by its file's name. Plain is last, since it takes any tensor."""
    names = [module.name for module in pkgutil.iter_modules(formats.__path__)]
    names.sort(key=lambda name: (name == "plain", name))
    return {name: importlib.import_module(f"{formats.__name__}.{name}").FORMAT for name in names}


def shard_linear(linear: nn.Module, outputs: slice, inputs: slice) -> nn.Module:
    """Returns a module for these features of a loaded linear, which its format cuts."""
    for kind in weight_formats().values():
        if type(linear) is kind.linear_class:
            return kind.shard_linear(linear, outputs, inputs)
    raise TypeError(f"no weight format shards a module of type {type(linear).__name__}")


def supported() -> str:
    return " or ".join(kind.description for kind in weight_formats().values())


def check_declared(what: str, settings: Mapping[str, Any]) -> None:
    """Raises ValueError unless some format reads what this ``quantization_config`` declares."""
    if not any(kind.is_declared_by(settings) for kind in weight_formats().values()):
        method = settings.get("quant_method")
        raise refuse_quantised(what, repr(getattr(method, "value", method)))  # It may be an enum.


def refuse_quantised(what: str, method: str) -> ValueError:
    return ValueError(
        f"{what} is quantised with {method}, which the decoder cannot run; use the model's 16-bit "
        f"checkpoint without quantising it. Stored weights must be {supported()}"
    )
