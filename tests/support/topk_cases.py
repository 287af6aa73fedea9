"""The top-k benchmark's scores, and a plain statement of the result."""

import math
import runpy
from types import SimpleNamespace

import pytest
import torch
from repository import ROOT

rows = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/topk_rows.py")))
LAWS = [*rows.REALISTIC, *rows.HARD]


@pytest.fixture(autouse=True)
def marked_blanks():
    """torch then fills new tensors, so an earlier result cannot hide an unwritten slot."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def with_plateau(scores, k, width):
    """Its last columns tie just under the cut of the others, and so flood one block's list."""
    plateau = scores[:, :-width].topk(k + k // 8).values[:, -1:]
    return torch.cat([scores[:, :-width], plateau.expand(-1, width)], 1)


def lengths_of(seq_lens, width, next_n=1, compress_ratio=1):
    return [
        min(max((tokens - next_n + token + 1) // compress_ratio, 0), width)
        for tokens in seq_lens
        for token in range(next_n)
    ]


def stable_best(scores, k):
    return scores.cpu().sort(descending=True, stable=True).indices[..., :k]


def spoil_tails(scores, lengths):
    for index, (row, length) in enumerate(zip(scores, lengths, strict=True)):
        row[length:] = (math.nan, math.inf, 6e4)[index % 3]
    return scores


def check(scores, lengths, columns, deterministic=False):
    k = columns.shape[1]
    assert columns.dtype == torch.int32
    for row, length, found in zip(scores.cpu(), lengths, columns.cpu(), strict=True):
        if length <= k:
            assert found.tolist() == [*range(length), *[-1] * (k - length)]
        elif k:
            rows.check(row[None, :length], found[None])
            if deterministic:
                assert torch.equal(found.long(), stable_best(row[:length], k).sort().values)
