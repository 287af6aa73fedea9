"""Windows and two-way blocks over a paged cache, against attention with a mask written out."""

import pytest
import torch

from mtp_ops import tree_mask
from mtp_ops.layers.attention import AttentionState
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, AttentionMetadata
from mtp_ops.layers.spans import Span
from mtp_ops.ops.attention.visibility import TreeMask

# The step begins at these positions, on both sides of the cache's blocks. The last row pads.
FIRSTS, WIDTH = [0, 3, 15, 16, 47, 200, 347, -1], 25
KINDS = [(torch.float32, 8), (torch.bfloat16, 64)]  # A GPU has a kernel for the second.


def check(device, kind, span, tokens, seen_by, parents=None):
    """`seen_by(first, token)` lists the positions that a token of the step should see."""
    (dtype, size), firsts = kind, torch.tensor(FIRSTS, device=device)
    table = 1 + torch.randperm(len(FIRSTS) * WIDTH, device=device).view(len(FIRSTS), WIDTH)
    entries = (table.numel() + 1) * BLOCK_SIZE
    keys, values = torch.randn(2, entries, 1, size, device=device).to(dtype)
    query = torch.randn(len(FIRSTS), tokens, 2, size, device=device).to(dtype)
    positions = (firsts[:, None] + torch.arange(tokens, device=device)).where(
        firsts[:, None] >= 0, -1
    )
    metadata = AttentionMetadata(positions, positions, table)
    if parents is not None:
        _, bits = tree_mask(torch.tensor([parents] * len(FIRSTS), device=device))
        metadata = metadata._replace(tree=TreeMask(bits, firsts))
    result = AttentionState(keys, values, metadata, span).attend(query, size**-0.5)

    places = metadata.entries_at(
        torch.arange(WIDTH * BLOCK_SIZE, device=device).expand(len(table), -1)
    )
    expected = torch.zeros_like(result, dtype=torch.float32)
    for row, first in enumerate(FIRSTS[:-1]):
        for token in range(tokens):
            own = places[row, seen_by(first, token)]
            scores = query[row, token].float() @ keys[own, 0].float().T * size**-0.5
            expected[row, token] = scores.softmax(1) @ values[own, 0].float()
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(result.float(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("tokens", [1, 5, 17])
@pytest.mark.parametrize("window", [None, 1, 3, 16, 17, 100, 399, 400])
@pytest.mark.many_cases
def test_blocks(device, window, tokens, causal, kind):
    def seen_by(first, token):
        own, end = first + token, first + (token + 1 if causal else tokens)
        return [place for place in range(end) if window is None or abs(own - place) < window]

    check(device, kind, Span(window, causal), tokens, seen_by)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parents", [[-1, 0, 0, 2, 1, 3, 3, 6], [-1, *[0] * 35, 1, 36, 2, 37]])
@pytest.mark.parametrize("window", [1, 2, 4, 16, 100])
@pytest.mark.many_cases
def test_a_window_counts_along_a_nodes_path(device, window, parents, kind):
    def seen_by(first, node):
        path = [node]
        while path[0]:
            path.insert(0, parents[path[0]])
        return [*range(first), *(first + each for each in path)][-window:]

    check(device, kind, Span(window), len(parents), seen_by, parents)


def test_a_window_reads_only_its_part_of_a_long_table():
    positions = torch.tensor([[9000, 9001]])
    metadata = AttentionMetadata(positions, positions, torch.arange(1000)[None])
    [table] = Span(30).apply(metadata).block_table.tolist()
    assert table == [560, 561, 562, 563]
