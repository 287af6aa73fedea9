"""Finds the argmax of wide rows of logits."""

from typing import Any

import torch
from torch import Tensor

from mtp_ops.ops.rows import flatten_rows
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.sizes import ceil_div

# A block reads this much with one round of loads; a smaller chunk would be no faster.
_MIN_CHUNK_BYTES = 16384
# With so many blocks, the last wave is a small part of the time.
_BLOCKS_PER_MULTIPROCESSOR = 16


def argmax(logits: Tensor) -> Tensor:
    """Returns the int64 ``[...]`` argmax of ``logits`` ``[..., V]``, exactly as ``torch.argmax``.

    The lowest index wins a tie, and the first NaN beats every number.
    """
    return _Argmax.dispatch(logits)


def launch(stream: Any, logits: Tensor, tokens: Tensor, values: Tensor | None) -> None:
    """Fills ``tokens`` and ``values`` from non-empty ``logits`` ``[rows, V]``."""
    rows, columns = logits.shape
    chunks = min(
        ceil_div(columns * logits.element_size(), _MIN_CHUNK_BYTES),
        ceil_div(bindings.device_of(logits).multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, rows),
    )
    scratch = tokens.new_empty(rows, chunks) if chunks > 1 else None
    bindings.extension.argmax(
        stream,
        bindings.dtype(logits),
        bindings.matrix(logits),
        chunks,
        bindings.address(scratch),
        tokens.data_ptr(),
        bindings.address(values),
    )


@registry.register("argmax")
class _Argmax(registry.Op):
    logits: Tensor

    def check(self) -> None:
        checks.logits(self.logits)

    def fake(self) -> Tensor:
        return self.logits.new_empty(self.logits.shape[:-1], dtype=torch.int64)

    def reference(self) -> Tensor:
        return torch.argmax(self.logits, dim=-1, out=self.fake())

    def kernel(self) -> Tensor:
        tokens = self.fake()
        if tokens.numel():
            with bindings.launching(self.logits) as stream:
                launch(stream, flatten_rows(self.logits), tokens, None)
        return tokens
