// A cluster's blocks send keys to its first block. The keys count themselves in as they land, which
// is quicker than a barrier that waits for every store.
#pragma once

#include <cuda/ptx>

#include "common/argmax_key.cuh"
#include "topk/row_cluster.cuh"

namespace mtp::topk {

// This lies in shared memory, and is used once.
template <int kCapacity>
struct Mailbox {
  ArgmaxKey keys[kCapacity];
  uint64_t landed;

  // One thread calls this, before the cluster's first barrier.
  __device__ void open(const Cluster& cluster) {
#if __CUDA_ARCH__ >= 900
    if (cluster.size == 1) return;
    cuda::ptx::mbarrier_init(&landed, 1);
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
#endif
  }

  __device__ void send(const Cluster& cluster, int place, ArgmaxKey key) {
#if __CUDA_ARCH__ >= 900
    if (cluster.size > 1) {
      const auto cluster = cooperative_groups::this_cluster();
      return cuda::ptx::st_async(
          reinterpret_cast<uint64_t*>(cluster.map_shared_rank(keys + place, 0)), uint64_t{key},
          cluster.map_shared_rank(&landed, 0));
    }
#endif
    keys[place] = key;
  }

  // The first block calls this, after a barrier of its own.
  __device__ void await(const Cluster& cluster, int count) {
#if __CUDA_ARCH__ >= 900
    namespace ptx = cuda::ptx;
    if (cluster.size == 1) return;
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &landed,
                                     static_cast<uint32_t>(count * sizeof(ArgmaxKey)));
    }
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &landed, 0)) {
    }
#endif
  }
};

}  // namespace mtp::topk
