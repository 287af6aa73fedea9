"""mtp-ops beside vLLM on one GPU, with random weights of released shapes.

    python benchmarks/versus.py results ours:mimo-7b:1x512,ragged vllm:mimo-7b:1x512,ragged

A job is ENGINE:MODEL:ROW,ROW. A row is BATCHxPROMPT; "ragged", for 256 requests of mixed sizes; or
"turn", for the first token of a chat's second turn. The jobs start side by side, each in its own
process, and are then timed one at a time. So all of their models must fit the card at once.
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import models
import timing
import torch

from mtp_ops import SpeculativeConfig, SpeculativeDecoder

MAX_RUNNING = 64
SHORT, LONG = 16, 80
RAGGED_REQUESTS, TURN_HISTORY, TURN_TOKENS = 256, 8000, 32
# Each holds all that the documented rows need at once, so vLLM never preempts.
VLLM_CACHE_GIB = {
    "mimo-7b": 6,
    "mimo-7b-fp8": 4,
    "mimo-7b-int4": 4,
    "dense-1.5b": 2,
    "gemma-4-31b": 8,
    "gemma-4-e4b": 2,
    "glm-4.7-flash": 2,
    "qwen3-8b-dflash": 2,
    "qwen3.5-9b": 12,
    "qwen3.5-35b-a3b": 2,
    "qwen3.5-0.8b": 1,
}
VLLM_SETTINGS = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "GLOO_SOCKET_IFNAME": "lo",
}
Prompts = list[list[int]]


class Engine(NamedTuple):
    version: str
    generate: Callable[[Prompts, list[int]], Prompts]
    # Drafts a step in the last timed call. Random weights accept none, or all if they repeat.
    accepted: Callable[[], float]
    # This runs before each timed call, off the clock.
    reset_accepted: Callable[[], None] = lambda: None


def sizes_of(row: str) -> list[tuple[int, int]]:
    """Returns each request's prompt length and new tokens."""
    if row == "turn":
        return [(TURN_HISTORY + TURN_TOKENS, SHORT)]
    if row != "ragged":
        batch, length = map(int, row.split("x"))
        return [(length, LONG)] * batch
    draw = random.Random(0).lognormvariate
    return [
        (min(2000, 8 + int(draw(5.3, 1))), min(500, 4 + int(draw(4.3, 1))))
        for _ in range(RAGGED_REQUESTS)
    ]


def random_prompts(lengths: list[int]) -> Prompts:
    """They are new each time, so that no prefix is reused."""
    return [torch.randint(1000, 100000, (length,)).tolist() for length in lengths]


def start_ours(folder: Path, model: str, rows: list[str]) -> Engine:
    models.write_configs(model, folder)
    config = SpeculativeConfig(max_draft_len=models.drafts_of(model))
    decoder = SpeculativeDecoder.from_pretrained(
        folder, config, load_format="dummy", max_batch_size=MAX_RUNNING
    )
    models.allow_low_acceptance()

    def accepted() -> float:
        return decoder.last_stats.tokens_per_step - 1 if decoder.last_stats else 0

    return Engine(
        "", lambda prompts, limits: decoder.generate(prompts, limits, []).tokens, accepted
    )


def keep_gemmas_config_flat() -> None:
    """vLLM reads the full layers' sizes from keys that transformers turns into a layer's own."""
    from transformers import Gemma4TextConfig

    post_init = Gemma4TextConfig.__post_init__

    def keeping(config: Any, **settings: Any) -> None:
        post_init(config, **settings | {"per_layer_config": None})
        vars(config).update({key: size for key, size in settings.items() if "global" in key})

    Gemma4TextConfig.__post_init__ = keeping


class VllmAcceptance:
    """vLLM's counters run on over all calls, so those of one call are a difference."""

    def __init__(self, llm: Any) -> None:
        self._llm, self._before = llm, (0, 0)

    def reset(self) -> None:
        self._before = self._totals()

    def since_reset(self) -> float:
        steps, accepted = self._totals()
        earlier_steps, earlier_accepted = self._before
        return (accepted - earlier_accepted) / max(steps - earlier_steps, 1)

    def _totals(self) -> tuple[int, int]:
        counts = {metric.name: getattr(metric, "value", 0) for metric in self._llm.get_metrics()}
        steps = counts.get("vllm:spec_decode_num_drafts", 0)
        return steps, counts.get("vllm:spec_decode_num_accepted_tokens", 0)


def start_vllm(folder: Path, model: str, rows: list[str]) -> Engine:
    os.environ.update(VLLM_SETTINGS)
    import vllm

    keep_gemmas_config_flat()
    kind, drafts = models.settings_of(model)["model_type"], models.drafts_of(model)
    # MiMo's own type would need remote code.
    renamed = (
        {"model_type": "qwen2", "architectures": ["MiMoForCausalLM"]} if kind == "mimo" else {}
    )
    models.write_configs(model, folder, max_position_embeddings=40960, **renamed)
    drafter = {"method": "mtp"}
    if separate := models.DRAFTERS.get(model):
        drafter = {"method": separate.vllm_method, "model": str(folder / models.DRAFTER_FOLDER)}
    sizes = [sizes_of(row) for row in rows]
    running = min(max(map(len, sizes)), MAX_RUNNING)
    captured = [n * (drafts + 1) for n in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64) if n <= running]
    hybrid = {"language_model_only": True, "gdn_prefill_backend": "triton"}
    # For Gemma 4, vLLM would take FlashAttention 4 even without the compiler that it needs.
    lacks_flash_4 = kind == "gemma4_text" and not importlib.util.find_spec("cutlass")
    llm = vllm.LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=max(length for row in sizes for length, _ in row) + 600,
        max_num_seqs=running,
        enable_prefix_caching="turn" in rows,
        disable_log_stats=False,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=VLLM_CACHE_GIB[model] << 30,
        compilation_config={"cudagraph_capture_sizes": sorted({1, 2, 8, *captured})},
        speculative_config=drafter | {"num_speculative_tokens": drafts},
        **(hybrid if kind.startswith("qwen3_5") else {}),
        **({"attention_backend": "TRITON_ATTN"} if lacks_flash_4 else {}),
    )

    def generate(prompts: Prompts, limits: list[int]) -> Prompts:
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        params = [vllm.SamplingParams(max_tokens=limit, **greedy) for limit in limits]
        replies = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        return [list(reply.outputs[0].token_ids) for reply in replies]

    acceptance = VllmAcceptance(llm)
    return Engine(vllm.__version__, generate, acceptance.since_reset, acceptance.reset)


ENGINES = {"ours": start_ours, "vllm": start_vllm}


def milliseconds(engine: Engine, prompts: Prompts, limits: list[int]) -> float:
    engine.reset_accepted()
    start = time.perf_counter()
    replies = engine.generate(prompts, limits)
    elapsed = time.perf_counter() - start
    assert list(map(len, replies)) == limits
    return elapsed * 1e3


def measure(engine: Engine, row: str, repeats: int) -> dict[str, float]:
    lengths, limits = map(list, zip(*sizes_of(row), strict=True))

    def best(new_tokens: int) -> float:
        limits = [new_tokens] * len(lengths)
        return min(milliseconds(engine, random_prompts(lengths), limits) for _ in range(repeats))

    def second_turn() -> float:
        [history, question] = random_prompts([TURN_HISTORY - SHORT, TURN_TOKENS])
        [reply] = engine.generate([history], [SHORT])
        return milliseconds(engine, [history + reply + question], [1])

    if row == "ragged":
        return {
            "tokens/s": sum(limits) / milliseconds(engine, random_prompts(lengths), limits) * 1e3
        }
    if row == "turn":
        return {"uncached, ms": best(1), "cached, ms": min(second_turn() for _ in range(repeats))}
    prefill, short, long = best(1), best(SHORT), best(LONG)
    steps = (LONG - SHORT) / (1 + engine.accepted())
    return {"step, ms": (long - short) / steps, "prefill, ms": prefill}


def work(out: Path, job: str, repeats: int) -> None:
    name, model, listed = job.split(":")
    rows, start = listed.split(","), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        engine = ENGINES[name](Path(folder), model, rows)
        # The rows with the most tokens go first, so that the cache does not grow afterwards.
        for row in sorted(rows, key=lambda row: -sum(map(sum, sizes_of(row)))):
            measure(engine, row, repeats=1)
        ready = time.perf_counter() - start
        timing.wait_for_turn()
        with (out / "rows.jsonl").open("a") as saved:
            for row in rows:
                figures = measure(engine, row, repeats) | {"accepted": engine.accepted()}
                record: dict[str, Any] = {"engine": f"{name} {engine.version}".strip()}
                record |= {"model": model, "row": row, "ready, s": round(ready)}
                record |= {key: round(value, 2) for key, value in figures.items()}
                print(json.dumps(record), file=saved, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="a new folder, for rows.jsonl and the jobs' logs")
    parser.add_argument("jobs", nargs="+", metavar="ENGINE:MODEL:ROWS")
    parser.add_argument("--repeats", type=int, default=2, help="each time is the best of so many")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    out, jobs = arguments.out, arguments.jobs
    if arguments.work:
        return work(out, arguments.work, arguments.repeats)

    for model in (job.split(":")[1] for job in jobs if job.startswith("vllm:")):
        if model not in VLLM_CACHE_GIB:
            parser.error(f"vLLM needs a cache size for {model}: add one to VLLM_CACHE_GIB")

    out.mkdir(parents=True)
    (out / "rows.jsonl").touch()
    os.environ.setdefault(timing.TURNS, f"{out}:{len(jobs)}")
    turns, workers = Path(os.environ[timing.TURNS].rsplit(":", 1)[0]), {}
    for job in jobs:
        with (out / f"{job}.log").open("w") as log:
            command = [sys.executable, __file__, *sys.argv[1:], "--work", job]
            workers[job] = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    while None in [worker.poll() for worker in workers.values()]:
        for failed_id in (worker.pid for worker in workers.values() if worker.returncode):
            (turns / f"{failed_id}.ready").touch()  # The others must not wait for it.
        time.sleep(0.5)
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", sep=", ")
    print((out / "rows.jsonl").read_text(), end="")
    if failed := [job for job, worker in workers.items() if worker.returncode]:
        raise SystemExit(f"These jobs failed, and their logs in {out} say why: {', '.join(failed)}")


if __name__ == "__main__":
    main()
