"""Defines the entry point that ``torch.compile(backend="mtp")`` finds."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from compile_passes import torch_compat as compat
from compile_passes.options import Options, parse
from compile_passes.passes import attention, floats, screening, sharded_argmax
from compile_passes.passes.fusion_pass import FusionPass
from compile_passes.patterns.calls import input_tensors, tensors_of
from compile_passes.piecewise import splitting
from compile_passes.piecewise.boundary import Boundary
from compile_passes.piecewise.capture import CapturedPiece, NotCapturable, Signature
from compile_passes.reporting import findings, report
from compile_passes.reporting.report import GraphReport, PieceReport
from mtp_ops.runtime import bindings

Runner = Callable[..., Any]
_NEEDS_GRADIENTS = (
    "Nothing was fused or captured, because the graph needs gradients: "
    "call the model under torch.no_grad() or torch.inference_mode()."
)


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,  # torch.compile's label for the region, from 2.12
) -> Runner:
    settings = parse(mode, options)
    summary = GraphReport(screen=settings.screen)
    if _needs_gradients(module.graph):
        summary.misses.append(_NEEDS_GRADIENTS)
        warnings.warn(_NEEDS_GRADIENTS, RuntimeWarning, stacklevel=2)
        calls = sum(node.op.startswith("call") for node in module.graph.nodes)
        summary.pieces.append(PieceReport(calls, True, uncaptured_because="it needs gradients"))
        run = compat.compile_with_inductor(module, example_inputs, settings.inductor)
    else:
        run = _compile_for_inference(module, example_inputs, settings, summary)

    def run_and_report(*args: Any) -> Any:
        report.note_run(summary)
        return run(*args)

    return run_and_report


def _needs_gradients(graph: Graph) -> bool:
    recording = torch.is_grad_enabled()
    for node in graph.nodes:
        if compat.sets_grad_mode(node):
            recording = bool(node.args[0])
        elif recording and node.op.startswith("call"):
            # Inputs too, for a write in place such as `buffer[0] = parameter`, which has no result.
            tensors = tensors_of(node) or input_tensors(node)[:1]
            if any(tensor.requires_grad for tensor in tensors):
                return True
    return False


def _compile_for_inference(
    module: GraphModule, example_inputs: Sequence[Any], options: Options, summary: GraphReport
) -> Runner:
    if options.fusions and (reason := _why_no_kernels(module.graph)):
        summary.misses.append(f"Nothing was fused, because {reason}.")
        # This one needs no kernel, and other ranks may count on it.
        kept = tuple(name for name in options.fusions if name == sharded_argmax.NAME)
        options = dataclasses.replace(options, fusions=kept)
    if options.fusions:
        floats.specialize_eps(module.graph)

    # A replay would skip changes of grad mode, so they are made around the pieces instead.
    mode_before = mode_after = torch.is_grad_enabled()
    for node in filter(compat.sets_grad_mode, list(module.graph.nodes)):
        mode_after = bool(node.args[0])
        module.graph.erase_node(node)
    module.recompile()
    with torch.no_grad():
        run = _compile_pieces(module, example_inputs, options, summary)
    if not mode_before and not mode_after:
        return run

    def run_without_grad(*args: Any) -> Any:
        with torch.no_grad():
            results = run(*args)
        torch.set_grad_enabled(mode_after)
        return results

    return run_without_grad


def _why_no_kernels(graph: Graph) -> str | None:
    tensors = (tensor for node in graph.nodes for tensor in tensors_of(node))
    ordinals = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    return next(filter(None, map(bindings.why_unusable, sorted(ordinals))), None)


def _compile_pieces(
    module: GraphModule, example_inputs: Sequence[Any], options: Options, summary: GraphReport
) -> Runner:
    outer, segments = splitting.split(module, options)
    for segment in segments:
        piece = outer.get_submodule(segment.name)
        assert isinstance(piece, GraphModule)
        described = PieceReport(segment.calls, not segment.eager)
        described.uncaptured_because = segment.outside_because
        summary.pieces.append(described)
        if segment.eager:
            continue
        if not segment.name:
            return _compile_piece(piece, example_inputs, options, described, None)
        inputs = piece.graph.find_nodes(op="placeholder")
        examples = [compat.real_example(node.meta["example_value"]) for node in inputs]
        run = _compile_piece(piece, examples, options, described, Boundary(piece))
        delattr(outer, segment.name)
        setattr(outer, segment.name, run)
    return outer.forward


def _compile_piece(
    module: GraphModule,
    examples: Sequence[Any],
    options: Options,
    described: PieceReport,
    boundary: Boundary | None,
) -> Runner:
    signature = Signature(module)
    inductor_options = {**options.inductor, **FusionPass(options).inductor_options()}
    with findings.collect(module) as found:
        if attention.NAME in options.fusions:
            if attention.mark(module.graph):
                # Combo kernels join a layer's rotations and cache writes into one launch.
                inductor_options.setdefault("combo_kernels", True)
            module.recompile()
        run = compat.compile_with_inductor(module, examples, inductor_options)
    described.fusions, described.misses = found.fusions, found.misses
    described.screens, described.unfused = found.screens, found.unfused
    run = screening.watching(run, found)
    if boundary:
        run = boundary.enforce(run)

    if described.uncaptured_because:
        return run
    try:
        if not options.cudagraphs or options.max_captures == 0:
            raise NotCapturable("CUDA graphs are turned off")
        described.captured = CapturedPiece(run, signature.inputs(found), options.max_captures)
    except NotCapturable as reason:
        described.uncaptured_because = str(reason)
    return described.captured or run
