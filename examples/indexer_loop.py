"""A decode loop of DeepSeek V4's indexer.

The keys and queries are random, and each query is close to the one before, as in real text.
"""

import argparse

import torch

import mtp_ops

K, NEXT_N, RATIO = 512, 2, 4  # NEXT_N is one token and its drafts; RATIO tokens share a column
CAPACITY, HEAD_SIZE = 262144 + 8, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
device = parser.parse_args().device

torch.manual_seed(0)
seq_lens = torch.tensor([1048576, 90000, 100], dtype=torch.int32, device=device)
keys = torch.randn(len(seq_lens), CAPACITY, HEAD_SIZE, device=device)
queries = torch.randn(len(seq_lens), NEXT_N, HEAD_SIZE, device=device)
before = torch.full((K,), -1, dtype=torch.int32, device=device)

for step in range(4):
    seq_lens += NEXT_N
    queries += 0.1 * torch.randn_like(queries)
    logits = (queries @ keys.mT).flatten(0, 1)  # columns past a row's length are ignored
    columns = mtp_ops.indexer_topk(logits, seq_lens, K, next_n=NEXT_N, compress_ratio=RATIO)

    newest, scores = columns[NEXT_N - 1], logits[NEXT_N - 1, : seq_lens[0] // RATIO]  # of request 0
    is_exact = torch.equal(scores[newest].sort(descending=True).values, scores.topk(K).values)
    kept = torch.isin(newest, before).float().mean()
    print(f"step {step}: {kept:.0%} were chosen before; scores are torch.topk's: {is_exact}")
    before = newest
