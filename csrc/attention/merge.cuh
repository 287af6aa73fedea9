// Merges the results of attention over several splits of the keys.
#pragma once

#include "common/warp.cuh"

namespace mtp {

constexpr int kMaxMergedSplits = 64;
constexpr int kMergeThreads = 128;
constexpr int kThreadParts = 4;  // partial results that one thread merges

struct Partials {
  int64_t rows;
  int splits;
  int dim;
  Address output;  // [rows, dim]
  float* sums;     // [rows, splits, dim]
  float2* stats;   // [rows, splits]: the top score and the sum of weights
};

inline Partials partials_in(Address scratch, int64_t rows, int splits, int dim, Address output) {
  float* sums = pointer<float>(scratch);
  return {rows, splits, dim, output, sums, reinterpret_cast<float2*>(sums + rows * splits * dim)};
}

// This gives zero for a row that has seen no key yet, so that its weights are 0 and not NaN.
__device__ inline float finite_or_zero(float top) { return top == -INFINITY ? 0.0f : top; }

// Merges a row's partial results, of which each of kLanes adjacent lanes holds kThreadParts.
template <int kLanes>
struct Merge {
  float top = -INFINITY;
  float mass = 0.0f;
  float fades[kThreadParts];

  // `stats` has each part's top score and sum of weights.
  __device__ explicit Merge(const float2 (&stats)[kThreadParts]) {
#pragma unroll
    for (const float2& part : stats) top = max(top, part.x);
    top = warp_max<kLanes>(top);
#pragma unroll
    for (int part = 0; part < kThreadParts; ++part) {
      fades[part] = fast_exp2(stats[part].x - finite_or_zero(top));
      mass += fades[part] * stats[part].y;
    }
    mass = warp_sum<kLanes>(mass);
  }

  __device__ Quad sum(const Quad (&parts)[kThreadParts]) const {
    Quad sums;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      float own = 0.0f;
#pragma unroll
      for (int part = 0; part < kThreadParts; ++part) own += fades[part] * parts[part].get(i);
      sums.set(i, warp_sum<kLanes>(own));
    }
    return sums;
  }

  // A row that saw no key gives zeros.
  template <typename T>
  __device__ void store_result(const Quad& sums, T* destination) const {
    const float inverse_mass = 1.0f / mass;
    Pack<T, kQuad> result;
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      result.set(i, static_cast<T>(mass == 0.0f ? 0.0f : sums.get(i) * inverse_mass));
    *reinterpret_cast<Pack<T, kQuad>*>(destination) = result;
  }
};

// A group of lanes takes each quad of the output, so that all loads are in flight at once. The
// blocks are small, since the output projection cannot start until all of them have.
template <typename T, int kLanes>
__global__ void __launch_bounds__(kMergeThreads) attention_merge_kernel(const Partials p) {
  const int width = p.dim;
  const int64_t at = (int64_t{blockIdx.x} * kMergeThreads + threadIdx.x) / kLanes * kQuad;
  const int64_t query_row = at / width;
  const int dim = at % width;
  // The release comes first, so that the output projection loads its weight during the attention.
  release_next_launch();
  wait_for_previous_launch();
  if (query_row >= p.rows) return;

  float2 stats[kThreadParts];
  Quad parts[kThreadParts] = {};
#pragma unroll
  for (int part = 0; part < kThreadParts; ++part) {
    const int split = part * kLanes + threadIdx.x % kLanes;
    const int64_t partial = query_row * p.splits + split;
    stats[part] = {-INFINITY, 0.0f};
    if (split >= p.splits) continue;
    stats[part] = p.stats[partial];
    parts[part] = *reinterpret_cast<const Quad*>(p.sums + partial * width + dim);
  }
  // Sums that weigh nothing need not have been written.
#pragma unroll
  for (int part = 0; part < kThreadParts; ++part) {
    if (stats[part].y == 0.0f) parts[part] = {};
  }
  const Merge<kLanes> merge(stats);
  const Quad sums = merge.sum(parts);
  if (threadIdx.x % kLanes == 0) merge.store_result(sums, pointer<T>(p.output) + at);
}

// Launches the smallest group of lanes that covers the splits.
template <typename T, int kLanes = 1>
void launch_merge(const CudaStream& stream, const Partials& p) {
  if constexpr (kLanes * kThreadParts < kMaxMergedSplits) {
    if (kLanes * kThreadParts < p.splits) return launch_merge<T, 2 * kLanes>(stream, p);
  }
  const int64_t threads = p.rows * p.dim / kQuad * kLanes;
  leave_room_for_a_pipeline(stream.device, attention_merge_kernel<T, kLanes>);
  launch(stream, {dim3(ceil_div<int64_t>(threads, kMergeThreads)), kMergeThreads},
         attention_merge_kernel<T, kLanes>, p);
}

}  // namespace mtp
