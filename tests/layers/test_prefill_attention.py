"""Attention for packed prompts, against each prompt alone in float64."""

import itertools

import pytest
import torch

from mtp_ops.layers import causal_attention, prefill_attention
from mtp_ops.layers.attention_metadata import BLOCK_SIZE
from mtp_ops.layers.packed_prompts import PackedPrompts
from mtp_ops.runtime import cuda_graphs

HEADS, KV_HEADS, SIZE, SCALE = 4, 2, 64, 0.2


def packed(chunks, entries, device):
    """`chunks` has the numbers of queries and of keys."""
    bounds = [[0, *itertools.accumulate(sizes)] for sizes in zip(*chunks, strict=True)]
    on_device = torch.tensor(bounds, dtype=torch.int32, device=device)
    return PackedPrompts(
        *bounds,
        on_device,
        torch.randperm(entries, device=device)[: bounds[1][-1]],
        list(range(len(chunks))),
    )


def assert_exact(result, query, keys, values, prompts, window=None):
    for queries, seen in prompts.spans():
        entries, group = prompts.key_entries[seen], query.shape[2] // keys.shape[1]
        own_keys, own_values = (
            t[entries].double().repeat_interleave(group, 1) for t in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", query[0, queries].double(), own_keys) * SCALE
        visible = torch.ones_like(scores[0], dtype=torch.bool).tril(len(entries) - scores.shape[1])
        if window is not None:
            visible = visible.triu(len(entries) - scores.shape[1] - window + 1)
        expected = torch.einsum(
            "hqk,khd->qhd", scores.where(visible, -torch.inf).softmax(-1), own_values
        )
        tolerance = 32 * torch.finfo(query.dtype).eps if query.dtype == torch.float32 else 0.025
        torch.testing.assert_close(result[0, queries].double(), expected, rtol=0, atol=tolerance)


def run(chunks, device, dtype, padding=0):
    entries, tokens = sum(keys for _, keys in chunks) + 50, sum(queries for queries, _ in chunks)
    keys, values = torch.randn(2, entries, KV_HEADS, SIZE, device=device, dtype=dtype)
    query = torch.randn(1, HEADS, tokens + padding, SIZE, device=device, dtype=dtype).transpose(
        1, 2
    )
    prompts = packed(chunks, entries, device)
    with prompts.as_current():
        result = prefill_attention.attend(query, keys, values, None, SCALE)
    assert result.is_contiguous()
    assert_exact(result, query, keys, values, prompts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("chunks", [[(7, 7)], [(1, 1), (1, 40)], [(130, 300), (33, 33), (1, 17)]])
def test_unequal_chunks(device, chunks, padding, dtype):
    run(chunks, device, dtype, padding)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [1, 2, 33, 200, 300])
def test_a_sliding_layer_reads_only_the_pages_in_its_window(monkeypatch, device, window, dtype):
    monkeypatch.setattr(causal_attention, "_WINDOW_QUERIES", 50)
    prompts = packed([(130, 300), (33, 33), (1, 17), (2, 250)], 40 * BLOCK_SIZE, device)
    keys, values = torch.randn(2, 40 * BLOCK_SIZE, KV_HEADS, SIZE, device=device, dtype=dtype)
    query = torch.randn(1, 170, HEADS, SIZE, device=device, dtype=dtype)
    page_table, paged = torch.randperm(40, device=device), torch.full_like(keys, torch.nan)
    paged = [paged, paged.clone()]
    for queries, seen in prompts.spans():
        own = prompts.key_entries[seen][-(queries.stop - queries.start + window - 1) :]
        places = page_table[own // BLOCK_SIZE] * BLOCK_SIZE + own % BLOCK_SIZE
        paged[0][places], paged[1][places] = keys[own], values[own]
    with prompts.as_current():
        result = prefill_attention.attend(query, *paged, None, SCALE, window, page_table)
    assert_exact(result, query, keys, values, prompts, window)
    narrowed = prompts.within(window, page_table)
    assert narrowed.device_bounds.tolist() == [narrowed.query_bounds, narrowed.key_bounds]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunks_gather_a_bounded_number_of_keys_at_a_time(monkeypatch, device, dtype):
    key_bytes, sizes, attend = (
        2 * KV_HEADS * SIZE * dtype.itemsize,
        [],
        prefill_attention._attend_group,
    )

    def note_size(*args):
        sizes.append(len(args[-1].key_entries))
        return attend(*args)

    monkeypatch.setattr(prefill_attention, "_GROUP_BYTES", 100 * key_bytes)
    monkeypatch.setattr(prefill_attention, "_attend_group", note_size)
    run([(9, 150), (3, 50), (1, 50), (2, 60), (5, 30), (1, 11)], device, dtype, padding=3)
    assert sizes == [150, 100, 90, 11]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "chunks", [[(4096, 4096)], [(2100, 2100 + 7200)], [(4500, 4600), (300, 300), (1, 90)]]
)
def test_long_chunks_go_to_cudnn_in_parts(monkeypatch, chunks):
    calls, with_cudnn = [], causal_attention.with_cudnn
    monkeypatch.setattr(
        causal_attention, "with_cudnn", lambda *a: calls.append(0) or with_cudnn(*a)
    )
    run(chunks, "cuda", torch.bfloat16)
    assert len(calls) == (torch.cuda.get_device_capability()[0] >= 9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_latents_are_expanded(device, dtype):
    rank, rotated_size, plain_size, value_size = 24, 16, 32, 40
    latents, rotated = (
        torch.randn(99, 1, n, device=device, dtype=dtype) for n in (rank, rotated_size)
    )
    up = torch.randn(HEADS * (plain_size + value_size), rank, device=device, dtype=dtype) / 6
    query = torch.randn(1, 21, HEADS, plain_size + rotated_size, device=device, dtype=dtype)
    prompts = packed([(20, 50), (1, 9)], 99, device)
    with prompts.as_current():
        result = prefill_attention.attend(query, latents, rotated, up, SCALE)
    plain, values = (latents @ up.T).view(99, HEADS, -1).split([plain_size, value_size], -1)
    assert_exact(
        result, query, torch.cat([plain, rotated.expand(-1, HEADS, -1)], -1), values, prompts
    )


@pytest.mark.cuda
def test_a_graph_is_split_at_attention_and_serves_other_lengths():
    keys, values = torch.randn(2, 400, KV_HEADS, SIZE, device="cuda", dtype=torch.bfloat16)
    query = torch.randn(1, 64, HEADS, SIZE, device="cuda", dtype=torch.bfloat16)

    def layer():
        return prefill_attention.attend(-query, keys, values, None, SCALE) * 1

    graph, result = cuda_graphs.of_current_stream(0).capture(layer, (), cuda_graphs.Pool())
    assert len(graph.pieces) == 3
    for chunks in ([(64, 64)], [(30, 200), (9, 9)]):
        prompts = packed(chunks, 400, "cuda")
        with prompts.as_current():
            graph.replay()
        assert_exact(result, -query, keys, values, prompts)
