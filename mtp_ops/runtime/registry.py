"""Registration of an op in the ``mtp`` namespace."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from mtp_ops.runtime import bindings

Call = TypeVar("Call")

# Library.impl costs a fifth of custom_op's time per call.
_LIBRARY = torch.library.Library("mtp", "DEF")


def register(
    schema: str,
    checked_call: Callable[..., Call],
    *,
    fake: Callable[[Call], Any],
    reference: Callable[[Call], Any],
    kernel: Callable[[Call], Any],
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Define an op that takes any strides and returns new contiguous tensors.

    ``checked_call`` takes the schema's arguments, with the same defaults (the dispatcher drops
    arguments that equal theirs), and raises if they are wrong. The implementations get its result.
    """
    tags = (*tags, torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
    name = _LIBRARY.define(schema, tags=tags)

    def on_cuda(first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        call = checked_call(first, *args, **kwargs)
        return reference(call) if bindings.why_unusable(first.get_device()) else kernel(call)

    def checked(implementation: Callable[[Call], Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: implementation(checked_call(*args, **kwargs))

    # The implementations use `out=`, which refuses parameters while gradients are on.
    _LIBRARY.impl(name, torch.no_grad()(checked(reference)), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.no_grad()(on_cuda), "CUDA")
    torch.library.register_fake(f"mtp::{name}", checked(fake), lib=_LIBRARY)


def filled(
    blanks: Iterable[torch.Tensor], values: Iterable[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """A reference's results, with the fake's dtypes and strides."""
    return tuple(blank.copy_(each) for blank, each in zip(blanks, values, strict=True))


def register_composite(schema: str, body: Callable[..., Any]) -> None:
    """Define an op in terms of others, which are what a compiler sees."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, body, "CompositeImplicitAutograd")
