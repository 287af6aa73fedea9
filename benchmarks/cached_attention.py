"""``cached_attention`` against FlexAttention and masked SDPA, on Llama-3-8B's heads."""

import argparse
from pathlib import Path

import timing
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import mtp_ops
from mtp_ops.decoding.engine import reach_bucket

HEADS, KV_HEADS, SIZE, TOKENS = 32, 8, 128, 4
FLEX_BLOCK = 128


def block_mask(positions: Tensor, reach: int) -> BlockMask:
    """Only the blocks in use are visited."""
    batch = len(positions)
    used = (positions.amax(1) // FLEX_BLOCK + 1).int().view(batch, 1, 1)
    blocks = torch.arange(reach // FLEX_BLOCK, dtype=torch.int32, device="cuda").repeat(
        batch, 1, 1, 1
    )
    return BlockMask.from_kv_blocks(
        used,
        blocks,
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=lambda request, head, token, key: key <= positions[request, token],
        seq_lengths=(TOKENS, reach),
    )


def measure(results: timing.Results, batch: int, length: int) -> None:
    reach = reach_bucket(length + TOKENS)
    query = torch.randn(batch, TOKENS, HEADS, SIZE, dtype=torch.bfloat16, device="cuda")
    starts = torch.arange(batch, device="cuda") * reach
    positions = torch.arange(length, length + TOKENS, device="cuda").repeat(batch, 1)
    used = 2 * batch * (length + TOKENS) * KV_HEADS * SIZE
    caches = [
        query.new_empty(2, batch, reach, KV_HEADS, SIZE).normal_()
        for _ in range(timing.copies_past_l2(2 * used))
    ]
    # The peers get the layout that they prefer, with heads before tokens.
    calls = [(cache, cache.transpose(2, 3).contiguous()) for cache in caches]
    by_head = query.transpose(1, 2).contiguous()
    blocks = block_mask(positions, reach)
    mask = torch.arange(reach, device="cuda") <= positions[:, None, :, None]
    torch.compiler.reset()
    flex = torch.compile(flex_attention, dynamic=False)
    read = timing.fastest_read([cache.flatten()[:used] for cache in caches])

    def ours(cache: Tensor, _: Tensor) -> Tensor:
        keys, values = cache.flatten(1, 2)
        return mtp_ops.cached_attention(query, keys, values, starts, positions, max_length=reach)

    def sdpa(_: Tensor, cache: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(by_head, cache[0], cache[1], mask, enable_gqa=True)

    torch.testing.assert_close(
        ours(*calls[0]), sdpa(*calls[0]).transpose(1, 2), atol=5e-3, rtol=0.02
    )
    contenders = {
        "floor": lambda cache, _: read(cache.flatten()[:used]),
        "sdpa": sdpa,
        "flex": lambda _, cache: flex(
            by_head, cache[0], cache[1], block_mask=blocks, enable_gqa=True
        ),
        "mtp": ours,
    }
    results.add({"batch": batch, "length": length, **timing.each_microseconds(contenders, calls)})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=timing.positive, default=[1, 8])
    parser.add_argument("--lengths", nargs="+", type=timing.positive, default=[512, 5000])
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    for batch in arguments.batches:
        for length in arguments.lengths:
            measure(results, batch, length)


if __name__ == "__main__":
    main()
