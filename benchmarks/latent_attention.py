"""``latent_attention`` of four tokens a request, against gathering the cache for torch."""

import argparse
import functools
import itertools
from pathlib import Path
from typing import Any
from unittest import mock

import timing
import torch
from torch import Tensor

import mtp_ops
from mtp_ops.ops.attention import latent_attention as op
from mtp_ops.runtime.sizes import ceil_div, next_power_of_two

TOKENS, BLOCK_SIZE, SCALE = 4, 16, 0.07
SIZES = [op.RANK, op.ROTATED_SIZE]
ROWS = ["1x550", "8x550", "32x550", "1x16000", "8x16000"]


def measure(batch: int, length: int, heads: int, plans: bool) -> dict[str, Any]:
    used = ceil_div(length + TOKENS, BLOCK_SIZE)
    query = torch.randn(batch, TOKENS, heads, sum(SIZES), dtype=torch.bfloat16, device="cuda")
    positions = torch.arange(length, length + TOKENS, device="cuda").repeat(batch, 1)
    # A captured step serves a range of lengths.
    table = positions.new_zeros(batch, next_power_of_two(used))
    table[:, :used] = torch.randperm(batch * used, device="cuda").view(batch, used)
    shape = batch * used * BLOCK_SIZE, 1, sum(SIZES)
    copies = timing.copies_past_l2(2 * shape[0] * shape[2])
    caches = [query.new_empty(shape).normal_() for _ in range(min(copies, 48))]

    def ours(cache: Tensor) -> Tensor:
        tensors = *query.split(SIZES, 3), *cache.split(SIZES, 2), positions, table
        return mtp_ops.latent_attention(*tensors, scale=SCALE)

    def gathering(cache: Tensor) -> Tensor:
        seen = cache.view(-1, BLOCK_SIZE, shape[2])[table].flatten(1, 2)
        scores = torch.einsum("bthr,blr->bthl", query, seen).float() * SCALE
        hidden = torch.arange(seen.shape[1], device="cuda") > positions[:, :, None, None]
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).to(seen.dtype)
        return torch.einsum("bthl,blr->bthr", weights, seen[..., : op.RANK])

    def with_plan(plan: tuple[int, int], cache: Tensor) -> Tensor:
        with mock.patch.object(op, "plan", lambda *_: plan):
            return ours(cache)

    torch.testing.assert_close(ours(caches[0]), gathering(caches[0]), rtol=0.03, atol=0.03)
    contenders: dict[str, Any] = {"floor": timing.fastest_read(caches, flushed=True)}
    contenders |= {"ours": ours, "gathering": gathering}
    splits = [n for n in (1, 2, 4, 8, 16, 32, 64) if plans and batch * n <= 150]
    for plan in itertools.product(range(1, op.HOPPER_TILES + 1), splits):
        contenders[str(plan)] = functools.partial(with_plan, plan)
    calls = {name: timing.bound(each, [(c,) for c in caches]) for name, each in contenders.items()}
    times = timing.graph_microseconds(calls, rounds=2 if plans else 7, flushed=True)
    others = sorted((time, name) for name, time in times.items() if name.startswith("("))
    figures: dict[str, Any] = {name: times[name] for name in ("floor", "ours", "gathering")}
    return figures | ({"plans": " ".join(f"{n} {time:.1f}" for time, n in others)} if plans else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="BATCHxLENGTH")
    parser.add_argument("--heads", nargs="+", type=timing.positive, default=[20, 128])
    parser.add_argument("--plans", action="store_true", help="also time the plans not chosen")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    timing.wait_for_turn()
    for heads, row in itertools.product(arguments.heads, arguments.rows):
        batch, length = map(int, row.split("x"))
        figures = measure(batch, length, heads, arguments.plans)
        results.add({"heads": heads, "batch": batch, "length": length} | figures)


if __name__ == "__main__":
    main()
