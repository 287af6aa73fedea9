"""What ``update_history`` and ``prepare_drafter_inputs`` share: a step's rows and the pools."""

from typing import Any, NamedTuple

from torch import Tensor

from mtp_ops.ops.sampling import packed_batch
from mtp_ops.runtime import bindings, checks


class PackedStep(NamedTuple):
    past_tokens: Tensor
    past_hidden: Tensor
    slots: Tensor
    input_ids: Tensor
    hidden: Tensor
    seq_lens: Tensor
    num_accepted: Tensor
    contexts: int

    def check(self) -> None:
        checks.dtype_in("hidden", self.hidden, checks.VALUE_DTYPES)
        checks.dimensions("hidden", self.hidden, "tokens", "H")
        checks.ids("input_ids", self.input_ids, self.hidden.shape[:1], "to match hidden")
        checks.dtype_in("past_tokens", self.past_tokens, checks.ID_DTYPES)
        checks.dimensions("past_tokens", self.past_tokens, "S", "W")
        checks.dtype_in("past_hidden", self.past_hidden, (self.hidden.dtype,))
        pool_shape = (*self.past_tokens.shape, self.hidden.shape[1])
        checks.shape("past_hidden", self.past_hidden, pool_shape, "to match past_tokens and hidden")
        checks.dtype_in("slots", self.slots, checks.ID_DTYPES)
        checks.dimensions("slots", self.slots, "B")
        checks.ids("seq_lens", self.seq_lens, self.slots.shape, "to match slots")
        checks.ids("num_accepted", self.num_accepted, self.slots.shape, "to match slots")
        packed_batch.check_contexts(self.contexts, self.requests)
        checks.within_limit(tokens=self.hidden.shape[0], requests=self.requests)
        tensors = {name: value for name, value in self._asdict().items() if name != "contexts"}
        checks.same_device("hidden", self.hidden, **tensors)

    @property
    def requests(self) -> int:
        return self.slots.shape[0]

    @property
    def window(self) -> int:
        return self.past_tokens.shape[1]

    def has_slot(self) -> Tensor:
        return (self.slots >= 0) & (self.slots < self.past_tokens.shape[0])

    def native(self, offsets: Tensor | None) -> Any:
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
            bindings.ids(self.num_accepted),
            self.contexts,
        )


def take(source: Tensor, index: Tensor) -> Tensor:
    """``source[index]``, with some other row, or zeros, for an index outside it."""
    if source.shape[0] == 0:
        return source.new_zeros(*index.shape, *source.shape[1:])
    return source[index.clamp(0, source.shape[0] - 1)]
