// The host side of the tree kernels. A tree is a row of parents, where node 0 is the root. Any
// other node is present if its parent comes before it and is present.
#pragma once

#include "kernels.h"

namespace mtp {

// This is mirrored in mtp_ops/ops/tree/tree_arguments.py.
constexpr int kMaxNodes = 1024;
constexpr int kMaxBranching = 64;
constexpr int kMaxPool = 4096;

// Fills fp32 and int64 [rows, k]. Both of these take scratch of accept_scratch_bytes.
void topk_logprobs(const CudaStream& stream, const Values& logits, int k, Address logprobs,
                   Address ids, Address scratch);

// As in Sampling, each setting is an optional array or else a value.
struct Typical {
  Address alphas;
  float alpha;
  Address thresholds;
  float threshold;
};

// The uniforms are a column. Each `request_rows` rows share their settings.
void sample_targets(const CudaStream& stream, const Values& logits, const Sampling& sampling,
                    const Typical& typical, int request_rows, Address tokens, Address scratch);

// `mask` is int32 [requests, nodes, words].
void tree_mask(const CudaStream& stream, const Ids& parents, const Ids& depths, Address mask);

// What is accepted of each request's tree.
struct Paths {
  Ids tokens;  // [requests, depth + 1]
  Ids nodes;
  Ids counts;
};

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

struct DraftInputs {
  Ids input_ids;
  Ids seq_lens;
  Ids past_lens;
  Paths accepted;
  Ids next_chunk_tokens;  // optional
  int64_t contexts;
  // The rest are results.
  Ids ids;
  Ids hidden_rows;
  Ids positions;
  Ids last_rows;
};

void draft_inputs(const CudaStream& stream, const DraftInputs& inputs);

// A cache is [blocks, block size, heads, units], with strides in bytes. A slot is a request's only
// block.
struct CacheLayout {
  int64_t blocks;
  int64_t block_size;
  int64_t heads;
  int64_t units;
  int64_t block_stride;
  int64_t entry_stride;
  int64_t head_stride;
  int64_t unit_stride;
  int64_t unit_bytes;  // 1, 2, 4, 8 or 16
};

void cache_compact(const CudaStream& stream, const std::vector<Address>& caches,
                   const std::vector<CacheLayout>& layouts, const Ids& table, const Ids& past_lens,
                   const Ids& nodes);

}  // namespace mtp
