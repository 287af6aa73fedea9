"""Takes packed prompts through a Gated DeltaNet layer on a GPU, and moves its state on.

A kernel of ours convolves and normalises the tokens. flash-linear-attention (fla) then runs the
chunked delta rule. Its tuning repeats its kernels, so it is given only tensors that it just reads.
"""

import functools
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops.recurrent import pools
from mtp_ops.runtime import bindings

# An older release may take the arguments that it does not know, and ignore them.
_OLDEST_FLA = "0.6.2"
_TUNING_TOKENS = 4096

_Rule = Callable[..., tuple[Tensor, Tensor]]


class PromptTables(NamedTuple):
    """Says where the prompts lie. Empty ones pad the tables, so that one graph serves any count."""

    bounds: Tensor  # [rows + 1]
    slots: Tensor  # [rows]
    sources: Tensor  # [rows]: the prompt whose final state goes to that slot

    @classmethod
    def of(
        cls,
        bounds: list[int],
        slots: list[int],
        rows: int,
        upload: Callable[[str, list[int]], Tensor],
    ) -> "PromptTables":
        """A padding row writes the last prompt's state again. ``upload`` makes a named table."""
        tables = bounds, slots, list(range(len(slots)))
        padded = (table + table[-1:] * (rows - len(slots)) for table in tables)
        return cls._make(map(upload, cls._fields, padded))


def can_run(qkv: Tensor, state: Tensor, conv_state: Tensor) -> bool:
    """Warns once if all that is missing is something to install."""
    return (
        qkv.is_cuda
        and qkv.dtype in (torch.float16, torch.bfloat16)
        and pools.states_fit_the_kernels(state, conv_state)
        and not bindings.why_unusable(qkv.get_device())
        and _chunked_rule() is not None
    )


def prefill(
    tables: PromptTables,
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    conv_state: Tensor,
) -> Tensor:
    """Takes the tensors of :func:`gated_delta` with B = 1, if :func:`can_run` allows them.

    Both states are updated in place. The rows past the last bound are left uninitialised. Once it
    has run plainly, a call can be captured.
    """
    tokens, value_heads = qkv.shape[1], state.shape[1]
    key_heads = (qkv.shape[2] // pools.HEAD_SIZE - value_heads) // 2
    _tune(key_heads, value_heads, qkv.dtype, qkv.device)

    mixed = _empty_mixed(tokens, key_heads, value_heads, qkv.dtype, qkv.device)
    inputs, parameters = pools.readable(qkv, a, b, conv_weight, a_log, dt_bias)
    extension = bindings.extension
    prompts = extension.DeltaPrompts(
        tokens,
        *map(pools.stack, (*inputs, conv_state)),
        *map(bindings.ids, (tables.bounds, tables.slots)),
    )
    weights = extension.DeltaWeights(*map(bindings.values, parameters))
    outputs = extension.DeltaMixed(*map(bindings.address, mixed))
    with bindings.launching(qkv) as stream:
        extension.gated_delta_prefill(
            stream, bindings.dtype(qkv), prompts, weights, outputs, key_heads, value_heads
        )

    result, final_state = _recur(mixed, state.index_select(0, tables.slots), tables.bounds)
    state.index_copy_(0, tables.slots, final_state.index_select(0, tables.sources))
    return result


def _empty_mixed(
    tokens: int, key_heads: int, value_heads: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Returns q, k, v, g and beta."""
    empty = functools.partial(torch.empty, 1, tokens, device=device)
    heads = [empty(n, pools.HEAD_SIZE, dtype=dtype) for n in (key_heads, key_heads, value_heads)]
    return heads + [empty(value_heads, dtype=torch.float32) for _ in range(2)]


def _recur(mixed: list[Tensor], states: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    rule = _chunked_rule()
    assert rule is not None
    # Without use_graph, fla would read the bounds on the host, and cache what it derives from them.
    return rule(
        *mixed, initial_state=states, output_final_state=True, cu_seqlens=bounds, use_graph=True
    )


@functools.cache
def _tune(key_heads: int, value_heads: int, dtype: torch.dtype, device: torch.device) -> None:
    """fla keeps for good whatever was fastest in its first call, so that must not be a tiny one."""
    mixed = [
        each.zero_() for each in _empty_mixed(_TUNING_TOKENS, key_heads, value_heads, dtype, device)
    ]
    shape = (1, value_heads, pools.HEAD_SIZE, pools.HEAD_SIZE)
    state = torch.zeros(shape, dtype=torch.float32, device=device)
    _recur(mixed, state, torch.arange(2, device=device) * _TUNING_TOKENS)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


@functools.cache
def _chunked_rule() -> _Rule | None:
    """Imports fla on first use, because that takes seconds and starts a CUDA context."""
    try:
        import fla

        if _release(fla.__version__) < _release(_OLDEST_FLA):
            raise ImportError(f"its version is {fla.__version__}, older than {_OLDEST_FLA}")
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except Exception as error:  # A Triton that does not suit it raises errors of many kinds.
        warnings.warn(
            f"Recurrent layers prefill in slower PyTorch code, because flash-linear-attention did "
            f"not load ({error}): install mtp-ops with its fla extra, as in pip install '.[fla]'.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return chunk_gated_delta_rule
