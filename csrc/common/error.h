#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace mtp {

inline bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();  // so that the next call does not report it again
  return status == cudaSuccess;
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (succeeded(status)) return;
  throw std::runtime_error(std::string("mtp-ops could not ") + action + ": " +
                           cudaGetErrorString(status));
}

inline void require(bool condition, const char* broken_rule) {
  if (!condition) throw std::invalid_argument(std::string("mtp-ops: ") + broken_rule);
}

}  // namespace mtp
