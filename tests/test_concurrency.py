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
