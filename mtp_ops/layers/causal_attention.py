"""torch's kernels for causal attention on ``[tokens, heads, D]``.

In each sequence the queries are the last of the keys' tokens.
"""

import contextlib
import threading

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from mtp_ops.runtime import torch_compat
from mtp_ops.runtime.sizes import round_up

# cuDNN is left out, because it would build a plan for every new length.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The choice is the whole process's, and two threads would each restore the other's.
_CHOOSING_KERNELS = threading.Lock()
_FLASH_GENERATION, _FLASH_MAX_SIZE, _FLASH_SIZE_MULTIPLE = 8, 256, 8
# From Hopper on, cuDNN is nearly twice as fast as torch's FlashAttention. Each new shape costs it a
# plan of some 50 ms, so it gets only long chunks, cut and padded to multiples of the granule.
_CUDNN_GENERATION, _CUDNN_GRANULE = 9, 1024
_CUDNN_MIN_QUERIES, _CUDNN_MIN_SCORES = 2048, 4096 * 4096
# Under a window, SDPA gets so many queries at a time, so that its mask grows only with the window.
_WINDOW_QUERIES = 512


def causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Returns bool ``[queries, keys]``. A query sees the keys under ``window`` positions back."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask if window is None else mask.triu(keys - queries - window + 1)


def with_sdpa(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None = None
) -> Tensor:
    """Attends within one sequence, on any device and in any dtype."""
    if window is None:
        return with_mask(query, keys, values, causal_lower_right(len(query), len(keys)), scale)
    results, first = [], len(keys) - len(query)
    for part in query.split(_WINDOW_QUERIES):
        seen = slice(max(first - window + 1, 0), first := first + len(part))
        mask = causal_mask(len(part), seen.stop - seen.start, window, query.device)
        results.append(with_mask(part, keys[seen], values[seen], mask, scale))
    return torch.cat(results)


def with_mask(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attends within one sequence, under any mask ``[queries, keys]``."""
    group = query.shape[1] // keys.shape[1]
    if group > 1 and query.is_cuda:
        # Only FlashAttention shares heads. The kernel that would be left stores every score.
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    shares_heads = keys.shape[1] < query.shape[1]
    query, keys, values = _as_batch(query, keys, values)
    with contextlib.ExitStack() as stack:
        if query.is_cuda:
            stack.enter_context(_CHOOSING_KERNELS)
            stack.enter_context(sdpa_kernel(_SDPA_KERNELS))
        result = F.scaled_dot_product_attention(
            query, keys, values, mask, scale=scale, enable_gqa=shares_heads
        )
    return result[0].transpose(0, 1)


def has_flash(query: Tensor, values: Tensor) -> bool:
    size = query.shape[-1]
    return (
        query.is_cuda
        and query.element_size() == 2
        and values.shape[-1] <= size <= _FLASH_MAX_SIZE
        and size % _FLASH_SIZE_MULTIPLE == 0
        and _generation(query) >= _FLASH_GENERATION
        and torch.backends.cuda.is_flash_attention_available()
    )


def with_flash(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    most_queries: int,
    most_keys: int,
    *,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """Attends within many sequences in one call. Rows outside all of them are left uninitialised.

    ``bounds`` is int32 ``[2, sequences + 1]``, and bounds their queries and their keys.
    """
    size = values.shape[-1]
    if size < query.shape[-1]:
        values = F.pad(values, (0, query.shape[-1] - size))
    # Told of single queries, the kernel would take the call for a step with one row a sequence.
    limits = max(most_queries, 2), most_keys
    result, _ = torch_compat.flash_attention(
        query, keys, values, bounds, limits, True, scale, window
    )
    return result[..., :size]


def prefers_cudnn(query: Tensor, keys: Tensor, values: Tensor, queries: slice, seen: slice) -> bool:
    """Whether the sequence in those slices should go to :func:`with_cudnn`."""
    count = queries.stop - queries.start
    if count < _CUDNN_MIN_QUERIES or count * (seen.stop - seen.start) < _CUDNN_MIN_SCORES:
        return False
    if _generation(query) < _CUDNN_GENERATION or keys.shape != values.shape:
        return False
    part = slice(_CUDNN_GRANULE)
    sample = _as_batch(query[part], keys[part], values[part])
    cuda = torch.backends.cuda
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(*sample, None, 0.0, True, True))


def with_cudnn(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attends within one long sequence, in parts that are merged by their log-sum-exps."""
    count, earlier = len(query), len(keys) - len(query)
    # Under a causal mask, padding at the end changes no earlier row.
    query, own = _padded(query), (_padded(keys[earlier:]), _padded(values[earlier:]))
    result, lse = torch_compat.cudnn_attention(query, *own, True, scale)
    start = 0
    while left := earlier - start:
        if left >= _CUDNN_GRANULE:
            part = slice(start, start + (1 << left.bit_length() - 1))
            other = torch_compat.cudnn_attention(query, keys[part], values[part], False, scale)
        else:
            part = slice(start, earlier)
            other = torch_compat.flash_attention(
                query, keys[part], values[part], None, (len(query), left), False, scale
            )
        result.lerp_(other[0], (other[1] - lse).sigmoid().to(result.dtype)[..., None])
        start, lse = part.stop, torch.logaddexp(lse, other[1])
    return result[:count]


def _padded(tokens: Tensor) -> Tensor:
    padding = round_up(len(tokens), _CUDNN_GRANULE) - len(tokens)
    return (F.pad(tokens, (0, 0, 0, 0, 0, padding)) if padding else tokens).contiguous()


def _as_batch(query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query.transpose(0, 1)[None], keys.transpose(0, 1)[None], values.transpose(0, 1)[None]


def _generation(tensor: Tensor) -> int:
    return torch.cuda.get_device_capability(tensor.device)[0]
