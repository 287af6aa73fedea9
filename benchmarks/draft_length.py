"""The speed of the adaptive draft length, against no drafts and against each fixed length.

With random weights, every drafter does all its work, and its drafts are then replaced by ones that
are right at a given rate. With --checkpoint, that checkpoint's default drafter meets real text.
"""

import argparse
import collections
import copy
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import models
import timing
import torch
from tokens_per_step import TASKS
from torch import Tensor

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.config.speculative import MAX_DRAFT_LEN
from mtp_ops.hf.drafters import untrained
from mtp_ops.hf.drafters.draft_model import DraftModelModule
from mtp_ops.hf.requests.prompt_files import encode
from mtp_ops.spec_decode.proposers.base import Drafts

ON_GPU = torch.cuda.is_available()
PROMPT_TOKENS = 128 if ON_GPU else 16
# The decoders take turns of so many tokens, so that a host's changing speed slows all alike.
TURN_TOKENS = 1 << 20 if ON_GPU else 8
BLOCK_SIZE = 8


class RightAtRate:
    """Takes the place of a proposer, for a model that always picks token 0."""

    def __init__(self, decoder: SpeculativeDecoder, length: int) -> None:
        model = decoder._engine().runner.model
        self._real, model.proposer = model.proposer, self  # type: ignore[assignment]
        self._engine, slots = decoder._engine(), model.states.tokens
        self._wrong = slots.new_zeros(len(slots), length + 3 * MAX_DRAFT_LEN)

    def draw(self, rate: float, seed: int) -> None:
        # The draws go by slot, so every decoder and call must hand the slots out alike.
        self._engine.scheduler._free_slots.sort(reverse=True)
        draws = torch.rand(self._wrong.shape, generator=torch.Generator().manual_seed(seed))
        self._wrong.copy_(draws >= rate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def propose(self, run: Any, verified: Any, metadata: Any, depth: int) -> Drafts:
        self._real.propose(run, verified, metadata, depth)
        if not depth:
            return Drafts([])
        return Drafts([run(_looked_up, self._wrong, verified.counts, metadata, depth)])


def _looked_up(wrong: Tensor, counts: Tensor, metadata: Any, depth: int) -> Tensor:
    firsts = metadata.positions[:, :1] + counts[:, None]
    return wrong[metadata.slots[:, None], firsts + torch.arange(depth, device=wrong.device)]


def race(
    decoders: dict[str, SpeculativeDecoder], calls: Iterable[list[list[int]]], tokens: int
) -> dict[str, Any]:
    """Returns the figures of a row. Speeds are over all calls, after their prefills."""
    seconds, stats = dict.fromkeys(decoders, 0.0), collections.defaultdict(list)
    for prompts in calls:
        streams = {name: each.stream(prompts, tokens) for name, each in decoders.items()}
        for mark in range(0, tokens + TURN_TOKENS, TURN_TOKENS):
            for name, stream in streams.items():
                start = time.perf_counter()
                if not mark:
                    next(stream)
                    stats[name].append(stream.result.stats)
                while stream.unfinished and stream.result.stats.tokens < mark * len(prompts):
                    next(stream)
                if ON_GPU:
                    torch.cuda.synchronize()
                seconds[name] += time.perf_counter() - start if mark else 0
    speeds = {name: sum(each.tokens for each in stats[name]) / seconds[name] for name in decoders}
    adaptive, best = speeds.pop("adaptive"), max(speeds, key=speeds.__getitem__)
    return {
        "tokens/s by length": ", ".join(f"{n}: {speed:.0f}" for n, speed in speeds.items()),
        "adaptive": adaptive,
        "its drafts a step": statistics.mean(each.drafts_per_step for each in stats["adaptive"]),
        "adaptive / best": adaptive / speeds[best],
    }


def calls_at_rate(
    proposers: list[RightAtRate], rate: float, batch: int, calls: int
) -> Iterator[list[list[int]]]:
    """Yields prompts, and gives each call other right and wrong drafts."""
    for seed in range(calls):
        for proposer in proposers:
            proposer.draw(rate, seed)
        yield torch.randint(100, 1000, (batch, PROMPT_TOKENS)).tolist()


def rows_at_rates(
    decoders: dict[str, SpeculativeDecoder], arguments: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Drafts that are never right race only against none."""
    tokens = arguments.tokens
    proposers = [RightAtRate(each, PROMPT_TOKENS + tokens) for each in decoders.values()]

    def row(rate: float, batch: int) -> dict[str, Any]:
        racing = {
            name: each for name, each in decoders.items() if rate or name in ("0", "adaptive")
        }
        calls = calls_at_rate(proposers, rate, batch, arguments.calls)
        return {"batch": batch, "rate": rate} | race(racing, calls, tokens)

    return warmed(row, list(itertools.product(arguments.rates, arguments.batches)))


def rows_of_text(
    decoders: dict[str, SpeculativeDecoder], tokenizer: Any, arguments: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    def row(task: str, batch: int) -> dict[str, Any]:
        prompts = (encode(tokenizer, text) for text in itertools.cycle(TASKS[task]))
        calls = [[*itertools.islice(prompts, batch)] for _ in range(arguments.calls)]
        return {"batch": batch, "task": task} | race(decoders, calls, arguments.tokens)

    return warmed(row, list(itertools.product(TASKS, arguments.batches)))


def warmed(row: Callable[..., dict[str, Any]], cases: list[tuple[Any, int]]) -> Iterator[Any]:
    """On a GPU each row first runs untimed. The largest go first, since growth ends the graphs."""
    by_size = sorted(cases, key=lambda case: -case[1]) if ON_GPU else []
    for case in [case for case in by_size if case[1] == by_size[0][1]] + by_size:
        row(*case)
    return itertools.starmap(row, cases)


def decoders_for(
    model: Any, modules: list[Any], lengths: list[int], batch: int, limit: Any
) -> dict[str, SpeculativeDecoder]:
    """With no modules they draft by n-gram lookup. With no ``limit``, the default applies."""
    kind = "Auto" if modules else "NGram"
    configs = {str(n): SpeculativeConfig(decoding_type=kind, max_draft_len=n) for n in lengths}
    configs["adaptive"] = SpeculativeConfig(
        decoding_type=kind, max_draft_len=limit, adaptive_draft_len=True
    )
    options: dict[str, Any] = {
        "compile": ON_GPU,
        "max_batch_size": batch,
        "enable_prefix_caching": False,
        "prefill_chunk_size": 2048,  # Each decoder keeps a prefill's memory.
    }
    return {
        name: SpeculativeDecoder(model, config, mtp_modules=modules, **options)
        for name, config in configs.items()
    }


def random_model(name: str) -> tuple[Any, dict[str, list[Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        models.write_configs(name, Path(folder))
        decoder = SpeculativeDecoder.from_pretrained(
            folder, SpeculativeConfig(), None if ON_GPU else "fp32", load_format="dummy"
        )
    model = decoder.model
    model.generation_config.eos_token_id = None
    model.get_decoder().norm.weight.zero_()  # All logits are then equal, and the first wins.
    block = untrained.new_block_module(model, 2, BLOCK_SIZE, has_markov_head=False).to(model.dtype)
    small = DraftModelModule(small_model_like(model))
    return model, {"mtp": [*decoder.mtp_modules], "dflash": [block], "model": [small], "ngram": []}


def small_model_like(model: Any) -> Any:
    """It is to the model about as Qwen3-0.6B is to Qwen3-8B."""
    config = copy.deepcopy(model.config)
    config.head_dim = model.get_decoder().layers[0].self_attn.head_dim
    config.hidden_size //= 4
    config.intermediate_size //= 4
    config.num_hidden_layers = config.num_hidden_layers * 7 // 9
    kv_heads = config.num_key_value_heads
    config.num_attention_heads = max(config.num_attention_heads // kv_heads // 2, 1) * kv_heads
    with model.device:
        return type(model)._from_config(config, dtype=model.dtype).eval()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mimo-7b" if ON_GPU else "smollm2-135m")
    parser.add_argument("--checkpoint", help="a folder or hub name with pretrained weights")
    parser.add_argument("--drafters", nargs="+", default=["mtp", "dflash", "model", "ngram"])
    parser.add_argument("--batches", nargs="+", type=timing.positive, default=[1, 8, 32, 128])
    parser.add_argument("--rates", nargs="+", type=float, default=[0, 0.8])
    parser.add_argument("--lengths", nargs="+", type=timing.positive, default=[1, 2, 3, 5, 7])
    parser.add_argument("--limit", type=timing.positive, help="the adaptive max_draft_len")
    parser.add_argument("--calls", type=timing.positive, default=1, help="each with other prompts")
    parser.add_argument("--tokens", type=timing.positive, default=128)
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json, needs_gpu=ON_GPU)
    models.allow_low_acceptance()
    if arguments.checkpoint:
        own = SpeculativeDecoder.from_pretrained(
            arguments.checkpoint, dtype=None if ON_GPU else "fp32"
        )
        drafters = {each.kind: [each] for each in own.mtp_modules} or {"n-grams": []}
        model = own.model
    else:
        model, drafters = random_model(arguments.model)
        drafters = {name: drafters[name] for name in arguments.drafters}
    rows = {}
    for name, modules in drafters.items():
        lengths = [0, *arguments.lengths] if arguments.checkpoint or any(arguments.rates) else [0]
        decoders = decoders_for(model, modules, lengths, max(arguments.batches), arguments.limit)
        if arguments.checkpoint:
            rows[name] = rows_of_text(decoders, own.tokenizer, arguments)
        else:
            rows[name] = rows_at_rates(decoders, arguments)
    gc.freeze()  # A full collection would take as long as a whole row.
    timing.wait_for_turn()
    for name, own_rows in rows.items():
        for row in own_rows:
            results.add({"drafter": name} | row)


if __name__ == "__main__":
    main()
