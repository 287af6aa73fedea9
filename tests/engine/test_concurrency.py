"""Models that share a process, in turn or in threads, give what each gives alone."""

import concurrent.futures
import contextlib
import sys
import threading

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load
from heads import Head, inputs

import compile_passes
from mtp_ops.runtime import cuda_graphs, torch_compat

COUNT = 14
FAMILIES = ("llama", "qwen3")


def at_once(device, *jobs):
    """Each in a thread, and on a GPU on a stream of its own."""
    start, interval = threading.Barrier(len(jobs)), sys.getswitchinterval()

    def run(job):
        on_gpu = device == "cuda"
        stream = torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext()
        with torch.no_grad(), stream:
            start.wait()
            return job()

    sys.setswitchinterval(1e-4)
    try:
        with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(run, jobs))
    finally:
        sys.setswitchinterval(interval)


def settings():
    config = torch._dynamo.config
    return config.recompile_limit, torch.backends.cuda.cudnn_sdp_enabled()


def test_two_decoders_take_steps_in_turn(capturing, device):
    folders = [checkpoint(family) for family in FAMILIES]
    decoders = capturing(folders[0]), capturing(folders[1], use_dynamic_tree=True)
    for _ in range(2):
        streams = [decoder.stream(PROMPTS, COUNT) for decoder in decoders]
        while [step for stream in streams if (step := next(stream, None))]:
            pass
        for stream, folder in zip(streams, folders, strict=True):
            assert stream.result.tokens == greedy(folder, device, COUNT)


@pytest.mark.parametrize(
    ("device", "compile"), [("cpu", False), pytest.param("cuda", True, marks=pytest.mark.cuda)]
)
def test_two_decoders_start_in_two_threads(device, compile):
    def job(family):
        decoder = load(checkpoint(family), device, compile=compile, chunk=2048)
        return lambda: [decoder.generate(PROMPTS[: 2 + i % 2], COUNT).tokens for i in range(8)]

    before = settings()
    results = at_once(device, *map(job, FAMILIES))
    for family, texts in zip(FAMILIES, results, strict=True):
        expected = greedy(checkpoint(family), device, COUNT)
        assert texts == [expected[:2], expected] * 4
    assert settings() == before


@pytest.mark.cuda
def test_one_thread_compiles_while_another_captures():
    def job(head, dynamic):
        compiled = torch.compile(head, backend="mtp", dynamic=dynamic)
        batches = [inputs(size, device="cuda") for size in range(2, 30 if dynamic else 5)]
        expected = [head(*batch) for batch in batches]

        def run():
            for batch, tokens in zip(batches, expected, strict=True):
                for _ in range(3):
                    assert torch.equal(compiled(*batch), tokens)
            return compile_passes.explain(compiled, *batches[0]).captures

        return run

    jobs = job(Head().cuda(), True), job(Head().cuda(), False)
    torch.cuda.synchronize()
    assert all(at_once("cuda", *jobs))


def test_compiled_parts_run_side_by_side_with_their_settings():
    """Each may be waiting in a collective for the other's counterpart on another rank."""
    both_inside, first_left, before = (
        threading.Barrier(2, timeout=60),
        threading.Event(),
        settings(),
    )

    def job(is_first):
        with torch_compat.sharing_compilations():
            both_inside.wait()
            assert is_first or first_left.wait(60)
            limit = settings()[0]
        first_left.set()
        return limit

    assert at_once("cpu", lambda: job(True), lambda: job(False)) == [4096, 4096]
    assert settings() == before


@pytest.mark.cuda
def test_no_other_stream_is_the_capture_stream():
    own = cuda_graphs.of_current_stream(0)._capture_stream.cuda_stream
    assert own not in [torch.cuda.Stream(priority=-(i % 2)).cuda_stream for i in range(128)]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_stream_of_tokens_may_change_its_cuda_stream(capturing, device):
    decoder = capturing(checkpoint("llama"), use_mtp_vanilla=True)
    generation = decoder.stream(PROMPTS, COUNT)
    for _ in range(COUNT):
        with torch.cuda.stream(torch.cuda.Stream()):
            next(generation, None)
    assert generation.result.tokens == greedy(checkpoint("llama"), device, COUNT)
