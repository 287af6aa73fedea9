// A barrier for the blocks of a cluster that read each other's shared memory.
#pragma once

#include <cooperative_groups.h>

namespace mtp {

// Orders only each block's use of its own shared memory, and so does not wait for a fence across
// the whole device. Before Hopper a block is alone.
__device__ inline void publish_to_cluster() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
#elif __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#else
  __syncthreads();
#endif
}

}  // namespace mtp
