"""Provides an LM head that finds its argmax through a low-bit copy of its weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.gemm import lm_head_argmax as head
from mtp_ops.ops.gemm import rms_norm
from mtp_ops.ops.gemm.projection import Linear
from mtp_ops.ops.screening import screen_store, screened_argmax
from mtp_ops.ops.screening.screen_copy import LowBitCopy
from mtp_ops.runtime import checks


class Survivors(NamedTuple):
    """Counts how many rows were rescored from the original weight, in int64."""

    per_token: Tensor  # [...]
    union: Tensor  # a scalar: the rows that any token needed, which is what costs time


class ScreenedHead:
    """Gives :func:`mtp_ops.lm_head_argmax` from half the bytes, or a guess at it from a quarter.

    With ``bits=8`` the token is the same for every input, ties and NaN included. With ``bits=4`` it
    is the best of a few dozen rows, which suits drafts.

    The tensors are not copied, and writes to them are followed; see docs/screening.md.
    """

    def __init__(
        self,
        weight: Tensor,
        *,
        bits: int = 8,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
        bias: Tensor | None = None,
        norm_style: str = rms_norm.DEFAULT_STYLE,
    ) -> None:
        checks.tensors(weight=weight)
        checks.optional_tensors(norm_weight=norm_weight, bias=bias)
        screened_argmax.check_bits(bits)
        checks.dimensions("weight", weight, "vocabulary", "width")
        checks.dtype_in("weight", weight, checks.VALUE_DTYPES)
        self._tensors = weight, norm_weight, bias
        self._bits, self._eps = int(bits), checks.not_negative("eps", eps)
        self._norm_style = rms_norm.check_style("norm_style", norm_style)
        self._copy()

    def argmax(self, hidden: Tensor) -> Tensor:
        """Returns the int64 ``[...]`` tokens for ``hidden`` ``[..., H]``."""
        return self._run(hidden, survivors=False)[0]

    def survivors(self, hidden: Tensor) -> Survivors:
        """Counts the rows that :meth:`argmax` rescores.

        Where it does not screen, that is all of them.
        """
        tokens, _, _, counts = self._run(hidden, survivors=True)
        return Survivors(counts[:-1].view(tokens.shape), counts[-1])

    def refresh(self) -> None:
        """Rebuilds the copy in place, after a write that neither torch nor a call can see."""
        screen_store.refresh(self._tensors[0])

    @property
    def bits(self) -> int:
        return self._bits

    @property
    def nbytes(self) -> int:
        """Returns the size of the copy, which is 0 for a weight that cannot be screened."""
        copy = self._copy()
        return 0 if copy is None else copy.nbytes

    def _run(self, hidden: Tensor, *, survivors: bool) -> tuple[Tensor, ...]:
        checks.tensors(hidden=hidden)
        if not torch.compiler.is_compiling():
            screen_store.watch(self._tensors[0])
        return torch.ops.mtp.screened_argmax(
            hidden,
            *self._tensors,
            bits=self._bits,
            eps=self._eps,
            norm_style=self._norm_style,
            survivors=survivors,
        )

    def _call(self) -> head.HeadCall:
        """Checks the tensors against each other, with the weight's own rows as hidden states."""
        weight, norm_weight, bias = self._tensors
        checks.same_device("weight", weight, norm_weight=norm_weight, bias=bias)
        norm = rms_norm.Norm(weight, norm_weight, self._eps, self._norm_style)
        norm.check("weight", "norm_weight")
        return head.HeadCall(norm, Linear(weight, bias)).checked()

    def _copy(self) -> LowBitCopy | None:
        call = self._call()
        screen_store.watch(self._tensors[0])
        return screened_argmax.copy_for(call, self._bits)


def refresh_screens() -> None:
    """Rebuilds every low-bit copy in place, after writes that neither torch nor a call can see."""
    screen_store.refresh(None)
