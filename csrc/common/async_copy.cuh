// Shared memory by its 32-bit addresses, and copies of 16 bytes into it that need no register.
#pragma once

#include "common/numeric.cuh"

namespace mtp {

__device__ inline uint32_t shared_address(const void* location) {
  return __cvta_generic_to_shared(location);
}

// nvcc 13.0 can hang on the same loads when they go through __cvta_shared_to_generic.
template <typename Value>
__device__ Value load_shared(uint32_t address) {
  uint32_t words[ceil_div(sizeof(Value), sizeof(uint32_t))];
  if constexpr (sizeof(Value) == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(words[0]) : "r"(address));
  } else if constexpr (sizeof(Value) == 4) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[0]) : "r"(address));
  } else if constexpr (sizeof(Value) == 8) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address));
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(Value) / sizeof(uint32_t); i += kQuad) {
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "r"(address + i * 4));
    }
  }
  Value value;
  memcpy(&value, words, sizeof(Value));
  return value;
}

// This takes no policy, with which ptxas 13.0 can emit an illegal instruction for sm_90.
__device__ inline void copy_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source)
               : "memory");
}

// Without `present`, this writes zeros and reads nothing.
__device__ inline void copy_or_clear_async(uint32_t destination, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(present ? kVectorBytes : 0)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest few commits.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Waits for the oldest commit in a pipeline of 2 to 4 stages, all but one of which are in flight.
__device__ inline void await_oldest_copies(int stages) {
  await_copies<2>();
  if (stages < 4) await_copies<1>();
  if (stages < 3) await_copies<0>();
}

}  // namespace mtp
