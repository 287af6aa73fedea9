"""Wraps every private torch API that the backend uses, and the differences between versions."""

import contextlib
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
import torch.distributed as dist
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch._higher_order_ops.utils import HigherOrderOperator
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    CallFunction,
    CallFunctionVarArgs,
    Ignored,
    KeywordArg,
    PatternExpr,
    PatternMatcherPass,
    fwd_only,
    fx_to_pattern,
    register_graph_pattern,
    stable_topological_sort,
)
from torch._inductor.utils import is_cudagraph_unsafe_fx_node
from torch._inductor.virtualized import V
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import is_contiguous_or_false as is_contiguous
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import symbolic_shapes
from torch.utils._pytree import tree_leaves

from mtp_ops.parallel import groups
from mtp_ops.runtime.torch_compat import compile_lock, current_stream_id, is_dtensor, local_part

__all__ = [
    "MULTIPLE",
    "CallFunction",
    "CustomGraphPass",
    "HigherOrderOperator",
    "Ignored",
    "KeywordArg",
    "PatternExpr",
    "compile_lock",
    "current_stream_id",
    "get_hash_for_files",
    "is_contiguous",
    "is_cudagraph_unsafe_fx_node",
    "is_dense",
    "is_dtensor",
    "local_part",
    "stable_topological_sort",
    "tree_leaves",
]

PRE_PASS_OPTION = "post_grad_custom_pre_pass"
PADDING_OPTION = "shape_padding"
ALL_GATHER = torch.ops._c10d_functional.all_gather_into_tensor.default
ALL_TO_ALL = torch.ops._c10d_functional.all_to_all_single.default
WAIT = torch.ops._c10d_functional.wait_tensor.default


def compile_with_inductor(
    module: GraphModule, inputs: Sequence[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx  # takes seconds, so not on import

    # On 2.11 the caches' key says whether autocast is on, but not for which device or dtype.
    autocast = [
        (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
    ]
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=f"{config.cache_key_tag}{autocast}"):
        return typing.cast(Callable[..., Any], compile_fx(module, inputs, config_patches=options))


def inductor_option_names() -> list[str]:
    return list(inductor_config._config)  # type: ignore[attr-defined]


def inductor_option_type(name: str) -> type:
    """Returns the option's declared type, or ``object`` if isinstance cannot test that."""
    declared = inductor_config.get_type(name)  # type: ignore[attr-defined]
    testable = declared in (bool, int, str)
    return declared if testable else object


def setting(options: dict[str, Any], name: str) -> Any:
    """Returns an Inductor option as given, or else as set for the process."""
    return options.get(name, getattr(inductor_config, name))


def pad_matmuls(graph: Graph) -> None:
    """Pads unaligned matmuls, as Inductor normally does before the post-grad hook."""
    from torch._inductor.fx_passes import joint_graph

    if not inductor_config.pattern_matcher:
        return
    # Only the matmuls' patterns run, since repeating the others would drop casts that round.
    padding = PatternMatcherPass(pass_name="mtp_padding")
    for op in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
        root = ("call_function", op.default)
        padding[root].extend(joint_graph.patterns[root])
    with inductor_config.patch({PADDING_OPTION: True}):
        padding.apply(graph)


def users_pre_passes(options: dict[str, Any]) -> list[Callable[[Graph], None]]:
    """Returns the passes already in the hook that we take: one on 2.11, or a list from 2.13."""
    passes = setting(options, PRE_PASS_OPTION)
    if isinstance(passes, list | tuple):
        return list(passes)
    return [] if passes is None else [passes]


def cached_counters() -> Counter[str]:
    """Inductor stores what a compilation adds here, and adds it again on a cache hit."""
    return counters["inductor"]


def for_each_call(graph: Graph, targets: Iterable[Any], handler: Callable[[Node], None]) -> None:
    """Runs a pattern-matcher pass that hands each call of a target to ``handler``, last first."""
    patterns = PatternMatcherPass(pass_name="mtp")
    register_graph_pattern(CallFunctionVarArgs(list(targets)), pass_dict=patterns)(
        lambda match, *args, **kwargs: handler(match.output_node())
    )
    patterns.apply(graph)


def fake_mode() -> contextlib.AbstractContextManager[Any]:
    return V.fake_mode


def known_equal(first: Any, second: Any) -> bool:
    """Compares sizes or shapes without adding a guard, so False may mean unknown."""
    return symbolic_shapes.statically_known_true(symbolic_shapes.sym_eq(first, second))


def guarded_equal(first: Any, second: Any) -> bool:
    """Compares by the example's sizes, with a guard if it is not always so."""
    return symbolic_shapes.guard_or_false(symbolic_shapes.sym_eq(first, second))


def size_hint(size: int | torch.SymInt) -> int:
    """Returns the size in the example that is being compiled, or 0 if it depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def depends_on_data(value: Any) -> bool:
    """Says whether a fake value, or its shape, is known only after reading a tensor."""
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool) and bool(
        symbolic_shapes.free_unbacked_symbols(value)
    )


def symbols_in(values: Sequence[torch.Tensor | torch.SymInt]) -> set[sympy.Symbol]:
    """Returns the symbols that fake values depend on: for a tensor, those of its layout."""
    return set(symbolic_shapes.free_symbols(values))


def evaluator(
    sizes: Sequence[torch.SymInt], groups: Sequence[Sequence[int | torch.SymInt]]
) -> Callable[..., list[tuple[int, ...] | None]]:
    """Returns a function from ``sizes``' values to each group's, or None if they do not fix it."""
    symbols = [size.node.expr for size in sizes]
    formulas = [
        [sympy.sympify(n) if isinstance(n, int) else n.node.expr for n in g] for g in groups
    ]

    def evaluate(*values: int) -> list[tuple[int, ...] | None]:
        known = {s: sympy.Integer(v) for s, v in zip(symbols, values, strict=True) if s.is_Symbol}
        results = [[formula.xreplace(known) for formula in group] for group in formulas]
        return [tuple(map(int, g)) if all(n.is_number for n in g) else None for g in results]

    return evaluate


def specialize_floats(floats: Iterable[torch.SymFloat]) -> None:
    """Makes Dynamo trace again with these as guarded constants. It returns if they already are."""
    names = {str(value.node._expr) for value in floats}
    new_names = [name for name in names if not TensorifyState.should_specialize(name)]
    for name in new_names:
        TensorifyState.specialize(name)
    if new_names:
        raise TensorifyScalarRestartAnalysis


def has_static_address(placeholder: Node) -> bool:
    """Returns True for parameters, buffers and ``mark_static_address`` tensors."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def was_written(fake: torch.Tensor) -> bool:
    return not fake.is_inference() and fake._version > 0


def is_plain_tensor(value: Any) -> bool:
    """Says whether this is a strided tensor, real or fake, that is no wrapper around others."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not hasattr(value, "__tensor_flatten__")
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def overloads(target: Any) -> list[OpOverload]:
    """Returns the registered ops that calling ``target`` may mean; none for a Python function."""
    target = getattr(target, "_opoverload", target)  # from torch.library.custom_op
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def op_name(op: OpOverload) -> str:
    """Returns ``namespace::name``, without the overload."""
    return op._schema.name


def writes_arguments(op: OpOverload) -> bool:
    return op._schema.is_mutable


def named_arguments(node: Node) -> dict[str, Any]:
    """Returns a registered op's arguments by name. Those left at their defaults may be absent."""
    assert isinstance(node.target, OpOverload)
    names = [parameter.name for parameter in node.target._schema.arguments]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def input_index(placeholder: Node) -> int | None:
    """Returns an ATen input's index in the compiled function's arguments; None in a subgraph."""
    origin = placeholder.meta.get("desc")
    if isinstance(origin, SubclassGetAttrAOTInput) and origin.attr == "_local_tensor":
        origin = origin.base  # a DTensor
    return origin.idx if isinstance(origin, PlainAOTInput) else None


def written_arguments(node: Node) -> list[Node]:
    """Returns the nodes that an ATen-level call writes in place."""
    if not isinstance(node.target, OpOverload):
        return []
    parameters, given = node.target._schema.arguments, named_arguments(node)
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def sets_grad_mode(node: Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def enters_autocast(node: Node) -> bool:
    return node.target is torch.amp._enter_autocast


def is_compiled(model: Any) -> bool:
    wrapper = torch._dynamo.OptimizedModule
    return isinstance(model, wrapper) or hasattr(model, "_torchdynamo_orig_callable")


def without_recompile_limit() -> contextlib.AbstractContextManager[Any]:
    limit = torch._dynamo.config.accumulated_recompile_limit
    return torch._dynamo.config.patch(recompile_limit=limit)


def _resolved(group: Any) -> dist.ProcessGroup:
    """A graph refers to a group by its name."""
    c10d: Any = dist.distributed_c10d
    return c10d._resolve_process_group(group) if isinstance(group, str) else group


def uses_nccl(group: Any) -> bool:
    return groups.uses_nccl(_resolved(group))


def rank_in(group: str) -> int:
    return _resolved(group).rank()


def process_groups() -> list[tuple[str, int, int, str]]:
    """Lists each group's name, this process's rank in it, its size and its backends."""
    names = dist.distributed_c10d._world.pg_names
    return sorted(
        (name, group.rank(), group.size(), dist.get_backend_config(group))
        for group, name in names.items()
    )


def real_example(example: Any) -> Any:
    """Newer versions pass a device mesh to a graph, with a stand-in as its example."""
    return example.real_obj if isinstance(example, FakeScriptObject) else example


def traced(function: Callable[..., Any], examples: Sequence[Any]) -> Graph:
    """Traces a function into the ops that Inductor's own graphs hold."""
    with fake_mode():
        return fwd_only(function, examples).graph


def match(pattern: PatternExpr, node: Node) -> dict[str, Any] | None:
    """Returns the pattern's named arguments.

    Inductor passes over keywords that a pattern lacks, though one such as ``alpha`` changes values.
    """
    found: Any = pattern.match(node)
    if not found or any(each.kwargs.keys() - {"memory_format"} for each in found.nodes):
        return None
    return dict(found.kwargs)


def traced_pattern(function: Callable[..., Any], **examples: torch.Tensor) -> PatternExpr:
    """Matches what this torch makes of the function, with the same constants and casts."""
    with fake_mode():
        module = fwd_only(lambda *args: function(*args), list(examples.values()))
    return fx_to_pattern(module, argnames=list(examples))


def copy_each(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(destinations, sources)
