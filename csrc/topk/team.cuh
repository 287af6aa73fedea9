// The blocks that share a row: a cluster, or one block alone.
#pragma once

#include <cooperative_groups.h>

#include "common/warp.cuh"

namespace mtp::topk {

constexpr int kMaxBlocks = 16;

// Rounded down. A real division would take some twenty instructions.
__device__ inline int over_power_of_two(int value, int divisor) {
  return value >> (__ffs(divisor) - 1);
}

struct Team {
  int size;
  int rank;

  __device__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  // For a cluster: a barrier that orders only each block's use of its own shared memory, and so
  // does not wait for a fence across the whole device.
  __device__ void publish() const {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;"
        "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
            : "memory");
#else
    sync();
#endif
  }

  // The same place in another block's shared memory.
  template <typename T>
  __device__ T* in_block(int block, T* own) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return cooperative_groups::this_cluster().map_shared_rank(own, block);
#endif
    return own;
  }
};

}  // namespace mtp::topk
