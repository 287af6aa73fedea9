"""Holds what ``update_history`` and ``prepare_drafter_inputs`` share."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

from torch import Tensor

from mtp_ops.ops.sampling import packed_batch
from mtp_ops.runtime import bindings, checks, registry
from mtp_ops.runtime.signature import Ids, SameDtype, Values


class PackedStep(registry.Op):
    """Declares the arguments with which both ops begin: the history pools and a step's rows."""

    past_tokens: Annotated[Tensor, Ids("S", "W")]
    past_hidden: Annotated[Tensor, SameDtype("S", "W", "H")]
    slots: Annotated[Tensor, Ids("B")]
    input_ids: Annotated[Tensor, Ids("tokens")]
    hidden: Annotated[Tensor, Values("tokens", "H")]
    seq_lens: Annotated[Tensor, Ids("B")]
    _: KW_ONLY
    num_contexts: int = 0

    def check(self) -> None:
        packed_batch.check_contexts(self.num_contexts, self.requests)
        checks.within_limit(tokens=self.hidden.shape[0], requests=self.requests)

    @property
    def requests(self) -> int:
        return self.slots.shape[0]

    @property
    def window(self) -> int:
        return self.past_tokens.shape[1]

    def has_slot(self) -> Tensor:
        return (self.slots >= 0) & (self.slots < self.past_tokens.shape[0])

    def native(self, offsets: Tensor | None, num_accepted: Tensor) -> Any:
        pool = self.past_hidden
        return bindings.extension.PackedStep(
            bindings.ids(self.past_tokens),
            bindings.extension.Matrix(pool.data_ptr(), *pool.shape[1:], *pool.stride()[1:]),
            pool.stride(0),
            bindings.ids(self.slots),
            bindings.ids(self.input_ids),
            bindings.matrix(self.hidden),
            self.hidden.element_size(),
            bindings.address(offsets),
            bindings.ids(num_accepted),
            self.num_contexts,
        )


def take(source: Tensor, index: Tensor) -> Tensor:
    """Returns ``source[index]``. An index out of range gives some other row, or zeros."""
    if source.shape[0] == 0:
        return source.new_zeros(*index.shape, *source.shape[1:])
    return source[index.clamp(0, source.shape[0] - 1)]
