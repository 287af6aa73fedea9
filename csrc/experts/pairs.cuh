// What the kernels for experts agree on: the rows of their results, and how the gate rounds.
#pragma once

#include "common/activation.cuh"
#include "common/ids.cuh"
#include "experts/experts.h"

namespace mtp {

__host__ __device__ inline int pair_count(const Choices& choices) {
  return choices.tokens * choices.top_k;
}

__device__ inline int token_of(const Choices& choices, int result_row) {
  const int pairs = pair_count(choices);
  return result_row < pairs ? result_row / choices.top_k : result_row - pairs;
}

// An expert of -1 is the shared one.
__device__ inline StreamedWeight weight_of(const ExpertWeights& weights, int expert, int rows) {
  if (expert < 0) return {weights.shared, weights.shared_pitch_bytes, rows};
  return {weights.data + expert * weights.expert_bytes, weights.pitch_bytes, rows};
}

// Rounds wherever a model's own ops do.
template <typename T>
__device__ T gated(Activation activation, float gate, float up) {
  return static_cast<T>(round_to<T>(activated(activation, round_to<T>(gate))) * round_to<T>(up));
}

}  // namespace mtp
