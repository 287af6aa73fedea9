"""DeepSeek-V3's stem and head, sharded, beside the naive head under stock Inductor.

python benchmarks/parallel.py --shards 8 --tokens 1 16    one rank's compute, without collectives
torchrun --nproc-per-node 8 benchmarks/parallel.py        the whole call, over NCCL

The naive head has the whole eh_proj on every rank, and gathers sharded logits for its argmax.
"""

import argparse
import contextlib
import io
import os
from pathlib import Path
from typing import Any

import one_rank
import timing
import torch
import torch.distributed as dist
from head_model import (
    MIN_CALLS,
    SHAPES,
    Inputs,
    Weights,
    check_tokens,
    joined_of,
    logits_of,
    random_inputs,
    random_weights,
    rms_norm,
)
from torch import Tensor, nn

import compile_passes
from mtp_ops.parallel import shard_head

SHAPE = SHAPES["deepseek-v3"]
# The timing has graphs of its own. The backend's would outlive the group, whose end waits for them.
UNCAPTURED: dict[str, Any] = {"cudagraphs": False}
# For each contender, the arguments of shard_head and of torch.compile.
CONTENDERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "inductor": ({"eh_proj": None}, {}),
    "max-autotune": ({"eh_proj": None}, {"mode": "max-autotune-no-cudagraphs"}),
    "by output": ({"split": "output"}, {"backend": "mtp", "options": UNCAPTURED}),
    "by input": ({"split": "input"}, {"backend": "mtp", "options": UNCAPTURED}),
    "int8": ({"split": "output"}, {"backend": "mtp", "options": UNCAPTURED | {"screen": "int8"}}),
}


class Head(nn.Module):
    def __init__(self, whole: Weights) -> None:
        super().__init__()
        self.whole = whole
        self.eh_proj = linear_around(nn.Parameter(whole.eh_proj.clone(), requires_grad=False))
        self.lm_head = linear_around(whole.lm_head)


def linear_around(weight: Any) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = weight
    return linear


def step(head: Head, inputs: Inputs) -> tuple[Tensor, Tensor]:
    projected = head.eh_proj(joined_of(head.whole, inputs))
    return projected, head.lm_head(rms_norm(projected, head.whole.norms[2])).argmax(-1)


def check(compiled: Any, head: Head, inputs: Inputs, fused: bool) -> None:
    with compile_passes.record() as report:
        projected, tokens = compiled(head, inputs)
    if fused:
        assert report.fusions == {"eh_proj": 1, "sharded_argmax": 1, "lm_head_argmax": 1}, report
        check_tokens(tokens, logits_of(head.whole, inputs, projected))
    expected = nn.functional.linear(joined_of(head.whole, inputs), head.whole.eh_proj)
    torch.testing.assert_close(projected, expected, rtol=0.03, atol=0.06)


def measure_together(token_counts: list[int], results: timing.Results) -> None:
    """The seed gives all ranks the same data, and they replay the contenders in the same order."""
    torch.manual_seed(0)
    whole, ranks = random_weights(SHAPE), dist.get_world_size()
    group: Any = dist.group.WORLD
    count = max(MIN_CALLS, timing.copies_past_l2(whole.eh_proj.nbytes // ranks))
    heads = {
        name: [shard_head(Head(whole), group, **sharding) for _ in range(count)]
        for name, (sharding, _) in CONTENDERS.items()
    }
    for tokens in token_counts:
        torch.compiler.reset()
        inputs, contenders = [random_inputs(SHAPE, tokens) for _ in range(count)], {}
        for name, (_, settings) in CONTENDERS.items():
            compiled = torch.compile(step, dynamic=False, fullgraph=True, **settings)
            check(compiled, heads[name][0], inputs[0], fused="backend" in settings)
            contenders[name] = timing.bound(compiled, list(zip(heads[name], inputs, strict=True)))
        times = timing.graph_microseconds(contenders)
        results.add({"GPUs": ranks, "tokens": tokens, **times, **one_rank.speed_ups(times)})


def run_together(arguments: argparse.Namespace) -> None:
    wanted, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if wanted > gpus:
        raise SystemExit(f"Each of the {wanted} ranks needs a GPU of its own; found {gpus}.")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    if dist.get_rank() == 0:
        measure_together(arguments.tokens, timing.Results(arguments.json))
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            measure_together(arguments.tokens, timing.Results(None))
    dist.destroy_process_group()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--shards", nargs="+", type=int, choices=[2, 4, 8, 16], help="on one GPU; default: 2 4 8"
    )
    parser.add_argument("--tokens", nargs="+", type=timing.positive, default=[1, 4, 16])
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if arguments.shards:
            parser.error("--shards is for one GPU; with several, each rank holds a shard")
        return run_together(arguments)
    results = timing.Results(arguments.json)
    for shards in arguments.shards or [2, 4, 8]:
        one_rank.measure(SHAPE, shards, arguments.tokens, results)


if __name__ == "__main__":
    main()
