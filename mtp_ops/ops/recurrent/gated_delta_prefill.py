"""Takes packed prompts through a Gated DeltaNet layer on a GPU, and moves its state on.

A kernel of ours convolves and normalises the tokens. flash-linear-attention (fla) then runs the
chunked delta rule. Its tuning repeats its kernels, so it is given only tensors that it just reads.
"""

import functools
import itertools
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mtp_ops.ops.recurrent import pools
from mtp_ops.runtime import bindings

# An older release may take the arguments that it does not know, and ignore them.
_OLDEST_FLA = "0.6.2"
_TUNING_TOKENS = 4096

_Rule = Callable[..., tuple[Tensor, Tensor]]


class PromptTables(NamedTuple):
    """Says where the prompts lie. One serves all the layers of a forward pass.

    fla caches what it derives from these tensors, so they are never written to or reused.
    """

    host_bounds: Tensor  # [prompts + 1]
    bounds: Tensor
    slots: Tensor  # [prompts]
    runs: Tensor  # [runs, 2]: a prompt, and the number of a run of tokens within it

    @classmethod
    def of(cls, bounds: list[int], slots: list[int], device: torch.device) -> "PromptTables":
        """Lists the runs too, since fla would upload its own list with a copy that waits."""
        runs = [
            (prompt, run)
            for prompt, (begin, end) in enumerate(itertools.pairwise(bounds))
            for run in range(-((begin - end) // pools.RUN_TOKENS))
        ]
        tables = [torch.tensor(each, device="cpu") for each in (bounds, slots, runs)]
        pinned = [each.pin_memory() for each in tables] if device.type == "cuda" else tables
        return cls(tables[0], *(each.to(device, non_blocking=True) for each in pinned))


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
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    conv_state: Tensor,
    tables: PromptTables,
) -> Tensor:
    """Takes the tensors of :func:`gated_delta` with B = 1, if :func:`can_run` allows them.

    Both states are updated in place. The rows past the last bound give zeros.
    """
    tokens, value_heads = int(tables.host_bounds[-1]), state.shape[1]
    key_heads = (qkv.shape[2] // pools.HEAD_SIZE - value_heads) // 2
    _tune(key_heads, value_heads, qkv.dtype, qkv.device)

    mixed = _empty_mixed(tokens, key_heads, value_heads, qkv.dtype, qkv.device)
    inputs, parameters = pools.readable(qkv, a, b, conv_weight, a_log, dt_bias)
    extension = bindings.extension
    prompts = extension.DeltaPrompts(
        *map(pools.stack, (*inputs, conv_state)),
        *map(bindings.ids, (tables.bounds, tables.slots, tables.runs)),
    )
    weights = extension.DeltaWeights(*map(bindings.values, parameters))
    outputs = extension.DeltaMixed(*map(bindings.address, mixed))
    with bindings.launching(qkv) as stream:
        extension.gated_delta_prefill(
            stream, bindings.dtype(qkv), prompts, weights, outputs, key_heads, value_heads
        )

    result, final_state = _recur(mixed, state.index_select(0, tables.slots), tables)
    state.index_copy_(0, tables.slots, final_state)
    padding = qkv.shape[1] - tokens
    return functional.pad(result, (0, 0, 0, 0, 0, padding)) if padding else result


def _empty_mixed(
    tokens: int, key_heads: int, value_heads: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Returns q, k, v, g and beta."""
    empty = functools.partial(torch.empty, 1, tokens, device=device)
    heads = [empty(n, pools.HEAD_SIZE, dtype=dtype) for n in (key_heads, key_heads, value_heads)]
    return heads + [empty(value_heads, dtype=torch.float32) for _ in range(2)]


def _recur(mixed: list[Tensor], states: Tensor, tables: PromptTables) -> tuple[Tensor, Tensor]:
    rule = _chunked_rule()
    assert rule is not None
    return rule(
        *mixed,
        initial_state=states,
        output_final_state=True,
        cu_seqlens=tables.bounds,
        cu_seqlens_cpu=tables.host_bounds,
        chunk_indices=tables.runs,
        chunk_size=pools.RUN_TOKENS,
    )


@functools.cache
def _tune(key_heads: int, value_heads: int, dtype: torch.dtype, device: torch.device) -> None:
    """fla keeps for good whatever was fastest in its first call, so that must not be a tiny one."""
    mixed = [
        each.zero_() for each in _empty_mixed(_TUNING_TOKENS, key_heads, value_heads, dtype, device)
    ]
    shape = (1, value_heads, pools.HEAD_SIZE, pools.HEAD_SIZE)
    state = torch.zeros(shape, dtype=torch.float32, device=device)
    _recur(mixed, state, PromptTables.of([0, _TUNING_TOKENS], [0], device))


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
