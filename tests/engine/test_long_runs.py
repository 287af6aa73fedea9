"""What a decoder holds levels off, and goes with it."""

import gc
import mmap
import random
import weakref
from pathlib import Path

import pytest
import torch
from checkpoints import PROMPTS, VOCABULARY, checkpoint, greedy, load
from engines import buffers_of, runner_of, scheduler_of

from mtp_ops.runtime import cuda_graphs

STEPS = 20_000
IDS = range(1, VOCABULARY)  # A run of 0 would be refused as padding.
WIDE = {"hidden_size": 256, "intermediate_size": 1024}  # heads of 64, for the attention kernel


def host_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def take_steps(decoder, steps, draw):
    while steps > 0:
        batch, longest = draw.choice([1, 1, *range(1, 17)]), draw.randint(1, 700)
        prompts = [draw.choices(IDS, k=draw.randint(1, longest)) for _ in range(batch)]
        budgets = [draw.randint(1, 40) for _ in prompts]
        steps -= sum(1 for _ in decoder.stream(prompts, budgets, do_sample=draw.random() < 0.3)) - 1


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{"draft_screen": "int4"}, {"use_dynamic_tree": True}])
def test_memory_and_captures_level_off(monkeypatch, settings):
    folder, draw, captures = checkpoint("llama", **WIDE), random.Random(0), []
    decoder = load(folder, "cuda", compile=True, dtype=torch.bfloat16, chunk=2048, **settings)
    capture = cuda_graphs.StreamGraphs.capture
    monkeypatch.setattr(
        cuda_graphs.StreamGraphs, "capture", lambda *args: captures.append(0) or capture(*args)
    )
    levels = []
    for _ in range(4):
        take_steps(decoder, STEPS // 4, draw)
        gc.collect()
        levels.append((len(captures), torch.cuda.memory_reserved() >> 20, host_bytes() >> 20))
    print("captures, GPU MiB and host MiB after each quarter:", levels)
    (captured, gpu, host), (finally_captured, final_gpu, final_host) = levels[1], levels[3]
    # A rare batch and length may still come up for the first time.
    assert finally_captured - captured <= captured // 8, levels
    assert final_gpu - gpu <= 8 and final_host - host <= 16, levels


@pytest.mark.cuda
def test_ten_thousand_ragged_requests_run_in_flat_memory():
    folder, draw = checkpoint("llama", **WIDE), random.Random(0)
    decoder = load(
        folder, "cuda", compile=True, dtype=torch.bfloat16, chunk=None, max_batch_size=64
    )
    systems = [draw.choices(IDS, k=length) for length in (0, 0, 40, 300)]
    prompts = [
        draw.choice(systems) + draw.choices(IDS, k=int(draw.paretovariate(1) * 8) % 900 + 1)
        for _ in range(10_000)
    ]
    limits = [draw.randint(1, 24) for _ in prompts]
    stream, levels = decoder.stream(prompts, limits), []

    def note_level(_):
        if stream.unfinished % 2500 == 0:
            levels.append((torch.cuda.memory_reserved() >> 20, host_bytes() >> 20))

    assert list(map(len, stream.finish(note_level).tokens)) == limits
    print("GPU MiB and host MiB after each quarter:", levels)
    assert levels[3][0] - levels[1][0] <= 16 and levels[3][1] - levels[1][1] <= 48, levels
    assert stream.result.stats.cached_prompt_tokens > 500_000
    assert not scheduler_of(decoder).pool.held


def test_a_deleted_decoder_leaves_no_tensor(capturing):
    decoder = capturing(checkpoint("llama"), use_dynamic_tree=True)
    decoder.generate(PROMPTS, 5)
    next(decoder.stream(PROMPTS, 5))
    parts = [decoder.model.lm_head.weight, *decoder.mtp_modules[0].parameters()]
    parts += buffers_of(decoder)
    references = [weakref.ref(part) for part in parts]
    del decoder, parts
    gc.collect()
    assert not [reference for reference in references if reference() is not None]


@pytest.mark.cuda
def test_a_deleted_decoder_frees_its_graphs_memory():
    def use_a_decoder(length):
        folder, screens = checkpoint("llama", **WIDE), {"draft_screen": "int4"}
        decoder = load(folder, "cuda", compile=True, dtype=torch.bfloat16, chunk=2048, **screens)
        decoder.generate([[1] * length], 5)
        weights.append(weakref.ref(decoder.model.lm_head.weight))
        return memory()

    def memory():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    weights = []
    use_a_decoder(5)  # which compiles, and leaves cuBLAS its workspaces
    allocated, reserved = memory()
    assert weights[0]() is None
    assert use_a_decoder(1000)[1] > reserved + 2**23
    assert memory()[0] <= allocated
    assert memory()[1] <= reserved


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_graphs_outlive_another_decoder_and_its_cublas_workspace(capturing, device):
    """`reduce-overhead` drops all workspaces, after which only a live pool keeps their memory."""
    torch._C._cuda_clearCublasWorkspaces()
    first, second = (capturing(checkpoint("llama")) for _ in range(2))
    first.generate(PROMPTS[:1], 5)
    second.generate(PROMPTS[:1], 5)
    pool = tuple(runner_of(first).graph_cache._pool.handle)
    del first
    gc.collect()
    torch.cuda.empty_cache()
    assert pool not in [tuple(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot()]
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert second.generate(PROMPTS[:1], 5).tokens == greedy(checkpoint("llama"), device, 5)[:1]
