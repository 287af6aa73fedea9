"""Lists what programs may depend on. `python tests/surface.py` rewrites surface.txt."""

import inspect
import tomllib
import typing
from pathlib import Path

import torch

import compile_passes
import mtp_ops
from compile_passes import options
from mtp_ops.config import other_engines
from mtp_ops.hf.checkpoints import loading
from mtp_ops.ops.gemm import rms_norm
from mtp_ops.ops.topk import topk_plan
from mtp_ops.runtime import bindings

PINNED = Path(__file__).with_suffix(".txt")
PACKAGES = ("mtp_ops", "compile_passes")


def _ours(value):
    return inspect.isclass(value) and value.__module__.startswith(PACKAGES)


def _function(name, function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    yield f"{name}{inspect.Signature(parameters)}"
    returned = signature.return_annotation
    for kind in filter(_ours, (returned, *typing.get_args(returned))):
        if not hasattr(mtp_ops, kind.__name__) and not hasattr(compile_passes, kind.__name__):
            yield from _members(f"{name}()", kind)


def _members(name, kind):
    if hasattr(kind, "_fields"):
        yield f"{name} -> ({', '.join(kind._fields)})"
    else:  # a field with a default is in the constructor's line
        yield from (
            f"{name}.{field}" for field in inspect.get_annotations(kind) if not hasattr(kind, field)
        )
    for member in sorted({key for base in filter(_ours, kind.__mro__) for key in vars(base)}):
        value = getattr(kind, member)
        if (member.startswith("_") and member != "__call__") or member == "extra_repr":
            continue
        if isinstance(value, property):
            yield f"{name}.{member}"
        elif inspect.isroutine(value):
            yield from _function(f"{name}.{member}", value)


def _module(module, *more):
    for name in sorted((*module.__all__, *more)):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from _module(value)
            continue
        yield from _function(path, value)
        if inspect.isclass(value):
            yield from _members(path, value)


def lines():
    yield from _module(mtp_ops, *mtp_ops._LAZY_MODULES)
    yield from _module(compile_passes)
    schemas = map(str, torch._C._jit_get_all_schemas())
    yield from sorted(schema for schema in schemas if schema.startswith("mtp::"))
    yield from (f"option {name}={getattr(options.Options, name)!r}" for name in options._OWN_NAMES)
    yield from (f"from_pretrained option {name}" for name in loading.HUB_OPTIONS)
    yield from (f"mode {name}" for name in options._MODES)
    yield from (f"config alias {alias}={name}" for alias, name in other_engines.ALIASES.items())
    yield from (f"config key without effect {name}" for name in other_engines.WITHOUT_EFFECT)
    yield from (f"norm_style {name}" for name in rms_norm.STYLES)
    yield from (f"{bindings.PATH_VARIABLE}={path}" for path in bindings.PATHS)
    yield from sorted(v for v in vars(topk_plan).values() if str(v).startswith("MTP_OPS_"))
    project = tomllib.loads((PINNED.parents[1] / "pyproject.toml").read_text())
    defines = project["tool"]["scikit-build"]["cmake"]["define"]
    yield from (f"build setting {define['env']}" for define in defines.values())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
