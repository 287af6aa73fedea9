"""After out-of-memory, a failed capture or Ctrl-C, the next call works."""

import contextlib
import itertools
import random
import signal
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load
from engines import graphs_of, set_capture

import compile_passes
import mtp_ops
from compile_passes.passes.fusion_pass import FusionPass
from mtp_ops.engine import model_runner, scheduler
from mtp_ops.runtime import cuda_graphs
from mtp_ops.runtime.compiling import CompileWrapper

COUNT = 6
PACKAGE = str(Path(mtp_ops.__file__).parent)


@contextlib.contextmanager
def ctrl_c_at(chosen, files=PACKAGE):
    """Python handles a signal when a function starts or a builtin returns. Yields their files."""
    seen = []

    def count(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(files):
            seen.append(frame.f_code.co_filename)
            if len(seen) - 1 == chosen:
                signal.raise_signal(signal.SIGINT)

    # A test runner in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(count)
    try:
        yield seen
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("settings", [{"use_mtp_vanilla": True}, {"use_dynamic_tree": True}])
@pytest.mark.many_cases
def test_ctrl_c_anywhere_in_a_call(monkeypatch, capturing, device, settings):
    monkeypatch.setattr(model_runner, "MIN_TABLE_WIDTH", 2)
    monkeypatch.setattr(scheduler, "FIRST_NEW_TOKENS", 0)
    decoder = capturing(checkpoint("llama"), 2, **settings)
    expected = greedy(checkpoint("llama"), device, COUNT)

    def interrupted(chosen):
        decoder._engines._built = None
        bystander = set_capture(decoder).stream(PROMPTS[:1], COUNT)
        next(bystander)
        with ctrl_c_at(chosen) as seen, contextlib.suppress(KeyboardInterrupt):
            decoder.generate(PROMPTS, COUNT)
        assert decoder.generate(PROMPTS, COUNT).tokens == expected
        list(bystander)
        assert bystander.result.tokens == expected[:1]
        return seen

    interrupted(None)  # the first call fills caches, and so has more moments
    files, draw = interrupted(None), random.Random(0)
    captures = "cuda_graphs.py" if device == "cuda" else "interrupts.py"
    for name in (
        captures,
        "engine.py",
        "paged_kv.py",
        "scheduler.py",
        "turns.py",
        "inputs.py",
        ".py",
    ):
        moments = [moment for moment, file in enumerate(files) if file.endswith(name)]
        for moment in draw.choices(moments, k=2):
            assert len(interrupted(moment)) > moment


def test_ctrl_c_while_compiling(monkeypatch, device):
    def interrupt(*_):
        raise KeyboardInterrupt

    compiled = torch.compile(lambda x, w: (x @ w.T).argmax(-1), backend="mtp")
    x, w = torch.eye(8, device=device)[:3], torch.eye(8, device=device)
    with monkeypatch.context() as patch, torch._inductor.config.patch(force_disable_caches=True):
        patch.setattr(FusionPass, "__call__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compiled(x, w)
    assert compile_passes.explain(compiled, x, w).fusions == {"lm_head_argmax": 1}
    assert compiled(x, w).tolist() == [0, 1, 2]


@pytest.mark.cuda
def test_ctrl_c_during_a_capture_is_raised_after_it():
    graphs, x = cuda_graphs.of_current_stream(0), torch.ones(2, device="cuda")

    def run():
        signal.raise_signal(signal.SIGINT)
        finished.append(x + 1)

    finished = []
    with ctrl_c_at(None), pytest.raises(KeyboardInterrupt):
        graphs.capture(run, ())
    assert finished
    graph, result = graphs.capture(lambda: x * 3, ())
    graph.replay()
    assert result.tolist() == [3, 3]


def before_each_layer(monkeypatch, action):
    layer = CompileWrapper.layer

    def run(self, module, hidden, *args):
        action(hidden)
        return layer(self, module, hidden, *args)

    monkeypatch.setattr(CompileWrapper, "layer", run)


# On a GPU: in a prefill, a first draft and a step, and in the capture of each.
@pytest.mark.parametrize("failing_call", range(1, 26, 4))
def test_out_of_memory_within_a_step(monkeypatch, capturing, device, failing_call):
    decoder, calls = capturing(checkpoint("llama")), itertools.count()

    def scarce(_):
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError("simulated")

    before_each_layer(monkeypatch, scarce)
    with contextlib.suppress(torch.OutOfMemoryError):  # a capture tries again
        for prompts in (PROMPTS[:1], PROMPTS):
            decoder.generate(prompts, COUNT)
    assert next(calls) > failing_call
    expected = greedy(checkpoint("llama"), device, COUNT)
    assert decoder.generate(PROMPTS[:1], COUNT).tokens == expected[:1]
    assert decoder.generate(PROMPTS, COUNT).tokens == expected


def test_steps_that_never_fit_a_graph_run_plainly(monkeypatch, capturing, device):
    def no_room(*_):
        raise torch.OutOfMemoryError("simulated")

    decoder = capturing(checkpoint("llama"))
    monkeypatch.setattr(cuda_graphs.of_current_stream(0), "capture", no_room)
    with pytest.warns(RuntimeWarning, match="capture failed: simulated"):
        assert decoder.generate(PROMPTS, COUNT).tokens == greedy(checkpoint("llama"), device, COUNT)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_cache_that_does_not_fit_is_named_and_let_go(capturing, device):
    decoder = capturing(checkpoint("llama"), max_cache_tokens=2**24, enable_prefix_caching=False)
    expected = decoder.generate(PROMPTS, COUNT).tokens
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"KV cache needs 1\.\d+ GB"):
            decoder.generate([[1] * 8000] * 256, COUNT)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() <= before
    assert decoder.generate(PROMPTS, COUNT).tokens == expected


@pytest.mark.cuda
def test_a_step_that_cannot_be_captured_runs_plainly(monkeypatch):
    decoder = set_capture(load(checkpoint("llama"), "cuda", chunk=2048))
    expected = greedy(checkpoint("llama"), "cuda", COUNT)
    with monkeypatch.context() as patch:
        before_each_layer(patch, lambda hidden: hidden.sum().item())
        with pytest.warns(RuntimeWarning, match="its capture failed") as warned:
            for _ in range(2):
                assert decoder.generate(PROMPTS[:1], COUNT).tokens == expected[:1]
    assert (
        sum("capture failed" in str(each.message) for each in warned) == 3
    )  # the kinds with layers

    decoder._engines._built = None
    assert set_capture(decoder).generate(PROMPTS, COUNT).tokens == expected
    assert graphs_of(decoder)
