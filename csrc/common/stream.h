#pragma once

#include "common/error.h"
#include "kernels.h"

namespace mtp {

// Never destroyed. Non-blocking, or work on the default stream would spoil a capture on it.
inline Address create_stream(int device) {
  cudaStream_t stream;
  check_cuda(cudaSetDevice(device), "select the device");
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return reinterpret_cast<Address>(stream);
}

}  // namespace mtp
