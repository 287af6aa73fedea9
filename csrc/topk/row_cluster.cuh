// The blocks of a thread-block cluster share a row. Before Hopper, a cluster is one block.
#pragma once

#include <cooperative_groups.h>

#include "common/cluster.cuh"
#include "common/warp.cuh"

namespace mtp::topk {

constexpr int kMaxBlocks = 16;

// This rounds down. A real division would take some twenty instructions.
__device__ inline int over_power_of_two(int value, int divisor) {
  return value >> (__ffs(divisor) - 1);
}

struct Cluster {
  int size;
  int rank;

  __device__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  // A block must outlive the others' reads of it. Each says when its own reads are over, and waits
  // for the rest before it ends.
  __device__ void stop_reading() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) __cluster_barrier_arrive_relaxed();
#endif
  }

  __device__ void await_readers() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) __cluster_barrier_wait();
#endif
  }

  // Reads the same place in another block's shared memory. Its address has 32 bits, where that from
  // cooperative groups takes several more instructions.
  __device__ static int read_in_block(int block, const int* own) {
    int value = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .u32 theirs; mapa.shared::cluster.u32 theirs, %1, %2;"
        "ld.shared::cluster.s32 %0, [theirs]; }"
        : "=r"(value)
        : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(own))), "r"(block)
        : "memory");
#endif
    return value;
  }
};

}  // namespace mtp::topk
