"""The time and the host memory that it takes to load a sharded checkpoint onto the GPU.

It first writes one with random weights, in the release's layout. Pass that folder to generate.py
with --stored to time its steps.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import resource
import time
from pathlib import Path
from typing import Any

import models
import timing
import torch
from safetensors.torch import save_file

from mtp_ops import SpeculativeDecoder

SHARD_BYTES = 4 * 10**9


def tensors_of(model: Any, module: Any) -> dict[str, torch.Tensor]:
    """By their names in a checkpoint."""
    return model.state_dict() | module.stored_state(model.config)


def sums_of(tensors: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: tensor.sum(dtype=torch.float32).item() for name, tensor in tensors.items()}


def write(name: str, folder: Path) -> dict[str, float]:
    tensors = tensors_of(*models.load(name))
    files, written = {}, 0
    for key, tensor in tensors.items():
        files[key] = f"model-{written // SHARD_BYTES + 1:05}.safetensors"
        written += tensor.nbytes
    folder.mkdir(parents=True)
    for file in set(files.values()):
        shard = {key: tensor for key, tensor in tensors.items() if files[key] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    index = {"metadata": {"total_size": written}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    models.write_configs(name, folder)
    return sums_of(tensors)


def peak_host_bytes() -> int:
    """Resident, so mapped files count too."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, with room for the model")
    parser.add_argument("--model", default="mimo-7b", help="as for generate.py")
    parser.add_argument("--json", type=Path, help="where to save the row")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    # In another process, whose memory does not count towards this one's peak.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        expected = pool.submit(write, arguments.model, arguments.folder).result()

    torch.ones(1, device="cuda")
    before, start = peak_host_bytes(), time.perf_counter()
    decoder = SpeculativeDecoder.from_pretrained(arguments.folder)
    torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - start, peak_host_bytes()
    tensors = tensors_of(decoder.model, decoder.mtp_modules[0])
    assert sums_of(tensors) == expected
    results.add({
        "model": arguments.model,
        "weights, GB": sum(tensor.nbytes for tensor in tensors.values()) / 1e9,
        "load, s": seconds,
        "host peak before, GB": before / 1e9,
        "host peak after, GB": peak / 1e9,
    })  # fmt: skip


if __name__ == "__main__":
    main()
