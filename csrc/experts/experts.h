// The host side of the kernels for a mixture of experts.
#pragma once

#include "gemm/register_stream/register_stream.h"

namespace mtp {

// Fills fp32 [tokens, rows] with the products of 16-bit activations and the router's weight. If
// there is a `shared_gate`, it is one more row. All rows are made of aligned 16-byte vectors.
void router_logits(const CudaStream& stream, DType dtype, const Matrix& activations,
                   const Matrix& weight, Address shared_gate, Address logits);

struct Routing {
  int experts;
  int top_k;
  bool is_softmax;  // or else a sigmoid
  Address bias;     // optional, fp32 [experts]; it counts for the choice alone
  int groups;
  int top_groups;
  bool normalizes;
  float scale;
};

// Fills int32 [tokens, top_k] and fp32 [tokens, top_k]. A logit past the experts' is the shared
// expert's, and adds a column of weights. A softmax's logits and weights are rounded to `dtype`.
void choose_experts(const CudaStream& stream, DType dtype, const Matrix& logits,
                    const Routing& routing, Address ids, Address weights);

// A pair is one of a token's choices. Results have a row for each pair, and then one for each
// token if there is a shared expert.
struct Choices {
  Address ids;  // int32 [tokens, top_k]; the row of a pair with no such expert is not written
  int tokens;
  int top_k;
  int experts;
  bool has_shared;
};

// A pitch goes from row to row, or for records from tile to tile.
struct ExpertWeights {
  Address data;
  int64_t expert_bytes;
  int64_t pitch_bytes;
  Address shared;
  int64_t shared_pitch_bytes;
};

// With one weight, the activations have the rows that the result has. With two, they have one for
// each token, and the result is activation(first) * second. All rows are contiguous.
struct GroupedProducts {
  DType dtype;
  Matrix activations;
  Choices choices;
  std::vector<ExpertWeights> weights;
  Activation activation;
  int rows;  // of an expert's weight
  Address output;
};

// mtp_ops/ops/experts/grouped_planning.py makes the first three choices.
struct GroupedPlan {
  int warps;
  int pipeline_bytes;  // of shared memory
  // The experts with the most tokens get the first blocks. This takes up to 4096 pairs.
  bool busiest_first;
  // The launch before has waited for all earlier work, and writes neither the ids nor the weights.
  bool starts_early;
};

// These two take rows that are made of aligned 16-byte vectors.
void grouped_linear(const CudaStream& stream, const GroupedProducts& products,
                    const GroupedPlan& plan);
void quantized_grouped_linear(const CudaStream& stream, const GroupedProducts& products,
                              const GroupedPlan& plan, const RecordLayout& layout);
// This takes any dtype and alignment, and reads an expert again for each pair.
void scalar_grouped_linear(const CudaStream& stream, const GroupedProducts& products);

// Adds up each token's results [pairs, columns] in the order of its choices, and then its row of
// `shared`. `weights` is fp32, and may have a column for the shared expert. `places` is optional:
// it is int32, and has each pair's row.
void sum_experts(const CudaStream& stream, DType dtype, const Choices& choices,
                 const Matrix& results, Address places, Address shared, const Matrix& weights,
                 Address output);

}  // namespace mtp
