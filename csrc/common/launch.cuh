// Kernel launches, and both sides of programmatic dependent launch.
#pragma once

#include "common/device.h"
#include "kernels.h"

namespace mtp {

// Returns once the launch before this one has ended and its writes are visible. Loads that must
// follow it go through plain pointers: the compiler may move read-only (__ldg) loads above it.
__device__ inline void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next launch may start once every block has said so or ended.
__device__ inline void release_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  dim3 cluster = {};
};

// This always asks for the device's limit, so that threads with different needs cannot undo each
// other's request.
template <typename Kernel>
int allow_all_shared_memory(int device, Kernel kernel) {
  const int limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
             "raise the shared-memory limit");
  return limit;
}

// With another split of L1, a kernel with a large pipeline could not start on the same
// multiprocessor.
template <typename Kernel>
void leave_room_for_a_pipeline(int device, Kernel kernel) {
  select_device(device);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared),
             "set the shared-memory carve-out");
}

inline cudaLaunchAttribute cluster_attribute(dim3 blocks) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {blocks.x, blocks.y, 1};
  return attribute;
}

// Returns how many clusters the device runs at once, if each block takes a whole multiprocessor.
// There are none if the driver refuses the size, as it may on a slice of a GPU.
template <typename Kernel>
int resident_clusters_of(int device, Kernel kernel, int blocks, int threads) {
  select_device(device);
  const size_t shared_bytes = allow_all_shared_memory(device, kernel);
  cudaLaunchAttribute cluster = cluster_attribute(blocks);
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared_bytes, nullptr, &cluster, 1};
  int clusters = 0;
  return succeeded(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config)) ? clusters : 0;
}

template <typename... Params, typename... Args>
void launch(const CudaStream& stream, const LaunchShape& shape, void (*kernel)(Params...),
            const Args&... args) {
  select_device(stream.device);
  if (shape.shared_bytes > 0) allow_all_shared_memory(stream.device, kernel);

  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (stream.overlap_launches) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster.x * shape.cluster.y > 1) attributes[count++] = cluster_attribute(shape.cluster);

  const cudaLaunchConfig_t config{shape.grid,
                                  dim3(shape.threads),
                                  static_cast<size_t>(shape.shared_bytes),
                                  reinterpret_cast<cudaStream_t>(stream.handle),
                                  attributes,
                                  count};
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...), "launch a kernel");
}

}  // namespace mtp
