// The hash that tells whether a weight's row is still the one that its copy was made from.
// mtp_ops/ops/screening/row_hashes.py has the same arithmetic in PyTorch.
#pragma once

#include "common/numeric.cuh"

namespace mtp::screen {

// The sum of a row's words, each times a factor for its place. Threads may add in any order.
using HashSum = unsigned long long;

// The factor differs for each word of a row, and is never zero.
__device__ inline int32_t factor_of(uint32_t word) {
  const uint32_t spread = (word + 1) * 0x2c1b3c6du;
  return (spread ^ spread >> 15) * 0x297a2d39u;
}

// Returns the share of the row's vector number `at`.
template <typename T>
__device__ HashSum hash_share(const Pack<T, kVectorSize<T>>& vector, int at) {
  constexpr int kWords = kVectorSize<uint32_t>;
  HashSum sum = 0;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    sum += int64_t{static_cast<int32_t>(vector.words[i])} * factor_of(at * kWords + i);
  }
  return sum;
}

__device__ inline uint32_t hash_of(HashSum sum) { return sum ^ sum >> 32; }

}  // namespace mtp::screen
