"""``argmax(linear(norm(x)))`` becomes ``mtp.lm_head_argmax``.

The graph may hold row views anywhere, and a bias, vocabulary slices and widening casts after the
matmul. Views move in front of the op and slices onto its weight, so that it computes only what is
used. If the graph also reads the logits, the normed state or the winning value, the op is
``mtp.lm_head_outputs``. An ``mtp.add_gumbel_noise`` just before the argmax goes into the op too.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from compile_passes import torch_compat as compat
from compile_passes.patterns import row_views
from compile_passes.patterns.argmax import (
    ARGMAXES,
    Argmax,
    is_vocabulary_slice,
    match_argmax,
    path_to,
)
from compile_passes.patterns.linear import Linear, match_linear
from compile_passes.patterns.nodes import (
    MATMULS,
    Builder,
    Miss,
    any_depends_on,
    aten,
    describe,
    is_call,
    is_shared,
    is_tensor,
    is_vector_for,
    nearby,
    operand_orders,
    value,
)
from compile_passes.patterns.norm import Norm, match_norm, resembles_norm
from compile_passes.reporting import findings

NAME = "lm_head_argmax"


class _Logits(NamedTuple):
    """Records the way from the matmul to the argmax."""

    linear: Linear
    round_before_bias: bool
    views: list[Node]  # before `shared`
    vocabulary_slices: list[Node]
    shared: Node | None  # the first form of the logits that something else reads
    late_views: list[Node]  # after `shared`


class _Hidden(NamedTuple):
    """Records the way to the matmul."""

    source: Node
    views: list[Node]
    norm: Norm | None = None
    shared: Node | None = None  # the norm's result, if something else reads it


def apply(graph: Graph) -> None:
    compat.for_each_call(graph, ARGMAXES, _try_rewrite)


def _try_rewrite(node: Node) -> None:
    if (argmax := match_argmax(node)) is None:
        return
    argmax, noise = _without_noise(argmax)
    try:
        logits = _match_logits(argmax)
        if noise and logits.shared:
            raise Miss("it samples, and the logits have other users")
    except Miss as miss:
        source = path_to(argmax.logits)[0]
        if nearby(source, lambda other: _could_give(other, source)):
            findings.note_miss(NAME, node, str(miss))
        return
    _rewrite(node, argmax, logits, _match_hidden(node, logits), noise)
    findings.note_fusion(NAME)


def _without_noise(argmax: Argmax) -> tuple[Argmax, dict[str, Node]]:
    """Returns the argmax of the plain logits, and the arguments of any noise that they get."""
    noisy = argmax.logits
    is_noise = is_call(noisy, torch.ops.mtp.add_gumbel_noise.default)
    if not is_noise or is_shared(noisy) or argmax.value_nodes:
        return argmax, {}
    noise = compat.named_arguments(noisy)
    return argmax._replace(logits=noise.pop("logits")), noise


def _could_give(node: Node, logits: Node) -> bool:
    """Says whether the node is a matmul with the logits' width or size, unlike an MoE router's."""
    return is_call(node, *MATMULS) and (
        compat.known_equal(value(node).shape[-1], value(logits).shape[-1])
        or compat.known_equal(value(node).numel(), value(logits).numel())
    )


def _separate_bias(node: Node) -> tuple[Node, Node] | None:
    """Returns the product and the bias, if the node adds a vector to a matmul's result."""
    for product, bias in operand_orders(node) if is_call(node, aten.add.Tensor) else []:
        if (
            is_tensor(product)
            and is_vector_for(bias, product)
            and value(bias).dtype == value(product).dtype
        ):
            matmul, views = row_views.trace(product)
            unshared = not any(map(is_shared, [matmul, *views]))
            if is_call(matmul, aten.mm.default, aten.bmm.default) and unshared:
                return product, bias
    return None


def _match_logits(argmax: Argmax) -> _Logits:
    if not argmax.over_rows:
        raise Miss("the argmax is not over the last dimension alone")
    path = path_to(argmax.logits)
    if biased := _separate_bias(path[0]):
        matmul, views = row_views.trace(biased[0])
        linear = match_linear(matmul)._replace(bias=biased[1])
    elif is_call(path[0], *MATMULS):
        linear, views = match_linear(path[0]), []
    else:
        raise Miss(f"{describe(path[0])} comes between the LM head and the argmax")

    shared = next(filter(is_shared, path), None)
    boundary = len(path) if shared is None else path.index(shared) + 1
    early, late = path[1:boundary], path[boundary:]
    if any(map(is_vocabulary_slice, late)):
        raise Miss("the logits have other users before the vocabulary is sliced")
    graph = argmax.logits.graph
    if shared is not None and graph.find_nodes(op="call_function", target=aten.as_strided.default):
        raise Miss("the logits have other users, and as_strided may depend on their layout")
    return _Logits(
        linear,
        round_before_bias=biased is not None,
        views=views + list(filter(row_views.is_row_view, early)),
        vocabulary_slices=list(filter(is_vocabulary_slice, early)),
        shared=shared,
        late_views=list(filter(row_views.is_row_view, late)),
    )


def _match_hidden(anchor: Node, logits: _Logits) -> _Hidden:
    """Matches the head's input, with its norm if that fuses. The head is fused either way."""
    linear = logits.linear
    output, views = row_views.trace(linear.input)
    try:
        norm = match_norm(output)
        if not any(map(is_shared, [output, *views])):
            return _Hidden(norm.input, views, norm)
        # The op returns the normed rows that it multiplies, and the other users need them all.
        if not row_views.only_reshape(views + logits.views):
            raise Miss("its result has other users, and the head takes a slice of it")
        if any_depends_on([linear.transposed_weight, linear.bias], output):
            raise Miss("the head's weight is computed from its result")
        return _Hidden(norm.input, views, norm, shared=output)
    except Miss as miss:
        if resembles_norm(output):
            findings.note_miss(NAME, anchor, f"fused without the norm before it, because {miss}")
        return _Hidden(output, views)


def _rewrite(
    anchor: Node, argmax: Argmax, logits: _Logits, hidden: _Hidden, noise: dict[str, Node]
) -> None:
    builder = Builder(anchor)
    weight, bias = logits.linear.weight(builder), logits.linear.bias
    for node in logits.vocabulary_slices:
        weight = builder.call(aten.slice.Tensor, weight, 0, *node.args[2:], **node.kwargs)
        if bias is not None:
            bias = builder.call(aten.slice.Tensor, bias, 0, *node.args[2:], **node.kwargs)

    views = hidden.views + logits.views
    # A shared norm result must keep its shape, so the reshapes go after the op instead.
    early_views, result_views = ([], views) if hidden.shared else (views, [])
    rows = row_views.replay(builder, early_views, hidden.source)
    norm = hidden.norm
    arguments: tuple[Any, ...] = (rows, weight, norm.weight if norm else None, bias)
    if noise:
        by_row = [noise["counters"], noise["temperatures"]]
        if not compat.known_equal(value(by_row[0]).shape, value(rows).shape[:-1]):
            shape = builder.sizes(rows)[:-1]
            by_row = [builder.call(aten.reshape.default, each, shape) for each in by_row]
        arguments += (*by_row, noise.get("d2t"))
    settings: dict[str, Any] = {"round_before_bias": logits.round_before_bias}
    if norm:
        settings |= {"eps": norm.eps, "norm_style": norm.style}
    wanted = {
        "values": bool(argmax.value_nodes),
        "logits": logits.shared is not None,
        "normed": hidden.shared is not None,
    }

    results: dict[str, Node] = {}
    if any(wanted.values()):
        op = builder.call(torch.ops.mtp.lm_head_outputs.default, *arguments, **settings, **wanted)
        for index, (name, want) in enumerate({"tokens": True, **wanted}.items()):
            if want:
                results[name] = builder.call(operator.getitem, op, index)
    else:
        op = builder.call(torch.ops.mtp.lm_head_argmax.default, *arguments, **settings)
        results["tokens"] = op

    def as_column(name: str) -> Node:
        column = builder.call(aten.unsqueeze.default, results[name], -1)
        return row_views.replay(builder, result_views + logits.late_views, column)

    values = as_column("values") if argmax.value_nodes else None
    replacements = argmax.replacements(builder, as_column("tokens"), values)
    if logits.shared:
        full = row_views.replay(builder, result_views, results["logits"])
        replacements[logits.shared] = builder.cast_like(full, logits.shared)
    if hidden.shared:
        replacements[hidden.shared] = results["normed"]
    builder.replace(replacements)
