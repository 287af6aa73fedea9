// Asks the driver whether this build can run, without running anything.
#include <cuda_runtime.h>

#include "common/device.h"
#include "kernels.h"

namespace mtp {
namespace {

// This is compiled for the same architectures as every other kernel.
__global__ void probe_kernel() {}

}  // namespace

const char* load_error(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe_kernel);
  return succeeded(status) ? nullptr : cudaGetErrorName(status);
}

int ptx_version(int device) {
  select_device(device);
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, probe_kernel), "load the kernels");
  return attributes.ptxVersion;
}

int runtime_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

}  // namespace mtp
