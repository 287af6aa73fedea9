// The host side of the tree kernels. A tree is a row of parents, where node 0 is the root. Any
// other node is present if its parent comes before it and is present.
#pragma once

#include "kernels.h"

namespace mtp {

// This is mirrored in mtp_ops/ops/tree/tree_arguments.py.
constexpr int kMaxNodes = 1024;
constexpr int kMaxBranching = 64;
constexpr int kMaxPool = 4096;

// Fills fp32 and int64 [rows, k]. This takes scratch of accept_scratch_bytes.
void topk_logprobs(const CudaStream& stream, const Values& logits, int k, Address logprobs,
                   Address ids, Address scratch);

// `mask` is int32 [requests, nodes, words].
void tree_mask(const CudaStream& stream, const Ids& parents, const Ids& depths, Address mask);

void tree_accept(const CudaStream& stream, const Ids& targets, const Ids& tokens,
                 const Ids& parents, const Paths& paths);

// Candidates, [requests, entries]. Entry e has id e + 1, and the root has id 0.
struct Pool {
  Ids tokens;
  Ids parents;
  Values scores;
};

// The nodes of one level that are drafted from, [requests, nodes].
struct Frontier {
  Ids ids;
  Values scores;
  Address mask;  // int32 [requests, nodes, mask_words]
};

struct Growth {
  Values logprobs;  // [requests, frontier nodes * k]
  Ids tokens;
  Frontier frontier;
  Pool earlier;    // may have no entries
  int first_id;    // of the new entries
  int first_node;  // of the next frontier, in the mask
  int mask_words;
  // The rest are results, with fp32 scores.
  Pool pool;
  Frontier next;
  Ids next_tokens;
  Ids parent_rows;
};

void tree_grow(const CudaStream& stream, const Growth& growth);
void tree_prune(const CudaStream& stream, const Ids& root_tokens, const Pool& pool,
                const Ids& tokens, const Ids& parents);

}  // namespace mtp
