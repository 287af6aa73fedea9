// Keeps the best entries of a pool, in their own order.
#pragma once

#include "common/values.cuh"
#include "tree/links.cuh"
#include "tree/ranking.cuh"

namespace mtp {

// Up to this many keys, comparing all pairs is quicker than a barrier for each bit.
constexpr int kMostCompared = 128;

// A whole block finds a threshold that `wanted` of the distinct keys reach, or 0 if there are
// fewer.
__device__ inline ArgmaxKey bisect(const ArgmaxKey* keys, int count, int wanted) {
  const ArgmaxKey own = threadIdx.x < count ? keys[threadIdx.x] : 0;
  ArgmaxKey bar = 0;
  for (ArgmaxKey bit = ArgmaxKey{1} << 63; bit; bit >>= 1) {
    const ArgmaxKey trial = bar | bit;
    int reaching = __syncthreads_count(own >= trial);
#pragma unroll 1
    for (int first = blockDim.x; first < count; first += blockDim.x) {
      const int entry = first + threadIdx.x;
      reaching += __syncthreads_count(entry < count && keys[entry] >= trial);
    }
    if (reaching >= wanted) bar = trial;
    if (reaching == wanted) break;
  }
  return bar;
}

// A whole block sets bit e of `kept` if keys[e] is among the `wanted` best. Key 0 never is.
__device__ inline void mark_best(const ArgmaxKey* keys, int count, int wanted, uint32_t* kept) {
  const bool bisects = count > kMostCompared && wanted > 0;
  const ArgmaxKey bar = bisects ? bisect(keys, count, wanted) : 0;
  for (int entry = threadIdx.x; entry - lane() < count; entry += blockDim.x) {
    const ArgmaxKey key = entry < count ? keys[entry] : 0;
    const bool is_best = key && (bisects ? key >= bar : keys_above(key, keys, count) < wanted);
    const uint32_t bits = __ballot_sync(kFullWarp, is_best);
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
