// Picks the best of a few hundred distinct keys: each thread counts those that beat its own.
#pragma once

#include "common/argmax_key.cuh"

namespace mtp {

__device__ inline int keys_above(ArgmaxKey key, const ArgmaxKey* keys, int count) {
  int above = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) above += keys[i] > key;
  return above;
}

// A candidate that is NaN is as bad as can be.
__device__ inline float usable_score(float score) { return fmaxf(score, -INFINITY); }

}  // namespace mtp
