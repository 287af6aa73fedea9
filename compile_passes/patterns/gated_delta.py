"""Matches one token's step through a Gated DeltaNet layer, from its projections to its state.

With one token, the layer's transposes move no element. So the step is matched as a few fixed
patterns, joined by any views that keep the order of the elements.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compile_passes import torch_compat as compat
from compile_passes.patterns.gate import input_of
from compile_passes.patterns.nodes import (
    CONVERT,
    Miss,
    aten,
    is_call,
    is_tensor,
    is_widening,
    readers,
    value,
)
from compile_passes.patterns.row_views import RESHAPES
from mtp_ops.ops.recurrent.gated_delta import NORM_EPS

_Call, _Arg = functools.partial(compat.CallFunction, _users=compat.MULTIPLE), compat.KeywordArg
_mul, _add, _sum, _exp = (
    functools.partial(_Call, op)
    for op in (aten.mul.Tensor, aten.add.Tensor, aten.sum.dim_IntList, aten.exp.default)
)
_READ = _sum(_mul(_Arg("state"), _Arg("probe")), [-2])
_WRITE = _add(_Arg("decayed"), _mul(_Arg("key"), _Arg("delta")))
_PRODUCT = _mul(_Arg("first"), _Arg("second"))
_ERROR = _Call(aten.sub.Tensor, _Arg("wanted"), _Arg("recalled"))
_SCALED = _Call(aten.div.Tensor, _Arg("normed"), _Arg("divisor"))
_SQUARES = _sum(_mul(_Arg("heads"), _Arg("heads")), [-1], True)
_NORMED = _mul(_Arg("heads"), _Call(aten.rsqrt.default, _add(_SQUARES, NORM_EPS)))
_SHIFTED = _add(_Arg("a"), _Arg("dt_bias"))
_LOG_DECAY = _mul(
    _Call(aten.neg.default, _exp(_Arg("a_log"))),
    _Call(
        aten.where.self, _Call(aten.gt.Scalar, _SHIFTED, 20), _SHIFTED,
        _Call(aten.log1p.default, _exp(_SHIFTED)),
    ),
)  # fmt: skip
_SPLIT = _Call(aten.split_with_sizes.default, _Arg("mixed"), compat.Ignored(), -1)
_LAST_CONVOLVED = _Call(
    aten.slice.Tensor,
    _Call(
        aten.convolution.default, _Call(aten.cat.default, [_Arg("past"), _Arg("qkv")], -1),
        _Arg("weight"), None, [1], [0], [1], False, [0], compat.Ignored(),
    ),
    2, -1, 2**63 - 1,
)  # fmt: skip
_VIEWS = (
    *RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.select.int, aten.slice.Tensor,
    aten.expand.default, aten.clone.default,
)  # fmt: skip


class Step(NamedTuple):
    """The first six have the elements of ``gated_delta``'s arguments, in any shape."""

    qkv: Node
    a: Node
    b: Node
    conv_weight: Node
    a_log: Node
    dt_bias: Node
    past: Node  # [B, C, L], with the oldest token first
    state: Node  # [B, Hv, Dk, Dv]
    new_state: Node


class _Recurrence(NamedTuple):
    state: Node
    new_state: Node
    query: Node
    key: Node
    wanted: Node
    decay: Node
    beta: Node


def match_step(output: Node) -> Step | None:
    """Returns None unless the node reads a state that the delta rule wrote.

    Raises Miss if the rule's inputs are not made as ``gated_delta`` makes them.
    """
    try:
        rule = _match_recurrence(output)
    except Miss:
        return None
    requests, heads, key_size, _ = value(rule.state).shape
    scaled = _match(_SCALED, rule.query, "its queries are not scaled")
    if scaled["divisor"] != compat.size_hint(key_size) ** 0.5:
        raise Miss("its queries are not divided by the root of their size")
    parts = [_unnormed_heads(node, heads, key_size) for node in (scaled["normed"], rule.key)]
    qkv, weight, past = _match_convolution([*parts, _source(rule.wanted)], requests)

    decay = _match(_exp(_Arg("g")), rule.decay, "its decay is not an exponential")
    gates = _match(_LOG_DECAY, decay["g"], "its decay is not -exp(A_log) * softplus(a + dt_bias)")
    _check_shapes(gates, a=(requests, 1, heads), a_log=(heads,), dt_bias=(heads,))
    b = _match(_Call(aten.sigmoid.default, _Arg("b")), rule.beta, "its beta is not a sigmoid")["b"]
    a, a_log, dt_bias = (_source(gates[name]) for name in ("a", "a_log", "dt_bias"))
    if not _is_rounded_to(value(qkv).dtype, output):
        raise Miss("its output is used with more precision than its inputs have")
    return Step(qkv, a, b, weight, a_log, dt_bias, past, rule.state, rule.new_state)


def _match_recurrence(output: Node) -> _Recurrence:
    read = _match(_READ, output)
    if not is_call(read["state"], aten.add.Tensor) or value(read["state"]).dim() != 4:
        raise Miss
    whole = requests, heads, key_size, value_size = value(read["state"]).shape
    column = requests, heads, key_size, 1
    write = _match(_WRITE, read["state"])
    decaying, delta = _match(_PRODUCT, write["decayed"]), _match(_PRODUCT, write["delta"])
    error = _match(_ERROR, delta["first"])
    recall = _match(_READ, error["recalled"])
    _check_shapes(read, probe=column)
    _check_shapes(write, decayed=whole, key=column, delta=(requests, heads, 1, value_size))
    _check_shapes(decaying, first=whole, second=(requests, heads, 1, 1))
    _check_shapes(delta, first=(requests, heads, value_size), second=(requests, heads, 1))
    _check_shapes(error, **dict.fromkeys(error, (requests, heads, value_size)))
    _check_shapes(recall, probe=column)
    if recall["state"] is not write["decayed"] or _source(recall["probe"]) != _source(write["key"]):
        raise Miss
    return _Recurrence(
        decaying["first"], read["state"], read["probe"], write["key"], error["wanted"],
        decaying["second"], delta["second"],
    )  # fmt: skip


def _unnormed_heads(normed: Node, heads: Any, size: Any) -> Node:
    """Returns the queries or keys before their norm, and before any repeat for the value heads."""
    reason = f"its queries and keys are not normalised by head, with an eps of {NORM_EPS}"
    unnormed = _match(_NORMED, normed, reason)["heads"]
    if not compat.known_equal(value(unnormed).shape[-1], size):
        raise Miss(reason)
    source = _source(unnormed)
    if not is_call(source, aten.expand.default):
        return source
    before, after = value(source.all_input_nodes[0]).shape, value(source).shape
    if not compat.known_equal(before, (*after[:-2], 1, size)) or heads % after[-2]:
        raise Miss("its key heads are tiled, not repeated")
    return _source(source.all_input_nodes[0])


def _match_convolution(parts: list[Node], requests: Any) -> tuple[Node, Node, Node]:
    """Takes the queries, keys and values. Returns their projection, the weight and the past."""
    reason = "its queries, keys and values are not the three parts of one tensor, in that order"
    split = parts[0].args[0] if parts[0].args else None
    if not all(is_call(p, operator.getitem) and p.args == (split, n) for n, p in enumerate(parts)):
        raise Miss(reason)
    mixed = _match(_SPLIT, split, reason)["mixed"]
    widths = [value(part).shape[-1] for part in parts]
    channels = sum(widths)
    _check_shapes({"mixed": mixed}, mixed=(requests, 1, channels))
    if not compat.known_equal(widths[0], widths[1]):
        raise Miss("its queries and keys differ in their number of heads")
    reason = "its inputs are not the SiLU of a causal depthwise convolution with no bias"
    activated = _source(mixed)
    found = _match(_LAST_CONVOLVED, input_of("silu", activated), reason)
    taps = value(found["weight"]).shape[-1]
    _check_shapes(found, qkv=(requests, channels, 1), weight=(channels, 1, taps))
    if value(activated).dtype != value(found["qkv"]).dtype:
        raise Miss("its convolution changes the dtype")
    return found["qkv"], found["weight"], found["past"]


def _is_rounded_to(dtype: torch.dtype, node: Node) -> bool:
    if value(node).dtype == dtype:
        return True
    # transformers writes each token's output into a tensor of them all.
    moves = CONVERT, aten.select_scatter.default, aten.permute.default, *_VIEWS
    return all(is_call(user, *moves) and _is_rounded_to(dtype, user) for user in readers(node))


def _match(pattern: compat.PatternExpr, node: Any, reason: str = "") -> dict[str, Any]:
    if not isinstance(node, Node) or not (found := compat.match(pattern, _source(node))):
        raise Miss(reason)
    return found


def _check_shapes(found: dict[str, Any], **shapes: Any) -> None:
    """The operands' shapes decide how a pattern broadcasts."""
    for name, shape in shapes.items():
        if not is_tensor(found[name]) or not compat.known_equal(value(found[name]).shape, shape):
            raise Miss("one of its tensors is broadcast in another way")


def _source(node: Node) -> Node:
    """Steps back over whatever keeps all elements, their values and their order."""
    while is_widening(node) or _keeps_order(node):
        node = node.all_input_nodes[0]
    return node


def _keeps_order(node: Node) -> bool:
    if not is_call(node, aten.permute.default, *_VIEWS):
        return False
    shape = value(node.all_input_nodes[0]).shape
    if node.target is not aten.permute.default:
        return compat.known_equal(math.prod(shape), value(node).numel())
    order: Any = node.args[1]
    moved = [dim % len(shape) for dim in order if not compat.known_equal(shape[dim], 1)]
    return moved == sorted(moved)
