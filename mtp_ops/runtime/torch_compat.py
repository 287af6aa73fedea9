"""Every private torch API that this package uses."""

import collections
import contextlib
import contextvars
import ctypes
import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Dynamo's limits count all compilations of a function, and every decoder in a process shares ours.
_SHARING_SETTINGS = {
    "recompile_limit": 4096,
    "accumulated_recompile_limit": 4096,
    "skip_nnmodule_hook_guards": False,  # or a layer with a hook would run another's code
}
_FORWARD_HOOK_DICTS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def current_stream_id(device_index: int) -> int:
    """A twentieth of the cost of ``torch.cuda.current_stream``."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def abandon_capture(graph: torch.cuda.CUDAGraph, device_index: int, pool: Any) -> None:
    """Gives up the hold on its pool that a graph keeps when ``capture_end`` has failed.

    The graph object, which then owns no memory, is never destroyed, not even at exit: older
    versions keep pointers to it, and newer ones would give the hold up a second time.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
    with contextlib.suppress(RuntimeError):  # newer versions have done this
        torch._C._cuda_endAllocateToPool(device_index, pool)
    torch._C._cuda_releasePool(device_index, pool)


def version(tensor: Tensor) -> int:
    """Counts writes in place through a tensor and its views. Inference tensors have none."""
    return tensor._version


def version_key(tensor: Tensor) -> int:
    """The same for a tensor and its views. Another tensor may get it when they are gone."""
    return (tensor if tensor._base is None else tensor._base)._cdata


def version_proxy(tensor: Tensor) -> Tensor:
    """An empty tensor with the same count of writes. A weak reference would stop a swap."""
    with torch.inference_mode(False):
        proxy = tensor.detach()
        proxy.data = proxy.new_empty(0)
    return proxy


def tensors_in(containers: Any) -> list[Tensor]:
    """Returns the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(containers) if isinstance(leaf, Tensor)]


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    """Dynamo still specialises a size of 1."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def cpu_has_matmul(dtype: torch.dtype) -> bool:
    """Says whether a BLAS or oneDNN multiplies matrices of this dtype here."""
    if dtype.itemsize > 2:
        return True
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    check = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return check is not None and check()


def unowned_alias(tensor: Tensor) -> Tensor:
    """Returns a tensor on the same memory, which does not keep that memory from being reused."""
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


def flash_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor | None,
    longest: tuple[int, int],
    causal: bool,
    scale: float,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """On ``[tokens, heads, D]``, returns the result and its log-sum-exps ``[tokens, heads]``.

    ``bounds`` ``[2, sequences + 1]`` and ``longest`` are of the queries and of the keys. With no
    bounds there is one sequence. The public ``varlen_attn`` does not share heads in torch 2.11.
    With a ``window``, a query sees its own key and the ``window - 1`` before it.
    """
    forward = torch.ops.aten._flash_attention_forward.default
    options: dict[str, float] = {"scale": scale}
    if window is not None:
        causal = False  # As in varlen_attn, the window's right side says that.
        options |= {"window_size_left": window - 1, "window_size_right": 0}
    if bounds is None:
        batch = query[None], keys[None], values[None]
        result, lse, *_ = forward(*batch, None, None, *longest, 0.0, causal, False, **options)
        return result[0], lse[0].T
    arguments = query, keys, values, bounds[0], bounds[1], *longest
    result, lse, *_ = forward(*arguments, 0.0, causal, False, **options)
    return result, lse.T


def cudnn_attention(
    query: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """As :func:`flash_attention`, for one sequence. The public function gives no log-sum-exps."""
    batch = (each.transpose(0, 1)[None] for each in (query, keys, values))
    forward = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    result, lse, *_ = forward(*batch, None, True, 0.0, causal, False, scale=scale)
    return result[0].transpose(0, 1), lse.view(query.shape[1], -1).T


def compile_lock() -> contextlib.AbstractContextManager[Any]:
    """The reentrant lock that Dynamo holds while any thread compiles."""
    from torch._dynamo.convert_frame import compile_lock  # slow to import

    return compile_lock


class _SharedPatch:
    """For settings that all threads have in common: the first in patches, the last out restores."""

    def __init__(self) -> None:
        self._lock, self._users, self._patch = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._patch.enter_context(torch._dynamo.config.patch(_SHARING_SETTINGS))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patch.close()


_SHARED_PATCH = _SharedPatch()


def sharing_compilations() -> contextlib.AbstractContextManager[Any]:
    """Dynamo's settings for a function that is called with many different modules."""
    config: Any = torch._dynamo.config
    by_thread = isinstance(config._config["recompile_limit"].user_override, contextvars.ContextVar)
    return config.patch(_SHARING_SETTINGS) if by_thread else _SHARED_PATCH


def tracing_errors() -> tuple[type[Exception], ...]:
    """What Dynamo raises for Python that it cannot turn into one graph."""
    return torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError


def has_cpp_compiler() -> bool:
    """Inductor needs one for code that runs on a CPU."""
    from torch._inductor import cpp_builder, exc  # takes seconds, so not on import

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def local_part(tensor: Tensor) -> Tensor:
    """What a DTensor holds on this rank, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_dtensor(value: Any) -> bool:
    return isinstance(value, Tensor) and local_part(value) is not value


def group_timeout(group: dist.ProcessGroup) -> datetime.timedelta:
    """The shortest of its backends'."""
    backends = [group._get_backend(device) for device in group._device_types]
    return min(backend.options._timeout for backend in backends)


def gloo_channel(group: dist.ProcessGroup, name: str, timeout: datetime.timedelta) -> Any:
    """Between the group's ranks. ``new_group`` would need every rank of the job to join in."""
    store = dist.PrefixStore(name, group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


def is_altered(module: torch.nn.Module) -> bool:
    """Whether a call does more than its class's ``forward``, by a hook or a patch."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def has_global_hooks() -> bool:
    """Whether a forward hook or pre-hook is registered for all modules."""
    registry = torch.nn.modules.module
    return bool(registry._global_forward_pre_hooks or registry._global_forward_hooks)


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The module's own, in the order in which they run: pre-hooks first."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def drop_hooks(view: torch.nn.Module) -> None:
    """Takes the forward hooks off a shallow copy of a module, and leaves the original its own."""
    for name in _FORWARD_HOOK_DICTS:
        vars(view)[name] = collections.OrderedDict()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """What a ``torch.compile`` wrapper wraps, or else the function itself."""
    from torch._dynamo.eval_frame import innermost_fn  # slow to import

    return innermost_fn(function)


def pop_pre_hooks(module: torch.nn.Module, chosen: Callable[[Any], object]) -> list[Any]:
    """Removes and returns the chosen forward pre-hooks, as their handles would."""
    keys = [key for key, hook in module._forward_pre_hooks.items() if chosen(hook)]
    for key in keys:
        module._forward_pre_hooks_with_kwargs.pop(key, None)
    return [module._forward_pre_hooks.pop(key) for key in keys]
