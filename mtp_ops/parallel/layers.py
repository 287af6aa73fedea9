"""Linear layers of which each rank holds a part. They are for inference.

Each is made from a whole ``nn.Linear``, which must be the same on every rank, and keeps a copy of
this rank's part. They are plain PyTorch, in the forms that the backend fuses.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from mtp_ops.ops.gemm.projection import wide_product
from mtp_ops.ops.rows import flatten_rows
from mtp_ops.parallel import keys
from mtp_ops.parallel.collectives import all_gather, all_reduce, all_to_all, pad_rows
from mtp_ops.parallel.groups import Ranks, Shard, group_of
from mtp_ops.runtime import checks, torch_compat

# The kernels read a row in vectors of 16 bytes.
COLUMN_MULTIPLE = 8


def copy_of(weight: Tensor | None, *part: slice) -> nn.Parameter | None:
    """In memory of its own, so that the whole can be freed."""
    if weight is None:
        return None
    own = weight.detach()[part].clone(memory_format=torch.contiguous_format)
    return nn.Parameter(own, requires_grad=False)


def check_linear(name: str, linear: object) -> None:
    if type(linear) is not nn.Linear:
        raise TypeError(f"{name} must be an nn.Linear, got {type(linear).__name__}")
    if type(linear.weight.data) is not Tensor:
        raise TypeError(f"{name} must hold a whole weight, got a {type(linear.weight).__name__}")
    if torch_compat.is_altered(linear):
        raise ValueError(f"{name} has a hook or a patched forward; add that after sharding it")
    checks.dtype_in(f"the weight of {name}", linear.weight, checks.VALUE_DTYPES)


class _Sharded(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, linear: nn.Linear, device_mesh: Ranks, *, by_input: bool) -> None:
        super().__init__()
        check_linear("linear", linear)
        self.group = group_of(device_mesh)
        self.out_features, self.in_features = linear.weight.shape
        place = dist.get_rank(self.group), dist.get_world_size(self.group)
        if by_input:
            self.shard = Shard.of(self.in_features, *place, COLUMN_MULTIPLE)
            rows, columns = slice(None), self.shard.indices
        else:
            self.shard = Shard.of(self.out_features, *place)
            rows, columns = self.shard.indices, slice(None)
        self.register_parameter("weight", copy_of(linear.weight, rows, columns))
        self.register_parameter("bias", copy_of(linear.bias, rows))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.shard}"

    def _rows(self, input: Tensor) -> Tensor:
        checks.tensors(input=input)
        checks.rows("input", input)
        checks.shape("input", input, (*input.shape[:-1], self.in_features), "to match the layer")
        return flatten_rows(input)


class InputShardedLinear(_Sharded):
    """Each rank multiplies its columns of the input. One all-reduce adds the sums up, in fp32."""

    def __init__(self, linear: nn.Linear, device_mesh: Ranks) -> None:
        super().__init__(linear, device_mesh, by_input=True)

    def forward(self, input: Tensor) -> Tensor:
        """``[..., out]`` on every rank, from the same whole ``[..., in]`` on each."""
        own = self._rows(input)[:, self.shard.indices]
        sums = all_reduce(wide_product(own, self.weight), self.group)
        if self.bias is not None:
            sums = sums + self.bias
        return sums.to(input.dtype).view(*input.shape[:-1], self.out_features)


class _ShardedByOutput(_Sharded):
    def __init__(self, linear: nn.Linear, device_mesh: Ranks) -> None:
        super().__init__(linear, device_mesh, by_input=False)

    def _padded_product(self, rows: Tensor) -> Tensor:
        product = F.linear(rows, self.weight, self.bias)
        padding = self.shard.pitch - self.shard.size
        return F.pad(product, [0, padding]) if padding else product

    def _joined(self, parts: Tensor, input: Tensor) -> Tensor:
        """From ``[ranks, rows, pitch]``."""
        joined = parts.transpose(0, 1).flatten(1)[:, : self.out_features]
        return joined.contiguous().view(*input.shape[:-1], self.out_features)

    def _keys(self, rows: Tensor) -> Tensor:
        if not self.shard.size:
            return rows.new_full(rows.shape[:1], keys.LOSING, dtype=torch.int64)
        values, columns = F.linear(rows, self.weight, self.bias).max(-1)
        return keys.pack(values, columns, self.shard.start)


class OutputShardedLinear(_ShardedByOutput):
    """Each rank computes its columns of the result, from the same whole input on each."""

    def forward(self, input: Tensor) -> Tensor:
        """``[..., out]`` on every rank, by one all-gather."""
        return self._joined(all_gather(self._padded_product(self._rows(input)), self.group), input)

    def argmax(self, input: Tensor) -> Tensor:
        """``self(input).argmax(-1)``, for which a rank sends 8 bytes a row.

        The lowest column wins a tie, and the first NaN beats every number. A hook or a patched
        ``forward`` may change the result, so with one the whole result is gathered.
        """
        if torch_compat.is_altered(self):
            return self(input).argmax(-1)
        best = all_gather(self._keys(self._rows(input)), self.group).amax(0)
        return keys.column_of(best).view(input.shape[:-1])


class DataParallelHead(_ShardedByOutput):
    """An LM head for ranks that hold different rows, from none to ``max_rows`` each.

    Rows are padded to ``max_rows`` and gathered, each rank applies its part of the vocabulary to
    all of them, and results go back to their owners. Every rank must make the same calls.
    """

    def __init__(self, linear: nn.Linear, device_mesh: Ranks, max_rows: int) -> None:
        super().__init__(linear, device_mesh)
        self.max_rows = checks.integer("max_rows", max_rows, least=1)

    def forward(self, input: Tensor) -> Tensor:
        """This rank's own logits ``[..., V]``."""
        everyones = self._gathered(input)
        logits = self._padded_product(everyones.flatten(0, 1))
        return self._joined(self._returned(logits, everyones, input), input)

    def argmax(self, input: Tensor) -> Tensor:
        """This rank's own tokens ``[...]``. The lowest id wins a tie, and the first NaN wins."""
        if torch_compat.is_altered(self):
            return self(input).argmax(-1)
        everyones = self._gathered(input)
        best = self._returned(self._keys(everyones.flatten(0, 1)), everyones, input).amax(0)
        return keys.column_of(best).view(input.shape[:-1])

    def _padded_size(self, rows: int) -> int:
        """The number of rows that every rank sends."""
        if rows > self.max_rows:
            raise ValueError(f"input has {rows} rows, but max_rows is {self.max_rows}")
        return self.max_rows

    def _gathered(self, input: Tensor) -> Tensor:
        rows = self._rows(input)
        return all_gather(pad_rows(rows, self._padded_size(rows.shape[0])), self.group)

    def _returned(self, results: Tensor, everyones: Tensor, input: Tensor) -> Tensor:
        """Each rank's results for this rank's rows, as ``[ranks, rows, ...]``."""
        received = all_to_all(results.unflatten(0, everyones.shape[:2]), self.group)
        return received[:, : math.prod(input.shape[:-1])]
