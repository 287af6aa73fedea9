// The least that a kernel over some bytes can do is to read them once. Only the benchmarks need
// this floor, so benchmarks/timing.py compiles it, and it is no part of the extension.
#include <cstdint>

namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 4;
constexpr uint32_t kUnlikelyDigest = 0x9e3779b9u;

template <bool kEvictFirst>
__global__ void __launch_bounds__(kThreads)
    read_floor_kernel(const uint4* data, int64_t vectors, uint32_t* sink) {
  constexpr int64_t kVectorsPerBlock = kThreads * kLoadsInFlight;
  uint32_t digest = 0;
  for (int64_t first = blockIdx.x * kVectorsPerBlock + threadIdx.x; first < vectors;
       first += gridDim.x * kVectorsPerBlock) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int64_t index = first + load * kThreads;
      if (index < vectors) loaded[load] = kEvictFirst ? __ldcs(data + index) : __ldg(data + index);
    }
#pragma unroll
    for (const uint4& vector : loaded) digest ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  // A store that may happen keeps the loads alive.
  if (digest == kUnlikelyDigest) *sink = digest;
}

}  // namespace

// Reads the whole 16-byte vectors of `data`. Returns the launch's error message, or null.
extern "C" const char* read_floor(int device, cudaStream_t stream, const uint4* data, int64_t bytes,
                                  int blocks, bool evict_first, uint32_t* sink) {
  const auto kernel = evict_first ? read_floor_kernel<true> : read_floor_kernel<false>;
  if (cudaSetDevice(device) == cudaSuccess)
    kernel<<<blocks, kThreads, 0, stream>>>(data, bytes / sizeof(uint4), sink);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
