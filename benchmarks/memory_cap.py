"""Loads a quantised checkpoint and decodes with a long context, within a smaller card's memory.

It first writes that checkpoint, with random weights and without the cap.
"""

import argparse
import concurrent.futures
import multiprocessing
import tempfile
import time
from pathlib import Path

import generate
import models
import timing
import torch

from mtp_ops import SpeculativeDecoder

GIB = 1 << 30
# This much of the cap is left for CUDA itself, outside torch's allocator.
CONTEXT_BYTES = GIB


def write(name: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as blank:
        models.write_configs(name, Path(blank))
        SpeculativeDecoder.from_pretrained(blank, load_format="dummy").save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, with room for the model")
    parser.add_argument("--model", default="qwen3.5-27b-int4", help="as for generate.py")
    parser.add_argument("--gib", type=float, default=23, help="the cap")
    parser.add_argument("--context", type=timing.positive, default=8000, help="the prompt's tokens")
    parser.add_argument("--json", type=Path, help="where to save the row")
    arguments = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write, arguments.model, arguments.folder).result()
    results = timing.Results(arguments.json)
    models.allow_low_acceptance()

    allowed = arguments.gib * GIB - CONTEXT_BYTES
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    start = time.perf_counter()
    decoder = SpeculativeDecoder.from_pretrained(arguments.folder)
    decoder.model.generation_config.eos_token_id = None
    seconds, weights = time.perf_counter() - start, torch.cuda.memory_allocated()
    loading_peak = torch.cuda.max_memory_reserved()
    for _ in range(3):  # The first calls compile, and grow the cache.
        prompts = torch.randint(1000, (1, arguments.context)).tolist()
        prefill, step = generate.time_steps(decoder, prompts)
    models.check_captured(decoder)
    results.add({
        "model": arguments.model,
        "load, s": seconds,
        "weights, GiB": weights / GIB,
        "peak while loading, GiB": loading_peak / GIB,
        "peak, GiB": torch.cuda.max_memory_reserved() / GIB,
        "draft screen": decoder._engine().config.draft_screen or "none",
        "prefill": prefill,
        "step": step,
    })  # fmt: skip


if __name__ == "__main__":
    main()
