"""One rank's share of a decoding step of DeepSeek-V3 in FP8 over eight ranks, on one GPU.

The weights are random and the collectives send nothing. A few layers are loaded, and timed at two
depths, whose difference extends each figure to the whole model. The step on eight H200s is a
projection from those figures, and no measurement.
"""

import argparse
import collections
import gc
import json
import statistics
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import absent_ranks
import models
import timing
import torch
from absent_ranks import RANKS
from transformers import AutoConfig

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.bench.step_bytes import own_weights
from mtp_ops.hf.adapting import experts as our_experts
from mtp_ops.layers.attention_metadata import BLOCK_SIZE
from mtp_ops.runtime.sizes import ceil_div

# transformers' defaults are the release's sizes.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "num_nextn_predict_layers": 1,
    "dtype": "bfloat16",
    "quantization_config": models.QUANTIZATIONS["fp8"],
}
MODES: dict[str, dict[str, Any]] = {
    "tensor": {},
    "data": {"enable_attention_dp": True, "enable_lm_head_tp_in_adp": True},
}
DRAFTS = 3
SKIPPED_STEPS, COUNTED_STEPS, WINDOWS, WINDOW_STEPS = 3, 3, 3, 12
TIMED_STEPS = WINDOWS * WINDOW_STEPS
# In a ring, a rank's link carries so many times the bytes that it gives to the collective.
LINK_FACTORS = {
    "all_reduce": 2 * (RANKS - 1) / RANKS,
    "all_gather": RANKS - 1,
    "reduce_scatter": (RANKS - 1) / RANKS,
    "all_to_all": (RANKS - 1) / RANKS,
}
# Each of these grows by the same amount with every layer of experts.
Figures = dict[str, float]


def bytes_of(*modules: torch.nn.Module) -> int:
    parts = (part for module in modules for part in module.modules())
    return sum(weight.nbytes for part in parts for weight in own_weights(part))


def experts_in(layers: list[Any]) -> list[Any]:
    named = (pair for layer in layers for pair in layer.named_modules())
    return [part for name, part in named if name.endswith(".experts")]


class Rank:
    """Holds rank 0's weights, and makes decoders of their first layers."""

    def __init__(self, folder: str, mode: str, group: Any, arguments: argparse.Namespace) -> None:
        self.mode, self._arguments = mode, arguments
        # Without a screen, a step reads the whole of the rank's head, as the floor does.
        self._config = SpeculativeConfig(max_draft_len=DRAFTS, draft_screen=None, **MODES[mode])
        loaded = SpeculativeDecoder.from_pretrained(
            folder, self._config, device=arguments.device, compile=False, device_mesh=group,
            load_format="dummy",
        )  # fmt: skip
        self._model: Any = loaded.model
        self._module: Any = loaded.mtp_modules[0]
        self._model.generation_config.eos_token_id = None

    def own_requests(self, batch: int) -> int:
        return ceil_div(batch, RANKS) if self.mode == "data" else batch

    def counted(self, batch: int, depth: int) -> Figures:
        """Runs a few steps uncompiled, and notes the experts and collectives of one on average."""
        decoder, steps = self._started(batch, depth, compile=False)
        layers = [*self._model.model.layers[:depth]]
        routed = experts_in(layers)
        count, route, chosen = routed[0].num_experts, our_experts.route_tokens, []

        def routing(*given: Any, **rules: Any) -> Any:
            ids, _ = result = route(*given, **rules)
            ids = ids.cpu()
            if self.mode == "data":
                ids = torch.cat([ids, absent_ranks.routing_of_others(len(ids))])
            chosen.append(len(ids[(ids >= 0) & (ids < count)].unique()))
            return result

        absent_ranks.calls.clear()
        with mock.patch.object(our_experts, "route_tokens", routing):
            for _ in range(COUNTED_STEPS):
                next(steps)
        passes = len(routed) + DRAFTS
        assert len(chosen) == COUNTED_STEPS * passes, "some routers were not seen"

        figures: Figures = collections.defaultdict(float)
        for kind, size in absent_ranks.calls:
            figures[f"{kind} count"] += 1 / COUNTED_STEPS
            figures[f"{kind} bytes"] += size / COUNTED_STEPS
        own, head = decoder._engine().runner.model, bytes_of(self._model.lm_head)
        drafter = bytes_of(self._module) - bytes_of(*experts_in([self._module]))
        dense = bytes_of(*layers) - bytes_of(*routed) + head + DRAFTS * (drafter + head)
        tokens = self.own_requests(batch) * (self._arguments.prompt + TIMED_STEPS // 2)
        caches = own.cache.block_bytes, own.proposer.cache.block_bytes
        cached = tokens * (caches[0] + DRAFTS * caches[1]) / BLOCK_SIZE
        chosen_bytes = sum(chosen) / COUNTED_STEPS * bytes_of(routed[0]) / count
        figures["read"] = dense + cached + chosen_bytes
        in_target = [each for place, each in enumerate(chosen) if place % passes < len(routed)]
        figures["experts"], figures["layers with experts"] = (
            sum(in_target) / COUNTED_STEPS,
            len(routed),
        )
        figures["weights"] = head + bytes_of(*layers, self._module, self._model.model.embed_tokens)
        figures["cache"] = tokens * sum(caches) / BLOCK_SIZE
        decoder.close()
        return figures

    def timed(self, batch: int, depth: int) -> Figures:
        """Returns a step's wall-clock microseconds, and the memory beyond weights and caches."""
        on_gpu = self._model.device.type == "cuda"
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved() if on_gpu else 0
        decoder, steps = self._started(batch, depth, compile=not self._arguments.eager)
        windows = []
        for _ in range(WINDOWS):
            start = time.perf_counter()
            for _ in range(WINDOW_STEPS):
                next(steps)
            windows.append((time.perf_counter() - start) * 1e6 / WINDOW_STEPS)
        engine = decoder._engine()
        if on_gpu and not self._arguments.eager:
            models.check_captured(decoder)
        cache = engine.runner.cache_bytes()
        extra = torch.cuda.max_memory_reserved() - before - cache if on_gpu else 0
        decoder.close()
        return {"step": statistics.median(windows), "extra": extra}

    def _started(self, batch: int, depth: int, compile: bool) -> tuple[SpeculativeDecoder, Any]:
        """Returns a decoder, and its stream after the prefill and the first steps."""
        self._model.config.num_hidden_layers = depth
        shape, generator = (self.own_requests(batch), self._arguments.prompt), torch.Generator()
        prompts = torch.randint(1, self._model.config.vocab_size, shape, generator=generator)
        decoder = SpeculativeDecoder(
            self._model, self._config, mtp_modules=[self._module], compile=compile,
            max_batch_size=len(prompts), enable_prefix_caching=False,
        )  # fmt: skip
        steps = decoder.stream(prompts.tolist(), (SKIPPED_STEPS + TIMED_STEPS + 3) * (DRAFTS + 1))
        for _ in range(1 + SKIPPED_STEPS):
            next(steps)
        return decoder, steps


def extended(shallow: Figures, deep: Figures, times: float) -> Figures:
    """Adds so many ``times`` their difference to the deeper model's figures."""
    grown = {name: value + (value - shallow[name]) * times for name, value in deep.items()}
    return grown | {"extra": deep["extra"]}


def row_of(figures: Figures, bandwidth: float, arguments: argparse.Namespace) -> dict[str, Any]:
    """``bandwidth`` is this device's, in bytes a microsecond."""
    floor, sending, traffic = figures["read"] / bandwidth, 0.0, []
    for kind, factor in LINK_FACTORS.items():
        count, size = (figures.get(f"{kind} {what}", 0) for what in ("count", "bytes"))
        sending += count * arguments.latency + size * factor / (arguments.link * 1e3)
        traffic += [f"{count:.0f} {kind}, {size / 1e6:.3g} MB"] if count else []
    # Only the reading follows the memory's speed.
    on_h200 = figures["step"] - floor + figures["read"] / (arguments.h200 * 1e6)
    return {
        "step": figures["step"],
        "floor": floor,
        "step / floor": figures["step"] / floor,
        "experts read in a layer": figures["experts"] / figures["layers with experts"],
        "weights GB": figures["weights"] / 1e9,
        "cache GB": figures["cache"] / 1e9,
        "other GB": figures["extra"] / 1e9,
        "collectives, with the bytes given to them": "; ".join(traffic),
        "projected collectives": sending,
        "projected step on 8 H200": on_h200 + sending,
    }


def measure(
    rank: Rank, config: Any, arguments: argparse.Namespace, results: timing.Results
) -> bool:
    """Returns whether every row ran. One that fails does not cost the others."""
    shallow, deep, whole = (
        config.first_k_dense_replace + 1,
        arguments.layers,
        config.num_hidden_layers,
    )
    counts = {}
    for batch in arguments.batches:
        try:
            rank.timed(batch, shallow)  # This compiles.
            counts[batch] = [rank.counted(batch, depth) for depth in (shallow, deep)]
        except Exception:
            traceback.print_exc()
    timing.wait_for_turn()
    bandwidth = timing.bytes_per_microsecond() if arguments.device == "cuda" else 1e4
    for batch, counted in counts.items():
        first, last = (
            each | rank.timed(batch, n) for each, n in zip(counted, (shallow, deep), strict=True)
        )
        requests = rank.own_requests(batch) * (RANKS if rank.mode == "data" else 1)
        for layers, figures in {
            f"{shallow}": first,
            f"{deep}": last,
            f"{whole}, extended": extended(first, last, (whole - deep) / (deep - shallow)),
        }.items():
            labels: dict[str, Any] = {"mode": rank.mode, "requests": requests, "layers": layers}
            results.add(labels | row_of(figures, bandwidth, arguments))
    return len(counts) == len(set(arguments.batches))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a folder with a config.json of DeepSeek's kind; default: DeepSeek-V3")
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--batches", nargs="+", type=timing.positive, default=[16, 64, 256], help="on all ranks")
    add("--prompt", type=timing.positive, default=512, help="the tokens of each request")
    add("--layers", type=timing.positive, default=8, help="how many to load")
    add("--latency", type=float, default=12, help="assumed microseconds of any collective")
    add("--link", type=float, default=360, help="assumed GB/s of NVLink, in one direction")
    add("--h200", type=float, default=4.4, help="assumed TB/s at which an H200 reads")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this program")
    add("--eager", action="store_true", help="compile and capture nothing")
    add("--json", type=Path, help="where to save the rows")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    settings = models.settings_of(arguments.model) if arguments.model else DEEPSEEK_V3
    config = AutoConfig.for_model(**settings)
    if not config.first_k_dense_replace + 2 <= arguments.layers <= config.num_hidden_layers:
        raise SystemExit("--layers must take in two layers with experts, and at most all layers.")
    results = timing.Results(arguments.json, needs_gpu=arguments.device == "cuda")
    print(
        f"Rank 0 of {RANKS}, with {DRAFTS} drafts and prompts of {arguments.prompt} tokens. The "
        f"projection assumes {arguments.latency} microseconds for each collective, its ring's "
        f"bytes at {arguments.link} GB/s, reads at {arguments.h200} TB/s, no overlap, and that no "
        f"rank is slower than this one."
    )
    models.allow_low_acceptance()
    sizes, ran = (config.hidden_size, config.n_routed_experts, config.num_experts_per_tok), []
    with tempfile.TemporaryDirectory() as folder, absent_ranks.as_first_rank(*sizes) as group:
        cut = settings | {"num_hidden_layers": arguments.layers}
        Path(folder, "config.json").write_text(json.dumps(cut))
        for mode in arguments.modes:
            ran.append(measure(Rank(folder, mode, group, arguments), config, arguments, results))
            gc.collect()
    if not all(ran):
        raise SystemExit("Some rows failed; their errors are above.")


if __name__ == "__main__":
    main()
