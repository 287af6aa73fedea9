// Keeps the best entries of a pool, in their own order.
#pragma once

#include "accept/spans.cuh"
#include "tree/links.cuh"
#include "tree/ranking.cuh"

namespace mtp {

// By a whole block: sets bit e of `kept` if keys[e] is among the `wanted` best. Key 0 never is.
__device__ inline void mark_best(const ArgmaxKey* keys, int count, int wanted, uint32_t* kept) {
  for (int entry = threadIdx.x; entry - lane() < count; entry += blockDim.x) {
    const ArgmaxKey key = entry < count ? keys[entry] : 0;
    const uint32_t bits = __ballot_sync(kFullWarp, key && keys_above(key, keys, count) < wanted);
    if (lane() == 0) kept[entry / kWarpSize] = bits;
  }
  __syncthreads();
}

__device__ inline bool is_marked(const uint32_t* kept, int entry) {
  return kept[entry / kWarpSize] >> entry % kWarpSize & 1;
}

__device__ inline int marked_before(const uint32_t* kept, int end) {
  int count = 0;
  for (int word = 0; word < end / kWarpSize; ++word) count += __popc(kept[word]);
  const int rest = end % kWarpSize;
  return rest ? count + __popc(kept[end / kWarpSize] << (kWarpSize - rest)) : count;
}

}  // namespace mtp
