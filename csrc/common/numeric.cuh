// Element types, 16-byte vectors and small integer helpers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/bit>
#include <cuda/std/type_traits>

#include "common/error.h"
#include "kernels.h"

namespace mtp {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;
constexpr int kVectorBytes = 16;

template <typename T>
constexpr int kVectorSize = kVectorBytes / sizeof(T);

// Values that move with one instruction. They are held as whole words, or the compiler would give
// each 16-bit value a register and wait for every load before it starts the next.
template <typename T, int kSize>
struct alignas(sizeof(T) * kSize < kVectorBytes ? sizeof(T) * kSize : kVectorBytes) Pack {
  using Word = cuda::std::conditional_t<sizeof(T) * kSize == 2, uint16_t, uint32_t>;
  Word words[sizeof(T) * kSize / sizeof(Word)];

  __device__ T get(int index) const {
    T value;
    memcpy(static_cast<void*>(&value), reinterpret_cast<const char*>(words) + index * sizeof(T),
           sizeof(T));
    return value;
  }
  __device__ void set(int index, T value) {
    memcpy(reinterpret_cast<char*>(words) + index * sizeof(T), &value, sizeof(T));
  }
};

template <typename T>
using PairOf = cuda::std::conditional_t<cuda::std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// Four 32-bit values fill a vector.
constexpr int kQuad = kVectorSize<float>;
using Quad = Pack<float, kQuad>;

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

template <typename Body>
void dispatch_16_bits(DType dtype, Body&& body) {
  require(dtype != DType::kFloat32, "this kernel takes 16-bit values");
  dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

}  // namespace mtp
