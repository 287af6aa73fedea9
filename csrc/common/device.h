// The host's calls about a device.
#pragma once

#include "common/error.h"
#include "kernels.h"

namespace mtp {

// Our runtime is linked statically, so it does not share torch's idea of the current device.
inline void select_device(int device) { check_cuda(cudaSetDevice(device), "select the device"); }

inline int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "read a property of the device");
  return value;
}

// The stream is never destroyed. It is non-blocking, or work on the default stream would spoil a
// capture on it.
inline Address create_stream(int device) {
  select_device(device);
  cudaStream_t stream;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return reinterpret_cast<Address>(stream);
}

}  // namespace mtp
