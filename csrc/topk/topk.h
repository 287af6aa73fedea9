// The host side of the top-k kernels. Among equal scores the lower column always wins.
#pragma once

#include "kernels.h"

namespace mtp {

constexpr int kMaxOrdered = 4096;  // mirrored in mtp_ops/ops/topk/selection.py

struct TopkRows {
  Values scores;  // with adjacent columns
  Ids seq_lens;   // without them, every column counts
  int next_n;
  int compress_ratio;
  int k;
  Address columns;  // the result, int32 [rows, k]
};

// mtp_ops/ops/topk/topk_plan.py chooses the plan.
struct TopkPlan {
  int threads;
  int pieces;  // of a row, each with a result of its own: [rows, pieces, k], from the piece's start
  int piece_columns;
  int blocks;          // that share a piece, as a cluster
  bool guesses;        // or else goes straight to the radix select
  int sampled_length;  // shorter rows are not sampled
  int spacing;         // a power of two: one vector in so many is sampled
  int capacity;        // for one block's candidates
  bool prefetches;     // the row, while its length is on the way
};

void indexer_topk(const CudaStream& stream, const TopkRows& rows, const TopkPlan& plan);

// Returns how many clusters of the largest blocks the device runs at once.
int topk_resident_clusters(int device, int blocks);

// Sorts each row's chosen `columns`: rising, or by score with the best first. -1 goes last.
// `ordered` may be `columns`. The optional `values` get the scores, laid out as `columns`.
void order_topk(const CudaStream& stream, const Values& scores, Address columns, bool by_score,
                const Ids& ordered, Address values);

}  // namespace mtp
