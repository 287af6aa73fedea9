"""Lists the formats in ``formats/``, and finds the one that a config declares."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from mtp_ops.layers.quantization import formats
from mtp_ops.layers.quantization.base import WeightFormat
from mtp_ops.layers.quantization.settings import check_only_weights_change

_VERSION = "checkpoint_format"  # The tensors may not show which of two such claims is right.


@functools.cache
def weight_formats() -> dict[str, type[WeightFormat]]:
    """Returns each format by its ``quant_method``."""
    names = sorted(module.name for module in pkgutil.iter_modules(formats.__path__))
    kinds = [importlib.import_module(f"{formats.__name__}.{name}").FORMAT for name in names]
    return {kind.quant_method: kind for kind in kinds}


def settings_files() -> set[str]:
    """Names the files beside config.json from which any format reads settings."""
    return {file for kind in weight_formats().values() for file in kind.settings_files}


def settings_of(
    given: Mapping[str, Any], read_file: Callable[[str], Mapping[str, Any]]
) -> dict[str, Any]:
    """Completes config.json's settings from the files that the formats' own tools write.

    ``read_file`` gives a JSON file's contents, which are empty if there is no such file.
    """
    for method, kind in weight_formats().items():
        if given.get("quant_method", method) != method:
            continue
        # Settings that name no method may be a copy of such a file.
        files = [*map(read_file, kind.settings_files), {} if "quant_method" in given else given]
        if own := next(filter(None, map(kind.settings_from, files)), None):
            if len({each.get(_VERSION) for each in (own, given)} - {None}) > 1:
                raise ValueError(
                    f"config.json has the {_VERSION} {given[_VERSION]!r}, but the file of settings "
                    f"beside it has {own[_VERSION]!r}"
                )
            return {**own, **given, "quant_method": method}
    return dict(given)


def supported() -> str:
    return f"floats of 16 bits or more, or in one of the formats {', '.join(weight_formats())}"


def check_declared(what: str, settings: Mapping[str, Any]) -> WeightFormat | None:
    """Returns the format of a ``quantization_config``. Raises ValueError if none reads it."""
    if not settings:
        return None
    method = settings.get("quant_method")
    method = getattr(method, "value", method)  # It may be an enum.
    if not isinstance(method, str) or method not in weight_formats():
        raise refuse_quantised(what, repr(method))
    kind = weight_formats()[method]
    try:
        check_only_weights_change(settings, kind.fp8_cache_is_optional)
        return kind(settings)
    except ValueError as error:
        raise ValueError(
            f"{what} is quantised with {method!r} in a way that the decoder cannot run: {error}"
        ) from error


def refuse_quantised(what: str, method: str) -> ValueError:
    return ValueError(
        f"{what} is quantised with {method}, which the decoder cannot run; use the model's 16-bit "
        f"checkpoint without quantising it. Stored weights must be {supported()}"
    )
