"""Parses and checks ``torch.compile``'s ``mode`` and ``options``."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from compile_passes import torch_compat as compat
from compile_passes.passes import REWRITES
from mtp_ops.ops.screening.screened_argmax import BITS

# Inductor's modes also tune by coordinate descent, which turns a one-row matmul into a sum before
# the rewrites can see it.
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"max_autotune": True},
    "max-autotune-no-cudagraphs": {"max_autotune": True, "cudagraphs": False},
}


@dataclasses.dataclass(frozen=True)
class Options:
    fusions: tuple[str, ...] = tuple(REWRITES)
    cudagraphs: bool = True
    split_ops: tuple[str, ...] = ()  # as namespace::name
    max_captures: int = 32  # for each piece
    screen: str | None = None
    settled_weights: bool = False
    any_batch: bool = False
    inductor: dict[str, Any] = dataclasses.field(default_factory=dict)


_OWN_NAMES = [field.name for field in dataclasses.fields(Options) if field.name != "inductor"]


def parse(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if (mode or "default") not in _MODES:
        raise ValueError(f"unknown mode {mode!r} for the mtp backend; use {', '.join(_MODES)}")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict, got {options!r}")
    given = {**_MODES[mode or "default"], **(options or {})}
    given = {str(name).replace("-", "_"): value for name, value in given.items()}
    if "triton.cudagraphs" in given:  # Inductor's own graphs cannot nest in ours
        given.setdefault("cudagraphs", given.pop("triton.cudagraphs"))

    defaults = Options()
    cudagraphs = _typed("cudagraphs", given.pop("cudagraphs", defaults.cudagraphs), bool)
    max_captures = _typed("max_captures", given.pop("max_captures", defaults.max_captures), int)
    if max_captures < 0:
        raise ValueError(f"option max_captures must not be negative, got {max_captures}")
    fusions = _fusions(_listed("fusions", given.pop("fusions", defaults.fusions)))
    split_ops = {_op_name(op) for op in _listed("split_ops", given.pop("split_ops", ()))}
    screen = given.pop("screen", None)
    if screen not in (None, *BITS):
        raise ValueError(f"option screen must be None, 'int8' or 'int4', got {screen!r}")
    settled = _typed("settled_weights", given.pop("settled_weights", False), bool)
    any_batch = _typed("any_batch", given.pop("any_batch", False), bool)
    return Options(
        fusions,
        cudagraphs,
        tuple(sorted(split_ops)),
        max_captures,
        screen,
        settled,
        any_batch,
        _inductor(given),
    )


def _typed(name: str, value: Any, expected: type) -> Any:
    if not isinstance(value, expected) or (expected is int and isinstance(value, bool)):
        raise TypeError(f"option {name} must be of type {expected.__name__}, got {value!r}")
    return value


def _listed(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError(f"option {name} must be a list, got {value!r}")
    return list(value)


def _suggestion(name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _fusions(names: list[Any]) -> tuple[str, ...]:
    for name in names:
        if not isinstance(name, str) or name not in REWRITES:
            raise ValueError(
                f"unknown fusion {name!r}{_suggestion(name, REWRITES)}; "
                f"the fusions are {', '.join(REWRITES)}"
            )
    return tuple(name for name in REWRITES if name in names)


def _op_name(op: Any) -> str:
    target = op
    if isinstance(op, str):
        namespace, _, name = op.removeprefix("torch.ops.").replace("::", ".").partition(".")
        target = getattr(getattr(torch.ops, namespace, None), name.partition(".")[0], None)
    elif str(getattr(op, "__module__", "")).startswith("torch") and not compat.overloads(op):
        target = getattr(torch.ops.aten, getattr(op, "__name__", ""), None)
    if not (overloads := compat.overloads(target)):
        raise ValueError(
            f"split_ops names {op!r}, which is not a registered op; write 'namespace::name', and "
            f"import the module that defines it first"
        )
    return compat.op_name(overloads[0])


def _inductor(options: dict[str, Any]) -> dict[str, Any]:
    known = compat.inductor_option_names()
    for name, value in options.items():
        if name not in known:
            raise ValueError(
                f"unknown option {name!r}{_suggestion(name, [*_OWN_NAMES, *known])}; the mtp "
                f"backend takes {', '.join(_OWN_NAMES)} and Inductor's options"
            )
        _typed(name, value, compat.inductor_option_type(name))
    return {**options, "triton.cudagraphs": False}
