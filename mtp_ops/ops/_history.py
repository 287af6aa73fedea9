"""What ``update_history`` and ``prepare_drafter_inputs`` share: a step's rows and the pools."""

from typing import Any, NamedTuple

from torch import Tensor

from mtp_ops.ops import _batch, _checks, _cuda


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
        _checks.dtype_in("hidden", self.hidden, _checks.VALUE_DTYPES)
        _checks.dimensions("hidden", self.hidden, "tokens", "H")
        _checks.ids("input_ids", self.input_ids, self.hidden.shape[:1], "to match hidden")
        _checks.dtype_in("past_tokens", self.past_tokens, _checks.ID_DTYPES)
        _checks.dimensions("past_tokens", self.past_tokens, "S", "W")
        _checks.dtype_in("past_hidden", self.past_hidden, (self.hidden.dtype,))
        pool_shape = (*self.past_tokens.shape, self.hidden.shape[1])
        _checks.shape(
            "past_hidden", self.past_hidden, pool_shape, "to match past_tokens and hidden"
        )
        _checks.dtype_in("slots", self.slots, _checks.ID_DTYPES)
        _checks.dimensions("slots", self.slots, "B")
        _checks.ids("seq_lens", self.seq_lens, self.slots.shape, "to match slots")
        _checks.ids("num_accepted", self.num_accepted, self.slots.shape, "to match slots")
        _batch.check_contexts(self.contexts, self.requests)
        _checks.within_limit(tokens=self.hidden.shape[0], requests=self.requests)
        tensors = {name: value for name, value in self._asdict().items() if name != "contexts"}
        _checks.same_device("hidden", self.hidden, **tensors)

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
        return _cuda.extension.PackedStep(
            _cuda.ids(self.past_tokens),
            _cuda.extension.Matrix(pool.data_ptr(), *pool.shape[1:], *pool.stride()[1:]),
            pool.stride(0),
            _cuda.ids(self.slots),
            _cuda.ids(self.input_ids),
            _cuda.matrix(self.hidden),
            self.hidden.element_size(),
            _cuda.address(offsets),
            _cuda.ids(self.num_accepted),
            self.contexts,
        )


def take(source: Tensor, index: Tensor) -> Tensor:
    """``source[index]``, with some other row, or zeros, for an index outside it."""
    if source.shape[0] == 0:
        return source.new_zeros(*index.shape, *source.shape[1:])
    return source[index.clamp(0, source.shape[0] - 1)]
