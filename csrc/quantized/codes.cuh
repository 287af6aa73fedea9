// Turns a lane's 16 codes of one row into pairs of 16-bit floats, exactly and with no scale.
//
// A type of code has kBits, and pair<T>(words, index, zero_point). The value comes out too small by
// kBiasFactor, where a float's bits are only moved under the larger bias of fp16's exponent.
#pragma once

#include <cuda_fp8.h>

#include "common/numeric.cuh"

namespace mtp {

template <typename Pair>
__device__ Pair pair_from(uint32_t word) {
  Pair pair;
  memcpy(static_cast<void*>(&pair), &word, sizeof(word));
  return pair;
}

template <typename Pair>
__device__ uint32_t word_from(const Pair& pair) {
  uint32_t word;
  memcpy(&word, &pair, sizeof(word));
  return word;
}

// The compiler would spend two instructions on (word & mask) | others, since both are constants.
__device__ inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(others));
  return result;
}

struct Uint4 {
  static constexpr int kBits = 4;
  static constexpr float kBiasFactor = 1;
  static constexpr uint32_t kSymmetricZeroPoints = 0x0808;

  // With this exponent the last bit of a float is worth 1, so an integer can be set into it.
  template <typename T>
  static constexpr uint32_t kWholeNumbers =
      cuda::std::is_same_v<T, __half> ? 0x64006400 : 0x43004300;

  // Takes the row's byte of `both`, and returns what pair() subtracts.
  template <typename T>
  __device__ static uint32_t zero_point(uint32_t both, int row) {
    return __byte_perm(both, kWholeNumbers<T>, 0x5050 + row * 0x0101);
  }

  template <typename T>
  __device__ static PairOf<T> pair(const uint32_t* words, int index, uint32_t zero_point) {
    const uint32_t codes =
        mask_and_set(words[index / 4] >> index % 4 * kBits, 0x000f000f, kWholeNumbers<T>);
    return __hsub2(pair_from<PairOf<T>>(codes), pair_from<PairOf<T>>(zero_point));
  }
};

struct E4m3 {
  static constexpr int kBits = 8;
  static constexpr float kBiasFactor = 1 << 8;

  template <typename T>
  __device__ static __half2 pair(const uint32_t* words, int index, uint32_t) {
    // Each byte is extended by its sign, which __byte_perm cannot do.
    uint32_t extended;
    asm("prmt.b32 %0, %1, 0, %2;"
        : "=r"(extended)
        : "r"(words[index / 2]), "r"(index % 2 ? 0xb3a2 : 0x9180));
    return pair_from<__half2>(extended << 7 & 0xbf80bf80);
  }
};

// From sm_89 on, one instruction does that.
struct ConvertedE4m3 {
  static constexpr int kBits = 8;
  static constexpr float kBiasFactor = 1;

  template <typename T>
  __device__ static __half2 pair(const uint32_t* words, int index, uint32_t) {
    return __nv_cvt_fp8x2_to_halfraw2(words[index / 2] >> index % 2 * 16, __NV_E4M3);
  }
};

// For a kernel that is compiled for every GPU.
#if __CUDA_ARCH__ >= 890
struct NativeE4m3 : ConvertedE4m3 {};
#else
struct NativeE4m3 : E4m3 {};
#endif

struct E2m1 {
  static constexpr int kBits = 4;
  static constexpr float kBiasFactor = 1 << 14;

  template <typename T>
  __device__ static __half2 pair(const uint32_t* words, int index, uint32_t) {
    const uint32_t on_top = words[index / 4] << (3 - index % 4) * kBits;
    return pair_from<__half2>(mask_and_set(on_top, 0x80008000, on_top >> 3 & 0x0e000e00));
  }
};

}  // namespace mtp
