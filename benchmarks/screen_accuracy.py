"""How often a screen's token differs from the unscreened one, and how many rows it rescores.

python benchmarks/screen_accuracy.py --heads smollm2 gpt2

Runs on a GPU if there is one, and then also times each head. For a GPU host without a network,
`--cache FOLDER` keeps the real heads and their hidden states.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import real_heads
import timing
import torch
from head_model import SHAPES
from real_heads import RealHead
from torch import Tensor

import mtp_ops

BATCH = 16
TIMED_TOKENS = 4


def random_head(name: str, tokens: int, device: str) -> RealHead:
    width, _, rows = SHAPES[name]
    normal = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    hidden = normal(tokens, width)
    return RealHead(normal(rows, width).mul_(width**-0.5), normal(width), 1e-6, hidden)


def real_head(name: str, tokens: int, device: str, cache: Path | None) -> RealHead:
    path = cache and cache / f"{name}.pt"
    if path and path.exists() and len((head := RealHead(*torch.load(path))).hidden) >= tokens:
        return head._replace(hidden=head.hidden[:tokens]).to(device, torch.bfloat16)
    head = real_heads.load(name, tokens).to("cpu", torch.bfloat16)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(tuple(head), path)
    return head._replace(hidden=head.hidden[:tokens]).to(device, torch.bfloat16)


def accuracy(head: RealHead) -> dict[str, Any]:
    settings: dict[str, Any] = {"norm_weight": head.norm_weight, "eps": head.eps}
    weight, batches = head.weight.clone(), head.hidden.split(BATCH)
    expected = torch.cat([mtp_ops.lm_head_argmax(batch, weight, **settings) for batch in batches])
    figures: dict[str, Any] = {}
    for bits in (8, 4):
        screened = mtp_ops.ScreenedHead(weight, bits=bits, **settings)
        tokens = torch.cat([screened.argmax(batch) for batch in batches])
        counts = torch.cat([screened.survivors(batch).per_token for batch in batches]).float()
        figures |= {
            f"int{bits} differ": int((tokens != expected).sum()),
            f"int{bits} median": int(counts.median()),
            f"int{bits} p99": int(counts.quantile(0.99)),
        }
    return figures


def times(head: RealHead) -> dict[str, float]:
    settings: dict[str, Any] = {"norm_weight": head.norm_weight, "eps": head.eps}
    copies = [head.weight.clone() for _ in range(timing.copies_past_l2(head.weight.nbytes // 4))]
    batches = head.hidden.split(TIMED_TOKENS)
    calls = list(zip(batches[:: max(len(batches) // len(copies), 1)], copies, strict=False))

    def screened(hidden: Tensor, weight: Tensor, bits: int) -> Tensor:
        return mtp_ops.ScreenedHead(weight, bits=bits, **settings).argmax(hidden)

    contenders = {
        "fused": functools.partial(mtp_ops.lm_head_argmax, **settings),
        "int8": functools.partial(screened, bits=8),
        "int4": functools.partial(screened, bits=4),
    }
    return timing.each_microseconds(contenders, calls)


@torch.no_grad()
def main() -> None:
    names = [*real_heads.MODELS, *SHAPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=names, default=list(real_heads.MODELS))
    parser.add_argument("--tokens", type=timing.positive, help="default: 5000 real, 100000 random")
    parser.add_argument("--cache", type=Path, metavar="FOLDER")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = timing.Results(arguments.json, needs_gpu=device == "cuda")
    torch.manual_seed(0)
    for name in arguments.heads:
        if real := name in real_heads.MODELS:
            head = real_head(name, arguments.tokens or 5000, device, arguments.cache)
        else:
            head = random_head(name, arguments.tokens or 100000, device)
        results.add({"head": name, "tokens": len(head.hidden), **accuracy(head)})
        if real and device == "cuda":
            results.add({"head": name, "tokens": TIMED_TOKENS, **times(head)})


if __name__ == "__main__":
    main()
