"""Turns fused heads into ``mtp.screened_argmax`` for the ``screen`` option, and watches weights."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.calls import storages_of, written_storages
from compile_passes.patterns.nodes import Builder, Miss, is_call, value
from compile_passes.reporting import findings
from mtp_ops.ops.gemm import planning
from mtp_ops.ops.screening import screen_store
from mtp_ops.ops.screening.screened_argmax import BITS

NAME = "screen"
_PLAIN = torch.ops.mtp.lm_head_argmax.default
_WITH_OUTPUTS = torch.ops.mtp.lm_head_outputs.default
_SCREENED = torch.ops.mtp.screened_argmax.default
_TENSORS = ("hidden", "weight", "norm_weight", "bias", "counters", "temperatures", "d2t")
# This maps lm_head_outputs' tokens, values and normed state to the screened op's.
_RESULT_INDICES = {0: 0, 1: 1, 3: 2}


def apply(graph: Graph, screen: str) -> None:
    for node in [node for node in graph.nodes if is_call(node, _PLAIN, _WITH_OUTPUTS)]:
        try:
            _check(node, screen)
        except Miss as miss:
            findings.note_miss(NAME, node, f"the head is not screened, because {miss}")
            continue
        _rewrite(node, BITS[screen])
        findings.note_screen(screen)


def note_weights(graph: Graph) -> None:
    """Records the weight of every screened head, also of those that the model calls itself."""
    for node in graph.find_nodes(op="call_function", target=_SCREENED):
        index = _input_index(node)
        if index is None:
            findings.note_capture_blocker("a screened head's weight is not an input")
        else:
            findings.note_screened_input(index)


def watching(run: Callable[..., Any], found: findings.Findings) -> Callable[..., Any]:
    """Inductor may pass the op an alias of its weight, which would not show writes to it."""

    def watch_and_run(*args: Any) -> Any:
        for index in found.screened_inputs:
            # Only a real tensor shows that it cannot be watched.
            if screen_store.watch(args[index]) is None and found.screens:
                found.screens.clear()
                found.misses.append(f"{NAME}: not used, because {screen_store.UNWATCHABLE}.")
        return run(*args)

    return watch_and_run if found.screened_inputs else run


def _weight(head: Node) -> torch.Tensor:
    return value(compat.named_arguments(head)["weight"])


def _input_index(head: Node) -> int | None:
    """Returns the index of the piece's input in which the weight lies."""
    storage = compat.storage_id(_weight(head))
    for node in head.graph.find_nodes(op="placeholder"):
        if storage in storages_of(node):
            return compat.input_index(node)
    return None


def _check(head: Node, screen: str) -> None:
    arguments, weight = compat.named_arguments(head), _weight(head)
    results = [user.args[1] if user.target is operator.getitem else None for user in head.users]
    if arguments.get("logits") or (
        head.target is _WITH_OUTPUTS and not _RESULT_INDICES.keys() >= {*results}
    ):
        raise Miss("its logits are needed")
    if arguments.get("counters") is not None and BITS[screen] != 4:
        raise Miss(f"it samples, and the bound of {screen} does not cover the noise")
    if reason := planning.why_not_screened(weight):
        raise Miss(reason)
    if _input_index(head) is None:
        raise Miss("its weight is not an input of the graph, so a copy could not be kept")
    if compat.storage_id(weight) in written_storages(head.graph):
        raise Miss("the graph writes its weight")

    tokens = math.prod(value(arguments["hidden"]).shape[:-1])
    weight_bytes = math.prod(map(compat.size_hint, weight.shape)) * weight.element_size()
    limit = planning.max_screened_tokens(BITS[screen], weight.is_cuda, weight_bytes)
    if compat.size_hint(tokens) > limit:
        reason = f"it has {compat.size_hint(tokens)} tokens, and {screen} pays up to {limit}"
        if isinstance(tokens, int):
            raise Miss(reason)
        # The op chooses again at each call, which keeps a guard out of the graph.
        findings.note_miss(
            NAME, head, f"the head is screened only in smaller calls, because {reason}"
        )


def _rewrite(head: Node, bits: int) -> None:
    builder, settings = Builder(head), compat.named_arguments(head)
    tensors = [settings.pop(name, None) for name in _TENSORS]
    settings.pop("logits", None)
    op = builder.call(_SCREENED, *tensors, bits=bits, **settings)
    indices: dict[Node, Any] = (
        {head: 0} if head.target is _PLAIN else {user: user.args[1] for user in head.users}
    )
    builder.replace(
        {
            old: builder.call(operator.getitem, op, _RESULT_INDICES[index])
            for old, index in indices.items()
        }
    )
