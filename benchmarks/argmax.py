"""``mtp_ops.argmax`` on bf16 logits, beside eager, stock Inductor and the read floor."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

import timing
import torch
from torch import Tensor

import mtp_ops

MAX_COPIES = 256  # small logits stay in L2, as they do after a real head


def eager(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=timing.positive, default=[4, 256])
    parser.add_argument("--widths", nargs="+", type=timing.positive, default=[4096, 129280])
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    for width, rows in itertools.product(arguments.widths, arguments.rows):
        count = min(MAX_COPIES, max(2, timing.copies_past_l2(2 * rows * width)))
        copies = [torch.randn(rows, width, device="cuda").bfloat16() for _ in range(count)]
        assert torch.equal(mtp_ops.argmax(copies[0]), eager(copies[0]))
        torch.compiler.reset()
        contenders: dict[str, Callable[[Tensor], object]] = {
            "floor": timing.fastest_read(copies),
            "eager": eager,
            "inductor": torch.compile(eager, dynamic=False),
            "max-autotune": torch.compile(eager, dynamic=False, mode="max-autotune-no-cudagraphs"),
            "mtp": mtp_ops.argmax,
        }
        times = timing.each_microseconds(contenders, [(copy,) for copy in copies])
        results.add({"width": width, "rows": rows, **times})


if __name__ == "__main__":
    main()
