// Element types, 16-byte vectors and small integer helpers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels.h"

namespace mtp {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;
constexpr int kVectorBytes = 16;

template <typename T>
constexpr int kVectorSize = kVectorBytes / sizeof(T);

template <typename T, int kSize>
struct alignas(sizeof(T) * kSize < kVectorBytes ? sizeof(T) * kSize : kVectorBytes) Pack {
  T item[kSize];
};

template <typename Int>
__host__ __device__ constexpr Int ceil_div(Int value, Int divisor) {
  return value / divisor + (value % divisor != 0);
}

template <typename T>
__host__ __device__ T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

template <typename T>
__device__ float round_to(float value) {
  return static_cast<float>(static_cast<T>(value));
}

// Calls `body` with a value of the element type.
template <typename Body>
void dispatch_dtype(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat16:
      return body(__half{});
    case DType::kBFloat16:
      return body(__nv_bfloat16{});
  }
}

}  // namespace mtp
