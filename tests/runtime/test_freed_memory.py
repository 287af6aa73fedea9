"""Closing a decoder, or deleting a model, frees what was captured, also after a failure."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import simulated_graphs
import torch
from checkpoints import PROMPTS, checkpoint
from engines import runner_of
from heads import Head, compiled, inputs

import compile_passes
from compile_passes.piecewise import capture
from mtp_ops.runtime import cuda_graphs

LARGE = 64 << 20


def test_a_closed_engine_holds_nothing_and_ends_its_stream(capturing):
    decoder = capturing(checkpoint("llama"), use_mtp_vanilla=True)
    decoder.generate(PROMPTS, 9)
    engine, stream = decoder._engine(), decoder.stream(PROMPTS, 9)
    next(stream)
    model, graphs = engine.runner.model, engine.runner.graph_cache
    parts = model.cache, model.proposer.cache, model.proposer, graphs._pool
    references = [weakref.ref(part) for part in parts]
    weight = weakref.ref(decoder.model.lm_head.weight)
    assert graphs.graphs
    del model, graphs, parts
    for _ in range(2):
        engine.close()
    assert [reference() for reference in references] == [None] * 4
    with pytest.raises(RuntimeError, match="its decoder has been closed"):
        next(stream)
    del decoder
    gc.collect()
    assert weight() is None


@pytest.fixture
def argumentless_graphs(monkeypatch, device):
    """Like a real graph, and unlike the usual imitation, this holds none of its arguments."""
    if device == "cpu":
        simulated_graphs.install(monkeypatch)
        monkeypatch.setattr(
            capture, "CudaGraph", lambda run, *_: SimpleNamespace(replay=lambda args: run(*args))
        )


@pytest.mark.usefixtures("argumentless_graphs")
def test_a_capture_ends_with_its_parameters(device):
    project = compiled(lambda x, weight: x @ weight.T)
    x, layers = torch.ones(2, 8, device=device), [torch.nn.Linear(8, 8).to(device) for _ in "ab"]
    with compile_passes.record() as report:
        for index in (0, 1) * 3:
            project(x, layers[index].weight)
    assert report.captures == 2
    del layers[0]
    gc.collect()
    assert report.captures == 1

    graphs, make = [], capture.CudaGraph
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capture, "CudaGraph", lambda *args: graphs.append(0) or make(*args))
        memory = torch.randn(8, 8, device=device)
        for _ in range(4):  # as with offloading: a new weight for each call, at one address
            project(x, torch.nn.Parameter(torch.from_dlpack(memory)))
    assert not graphs


def test_a_streams_graphs_end_and_hand_on_their_workspace(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_private_stream", lambda device: object())
    monkeypatch.setattr(cuda_graphs, "_SPARE_WORKSPACES", {-1: []})
    monkeypatch.setattr(cuda_graphs.torch_compat, "current_stream_id", lambda device: stream)
    stream = 0
    first = cuda_graphs.of_current_stream(-1)
    assert cuda_graphs.of_current_stream(-1) is first
    capture_streams = set()
    for stream in range(1, 9):  # noqa: B007
        capture_streams.add(cuda_graphs.of_current_stream(-1)._capture_stream)
    assert len(capture_streams) == 1 and first._capture_stream not in capture_streams


def pools():
    """Of graphs, among those that hold memory, without the ones for cuBLAS's workspaces."""
    gc.collect()
    torch.cuda.empty_cache()
    workspaces = [graphs._workspace for graphs in cuda_graphs._BY_STREAM.values()]
    workspaces += cuda_graphs._SPARE_WORKSPACES[0]
    lasting = {tuple(anchor.pool()) for each in workspaces for anchor in each.pool.anchors}
    held = {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}
    return held - lasting - {(0, 0)}


@pytest.mark.cuda
def test_a_failed_capture_gives_its_memory_back():
    def waits_for_the_gpu():
        return torch.ones(LARGE, dtype=torch.uint8, device="cuda")[0].item()

    before = pools()
    for _ in range(3):
        with pytest.raises(RuntimeError, match="captur"):
            cuda_graphs.of_current_stream(0).capture(waits_for_the_gpu, (), cuda_graphs.Pool())
    assert pools() <= before
    graph, result = cuda_graphs.of_current_stream(0).capture(
        lambda: torch.ones(2, device="cuda") * 3, ()
    )
    graph.replay()
    assert result.tolist() == [3, 3]


@pytest.mark.cuda
def test_a_deleted_model_frees_its_pools_on_every_stream():
    before, head, arguments = pools(), Head().cuda(), inputs(4, device="cuda")
    ours = compiled(head)
    for _ in range(4):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                assert torch.equal(ours(*arguments), head(*arguments))
    assert len(pools() - before) > 1
    del ours, head
    assert pools() <= before


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_decoder_on_many_streams_keeps_one_stream_graphs_and_closing_frees_it(capturing, device):
    before, decoder = pools(), capturing(checkpoint("llama"))
    streams = len(cuda_graphs._BY_STREAM)
    for _ in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            decoder.generate(PROMPTS, 5)
        assert len(cuda_graphs._BY_STREAM) <= streams + 1
    assert len(pools() - before) == 1
    pool = tuple(runner_of(decoder).graph_cache._pool.handle)
    decoder._engine().close()
    assert pool not in [tuple(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot()]
    assert len(cuda_graphs._BY_STREAM) <= streams
