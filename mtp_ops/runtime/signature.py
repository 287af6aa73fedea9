"""Derives an op's schema and argument checks from the annotated fields of its class.

A field is a ``Tensor``, ``Sequence[Tensor]``, ``int``, ``Sequence[int]``, ``float``, ``bool`` or
``str``, or one of those or None. ``Annotated`` may add one declaration::

    logits: Annotated[Tensor, Values("rows", "V")]
    hint: Annotated[Tensor | None, Ids("rows", "k")] = None
    k: Annotated[int, Integer(least=1)] = 1
    eps: Annotated[float, checks.not_negative] = 1e-6

Dimensions with the same name must have the same size. The first tensor that has a dimension sets
its size, starting with the anchor. A plain ``int`` must not be negative.
"""

import dataclasses
import string
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime import checks

# A check takes an argument's name and value, and returns the value as the op takes it.
Check = Callable[[str, Any], Any]
# For each named dimension, its size and the argument that set it.
_Sizes = dict[str, tuple[int, str]]

_TYPES: dict[Any, tuple[str, Check | None]] = {
    Tensor: ("Tensor", checks.tensor),
    Sequence[Tensor]: ("Tensor[]", checks.tensor_list),
    int: ("SymInt", checks.integer),
    Sequence[int]: ("int[]", checks.integer_list),
    float: ("float", checks.number),
    bool: ("bool", checks.flag),
    str: ("str", None),  # A string declares a check that knows its choices.
}


class Layout:
    """Declares a tensor's named dimensions, and whether the op writes to it.

    With no dimensions it may have any shape. Subclasses also restrict the dtype.
    """

    def __init__(self, *dims: str, written: bool = False) -> None:
        self.dims, self.written = dims, written

    def dtypes(self, anchor: Tensor) -> tuple[torch.dtype, ...] | None:
        return None

    def check(self, name: str, tensor: Tensor, anchor: Tensor, sizes: _Sizes) -> None:
        if (dtypes := self.dtypes(anchor)) and tensor.dtype not in dtypes:
            checks.dtype_in(name, tensor, dtypes)
        if self.dims:
            shape = tensor.shape
            if len(shape) != len(self.dims):
                raise self._shape_error(name, tensor, sizes)
            for dim, size in zip(self.dims, shape, strict=True):
                if dim not in sizes:
                    sizes[dim] = size, name
                elif size != sizes[dim][0]:
                    raise self._shape_error(name, tensor, sizes)
        if self.written:
            checks.writable(name, tensor)

    def _shape_error(self, name: str, tensor: Tensor, sizes: _Sizes) -> ValueError:
        known = {dim: sizes[dim] for dim in self.dims if dim in sizes and sizes[dim][1] != name}
        expected = ", ".join(str(known[dim][0]) if dim in known else dim for dim in self.dims)
        sources = " and ".join(dict.fromkeys(source for _, source in known.values()))
        reason = f" to match {sources}" if sources else ""
        return ValueError(f"{name} must have shape [{expected}]{reason}, got {list(tensor.shape)}")


class Values(Layout):
    """Declares an fp32, fp16 or bf16 tensor."""

    def dtypes(self, anchor: Tensor) -> tuple[torch.dtype, ...]:
        return checks.VALUE_DTYPES


class Ids(Layout):
    """Declares an int32 or int64 tensor."""

    def dtypes(self, anchor: Tensor) -> tuple[torch.dtype, ...]:
        return checks.ID_DTYPES


class Bits(Layout):
    """Declares a mask that is packed into int32 words."""

    def dtypes(self, anchor: Tensor) -> tuple[torch.dtype, ...]:
        return (torch.int32,)


class SameDtype(Layout):
    """Declares a tensor with the anchor's dtype."""

    def dtypes(self, anchor: Tensor) -> tuple[torch.dtype, ...]:
        return (anchor.dtype,)


class Integer(NamedTuple):
    """Declares an integer's range. A compiler specialises a ``static`` one to its value."""

    least: int = 0
    most: int = checks.MAX_INTEGER
    static: bool = False


class _Argument:
    """Holds what one field declares."""

    def __init__(self, field: dataclasses.Field[Any], hint: Any) -> None:
        self.name, self.default, self.keyword_only = field.name, field.default, field.kw_only
        hint, declared = typing.get_args(hint) if _is(hint, Annotated) else (hint, None)
        self.optional = _is(hint, types.UnionType)
        kind = typing.get_args(hint)[0] if self.optional else hint
        self.is_tensor, self.is_list = kind is Tensor, kind == Sequence[Tensor]
        self.schema_type, check = _TYPES[kind]
        self.layout = declared if isinstance(declared, Layout) else None
        if isinstance(declared, Integer):
            self.schema_type = "int" if declared.static else "SymInt"
            check = _within(declared.least, declared.most)
        elif callable(declared):
            check = declared
        if check is None:
            raise TypeError(f"the argument {self.name} must declare a check")
        self.check = _or_none(check) if self.optional else check
        # The dispatcher vouches for types, but a direct call of the op may still be out of range.
        self.has_range = kind is int or callable(declared)

    def schema(self, alias: str | None) -> str:
        kind = self.schema_type + "?" * self.optional
        if alias:
            kind = kind.replace("Tensor", f"Tensor({alias}!)")
        default = "" if self.default is dataclasses.MISSING else f"={self.default!r}"
        return f"{kind} {self.name}{default}"


class Signature:
    """Holds an op's arguments, sorted ahead of time by the checks that each call makes."""

    def __init__(self, op: Any, anchor: str | None) -> None:
        hints = typing.get_type_hints(op, include_extras=True)
        arguments = [_Argument(field, hints[field.name]) for field in dataclasses.fields(op)]
        self._arguments = sorted(arguments, key=lambda each: bool(each.keyword_only))
        self.positional = tuple(each.name for each in arguments if not each.keyword_only)
        self.type_checks = {each.name: each.check for each in arguments}
        self._anchor = anchor or self.positional[0]
        arguments.sort(key=lambda each: each.name != self._anchor)
        self._layouts = [
            (each.name, each.layout, each.is_list) for each in arguments if each.layout
        ]
        self._ranges = [(each.name, each.check) for each in arguments if each.has_range]
        self._tensors = [each.name for each in arguments[1:] if each.is_tensor]
        self._lists = [each.name for each in arguments if each.is_list]

    def schema(self, name: str, returns: Any) -> str:
        """``returns`` is None, ``Tensor``, ``list[Tensor]`` or a fixed-length tuple of tensors."""
        aliases = iter(string.ascii_lowercase)
        parts = [
            each.schema(next(aliases) if each.layout and each.layout.written else None)
            for each in self._arguments
        ]
        if len(self.positional) < len(parts):
            parts.insert(len(self.positional), "*")
        results = {Tensor: "Tensor", list[Tensor]: "Tensor[]"}.get(returns)
        results = results or f"({', '.join(_TYPES[each][0] for each in typing.get_args(returns))})"
        return f"{name}({', '.join(parts)}) -> {results}"

    def check_values(self, values: dict[str, Any]) -> None:
        """Checks the declared dtypes, shapes and ranges."""
        anchor = values[self._anchor]
        sizes: _Sizes = {}
        for name, layout, is_list in self._layouts:
            if is_list:
                for index, each in enumerate(values[name]):
                    layout.check(f"{name}[{index}]", each, anchor, sizes)
            elif (tensor := values[name]) is not None:
                layout.check(name, tensor, anchor, sizes)
        for name, check in self._ranges:
            check(name, values[name])

    def check_devices(self, values: dict[str, Any]) -> None:
        """Checks that every tensor is on the anchor's device."""
        anchor = values[self._anchor]
        device = anchor.device
        for name in self._tensors:
            if (tensor := values[name]) is not None and tensor.device != device:
                checks.same_device(self._anchor, anchor, **{name: tensor})
        for name in self._lists:
            for index, tensor in enumerate(values[name]):
                if tensor.device != device:
                    checks.same_device(self._anchor, anchor, **{f"{name}[{index}]": tensor})


def _is(hint: Any, origin: Any) -> bool:
    return typing.get_origin(hint) is origin


def _within(least: int, most: int) -> Check:
    return lambda name, value: checks.integer(name, value, least, most)


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)
