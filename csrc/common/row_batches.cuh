// A block reads one row in batches, each thread with several loads in flight.
#pragma once

namespace mtp {

constexpr int kRowThreads = 256;
constexpr int kRowLoads = 4;
constexpr int kRowBatch = kRowThreads * kRowLoads;

// Calls use(slot, index) for this thread's indices below `end`, among the kRowBatch from `first`.
template <typename Use>
__device__ void for_each_in_batch(int first, int end, Use use) {
#pragma unroll
  for (int slot = 0; slot < kRowLoads; ++slot) {
    const int index = first + slot * kRowThreads + threadIdx.x;
    if (index < end) use(slot, index);
  }
}

}  // namespace mtp
