"""How a whole call's time and memory grow with ten times the batch, the prompt or the vocabulary.

python benchmarks/scaling.py --layers 4    Llama-3-8B's widths, with random weights
"""

import argparse
import gc
import statistics
import timeit
from pathlib import Path
from typing import NamedTuple

import generate
import models
import timing
import torch
import tree

from mtp_ops import SpeculativeConfig, SpeculativeDecoder

FACTOR = 10
NEW_TOKENS = 32
CONFIGS = {"chain": SpeculativeConfig(max_draft_len=3), "tree": tree.dynamic_tree(32)}


class Size(NamedTuple):
    batch: int = 8
    prompt: int = 512
    vocabulary: int = 128256


def time_calls(decoder: SpeculativeDecoder, prompts: list[list[int]]) -> float:
    calls = timeit.repeat(lambda: decoder.generate(prompts, NEW_TOKENS, []), repeat=3, number=1)
    return statistics.median(calls) * 1e3


def measure(size: Size, layers: int, config: SpeculativeConfig) -> dict[str, float]:
    model, module = models.load("llama-3-8b", num_hidden_layers=layers, vocab_size=size.vocabulary)
    decoder = SpeculativeDecoder(model, config, mtp_modules=[module], enable_prefix_caching=False)
    prompts = torch.randint(size.vocabulary, (size.batch, size.prompt)).tolist()
    generate.check(decoder, prompts[-1], decoder.generate(prompts, NEW_TOKENS, []).tokens[-1])
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    milliseconds = time_calls(decoder, prompts)
    weights = sum(weight.nbytes for part in (model, module) for weight in part.parameters())
    extra = torch.cuda.max_memory_reserved() - weights
    return {"ms": milliseconds, "MB past the weights": extra / 1e6}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=timing.positive, default=4)
    parser.add_argument("--drafts", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results, usual = timing.Results(arguments.json), Size()
    models.allow_low_acceptance()
    larger = [usual._replace(**{name: FACTOR * value}) for name, value in usual._asdict().items()]
    for drafts in arguments.drafts:
        for size in (usual, *larger):
            figures = measure(size, arguments.layers, CONFIGS[drafts])
            results.add({"drafts": drafts, **size._asdict(), **figures})
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
