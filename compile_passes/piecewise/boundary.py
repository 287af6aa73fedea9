"""Makes a piece's results what the later pieces were compiled to expect.

Inductor may return an input for ``x * 1``, one buffer for two equal results, or a view with other
strides than eager's. At the end of a graph that is harmless. Before another piece, a write would
land in the wrong tensor, or a kernel would read with the wrong strides.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from compile_passes import torch_compat as compat


class Boundary:
    """Reads the examples of a piece before Inductor takes its graph over."""

    def __init__(self, module: GraphModule) -> None:
        graph = module.graph
        inputs = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
        results = [
            node.meta.get("example_value") for node in compat.tree_leaves(graph.output_node().args)
        ]
        in_inputs = {compat.storage_id(x) for x in inputs if compat.is_plain_tensor(x)}
        self._sizes = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
        self._tensors = [i for i, x in enumerate(inputs) if compat.is_plain_tensor(x)]
        # Only results in their own memory count, since AOTAutograd rebuilds views of inputs.
        self._fresh: dict[int, Any] = {
            index: example
            for index, example in enumerate(results)
            if compat.is_plain_tensor(example) and compat.storage_id(example) not in in_inputs
        }

    def enforce(self, run: Callable[..., Any]) -> Callable[..., Any]:
        groups = {index: compat.storage_id(example) for index, example in self._fresh.items()}
        tensors, sizes = self._tensors, list(self._sizes)
        strides_for = functools.lru_cache(maxsize=256)(
            compat.evaluator(
                list(self._sizes.values()), [example.stride() for example in self._fresh.values()]
            )
        )

        def run_and_conform(*args: Any) -> Any:
            returned = run(*args)
            is_sequence = isinstance(returned, tuple | list)
            results = list(returned) if is_sequence else [returned]
            owners: dict[int, int | None] = {compat.storage_id(args[i]): None for i in tensors}
            all_strides = strides_for(*[args[index] for index in sizes])
            for (index, group), strides in zip(groups.items(), all_strides, strict=True):
                result = results[index]
                aliased = owners.setdefault(compat.storage_id(result), group) != group
                if aliased or not _has_strides(result, strides):
                    results[index] = _copy(result, strides or result.stride())
            return tuple(results) if is_sequence else results[0]

        return run_and_conform


def _has_strides(tensor: Tensor, strides: tuple[int, ...] | None) -> bool:
    return strides is None or all(
        size <= 1 or actual == wanted
        for size, actual, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def _copy(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    copy = tensor.new_empty_strided(tensor.shape, strides)
    # copy_ refuses a destination whose elements overlap.
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy
