// Asks the driver whether this build can run, without running anything.
#include <cuda_runtime.h>

#include "kernels.h"

namespace mtp {
namespace {

// Compiled for the same architectures as every other kernel.
__global__ void probe_kernel() {}

}  // namespace

const char* load_error(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // so that the next call does not report it again
  return cudaGetErrorName(status);
}

int runtime_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

}  // namespace mtp
