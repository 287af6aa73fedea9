// Eager's argmax as an integer maximum, which gives one answer in any order of reduction.
#pragma once

#include "common/numeric.cuh"

namespace mtp {

// A value's rank above the complement of its index. Zero loses to every real key.
using ArgmaxKey = unsigned long long;

template <typename T>
struct FloatBits {
  using Raw = cuda::std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  static constexpr uint32_t kSign = 1u << (8 * sizeof(T) - 1);
  static constexpr uint32_t kInfinity = sizeof(T) == 4                    ? 0x7f800000u
                                        : cuda::std::is_same_v<T, __half> ? 0x7c00u
                                                                          : 0x7f80u;
};

// A rank orders like the value, with -0 equal to +0 and all NaNs equal and above +inf. It is never
// zero.
template <typename T>
__device__ uint32_t rank_of(T value) {
  using Bits = FloatBits<T>;
  const uint32_t raw = cuda::std::bit_cast<typename Bits::Raw>(value);
  const uint32_t magnitude = raw & (Bits::kSign - 1);
  if (magnitude > Bits::kInfinity) return Bits::kSign | (Bits::kSign - 1);
  return raw & Bits::kSign ? Bits::kSign - magnitude : Bits::kSign + magnitude;
}

// The ranks of two values rounded to a 16-bit type, the first in the low half. A conversion gives
// only the positive NaN with all bits set, whose rank is already the highest.
template <typename T>
__device__ uint32_t rank_pair(float2 values) {
  uint32_t raw;
  if constexpr (cuda::std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(raw) : "f"(values.y), "f"(values.x));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(raw) : "f"(values.y), "f"(values.x));
  }
  const uint32_t negative = raw >> 15 & 0x00010001;
  return (raw ^ (negative * 0x7fff | 0x80008000)) + negative;
}

template <typename T>
__device__ typename FloatBits<T>::Raw bits_of_rank(uint32_t rank) {
  constexpr uint32_t kSign = FloatBits<T>::kSign;
  return rank >= kSign ? rank - kSign : kSign | (kSign - rank);
}

__device__ inline float float_of_rank(uint32_t rank) {
  return __uint_as_float(bits_of_rank<float>(rank));
}

__device__ inline ArgmaxKey make_key(uint32_t rank, uint32_t index) {
  return static_cast<ArgmaxKey>(rank) << 32 | ~index;
}

__device__ inline uint32_t index_of(ArgmaxKey key) { return ~static_cast<uint32_t>(key); }

// Stores the key's index in tokens[row] and, if `values` is present, its value in values[row].
template <typename T>
__device__ void store_winner(ArgmaxKey key, int64_t row, Address tokens, Address values) {
  pointer<int64_t>(tokens)[row] = index_of(key);
  if (values) pointer<typename FloatBits<T>::Raw>(values)[row] = bits_of_rank<T>(key >> 32);
}

}  // namespace mtp
