"""The time of one decoding step against the time to read what it needs, with random weights.

Random weights accept no drafts, which changes no step's work, so this gives no tokens/s; for those
see small_llama.py. For a cold start, point TORCHINDUCTOR_CACHE_DIR at an empty folder.
"""

import argparse
import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import models
import timing
import torch
from safetensors.torch import save_file

import compile_passes
from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.bench.step_bytes import StepBytes, bytes_in_a_step, own_weights, spared
from mtp_ops.bench.workload import Batch
from mtp_ops.hf.drafters.mtp_module import MtpModule

SKIPPED_STEPS, TIMED_STEPS, COUNTED_STEPS = 4, 48, 4
SCREENS: dict[str, dict[str, Any]] = {
    "off": {"draft_screen": None},
    "default": {},
    "drafts": {"draft_screen": "int4"},
    "both": {"draft_screen": "int4", "verify_screen": "int8"},
}
ROWS = ["1x512", "1x5000", "8x512", "8x5000", "32x512"]


def count_bytes(
    model: Any, module: Any, prompts: list[list[int]], config: SpeculativeConfig
) -> StepBytes:
    """Counts a few steps, with caches as long as in the middle of the timed ones."""
    added = SKIPPED_STEPS + (TIMED_STEPS - COUNTED_STEPS) // 2
    longer = [[*prompt, *itertools.islice(itertools.cycle(prompt), added)] for prompt in prompts]
    batch = Batch(longer, [1 + COUNTED_STEPS] * len(prompts))
    return bytes_in_a_step(model, [module], config, [batch], len(prompts))


def time_steps(
    decoder: SpeculativeDecoder, prompts: list[list[int]], **settings: Any
) -> tuple[float, float]:
    """Wall-clock microseconds of the prefill, and of a step on average, host included."""
    torch.cuda.synchronize()
    moments = [time.perf_counter()]
    width = decoder.config.max_draft_len + 1
    steps = decoder.stream(prompts, (SKIPPED_STEPS + TIMED_STEPS + 2) * width, **settings)
    for _ in range(1 + SKIPPED_STEPS + TIMED_STEPS):
        next(steps)
        moments.append(time.perf_counter())
    step = (moments[-1] - moments[-1 - TIMED_STEPS]) / TIMED_STEPS
    return (moments[1] - moments[0]) * 1e6, step * 1e6


def check(decoder: SpeculativeDecoder, prompt: list[int], tokens: list[int]) -> None:
    """Each token is the model's best in one plain forward pass, up to bf16's noise."""
    model, ids = decoder.model, torch.tensor([prompt + tokens[:-1]], device="cuda")

    def plain_logits() -> torch.Tensor:
        return model(ids, logits_to_keep=len(tokens), use_cache=False).logits[0].float()

    logits = plain_logits()
    shortfalls = (logits.amax(1, keepdim=True) - logits) / logits.std()
    ours = shortfalls[range(len(tokens)), tokens]
    if ours.quantile(0.8) < 0.25:
        return
    # Near ties in many layers of random routers make far more noise. Two attention kernels of
    # transformers' own show how much.
    model.set_attn_implementation("eager")
    theirs = shortfalls[range(len(tokens)), plain_logits().argmax(1)]
    model.set_attn_implementation("sdpa")
    print(
        f"Mean shortfall in deviations: ours {ours.mean():.2f}, transformers' {theirs.mean():.2f}"
    )
    assert ours.mean() < 2 * theirs.mean(), (ours, theirs)


def measure(
    model: Any,
    module: Any,
    row: str,
    options: dict[str, Any],
    config: SpeculativeConfig,
) -> dict[str, Any]:
    batch, length = map(int, row.split("x"))
    prompts = torch.randint(model.config.vocab_size, (batch, length)).tolist()
    step_bytes = count_bytes(model, module, prompts, config)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    decoder = SpeculativeDecoder(
        model, config, mtp_modules=[module], compile_options=options, max_batch_size=batch,
        enable_prefix_caching=False,
    )  # fmt: skip
    with compile_passes.record() as report:
        tokens = decoder.generate(prompts, 32).tokens
    first_call = time.perf_counter() - start
    engine = decoder._engine()
    models.check_captured(decoder)
    assert report.fusions or "fusions" in options, "none of our kernels ran"
    time_steps(decoder, prompts)
    timing.wait_for_turn()
    prefills, steps = zip(*(time_steps(decoder, prompts) for _ in range(3)), strict=True)
    parts = [*model.modules(), *module.modules()]
    weights = sum(
        weight.nbytes for weight in {each for part in parts for each in own_weights(part)}
    )
    read = step_bytes.total(engine.config.draft_screen)
    read -= spared(model.lm_head.weight.nbytes, config.verify_screen)
    extra = torch.cuda.max_memory_reserved() - weights - engine.runner.cache_bytes()
    check(decoder, prompts[-1], tokens[-1])
    step, bandwidth = statistics.median(steps), timing.bytes_per_microsecond()
    floor = step_bytes.total() / bandwidth
    return {
        "draft screen": engine.config.draft_screen or "none",
        "batch": batch,
        "prompt": length,
        "floor": floor,
        "step": step,
        "step / floor": step / floor,
        "step / bytes read": step / (read / bandwidth),
        "prefill": statistics.median(prefills),
        "extra MB": extra / 1e6,
        "first call, s": first_call,
    }


class Stopwatch:
    """A streamer: transformers calls it once a step."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, tokens: object) -> None:
        self.moments.append(time.perf_counter())

    def end(self) -> None:
        pass


def use_mtp_step(model: Any, module: MtpModule, length: int) -> float:
    """The median microseconds of a step of ``generate(use_mtp=True)``, which has one draft."""
    prefix = module.layout.module_prefix(model.config, 0)
    tensors = module.stored_state(model.config)
    ids = torch.randint(model.config.vocab_size, (1, length), device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        # transformers reads the MTP weights from the model's folder, by these patterns.
        save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})
        model.config.name_or_path = folder
        model._keys_to_ignore_on_load_unexpected = {prefix.replace(".", r"\.") + ".*"}
        model._weight_conversions = []
        for _ in range(2):  # the first time, cuDNN makes a plan for each length
            watch = Stopwatch()
            model.generate(ids, use_mtp=True, max_new_tokens=24, do_sample=False, streamer=watch)
    return statistics.median(b - a for a, b in itertools.pairwise(watch.moments[3:])) * 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="mimo-7b",
        help=f"{', '.join(models.CONFIGS)}, each also with -fp8 or -int4; or a model's folder",
    )
    parser.add_argument("--stored", action="store_true", help="read that folder's weights")
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="BATCHxPROMPT")
    parser.add_argument("--fusions", nargs="*", help="the backend's option; default: all")
    parser.add_argument("--screens", nargs="+", choices=SCREENS, default=["default"])
    parser.add_argument("--use-mtp", action="store_true", help="also time transformers' step")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    models.allow_low_acceptance()
    torch.manual_seed(0)
    model, module = models.load(arguments.model, stored=arguments.stored)
    options = {} if arguments.fusions is None else {"fusions": arguments.fusions}
    # Screens last, since a copy stays in memory with its weight.
    for screens, row in itertools.product(
        sorted(arguments.screens, key=list(SCREENS).index), arguments.rows
    ):
        drafts = models.drafts_of(arguments.model)
        config = SpeculativeConfig(max_draft_len=drafts, **SCREENS[screens])
        figures = measure(model, module, row, options, config)
        results.add({"model": arguments.model, "screens": screens, **figures})
    summary = {"read TB/s": timing.bytes_per_microsecond() / 1e6}
    if arguments.use_mtp:
        summary["use_mtp step, 1x512"] = use_mtp_step(model, module, 512)
    results.add({**summary})


if __name__ == "__main__":
    main()
