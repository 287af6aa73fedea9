// Reductions that leave their result in every lane, and kernels with a warp for each item.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"

namespace mtp {

constexpr int kItemWarps = 4;
constexpr int kItemThreads = kItemWarps * kWarpSize;

inline LaunchShape warp_for_each(int64_t items) {
  return {dim3(ceil_div<int64_t>(items, kItemWarps)), kItemThreads};
}

__device__ inline int64_t warp_item() {
  return int64_t{blockIdx.x} * kItemWarps + threadIdx.x / kWarpSize;
}

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

// These reduce over each aligned group of kLanes lanes.
template <int kLanes = kWarpSize, typename T>
__device__ T warp_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kFullWarp, value, step);
  return value;
}

template <int kLanes = kWarpSize, typename T>
__device__ T warp_max(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = max(value, __shfl_xor_sync(kFullWarp, value, step));
  }
  return value;
}

// This is one instruction, whose results below the normal range become zero.
__device__ inline float fast_exp2(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

constexpr float kLog2E = 1.4426950408889634f;

}  // namespace mtp
