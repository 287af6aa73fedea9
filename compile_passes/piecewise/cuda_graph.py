"""Holds one captured call, with the copies that let it behave like a function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_passes import torch_compat as compat
from mtp_ops.runtime import cuda_graphs


def span_bytes(tensor: Tensor) -> int:
    """Counts the bytes from the first element to the last, gaps included."""
    if tensor.numel() == 0:
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


def _whole_span(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span_bytes(tensor) // tensor.element_size(),), (1,))


class _View(NamedTuple):
    """Describes a result that lies in an argument, or in memory shared with other results."""

    in_argument: bool
    base: int
    offset_bytes: int  # from the base's first element
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor, in_argument: bool, index: int, base: Tensor) -> "_View":
        offset = _offset_bytes(tensor) - _offset_bytes(base)
        return cls(in_argument, index, offset, tensor.shape, tensor.stride(), tensor.dtype)

    def rebuild(self, base: Tensor) -> Tensor:
        offset = (_offset_bytes(base) + self.offset_bytes) // self.dtype.itemsize
        if base.dtype == self.dtype:
            return base.as_strided(self.shape, self.strides, offset)
        blank = base.new_empty(0, dtype=self.dtype)
        return blank.set_(base.untyped_storage(), offset, self.shape, self.strides)


def _offset_bytes(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


class CudaGraph:
    """Captures ``run(*args)`` without running it. Arguments not in ``copied`` must not move."""

    def __init__(
        self, run: Callable[..., Any], args: Sequence[Any], copied: list[int], device: int
    ) -> None:
        self._stream_graphs = cuda_graphs.of_current_stream(device)
        own_args = list(args)
        with torch.inference_mode(False):
            for index in copied:
                given = args[index]
                own_args[index] = given.new_empty_strided(given.shape, given.stride())
        # copy_ refuses overlapping elements, so an input that is not dense is copied as its span.
        self._dense = [index for index in copied if compat.is_dense(args[index])]
        self._strided = [index for index in copied if index not in self._dense]
        self._buffers = [own_args[index] for index in self._dense]
        self._buffers += [_whole_span(own_args[index]) for index in self._strided]

        self._copy_in(args)
        self._graph, results = self._stream_graphs.capture(run, own_args)
        self._is_sequence = isinstance(results, tuple | list)
        self._plan_results(results if self._is_sequence else [results], own_args)

    def _plan_results(self, results: Sequence[Any], args: Sequence[Any]) -> None:
        """Plans how to give each call its own results, with the aliasing that they have here."""
        argument_of = {
            compat.storage_id(argument): index
            for index, argument in enumerate(args)
            if isinstance(argument, Tensor)
        }
        storages = [compat.storage_id(r) if isinstance(r, Tensor) else None for r in results]
        base_of: dict[int, int] = {}
        self._bases: list[Tensor] = []  # cloned after each replay
        self._results: list[Callable[[Sequence[Any], list[Tensor]], Any]] = []
        for result, storage in zip(results, storages, strict=True):
            if storage is None:
                self._results.append(functools.partial(_constant, result))
            elif storage in argument_of:
                same = [index for index, argument in enumerate(args) if argument is result]
                index = argument_of[storage]
                view = _View.of(result, True, index, args[index])
                self._results.append(
                    functools.partial(_argument, same[0])
                    if same
                    else functools.partial(_view, view)
                )
            elif storages.count(storage) == 1 and compat.is_dense(result):
                self._results.append(functools.partial(_clone, len(self._bases)))
                self._bases.append(result)
            else:
                if storage not in base_of:
                    base_of[storage] = len(self._bases)
                    self._bases.append(result.new_empty(0).set_(result.untyped_storage()))
                view = _View.of(result, False, base_of[storage], self._bases[base_of[storage]])
                self._results.append(functools.partial(_view, view))

    def _copy_in(self, args: Sequence[Any]) -> None:
        sources = [args[index] for index in self._dense]
        if self._strided:
            sources += [_whole_span(args[index]) for index in self._strided]
        if sources:
            compat.copy_each(self._buffers, sources)

    def replay(self, args: Sequence[Any]) -> Any:
        with self._stream_graphs.lock:
            self._copy_in(args)
            self._graph.replay()
            clones = [base.clone() for base in self._bases]
        results = [make(args, clones) for make in self._results]
        return tuple(results) if self._is_sequence else results[0]


def _constant(value: Any, args: Sequence[Any], clones: list[Tensor]) -> Any:
    return value


def _argument(index: int, args: Sequence[Any], clones: list[Tensor]) -> Tensor:
    return args[index]


def _clone(index: int, args: Sequence[Any], clones: list[Tensor]) -> Tensor:
    return clones[index]


def _view(view: _View, args: Sequence[Any], clones: list[Tensor]) -> Tensor:
    return view.rebuild((args if view.in_argument else clones)[view.base])
