"""``checksum`` of a model's weights, from the call until the host has the digest."""

import argparse
from pathlib import Path

import timing
import torch

from mtp_ops.runtime.checksum import checksum

# These are the weights of one of Llama-3-8B's layers.
LAYER = [(4096,), (4096, 4096), (1024, 4096)] * 2 + [(14336, 4096)] * 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=timing.positive, default=[32])
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    for layers in arguments.layers:
        measure(results, layers)


def measure(results: timing.Results, layers: int) -> None:
    sizes = [torch.Size(shape).numel() for shape in LAYER * layers]
    whole = torch.randn(sum(sizes), dtype=torch.bfloat16, device="cuda")
    weights = whole.split(sizes)
    sample = weights[: len(LAYER)]
    assert checksum(sample) == checksum(weight.cpu() for weight in sample)
    floor = timing.each_microseconds({"floor": timing.fastest_read([whole])}, [(whole,)])
    ours = timing.host_microseconds({"mtp": lambda: checksum(weights)}, rounds=3)
    results.add({"tensors": len(weights), "GB": whole.nbytes / 1e9, **floor, **ours})


if __name__ == "__main__":
    main()
