"""Registers an op in the ``mtp`` namespace from a class that declares its arguments once."""

import dataclasses
import typing
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from mtp_ops.runtime import bindings
from mtp_ops.runtime.signature import Signature

# Library.impl costs a fifth of custom_op's time per call.
_LIBRARY = torch.library.Library("mtp", "DEF")


@typing.dataclass_transform(eq_default=False)
class Op:
    """One call of an op. A subclass is a dataclass whose fields are the op's arguments, in order.

    The fields give the schema, and their annotations give the checks; see ``signature.py``. The
    return annotation of ``fake`` gives the schema's results. Arguments may have any strides, and
    results are new contiguous tensors.
    """

    # Public functions call the op through this. It checks the arguments' Python types first,
    # because torch's dispatcher would coerce some wrong ones and raise RuntimeError for the rest.
    dispatch: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False, repr=False)

    def check(self) -> None:
        """Checks what the annotations cannot express, and may set attributes for the methods below.

        It runs after the declared dtypes, shapes and ranges have passed.
        """

    def fake(self) -> Any:
        """Returns uninitialised results. Sizes may be symbolic."""
        raise NotImplementedError

    def reference(self) -> Any:
        """Computes the results in plain PyTorch, on any device."""
        raise NotImplementedError

    def kernel(self) -> Any:
        """Launches the CUDA kernel."""
        raise NotImplementedError


OpType = TypeVar("OpType", bound=type[Op])


def register(
    name: str, *, anchor: str | None = None, tags: tuple[torch.Tag, ...] = ()
) -> Callable[[OpType], OpType]:
    """Returns a decorator that defines ``torch.ops.mtp.<name>`` from a subclass of :class:`Op`.

    The other tensors are compared with the argument named ``anchor``, by default the first.
    """

    def decorate(op: OpType) -> OpType:
        checked = _define(name, op, op.fake, anchor, (*tags, torch.Tag.flexible_layout))

        def on_cuda(first: Tensor, *args: Any, **kwargs: Any) -> Any:
            call = checked(first, *args, **kwargs)
            return call.reference() if bindings.why_unusable(first.get_device()) else call.kernel()

        def elsewhere(*args: Any, **kwargs: Any) -> Any:
            return checked(*args, **kwargs).reference()

        def fake(*args: Any, **kwargs: Any) -> Any:
            return checked(*args, **kwargs).fake()

        _LIBRARY.impl(name, _without_grad(elsewhere), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, _without_grad(on_cuda), "CUDA")
        torch.library.register_fake(f"mtp::{name}", fake, lib=_LIBRARY)
        return op

    return decorate


def register_composite(name: str) -> Callable[[OpType], OpType]:
    """Does the same as :func:`register` for an op whose ``reference`` calls others on every device.

    A compiler sees those other ops, so this one needs neither a fake nor a kernel.
    """

    def decorate(op: OpType) -> OpType:
        checked = _define(name, op, op.reference, None, ())

        def decompose(*args: Any, **kwargs: Any) -> Any:
            return checked(*args, **kwargs).reference()

        _LIBRARY.impl(name, decompose, "CompositeImplicitAutograd")
        return op

    return decorate


def _define(
    name: str,
    op: type[Op],
    method: Callable[..., Any],
    anchor: str | None,
    tags: tuple[torch.Tag, ...],
) -> Callable[..., Op]:
    """Defines the schema and ``op.dispatch``. Returns a function that builds a checked call."""
    signature = Signature(op, anchor)
    schema = signature.schema(name, typing.get_type_hints(method)["return"])
    _LIBRARY.define(schema, tags=(*tags, torch.Tag.pt2_compliant_tag))
    packet, type_checks = getattr(torch.ops.mtp, name), signature.type_checks
    positional = signature.positional

    # Dynamo traces this function, so it keeps to plain loops over constants.
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return packet(
            *[type_checks[key](key, value) for key, value in zip(positional, args, strict=False)],
            **{key: type_checks[key](key, value) for key, value in kwargs.items()},
        )

    def checked(*args: Any, **kwargs: Any) -> Op:
        call = op(*args, **kwargs)  # The dispatcher drops arguments that equal their defaults.
        signature.check_values(vars(call))
        call.check()
        signature.check_devices(vars(call))
        return call

    op.dispatch = staticmethod(dispatch)
    return checked


def _without_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turns gradients off, since ``out=`` refuses parameters while they are on."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # This is the usual case, and no_grad costs microseconds.
            return function(*args, **kwargs)
        with torch.no_grad():
            return function(*args, **kwargs)

    return run


def filled(blanks: Iterable[Tensor], values: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Copies a reference's results into the fake's, which have the right dtypes and strides."""
    return tuple(blank.copy_(each) for blank, each in zip(blanks, values, strict=True))
