"""``cached_attention``, contiguous and paged, against FlexAttention and masked SDPA."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timing
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import mtp_ops
from mtp_ops.runtime.sizes import bucket

HEADS, KV_HEADS, SIZE, TOKENS = 32, 8, 128, 4  # The heads are Llama-3-8B's.
FLEX_BLOCK = 128


class Layouts(NamedTuple):
    contiguous: Tensor
    paged: Tensor
    by_head: Tensor  # The peers prefer heads before tokens.


def block_mask(positions: Tensor, max_length: int) -> BlockMask:
    """Only the blocks in use are visited."""
    batch = len(positions)
    used = (positions.amax(1) // FLEX_BLOCK + 1).int().view(batch, 1, 1)
    blocks = torch.arange(max_length // FLEX_BLOCK, dtype=torch.int32, device="cuda").repeat(
        batch, 1, 1, 1
    )
    return BlockMask.from_kv_blocks(
        used,
        blocks,
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=lambda request, head, token, key: key <= positions[request, token],
        seq_lengths=(TOKENS, max_length),
    )


def scattered(cache: Tensor, block_table: Tensor) -> Tensor:
    """The same keys and values ``[2, entries, KV heads, D]``, in the table's blocks."""
    blocks = cache.view(2, block_table.numel(), -1, KV_HEADS, SIZE)
    return blocks[:, block_table.flatten().argsort()].flatten(1, 2)


def measure(results: timing.Results, batch: int, length: int, block_size: int) -> None:
    # A captured step serves a range of lengths.
    max_length = max(bucket(length + TOKENS), 2 * FLEX_BLOCK)
    query = torch.randn(batch, TOKENS, HEADS, SIZE, dtype=torch.bfloat16, device="cuda")
    starts = torch.arange(batch, device="cuda") * max_length
    positions = torch.arange(length, length + TOKENS, device="cuda").repeat(batch, 1)
    used = 2 * batch * (length + TOKENS) * KV_HEADS * SIZE
    caches = [
        query.new_empty(2, batch, max_length, KV_HEADS, SIZE).normal_()
        for _ in range(timing.copies_past_l2(2 * used))
    ]
    table = torch.randperm(batch * max_length // block_size, device="cuda").int().view(batch, -1)
    calls = [
        Layouts(cache, scattered(cache, table), cache.transpose(2, 3).contiguous())
        for cache in caches
    ]
    by_head = query.transpose(1, 2).contiguous()
    blocks = block_mask(positions, max_length)
    mask = torch.arange(max_length, device="cuda") <= positions[:, None, :, None]
    torch.compiler.reset()
    flex = torch.compile(flex_attention, dynamic=False)
    read = timing.fastest_read([cache.flatten()[:used] for cache in caches])

    def contiguous(cache: Layouts) -> Tensor:
        keys, values = cache.contiguous.flatten(1, 2)
        return mtp_ops.cached_attention(
            query, keys, values, starts, positions, max_length=max_length
        )

    def paged(cache: Layouts) -> Tensor:
        keys, values = cache.paged
        return mtp_ops.cached_attention(
            query, keys, values, None, positions,
            max_length=max_length, block_table=table, block_size=block_size,
        )  # fmt: skip

    def sdpa(cache: Layouts) -> Tensor:
        keys, values = cache.by_head
        return F.scaled_dot_product_attention(by_head, keys, values, mask, enable_gqa=True)

    expected = sdpa(calls[0]).transpose(1, 2)
    for ours in (contiguous, paged):
        torch.testing.assert_close(ours(calls[0]), expected, atol=5e-3, rtol=0.02)
    contenders: dict[str, Callable[[Layouts], object]] = {
        "floor": lambda cache: read(cache.contiguous.flatten()[:used]),
        "sdpa": sdpa,
        "flex": lambda cache: flex(
            by_head, cache.by_head[0], cache.by_head[1], block_mask=blocks, enable_gqa=True
        ),
        "mtp": contiguous,
        "mtp paged": paged,
    }
    times = timing.each_microseconds(contenders, [(cache,) for cache in calls])
    results.add({"batch": batch, "length": length, **times})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=timing.positive, default=[1, 8])
    parser.add_argument("--lengths", nargs="+", type=timing.positive, default=[512, 5000])
    parser.add_argument("--block-size", type=int, choices=[16, 32, 64, 128], default=16)
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    for batch in arguments.batches:
        for length in arguments.lengths:
            measure(results, batch, length, arguments.block_size)


if __name__ == "__main__":
    main()
